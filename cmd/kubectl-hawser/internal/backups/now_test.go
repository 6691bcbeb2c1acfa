package backups

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// shop is a namespace whose pod app has the claims data and wal, and a claim of another driver.
type shop struct {
	*fakeapi.Server
	client Client
	out    strings.Builder
	// stored is what the target has, and work what the node is doing.
	stored List
	work   func() []adminapi.Work
	// files plays `hawser files`.
	files func(ctx context.Context, out io.Writer, args []string) error
}

func newShop(t *testing.T) *shop {
	s := &shop{Server: fakeapi.New(t, `{kind: Namespace, metadata: {name: shop}}`,
		`{kind: VolumeSnapshotClass, metadata: {name: hawser-local-offsite}, driver: local.csi.hawser.io,
		  parameters: {backupTo: offsite}, deletionPolicy: Retain}`,
		`{kind: StorageClass, metadata: {name: local}, provisioner: local.csi.hawser.io, parameters: {store: local}}`),
		work: func() []adminapi.Work { return nil }}
	for claim, driver := range map[string]string{"data": "local.csi.hawser.io", "wal": "local.csi.hawser.io", "foreign": "other"} {
		s.Set("persistentvolumeclaims/shop/"+claim, `{spec: {volumeName: %s, accessModes: [ReadWriteOnce]}}`, claim)
		s.Set("persistentvolumes/"+claim, `{spec: {storageClassName: local, csi: {driver: %s, volumeHandle: "v1:local:%s"},
			nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [
			{key: local.csi.hawser.io/node, operator: In, values: [n1]}]}]}}}}`, driver, claim)
	}
	s.runPod("data", "wal", "foreign")
	s.client = Client{API: s.Client(), Exec: s.exec, Installed: withTarget(t), Namespace: "shop", Out: &s.out}
	node := &s.client.Installed.Pods[0]
	node.Spec.NodeName, node.Spec.Containers[0].Image = "n1", "hawser"
	return s
}

func (s *shop) runPod(claims ...string) {
	var volumes string
	for _, claim := range claims {
		volumes += fmt.Sprintf("{name: %s, persistentVolumeClaim: {claimName: %[1]s}},", claim)
	}
	s.Set("pods/shop/app", `{spec: {nodeName: n1, volumes: [%s]}}`, volumes)
}

func (s *shop) exec(ctx context.Context, in driverpod.Server, _ io.Reader, out io.Writer, command ...string) error {
	switch command[1] {
	case "ask":
		if in.Pod.Name == "replaced" {
			return errors.New("no such pod")
		}
		return json.NewEncoder(out).Encode(adminapi.Status{Work: s.work()})
	case "files":
		return s.files(ctx, out, command[2:])
	}
	return json.NewEncoder(out).Encode(slices.DeleteFunc(append(List{}, s.stored...), func(b backup.Backup) bool {
		return strings.HasPrefix(command[len(command)-1], "b1:") && !slices.Contains(command, b.ID)
	}))
}

// finish plays the snapshot-controller and the driver. A set is of one instant unless mixed says why not.
func (s *shop) finish(key, mixed string) {
	made := fakeapi.Get[snapshotv1.VolumeSnapshot](s.Server, key)
	claim, letter := *made.Spec.Source.PersistentVolumeClaimName, string(rune('a'+len(s.stored)))
	b := backup.Backup{
		ID: "b1:offsite:local." + strings.Repeat("r", 24) + "." + strings.Repeat(letter, 24), Target: "offsite",
		Namespace: "shop", Claim: claim, Volume: "v1:local:" + claim, SnapshotName: made.Name, Created: time.Now(),
	}
	if set, ok := backup.ParseMembership(made.Name); ok {
		if b.Set = (&backup.Set{ID: set.Name, Members: set.Members, Mixed: mixed}); mixed == "" {
			b.Set.Instant = time.Now().Truncate(time.Hour)
		}
	}
	s.stored = append(s.stored, b)
	s.Set("volumesnapshotcontents/"+letter, `{spec: {deletionPolicy: Retain, source: {volumeHandle: %q},
		volumeSnapshotRef: {namespace: shop, name: %s, uid: %s}}, status: {readyToUse: true, snapshotHandle: %q}}`,
		b.Volume, made.Name, made.UID, b.ID)
	s.Set(key, `{status: {readyToUse: true, boundVolumeSnapshotContentName: %q}}`, letter)
}

func (s *shop) onSnapshot(act func(key string)) {
	s.After = func(r fakeapi.Request) {
		if r.Verb == "create" && r.Resource == "volumesnapshots" {
			act(r.Key())
		}
	}
}

func (s *shop) now(ctx context.Context, what string) error {
	return s.client.Now(ctx, NowRequest{What: what, Progress: &s.out})
}

func wantError(t *testing.T, err error, text string) {
	if t.Helper(); (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want %q", err, text)
	}
}

