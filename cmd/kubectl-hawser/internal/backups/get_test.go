package backups

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/data/extract"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// backedUpShop has a backup of data that holds one file, and starts a Job's pod once the Job has its claim.
func backedUpShop(t *testing.T) *shop {
	s, volume := newShop(t), t.TempDir()
	s.onSnapshot(func(key string) { s.finish(key, "") })
	wantError(t, errors.Join(s.now(t.Context(), "data"), os.WriteFile(volume+"/file", []byte("kept"), 0o600)), "")
	s.files = func(_ context.Context, out io.Writer, args []string) error {
		return extract.Send(out, volume, args[len(args)-1])
	}
	s.After = func(r fakeapi.Request) {
		if r.Verb == "create" && r.Resource == "persistentvolumeclaims" {
			job := fakeapi.Get[batchv1.Job](s.Server, path.Join("jobs", r.Namespace, r.Name))
			s.Set(path.Join("pods", r.Namespace, r.Name), `{metadata: {labels: {%s: %s}, ownerReferences: [{uid: %[2]s}]},
				status: {containerStatuses: [{name: reader, state: {running: {}}}]}}`, batchv1.ControllerUidLabel, job.UID)
		}
	}
	return s
}

func (s *shop) get(ctx context.Context, request GetRequest) error {
	request.Progress = &s.out
	return s.client.Get(ctx, request)
}

// wantCollectable fails unless Kubernetes and the operator would remove all that a command made, and no backup.
func (s *shop) wantCollectable(t *testing.T) {
	t.Helper()
	for _, job := range fakeapi.List[batchv1.Job](s.Server, "jobs") {
		if job.Spec.ActiveDeadlineSeconds == nil || job.Spec.TTLSecondsAfterFinished == nil {
			t.Errorf("the Job would stay: %+v", job.Spec)
		}
	}
	for _, kind := range []string{"persistentvolumeclaims", "volumesnapshots", "storageclasses"} {
		for _, object := range fakeapi.List[metav1.PartialObjectMetadata](s.Server, kind) {
			if strings.HasPrefix(object.Name, mover.ReaderName) && (len(object.OwnerReferences) != 1 || object.OwnerReferences[0].UID == "") {
				t.Errorf("nothing owns %s/%s", kind, object.Name)
			}
		}
	}
	originals := 0
	for _, content := range fakeapi.List[snapshotv1.VolumeSnapshotContent](s.Server, "volumesnapshotcontents") {
		if content.Spec.DeletionPolicy != snapshots.Retain {
			t.Errorf("%s could delete its backup", content.Name)
		} else if content.Labels[snapshots.ImportedLabel] == "" {
			originals++
		}
	}
	if originals != len(s.stored) {
		t.Errorf("%d backups have %d contents", len(s.stored), originals)
	}
}

func TestGetLeavesNothingWhereverItIsKilled(t *testing.T) {
	for calls, finished := 0, false; !finished; calls++ {
		synctest.Test(t, func(t *testing.T) {
			s, to, left := backedUpShop(t), t.TempDir(), calls
			s.Set("storageclasses/local", `{reclaimPolicy: Retain}`)
			s.Before = func(fakeapi.Request) error {
				if left--; left < 0 {
					return errors.New("killed")
				}
				return nil
			}
			err := s.get(t.Context(), GetRequest{Backup: "pvc/data", Path: "/file", To: to})
			s.wantCollectable(t)
			if data, _ := os.ReadFile(to + "/file"); (err == nil) != (string(data) == "kept") {
				t.Errorf("after %d calls it gave %v, and fetched %q", calls, err, data)
			}
			if finished = left >= 0; finished && (err != nil || len(s.Keys("jobs")) > 0 || len(s.Keys("volumesnapshotcontents")) != 2) {
				t.Errorf("it gave %v, and left %v %v", err, s.Keys("jobs"), s.Keys("volumesnapshotcontents"))
			}
		})
	}
}

