package promises

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
)

// descend goes levels down from dir, making the way if asked to, and returns the last directory.
func descend(t *testing.T, dir string, levels int, making bool) int {
	fd, err := unix.Open(dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	for ; levels > 0 && err == nil; levels-- {
		if making {
			harness.Must(t, unix.Mkdirat(fd, "level", 0o755))
		}
		parent := fd
		fd, err = unix.Openat(parent, "level", unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		unix.Close(parent)
	}
	harness.Must(t, err)
	return fd
}

func TestNothingAPodMakesBlocksItsSnapshotOrDeletion(t *testing.T) {
	const levels = 25_000
	r, pool := startOnPool(t, "xfs", "400M", "")
	claim := harness.Claim{Parameters: directoryLayout}
	pod := r.Volume(t, claim).Mount(t, r.Node)
	bottom := descend(t, pod.Path, levels, true)
	harness.Must(t, errors.Join(unix.Mknodat(bottom, "deep", unix.S_IFREG, 0), unix.Linkat(bottom, "deep", bottom, "twin", 0),
		unix.Linkat(bottom, "deep", unix.AT_FDCWD, pod.Path+"/shallow", 0), unix.Close(bottom)))
	r.shell(`cd "$1"; mkdir -m 0 closed; mkdir fixed; mkfifo fifo; truncate -s 1P sparse; echo x | tee kept log fixed/file
		chattr +i kept fixed; chattr +a log .`, pod.Path)

	snapshot, err := pod.Volume.Snapshot(r.once, "")
	harness.Must(t, err)
	claim.FromSnapshot = snapshot.GetSnapshotId()
	restored := r.Volume(t, claim).Mount(t, r.Node)
	bottom = descend(t, restored.Path, levels, false)
	var deep unix.Stat_t
	if err := errors.Join(unix.Fstatat(bottom, "deep", &deep, 0), unix.Close(bottom)); err != nil || deep.Nlink != 3 {
		t.Errorf("the deepest file has %d names: %v", deep.Nlink, err)
	}
	for _, target := range []*harness.Target{pod, restored} {
		target.Unmount(t)
		harness.Must(t, target.Volume.Delete(r.once))
	}
	harness.Must(t, r.DeleteSnapshot(r.once, claim.FromSnapshot))
	if left := r.shell(`find "$1" -maxdepth 3 -name 'vol-*' -o -name 'snap-*'`, pool); left != "" {
		t.Errorf("left: %s", left)
	}
}

func TestAServersOwnSnapshotDirectoryIsNotCopied(t *testing.T) {
	r := start(t)
	claim := harness.Claim{Parameters: directoryLayout}
	v := r.Volume(t, claim)
	dir := filepath.Join(r.Node.StateDir, "local", handleOf(v.ID))
	r.shell(`cd "$1"; mkdir .snapshot .zfs; touch .zfs/pods; mount -t tmpfs view .snapshot; touch .snapshot/hourly`, dir)
	defer r.shell(`umount "$1/.snapshot"`, dir)
	claim.FromVolume = v.ID
	if got := r.shell(`cd "$1"; find . -type f`, r.Volume(t, claim).Mount(t, r.Node).Path); got != "./.zfs/pods" {
		t.Errorf("the copy has %q", got)
	}
}

func TestDeletingADirectoryReadsNoMountTableYetSeesEveryMount(t *testing.T) {
	r := start(t)
	claim := harness.Claim{Parameters: directoryLayout}
	first, bound := r.Volume(t, claim), r.Volume(t, claim)
	stop := r.trace("-e", "trace=openat")
	harness.Must(t, first.Delete(r.once))
	r.shell(`mkdir "$1/part" "$2"; mount --bind "$1/part" "$2"`, filepath.Join(r.Node.StateDir, "local", handleOf(bound.ID)), r.path("bound"))
	harness.WantCode(t, bound.Delete(r.once), codes.FailedPrecondition, r.path("bound"))
	r.shell(`umount "$1"`, r.path("bound"))
	harness.Must(t, bound.Delete(r.once))
	_, _, errno := unix.Syscall(unix.SYS_LISTMOUNT, 0, 0, 0)
	if calls := stop(); strings.Contains(calls, "mountinfo") != (errno == unix.ENOSYS) {
		t.Errorf("listmount answers %v, and the driver made these calls:\n%s", errno, calls)
	}
}