func TestARestoreChoosesWhatBackupNowMade(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShop(t)
		s.onSnapshot(func(key string) { s.finish(key, "") })
		for _, step := range []struct {
			change func()
			made   int
		}{
			{func() {}, 2},
			{func() { s.Remove("pods/shop/app") }, 2}, // the claims stay in their last set
			{func() { s.runPod("data") }, 1},          // the claim has left its set
		} {
			time.Sleep(time.Hour)
			step.change()
			before := len(s.stored)
			wantError(t, s.now(t.Context(), "data"), "")
			chosen, _ := backup.Latest(s.stored, func(b backup.Backup) bool { return b.Claim == "data" })
			if len(s.stored)-before != step.made || len(chosen) != step.made || !chosen[0].Created.Equal(time.Now()) ||
				chosen[0].Series() != "" {
				t.Fatalf("of %+v, a restore takes %+v", s.stored, chosen)
			}
		}
		for _, text := range []string{"foreign is left out", "even if the namespace is deleted",
			"backup delete -n shop " + s.stored[0].SnapshotName + " " + s.stored[1].SnapshotName + "\n"} {
			if !strings.Contains(s.out.String(), text) {
				t.Errorf("%q is not in:\n%s", text, &s.out)
			}
		}
	})
}

func TestBackupNowRefusesBeforeItStartsAnything(t *testing.T) {
	s := newShop(t)
	wantError(t, s.now(t.Context(), "absent"), "no such claim")
	wantError(t, s.now(t.Context(), "foreign"), "kubectl hawser move")
	wantError(t, s.now(t.Context(), "sts/absent"), "not found")
	wantError(t, s.client.Now(t.Context(), NowRequest{What: "data", Target: "other"}), "has offsite")
	wantError(t, s.client.Now(t.Context(), NowRequest{What: "pod/app", Alone: true}), "--alone needs a claim")
	s.Set("volumesnapshotclasses/hawser-local-nas", `{driver: local.csi.hawser.io, parameters: {backupTo: nas}}`)
	wantError(t, s.now(t.Context(), "data"), "--target with one of the chart's backups: nas, offsite")
	if made := s.Keys("volumesnapshots"); len(made) > 0 {
		t.Error(made)
	}
}

func TestBackupNowTellsAFailureFromASlowBackup(t *testing.T) {
	fail := func(s *shop, key string) { s.Set(key, `{status: {error: {message: "the target is full\e[2J"}}}`) }
	for name, c := range map[string]struct {
		act  func(s *shop, key string)
		want string
		left int
	}{
		"failing":       {fail, "the target is full?[2J", 0},
		"no controller": {func(*shop, string) {}, "snapshot-controller", 0},
		"mixed":         {func(s *shop, key string) { s.finish(key, "a pause ended") }, "not of one instant", 2},
		"interrupted": {func(s *shop, key string) {
			s.Set(key, `{status: {error: {message: "code = Aborted"}}}`)
		}, "the backups that have started go on", 2},
		"an error from when the node's pod was replaced": {func(s *shop, key string) {
			fail(s, key)
			node := s.client.Installed.Pods[0].DeepCopy()
			node.Namespace, node.Name, node.Labels[wellknown.NameLabel] = "system", "new", wellknown.AppName
			s.Put(node)
			s.Set("csidrivers/"+wellknown.LocalDriver, `{metadata: {annotations: {csi.hawser.io/namespace: system}}}`)
			s.client.Installed.Pods[0].Name = "replaced"
			began := time.Now()
			s.work = func() []adminapi.Work {
				if time.Since(began) > 2*failingLimit && len(s.stored) == 0 {
					for _, key := range s.Keys("volumesnapshots") {
						s.finish(key, "")
					}
				}
				return []adminapi.Work{{Name: "Backup", Subject: `volume "v1:local:data" "v1:local:wal"`, Progress: "copied 1 MiB"}}
			}
		}, "", 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newShop(t)
				s.onSnapshot(func(key string) { c.act(s, key) })
				ctx, cancel := context.WithTimeout(t.Context(), 3*failingLimit)
				defer cancel()
				wantError(t, s.now(ctx, "pod/app"), c.want)
				if left := s.Keys("volumesnapshots"); len(left) != c.left || strings.Contains(s.out.String(), "\x1b") {
					t.Errorf("left %v, and said %q", left, &s.out)
				}
			})
		})
	}
}

func TestBackupNowLeavesNoPartOfASetThatCouldNotStart(t *testing.T) {
	s := newShop(t)
	s.Before = func(r fakeapi.Request) error {
		if r.Verb == "create" && strings.HasPrefix(r.Name, "wal-") {
			return errors.New("over quota")
		}
		return nil
	}
	wantError(t, s.now(t.Context(), "data"), "over quota")
	if left := s.Keys("volumesnapshots"); len(left) > 0 {
		t.Error(left)
	}
}

func TestNowRefusesAClaimThatIsGettingAnotherVolume(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShop(t)
		s.Set("persistentvolumeclaims/shop/wal",
			`{metadata: {deletionTimestamp: "2000-01-01T00:00:00Z", finalizers: [csi.hawser.io/move]}}`)
		wantError(t, s.now(t.Context(), "wal"), "another volume")
	})
}