func TestASlowGetKeepsItsPodInTheBackupsNamespace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := backedUpShop(t)
		s.client.Namespace = "default"
		ctx, interrupt := context.WithCancel(t.Context())
		s.files = func(context.Context, io.Writer, []string) error {
			defer interrupt()
			time.Sleep(10 * lease)
			jobs := fakeapi.List[batchv1.Job](s.Server, "jobs/shop")
			if len(jobs) != 1 || *jobs[0].Spec.ActiveDeadlineSeconds <= int64(10*lease.Seconds()) {
				t.Errorf("the Jobs are %+v", jobs)
			}
			for _, claim := range fakeapi.List[corev1.PersistentVolumeClaim](s.Server, "persistentvolumeclaims") {
				if mover.IsTemporary(claim.Name, claim.Labels[wellknown.NameLabel]) != (claim.Spec.DataSource != nil) {
					t.Errorf("a schedule would be wrong about %s", claim.Name)
				}
			}
			return context.Canceled
		}
		wantError(t, s.get(ctx, GetRequest{Backup: s.stored[0].ID}), "interrupted")
		if left := slices.Concat(s.Keys("jobs"), s.Keys("volumesnapshotcontents")); len(left) != 2 {
			t.Error(left)
		}
	})
}

func TestGetSaysWhatIsWrong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, dir := backedUpShop(t), t.TempDir()
		s.stored[1].Block = true
		for want, request := range map[string]GetRequest{
			"no whole backup":          {Backup: "pvc/absent"},
			"or pvc/NAME":              {Backup: "data"},
			"exists":                   {Backup: "pvc/data", To: dir},
			"--to: ":                   {Backup: "pvc/data", To: dir + "/no/such"},
			"not one of Hawser's":      {Backup: "pvc/data", Class: "other"},
			"as a disk image":          {Backup: s.stored[1].SnapshotName},
			"gone?[2J: no such file o": {Backup: "pvc/data", Path: "gone\x1b[2J", To: dir + "/new"},
		} {
			wantError(t, s.get(t.Context(), request), want)
		}
		s.After = nil
		wantError(t, s.get(t.Context(), GetRequest{Backup: "pvc/data"}), "could not be mounted")
		if left, _ := os.ReadDir(dir); len(left)+len(s.Keys("jobs")) > 0 {
			t.Error(left, s.Keys("jobs"))
		}
	})
}

func TestTheTemporaryClaimHasTheBackupsPassphraseAndNoStandby(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := backedUpShop(t)
		s.stored[0].Encrypted = true
		s.Set("storageclasses/secret", `{provisioner: local.csi.hawser.io, parameters: {store: local, encrypted: "true",
			StandbyEvery: 10s, %s: "${pvc.name}-key"}}`, stageSecretKey)
		s.Set("persistentvolumes/data", `{spec: {storageClassName: secret, csi: {nodeStageSecretRef: {name: recorded}}}}`)
		for _, secret := range []string{"recorded", "data-key"} {
			wantError(t, s.get(t.Context(), GetRequest{Backup: "pvc/data", To: t.TempDir() + "/all"}), "")
			key := s.Keys("storageclasses")[0]
			got := fmt.Sprint(fakeapi.Get[storagev1.StorageClass](s.Server, key).Parameters)
			if want := "map[" + stageSecretKey + ":" + secret + " encrypted:true store:local]"; got != want {
				t.Errorf("got %s, want %s", got, want)
			}
			s.Remove(key)
			s.Remove("persistentvolumes/data")
		}
	})
}

func TestGetShowsANamespaceNoBackupOfAnEarlierOneUnlessItIsTold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := backedUpShop(t)
		s.stored[0].NamespaceUID = "earlier"
		for _, name := range []string{"pvc/data", s.stored[0].ID} {
			wantError(t, s.get(t.Context(), GetRequest{Backup: name, To: t.TempDir() + "/all"}), "add --inherit")
			wantError(t, s.get(t.Context(), GetRequest{Backup: name, To: t.TempDir() + "/all", Inherit: true}), "")
		}
	})
}
