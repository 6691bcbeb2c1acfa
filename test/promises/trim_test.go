package promises

import (
	"fmt"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
)

func startTrimming(t *testing.T) (r rig, store string) {
	store = filepath.Join(harness.Dir(t), "disk")
	config := "stores: {disk: {backend: local, path: " + store + ", trimEvery: 1s}}"
	return startWith(t, harness.Setup{Config: config}), store
}

func TestSpaceOfDeletedFilesComesBack(t *testing.T) {
	r, store := startTrimming(t)
	for _, fsType := range []string{"ext4", "xfs"} {
		pod := r.Volume(t, harness.Claim{FsType: fsType, Size: 3 * harness.GiB}).Mount(t, r.Node)
		taken := func() int {
			mebibytes, err := strconv.Atoi(r.shell(`du -m "$1" | cut -f1`, filepath.Join(store, handleOf(pod.Volume.ID))))
			harness.Must(t, err)
			return mebibytes
		}
		pod.Write(t, "kept")
		// Folders spread the files over the filesystem, and so over the steps of a trim.
		r.shell(`cd "$1"; for i in 1 2 3 4 5 6 7 8; do mkdir d$i; head -c 6M /dev/urandom >d$i/f; done; sync -f .`, pod.Path)
		full := taken()
		r.shell(`cd "$1"; rm -r d?; sync -f .`, pod.Path)
		harness.Eventually(t, func() error {
			if now := taken(); now > full-46 {
				return fmt.Errorf("the %s image takes %d MiB, and took %d with 48 MiB of files", fsType, now, full)
			}
			return nil
		})
		pod.Unmount(t)
		pod.Volume.Mount(t, r.Node).Want(t, "kept")
	}
}

// A trim of a large volume takes many steps, so calls meet it. None may be refused or find the mount busy.
func TestATrimNeverFailsACall(t *testing.T) {
	r, _ := startTrimming(t)
	v := r.Volume(t, harness.Claim{FsType: "xfs", Size: 3 * harness.GiB})
	pod := v.Mount(t, r.Node)
	pod.Write(t, "kept")
	defer r.trace("-e", "trace=ioctl", "-e", "inject=ioctl:delay_enter=700ms", "-P", v.MountPoint(r.Node))()
	awaitTrim := func() {
		r.shell(`seen=$(grep -c FITRIM "$1" || true)
			timeout 100 sh -c 'until [ "$(grep -c FITRIM "$0")" -gt "$1" ]; do sleep 0.02; done' "$1" "$seen"`,
			r.path("trace"))
	}
	awaitTrim()
	_, err := v.Snapshot(r.once, "")
	harness.Must(t, err)
	awaitTrim()
	harness.Must(t, pod.Unpublish(r.once))
	awaitTrim()
	harness.Must(t, v.Unstage(r.once, r.Node))
}
