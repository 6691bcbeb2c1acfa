package machine

import (
	"errors"
	"os"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"
)

var (
	callMounts    = define[mounts]()
	callMountRefs = define[mountRefs]()
	callMount     = define[mount]()
	callUnmount   = define[unmount]()
	callThaw      = define[thaw]()
)

// Mounts lists the mounts at or beneath a path, oldest first.
func (m *Machine) Mounts(path string) ([]*mountinfo.Info, error) { return callMounts(m, mounts(path)) }

type mounts string

func (path mounts) run() ([]*mountinfo.Info, error) {
	return mountinfo.GetMounts(mountinfo.PrefixFilter(string(path)))
}

// MountRefs lists the other mounts of what is at a path, as kubelet does before it unstages.
func (m *Machine) MountRefs(path string) ([]string, error) { return callMountRefs(m, mountRefs(path)) }

type mountRefs string

func (path mountRefs) run() ([]string, error) {
	return mountutils.NewWithoutSystemd("").GetMountRefs(string(path))
}

// Mount is the mount system call.
func (m *Machine) Mount(source, target, fsType string, flags uintptr, data string) error {
	_, err := callMount(m, mount{source, target, fsType, data, flags})
	return err
}

type mount struct {
	Source, Target, Type, Data string
	Flags                      uintptr
}

func (m mount) run() (done, error) {
	return true, os.NewSyscallError("mount "+m.Target, unix.Mount(m.Source, m.Target, m.Type, m.Flags, m.Data))
}

// Unmount removes every mount at or beneath a path, busy or not.
func (m *Machine) Unmount(path string) error {
	_, err := callUnmount(m, unmount(path))
	return err
}

type unmount string

func (path unmount) run() (done, error) {
	found, err := mounts(path).run()
	if err != nil {
		return false, err
	}
	for _, info := range slices.Backward(found) {
		// Propagation may have taken it already; the list below has the last word.
		err = errors.Join(err, os.NewSyscallError("umount "+info.Mountpoint, unix.Unmount(info.Mountpoint, unix.MNT_DETACH)))
	}
	if left, _ := mounts(path).run(); len(left) == 0 {
		return true, nil
	}
	return false, err
}

// Thaw thaws the ext4 and xfs filesystems mounted at or beneath a path, and lists those that were frozen.
func (m *Machine) Thaw(path string) ([]string, error) { return callThaw(m, thaw(path)) }

type thaw string

func (path thaw) run() (frozen []string, _ error) {
	const fithaw = 0xC0045878
	found, err := mounts(path).run()
	for _, info := range found {
		// A bind mount of part of a filesystem may lead to the machine's own.
		if info.Root != "/" || info.FSType != "ext4" && info.FSType != "xfs" {
			continue
		}
		// One that is not frozen answers EINVAL.
		if with(info.Mountpoint, os.O_RDONLY, func(f *os.File) error { return unix.IoctlSetInt(int(f.Fd()), fithaw, 0) }) == nil {
			frozen = append(frozen, info.Mountpoint)
		}
	}
	return frozen, err
}
