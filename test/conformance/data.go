package conformance

import (
	"errors"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// keepsData also shows that a new volume has nothing of another's.
func keepsData(t *testing.T, r rig) {
	d := r.start(t)
	target := r.mount(t, d, "first")
	r.wantSize(t, target, target.Volume.Capacity)
	// A pod need not sync before it ends.
	unsynced := filepath.Join(target.Path, "unsynced")
	if !r.claim.Block {
		harness.Must(t, d.Node.Machine.WriteFile(unsynced, []byte("last words"), 0o600))
	}
	target.Unmount(t)
	wantMounts(t, d.Node, d.Node.Dir+"/volumes", 0)

	other := d.Volume(t, r.claim).Mount(t, d.Node)
	if data, err := d.Node.Machine.ReadAt(other.DataPath(), 0, 16); err == nil && string(data) == string(harness.Pattern("first", 16)) {
		t.Error("a new volume has another's data")
	}
	other.Write(t, "other")

	target.Volume.Mount(t, d.Node).Want(t, "first")
	if !r.claim.Block {
		harness.WantData(t, d.Node.Machine, unsynced, 0, []byte("last words"))
	}
}

// wantSize holds the kernel's figure and the driver's against each other and against the volume's
// capacity, of which a filesystem or an encryption header keeps a part. It returns the size.
func (r rig) wantSize(t *testing.T, target *harness.Target, capacity int64) int64 {
	t.Helper()
	usage, err := target.Usage(t.Context(), csi.VolumeUsage_BYTES)
	harness.Must(t, err)
	var size int64
	if target.Volume.Block {
		size, err = target.Node.Machine.Size(target.Path)
	} else {
		var stat unix.Statfs_t
		stat, err = target.Node.Machine.Statfs(target.Path)
		size = int64(stat.Blocks) * stat.Bsize
	}
	harness.Must(t, err)
	if usage.GetTotal() != size {
		t.Errorf("stats say %d bytes, the kernel %d", usage.GetTotal(), size)
	}
	if r.sized(target) && (size <= capacity/2 || size > capacity) {
		t.Errorf("the pod sees %d bytes of a volume of %d", size, capacity)
	}
	return size
}

// sized reports whether the pod sees the volume's size, and not that of a filesystem it shares.
func (r rig) sized(target *harness.Target) bool { return target.Volume.Block || r.has(OwnFilesystem) }

func wantMounts(t *testing.T, node *harness.Server, path string, want int) {
	t.Helper()
	mounts, err := node.Machine.Mounts(path)
	harness.Must(t, err)
	if len(mounts) != want {
		t.Fatalf("%d mounts at or beneath %s, want %d", len(mounts), path, want)
	}
}

func grows(t *testing.T, r rig) {
	d := r.start(t)
	target := r.mount(t, d, "first")
	v := target.Volume
	size := r.wantSize(t, target, v.Capacity)
	grow := func(between func()) {
		t.Helper()
		want := v.Capacity + d.Setup.Size
		onNode, err := v.Expand(t.Context(), want)
		harness.Must(t, err)
		if v.Capacity < want {
			t.Fatalf("grown to %d bytes, want %d", v.Capacity, want)
		}
		between()
		if onNode {
			harness.Must(t, target.Expand(t.Context(), want))
			harness.Must(t, target.Expand(t.Context(), want))
		}
		grown := r.wantSize(t, target, v.Capacity)
		if r.sized(target) && grown < size+d.Setup.Size*3/4 {
			t.Fatalf("the pod saw %d bytes, and sees %d after growth by %d", size, grown, d.Setup.Size)
		}
		size = grown
		target.Want(t, "first")
	}
	if growsMounted(target) {
		grow(func() {})
	}
	target.Unmount(t)
	grow(func() { v.Mount(t, d.Node) })
	if v.Block {
		harness.Must(t, d.Node.Machine.WriteAt(target.Path, size-3, []byte("end")))
	}
}

// growsMounted is false for ext4 on this machine, where root may lack CAP_SYS_RESOURCE. The lab covers that.
func growsMounted(target *harness.Target) bool {
	if target.Volume.Block || target.Node.Machine != machine.Local {
		return true
	}
	mounts, _ := machine.Local.Mounts(target.Path)
	return len(mounts) > 0 && (mounts[0].FSType != "ext4" || mounts[0].Root != "/")
}

func subPathStaysInside(t *testing.T, r rig) {
	d := r.start(t)
	whole := r.mount(t, d, "whole")
	v, node := whole.Volume, d.Node.Machine
	at := func(subPath string, readOnly bool) *harness.Target {
		return v.Target(d.Node, harness.Pod{Name: harness.NewName("sub"), ReadOnly: readOnly, Context: map[string]string{
			"subPath": subPath, "csi.storage.k8s.io/pod.name": "db-0",
		}})
	}

	writer, reader, file := at("pods/${pod.name}", false), at("pods/db-0", true), at("data", true)
	for _, target := range []*harness.Target{writer, reader, file} {
		harness.Must(t, target.Publish(t.Context()))
	}
	writer.Write(t, "part")
	harness.WantData(t, node, filepath.Join(whole.Path, "pods/db-0/data"), 0, harness.Pattern("part", 16))
	reader.Want(t, "part")
	wantReadOnly(t, reader)
	harness.WantData(t, node, file.Path, 0, harness.Pattern("whole", 16))

	outside := filepath.Join(d.Node.Dir, "outside")
	harness.Must(t, node.MkdirAll(outside))
	harness.Must(t, node.Symlink(outside, filepath.Join(whole.Path, "escape")))
	harness.Must(t, node.Symlink("pods", filepath.Join(whole.Path, "alias")))
	for _, subPath := range []string{"escape", "escape/new", "alias/db-0", "../new", "pods/../../new"} {
		target := at(subPath, false)
		harness.WantCode(t, target.Publish(t.Context()), codes.InvalidArgument)
		wantMounts(t, d.Node, target.Path, 0)
	}
	for _, path := range []string{filepath.Join(outside, "new"), filepath.Join(v.MountPoint(d.Node), "../new")} {
		wantGone(t, node, path)
	}
}

func wantGone(t *testing.T, m *machine.Machine, path string) {
	t.Helper()
	if _, err := m.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%s: got error %v, want it not to exist", path, err)
	}
}
