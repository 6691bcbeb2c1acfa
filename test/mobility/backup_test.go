package mobility

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/s3"
)

const passphrase = "canary; $passphrase"

func s3Secret() map[string]string {
	return map[string]string{"passphrase": passphrase + "\n", "AWS_ACCESS_KEY_ID": s3.AccessKey, "AWS_SECRET_ACCESS_KEY": s3.SecretKey}
}

func s3Target(t testing.TB, address, bucket string, secret map[string]string) string {
	t.Helper()
	harness.BackupBinary(t)
	return fmt.Sprintf(`{endpoint: "http://%s", bucket: %s, prefix: prod, secretDir: %s}`, address, bucket, harness.SecretDir(t, secret))
}

// directoryTarget returns the config of one target, nas, and its path.
func directoryTarget(t testing.TB) (config, path string) {
	t.Helper()
	harness.BackupBinary(t)
	path = filepath.Join(harness.Dir(t), "nas")
	harness.Must(t, os.Mkdir(path, 0o700))
	secret := harness.SecretDir(t, map[string]string{"passphrase": passphrase})
	return fmt.Sprintf("backups: {nas: {path: %s, secretDir: %s}}", path, secret), path
}

func backUp(t testing.TB, v *harness.Volume, target string) string {
	t.Helper()
	taken, err := v.BackUp(t.Context(), "", target)
	harness.Must(t, err)
	return taken.GetSnapshotId()
}

func (n node) hawserBackup(t testing.TB, args ...string) (string, error) {
	return machine.Local.Run(append([]string{harness.BackupBinary(t), "--config", n.Node.ConfigFile}, args...)...)
}

func (n node) list(t testing.TB) (all []backup.Backup) {
	t.Helper()
	out, err := n.hawserBackup(t, "list", "-o", "json")
	harness.Must(t, err)
	harness.Must(t, json.Unmarshal([]byte(out), &all))
	return all
}

func TestAnotherClusterRestoresFromS3(t *testing.T) {
	t.Parallel()
	server := s3.Start(t)
	target := s3Target(t, server.Address, s3.Bucket, s3Secret())
	old := startNode(t, "old", "cluster: old\nbackups: {offsite: "+target+"}")
	files := old.Volume(t, harness.Claim{Parameters: map[string]string{
		"layout": "directory", "csi.storage.k8s.io/pvc/name": "files", "csi.storage.k8s.io/pvc/namespace": "shop",
	}}).Mount(t, old.Node)
	shell(t, plant, files.Path)
	backUp(t, files.Volume, "offsite")
	// The same size and time hide this change from any tool that trusts them.
	shell(t, `cd "$1"; touch -r sub/file ../time; echo TEXT >sub/file; touch -r ../time sub/file; rm ../time`, files.Path)
	want := describe(t, files.Path)
	backUp(t, files.Volume, "offsite")
	image, sum := old.large(t, 70)
	backUp(t, image, "offsite")
	old.Node.Kill(t)

	fresh := startNode(t, "fresh", "cluster: fresh\nbackups: {recovered: "+target+"}")
	found := fresh.list(t)
	if len(found) != 3 || found[1].Namespace != "shop" || found[1].Claim != "files" || !found[2].Block {
		t.Fatalf("the target lists %+v", found)
	}
	tree := fresh.Volume(t, harness.Claim{FromSnapshot: found[1].ID, Parameters: directory}).Mount(t, fresh.Node)
	if got := describe(t, tree.Path); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
	raw := fresh.Volume(t, harness.Claim{FromSnapshot: found[2].ID, Block: true, Size: found[2].SizeBytes, Parameters: inOther})
	if shell(t, `cksum <"$1"`, raw.Mount(t, fresh.Node).Path) != sum {
		t.Error("the image differs")
	}

	byID := &csi.ListSnapshotsRequest{SnapshotId: found[0].ID}
	for _, want := range []int{1, 0} {
		if reply, err := fresh.Controller.ListSnapshots(t.Context(), byID); len(reply.GetEntries()) != want || err != nil {
			t.Errorf("another node finds %v, error %v; want %d", reply, err, want)
		}
		harness.Must(t, fresh.DeleteSnapshot(t.Context(), found[0].ID))
	}

	t.Run("Mistakes", func(t *testing.T) { mistakesAreNamed(t, server, found[2].ID) })
}

