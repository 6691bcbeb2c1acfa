package promises

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/test/harness"
)

// container starts a process with a private copy of every mount, which runs the script first.
func (r rig) container(script string, args ...string) (pid int, stop func()) {
	started := r.path(harness.NewName("started"))
	script += "; touch " + started + "; exec sleep 1000"
	cmd := exec.Command("unshare", append([]string{"--mount", "--propagation", "private", "sh", "-ec", script, "sh"}, args...)...)
	harness.Must(r.t, cmd.Start())
	stop = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	r.t.Cleanup(stop)
	r.awaitFile(started)
	return cmd.Process.Pid, stop
}

// It is not parallel, since the container copies the mounts of every test.
func TestContainerWithACopyOfTheHostsMounts(t *testing.T) {
	r := rig{Driver: harness.Start(t, harness.Setup{}), t: t, once: harness.Once(t.Context())}
	idle, used := r.Volume(t, harness.Claim{}).Mount(t, r.Node), r.Volume(t, harness.Claim{}).Mount(t, r.Node)
	pid, stop := r.container(`exec 3>"$1"`, used.DataPath())
	idle.Unmount(t)

	harness.Must(t, used.Unpublish(r.once))
	harness.WantCode(t, used.Volume.Unstage(r.once, r.Node), codes.FailedPrecondition, fmt.Sprintf("process %d (sleep)", pid))
	stop()
	harness.Must(t, used.Volume.Unstage(r.once, r.Node))
}

func TestBoundDirectoryGetsItsSELinuxContext(t *testing.T) {
	const label = "system_u:object_r:container_file_t:s0:c1,c2"
	r := start(t)
	v := r.Volume(t, harness.Claim{Parameters: map[string]string{"layout": "directory"}})
	target := v.Mount(t, r.Node)
	r.shell(`cd "$1"; mkdir -p a/b; touch a/b/file "$2"; mkfifo pipe; ln -s "$2" link`, target.Path, r.path("outside"))
	target.Unmount(t)

	v.MountFlags = []string{`context="` + label + `"`}
	v.Mount(t, r.Node)
	labelOf := func(path string) string {
		value := make([]byte, 256)
		_, _ = unix.Lgetxattr(path, "security.selinux", value)
		return unix.ByteSliceToString(value)
	}
	for _, name := range []string{".", "a/b", "a/b/file", "pipe", "link"} {
		if got := labelOf(filepath.Join(target.Path, name)); got != label {
			t.Errorf("%s has the label %q", name, got)
		}
	}
	if labelOf(r.path("outside")) == label {
		t.Error("a file outside the volume was relabelled")
	}
}

func TestImageOnBtrfsIsNotWrittenDirectly(t *testing.T) {
	store := filepath.Join(harness.Dir(t), "store")
	r := startWith(t, harness.Setup{Config: "stores: {disk: {backend: local, path: " + store + "/volumes}}"})
	harness.Must(t, os.MkdirAll(store, 0o755))
	r.shell(`truncate -s 256M "$1.img"; mkfs.btrfs -q "$1.img"; mount -o loop "$1.img" "$1"`, store)
	defer r.shell(`umount -l "$1"`, store)
	v := r.Volume(t, harness.Claim{})
	target := v.Mount(t, r.Node)
	target.Write(t, "data")
	status, err := loop.Stat(r.shell(`findmnt -no SOURCE "$1"`, target.Path))
	if err != nil || status.DirectIO {
		t.Errorf("got %+v, error %v", status, err)
	}
	target.Unmount(t)
	harness.Must(t, v.Delete(r.once))
}

// It is not parallel, since the server's namespace copies the mounts of every test.
func TestDevMayBeATmpfs(t *testing.T) {
	const bareDev = `mount --make-rprivate /dev; mount -t tmpfs none /dev
		mknod /dev/null c 1 3; mknod /dev/urandom c 1 9; mknod /dev/loop-control c 10 237; exec "$@"`
	host := harness.Host{Wrapper: []string{"unshare", "--mount", "--propagation", "unchanged", "sh", "-ec", bareDev, "sh"}}
	d := harness.Start(t, harness.Setup{Nodes: []harness.Host{host}})
	target := d.Volume(t, harness.Claim{}).Mount(t, d.Node)
	target.Write(t, "data")
	target.Unmount(t)
}
