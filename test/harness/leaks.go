package harness

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

// dirs maps each test to its directory.
var dirs sync.Map

// Dir returns the test's own directory, the same one at every call. The test fails if it ends
// with a mount beneath it, or with a loop device backed by a file beneath it.
func Dir(t testing.TB) string {
	t.Helper()
	NeedRoot(t)
	if dir, ok := dirs.Load(t); ok {
		return fmt.Sprint(dir)
	}
	dir, err := os.MkdirTemp(scratch, "t")
	Must(t, err)
	dirs.Store(t, dir)
	t.Cleanup(func() {
		dirs.Delete(t)
		clearDir(t, machine.Local, dir)
	})
	return dir
}

// clearDir reports what is still mounted or attached beneath dir, and removes it all.
func clearDir(t testing.TB, m *machine.Machine, dir string) {
	t.Helper()
	wantNone(t, "left on the node", func() ([]string, error) { return held(m, dir) })
	Must(t, release(m, dir))
	Must(t, m.RemoveAll(dir))
}

// held lists the mounts and loop devices that belong to dir.
func held(m *machine.Machine, dir string) ([]string, error) {
	var found []string
	mounts, mountsErr := m.Mounts(dir)
	for _, mount := range mounts {
		found = append(found, fmt.Sprintf("mount of %s at %s", mount.Source, mount.Mountpoint))
	}
	loops, loopsErr := m.Loops(dir)
	for _, loop := range loops {
		found = append(found, fmt.Sprintf("%s on %s", loop.Device, loop.Backing))
	}
	return found, errors.Join(mountsErr, loopsErr)
}

// release thaws, detaches and unmounts whatever belongs to dir. Loop devices go before mounts,
// while the paths of their files still show whose they are.
func release(m *machine.Machine, dir string) error {
	_, thawErr := m.Thaw(dir)
	loops, err := m.Loops(dir)
	for _, loop := range slices.Backward(loops) {
		err = errors.Join(err, m.Detach(loop))
	}
	return errors.Join(thawErr, err, m.Unmount(dir))
}

// devices lists a guest's volume devices and iSCSI sessions. A guest serves one test at a time,
// so whatever appears during a test is that test's.
func devices(m *machine.Machine) ([]string, error) {
	found, err := m.Glob("/sys/class/iscsi_session/*")
	disks, disksErr := m.Glob("/sys/block/*")
	for _, disk := range disks {
		switch name := strings.TrimPrefix(disk, "/sys/block/"); {
		case strings.HasPrefix(name, "sd"), strings.HasPrefix(name, "rbd"):
			found = append(found, name)
		case strings.HasPrefix(name, "loop"):
			if backing, _ := m.ReadFile(disk + "/loop/backing_file"); strings.HasPrefix(string(backing), "/dev/") {
				found = append(found, name+" on "+strings.TrimSpace(string(backing)))
			}
		case strings.HasPrefix(name, "dm-"):
			if uuid, _ := m.ReadFile(disk + "/dm/uuid"); len(uuid) > 0 && !strings.HasPrefix(string(uuid), "LVM-") {
				found = append(found, strings.TrimSpace(string(uuid)))
			}
		}
	}
	return found, errors.Join(err, disksErr)
}

// watchGuest gives the test its directory in a guest, and fails it if it leaves anything there.
func watchGuest(t testing.TB, m *machine.Machine, dir string) {
	t.Helper()
	before, err := devices(m)
	Must(t, err)
	t.Cleanup(func() {
		clearDir(t, m, dir)
		wantNone(t, "left on the node", func() ([]string, error) {
			now, err := devices(m)
			return slices.DeleteFunc(now, func(device string) bool { return slices.Contains(before, device) }), err
		})
	})
}

// wantNone fails the test unless the list empties. The kernel and udev release devices a little late.
func wantNone(t testing.TB, what string, list func() ([]string, error)) {
	t.Helper()
	limit := 20 * time.Second
	if t.Failed() {
		limit = time.Second
	}
	if err := poll(limit, func() error {
		found, err := list()
		if len(found) > 0 {
			return errors.New("\n\t" + strings.Join(found, "\n\t"))
		}
		return err
	}); err != nil {
		t.Errorf("%s: %v", what, err)
	}
}