func mistakesAreNamed(t *testing.T, server s3.Server, id string) {
	spoiled := func(key, value string) string {
		secret := s3Secret()
		secret[key] = value
		return s3Target(t, server.Address, s3.Bucket, secret)
	}
	n := startNode(t, "n", fmt.Sprintf("backups: {recovered: %s, keyless: %s, refused: %s, bucketless: %s}",
		spoiled("passphrase", "canary, mistyped"), spoiled("AWS_ACCESS_KEY_ID", ""),
		spoiled("AWS_SECRET_ACCESS_KEY", "canary-wrong"), s3Target(t, server.Address, "no-such", s3Secret())))
	v, once := n.Volume(t, harness.Claim{}), harness.Once(t.Context())
	for target, want := range map[string]struct {
		code  codes.Code
		words string
	}{
		"recovered":  {codes.Unauthenticated, "the passphrase does not open"},
		"keyless":    {codes.Unauthenticated, "has no AWS_ACCESS_KEY_ID"},
		"refused":    {codes.Unauthenticated, "refused the keys"},
		"bucketless": {codes.FailedPrecondition, `has no bucket "no-such"`},
	} {
		_, err := v.BackUp(once, "", target)
		harness.WantCode(t, err, want.code, want.words)
		there := strings.Replace(id, "recovered", target, 1)
		_, err = n.Create(once, harness.Claim{FromSnapshot: there, Block: true, Size: harness.GiB})
		harness.WantCode(t, err, want.code, want.words)
		harness.WantCode(t, n.DeleteSnapshot(once, there), want.code, want.words)
	}
	_, err := v.BackUp(once, "", "ofsite")
	harness.WantCode(t, err, codes.InvalidArgument, "bucketless, keyless")
}

func TestDamageIsAnErrorAndNeverData(t *testing.T) {
	t.Parallel()
	config, path := directoryTarget(t)
	n := startNode(t, "n", config)
	image, _ := n.large(t, 8)
	id := backUp(t, image, "nas")
	_, err := n.hawserBackup(t, "verify", id)
	harness.Must(t, err)
	shell(t, `cp -a "$1" "$1.whole"`, path)
	for _, damage := range []string{
		`printf rot | dd of="$(echo p*.f)" bs=1M seek=5 conv=notrunc`, `truncate -s 3M p*.f`, `rm p*.f`, `rm q*.f`,
	} {
		shell(t, `cd "$1"/volumes/*; `+damage, path)
		_, err := n.Create(harness.Once(t.Context()), harness.Claim{FromSnapshot: id, Block: true, Parameters: inOther})
		harness.WantCode(t, err, codes.FailedPrecondition, "is damaged")
		wantEmpty(t, n.dir+"/other")
		if _, err := n.hawserBackup(t, "verify", id); err == nil || !strings.Contains(err.Error(), "is damaged") {
			t.Errorf("after %s, verify says %v", damage, err)
		}
		shell(t, `cp -a "$1.whole/." "$1"`, path)
	}
	// A disk that is not mounted must not pass for a backup that is gone.
	shell(t, `rm -r "$1"/*`, path)
	harness.WantCode(t, n.DeleteSnapshot(t.Context(), id), codes.FailedPrecondition, "mount its disk")
	shell(t, `cp -a "$1.whole/." "$1"`, path)
}

// children returns the hawser-backup processes of the test's servers that do this.
func children(t testing.TB, verb backup.Verb) (pids []int) {
	dir := harness.Dir(t)
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		var pid int
		line, _ := os.ReadFile(file)
		if strings.Contains(string(line), `"Verb":"`+string(verb)) && strings.Contains(string(line), dir) {
			_, _ = fmt.Sscanf(file, "/proc/%d/", &pid)
			pids = append(pids, pid)
		}
	}
	return pids
}

