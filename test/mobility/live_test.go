package mobility

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// counter returns a line of the driver's /proc/PID/io, for its own threads and not its children.
func (n node) counter(t *testing.T, name string) int64 {
	t.Helper()
	sum := shell(t, `cat /proc/"$1"/task/*/io | awk -v name="$2:" '$1 == name { sum += $2 } END { printf "%d", sum }'`,
		n.Node.PID(t), name)
	bytes, err := strconv.ParseInt(strings.TrimSpace(sum), 10, 64)
	harness.Must(t, err)
	return bytes
}

func TestAnImageThatFillsItsStoreIsBackedUpByWhatChanged(t *testing.T) {
	t.Parallel()
	s := startSmall(t, "ext4", 160, "", harness.Setup{})
	size := s.capacityMiB(t)
	pod := s.Volume(t, harness.Claim{Size: size * harness.MiB}).Mount(t, s.Node)
	shell(t, `head -c 1M /dev/urandom >"$1/seed"; for i in $(seq 113); do cat "$1/seed"; done >"$1/large"; sync -f "$1"`, pod.Path)
	used := strings.TrimSpace(shell(t, `df --output=pcent "$1" | tr -dc 0-9`, s.dir))
	if percent, _ := strconv.Atoi(used); percent < 80 {
		t.Fatalf("the image fills only %s%% of its store", used)
	}
	const sums = `cd "$1"; cksum seed large`
	want := map[string]string{backUp(t, pod.Volume, "nas"): shell(t, sums, pod.Path)}

	shell(t, `dd if=/dev/urandom of="$1/large" bs=1M seek=40 count=2 iflag=fullblock conv=notrunc`, pod.Path)
	pod.Unmount(t)
	pod = pod.Volume.Mount(t, s.Node)
	read, written := s.counter(t, "read_bytes"), s.counter(t, "write_bytes")
	second := backUp(t, pod.Volume, "nas")
	read, written = s.counter(t, "read_bytes")-read, s.counter(t, "write_bytes")-written
	t.Logf("with %s%% of the store in use and 2 MiB changed, the driver read %d KiB and wrote %d", used, read>>10, written>>10)
	if read < 2*harness.MiB || read > 12*harness.MiB || written > 3*harness.MiB {
		t.Error("that is not about what changed")
	}
	want[second] = shell(t, sums, pod.Path)
	if left := s.snapshots(); len(left) > 0 {
		t.Errorf("the store keeps %q", left)
	}

	pod.Unmount(t)
	harness.Must(t, pod.Volume.Delete(t.Context()))
	for id, sum := range want {
		restored := s.Volume(t, harness.Claim{FromSnapshot: id, Size: size * harness.MiB}).Mount(t, s.Node)
		if shell(t, sums, restored.Path) != sum {
			t.Errorf("%s differs", id)
		}
		restored.Unmount(t)
		harness.Must(t, restored.Volume.Delete(t.Context()))
	}
}

// awaitUpload asks for a backup until its child runs, which is stalled. No instant has been chosen then.
func (s small) awaitUpload(pod *harness.Target, name string) (child int) {
	s.t.Helper()
	harness.Eventually(s.t, func() error {
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Second)
		defer cancel()
		reply, err := s.Controller.CreateSnapshot(ctx, pod.Volume.SnapshotRequest(name, "nas"))
		if err == nil {
			s.t.Fatalf("the backup reported %v before its cut", reply)
		}
		for _, child = range children(s.t, backup.Store) {
			if line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", child)); strings.Contains(string(line), s.target) {
				return nil
			}
		}
		return err
	})
	return child
}

func TestARawVolumeInUseIsBackedUpAtOneInstantAfterAnyKill(t *testing.T) {
	t.Parallel()
	s := startSmall(t, "ext4", 200, "", harness.Setup{})
	pod := s.pod(16, 0)
	writer := harness.StartSequence(t, pod.Path, 16*harness.MiB)
	wantBackup := func(name string) {
		t.Helper()
		before, asked := writer.Count(), time.Now()
		taken, err := pod.Volume.BackUp(t.Context(), name, "nas")
		harness.Must(t, err)
		if taken.GetCreationTime().AsTime().Before(asked) {
			t.Errorf("%s is said to be of %v, before it was asked for again", name, taken.GetCreationTime().AsTime())
		}
		restored := s.Volume(t, harness.Claim{Block: true, Size: pod.Volume.Capacity, FromSnapshot: taken.GetSnapshotId()})
		writer.WantOneInstant(t, s.dir+"/disk/"+strings.TrimPrefix(restored.ID, "v1:disk:"), before)
	}
	wantBackup("first")

	resume := s.stall()
	harness.Must(t, syscall.Kill(s.awaitUpload(pod, "child"), syscall.SIGKILL))
	resume()
	_, err := pod.Volume.BackUp(t.Context(), "child", "nas")
	harness.WantCode(t, err, codes.FailedPrecondition, "hawser-backup")
	wantBackup("child")

	resume = s.stall()
	s.awaitUpload(pod, "driver")
	trace := harness.TraceOf(t, s.Node.PID(t))
	s.Node.Restart(t)
	resume()
	jobs, _ := filepath.Glob(s.Node.StateDir + "/jobs/*")
	work, _ := filepath.Glob(s.dir + "/disk/.hawser/[ws][on]*/*")
	if len(jobs)+len(work) > 0 {
		t.Errorf("the kill has left %q and %q", jobs, work)
	}
	harness.Eventually(t, func() error {
		_, err := machine.Local.Shell(`unshare -m sh -c 'mount -t tracefs none "$1" && ! ls -d "$1/instances/$2"' - "$@"`,
			t.TempDir(), trace)
		return err
	})
	wantBackup("driver")
}

func TestAVolumeIsRestagedAndGrownDuringItsUpload(t *testing.T) {
	t.Parallel()
	s := startSmall(t, "ext4", 200, "", harness.Setup{})
	pod := s.pod(8, 8)
	resume := s.stall()
	s.awaitUpload(pod, "slow")
	pod.Unmount(t)
	harness.WantCode(t, pod.Volume.Delete(harness.Once(t.Context())), codes.Aborted, "being backed up")
	_, err := pod.Volume.Expand(t.Context(), 12*harness.MiB)
	harness.Must(t, err)
	pod = pod.Volume.Mount(t, s.Node)
	pod.Write(t, "meanwhile")
	resume()
	taken, err := pod.Volume.BackUp(t.Context(), "slow", "nas")
	harness.Must(t, err)
	restored := s.Volume(t, harness.Claim{Block: true, Size: 12 * harness.MiB, FromSnapshot: taken.GetSnapshotId()})
	shell(t, `cmp "$1" "$2"`, pod.Path, restored.Mount(t, s.Node).Path)
}