func TestBackupInProgressIsOneInstantAndCanBeCancelled(t *testing.T) {
	config, _ := directoryTarget(t)
	mountXFS(t)
	n := startNode(t, "n", config)
	pod := n.Volume(t, harness.Claim{}).Mount(t, n.Node)
	ask := func(request *csi.CreateSnapshotRequest) (*csi.Snapshot, error) {
		reply, err := n.Controller.CreateSnapshot(t.Context(), request)
		return reply.GetSnapshot(), err
	}
	// begin leaves the child stopped: deriving its key takes far longer than finding it.
	begin := func(name string) (taken *csi.Snapshot, child int) {
		pod.Write(t, name)
		taken, err := ask(pod.Volume.SnapshotRequest(name, "nas"))
		if err != nil || taken.GetReadyToUse() {
			t.Fatalf("got %v, error %v", taken, err)
		}
		for child == 0 {
			for _, child = range children(t, backup.Store) {
				harness.Must(t, syscall.Kill(child, syscall.SIGSTOP))
			}
		}
		pod.Write(t, "later")
		return taken, child
	}
	taken, child := begin("kept")
	harness.Must(t, syscall.Kill(child, syscall.SIGKILL))
	_, err := ask(pod.Volume.SnapshotRequest("kept", "nas"))
	harness.WantCode(t, err, codes.FailedPrecondition, "hawser-backup")
	n.Node.Restart(t)
	ready, err := pod.Volume.BackUp(t.Context(), "kept", "nas")
	if err != nil || !ready.GetCreationTime().AsTime().Equal(taken.GetCreationTime().AsTime()) {
		t.Fatalf("%v became %v, error %v", taken, ready, err)
	}
	n.Volume(t, harness.Claim{FromSnapshot: ready.GetSnapshotId()}).Mount(t, n.Node).Want(t, "kept")

	taken, _ = begin("cancelled")
	harness.Must(t, n.DeleteSnapshot(t.Context(), taken.GetSnapshotId()))
	if left, all := children(t, backup.Store), n.list(t); len(left) > 0 || len(all) != 1 {
		t.Errorf("after the cancellation there are the processes %v and the backups %v", left, all)
	}
}

// mountXFS puts the stores of the node n on a filesystem with reflinks. It comes before startNode.
func mountXFS(t testing.TB) {
	t.Helper()
	mountXFSOf(t, "30G")
}

func mountXFSOf(t testing.TB, size string) {
	t.Helper()
	dir := filepath.Join(harness.Dir(t), "disks-n")
	shell(t, `mkdir "$1"; truncate -s "$2" "$1.img"; mkfs.xfs -q -l size=64m "$1.img"; mount -o loop "$1.img" "$1"`,
		dir, size)
	t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(dir)) })
}

func TestARestoreLeavesLittleInThePageCache(t *testing.T) {
	config, _ := directoryTarget(t)
	mountXFS(t)
	n := startNode(t, "n", config)
	image, _ := n.large(t, 64)
	restored := n.Volume(t, harness.Claim{FromSnapshot: backUp(t, image, "nas"), Block: true, Size: image.Capacity})
	file := n.dir + "/disk/" + strings.TrimPrefix(restored.ID, "v1:disk:")
	cached, err := strconv.Atoi(strings.TrimSpace(shell(t, `fincore --noheadings --bytes --output RES "$1"`, file)))
	harness.Must(t, err)
	if cached > 32*harness.MiB {
		t.Errorf("%d bytes of 64 MiB are cached, which its loop device will never read", cached)
	}
}

func TestOnlyChangedBlocksAreRead(t *testing.T) {
	t.Parallel()
	config, _ := directoryTarget(t)
	mountXFS(t)
	metrics := harness.FreeAddress()
	n := startNode(t, "n", config, "--http-endpoint", metrics)
	image, _ := n.large(t, 80)
	pod, sums := image.Mount(t, n.Node), map[string]string{}
	for _, change := range []string{
		`:`, `printf new | dd of="$1" bs=1M seek=70 conv=notrunc,fsync`, `blkdiscard -f -o 1048576 -l 4096 "$1"`,
	} {
		sum := shell(t, change+`; dd if="$1" bs=1M iflag=direct | cksum`, pod.Path)
		sums[backUp(t, image, "nas")] = sum
	}
	want := fmt.Sprintf(`hawser_copied_bytes_total{store="disk"} %g`, float64(82*harness.MiB))
	if page := harness.Metrics(t, metrics); !strings.Contains(page, want) {
		t.Errorf("want %s in\n%s", want, page)
	}
	if kept, _ := filepath.Glob(n.dir + "/disk/.hawser/snapshots/*"); len(kept) != 1 {
		t.Errorf("the store keeps %q, want the latest alone", kept)
	}
	for id, sum := range sums {
		restored := n.Volume(t, harness.Claim{FromSnapshot: id, Block: true, Size: image.Capacity}).Mount(t, n.Node)
		if shell(t, `cksum <"$1"`, restored.Path) != sum {
			t.Errorf("%s differs", id)
		}
		harness.Must(t, n.DeleteSnapshot(t.Context(), id))
	}
}
