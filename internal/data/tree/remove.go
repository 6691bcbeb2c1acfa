package tree

import (
	"context"
	"errors"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// RemoveAll removes name and everything in it, if it exists, whatever their modes and flags.
// It stops with an error at a mount.
func (d Dir) RemoveAll(ctx context.Context, name string) error {
	remove := func(parent Dir, name string, flags int) error {
		err := parent.unlink(name, flags)
		if errors.Is(err, os.ErrPermission) {
			if parent != d { // d itself is not being removed
				parent.Unprotect(path.Dir(name))
			}
			parent.Unprotect(name)
			err = parent.unlink(name, flags)
		}
		return IgnoreMissing(err)
	}
	return d.walk(ctx, name, visitor{
		concurrent: true,
		enter: func(parent Dir, name string) (bool, error) {
			if err := remove(parent, name, 0); !errors.Is(err, unix.EISDIR) {
				return false, err
			}
			if stat, err := parent.Lstat(name); err == nil && stat.Mode&unix.S_IRWXU != unix.S_IRWXU {
				parent.Unprotect(name)
			}
			return true, nil
		},
		leave: func(parent Dir, name string) error { return remove(parent, name, unix.AT_REMOVEDIR) },
	})
}

// protections are FS_IMMUTABLE_FL and FS_APPEND_FL.
const protections = 0x10 | 0x20

// Unprotect lifts what keeps name from being moved, emptied or removed: chattr's i and a, and a directory's mode,
// which also binds root on an export with root_squash. The caller's next call reports what could not be lifted.
func (d Dir) Unprotect(name string) {
	pinned, stat, err := d.Pin(name)
	if err != nil {
		return
	}
	defer pinned.Close()
	if !stat.IsDir() && !stat.HasData() {
		return
	}
	if file, err := os.Open(pathOf(pinned)); err == nil {
		if flags, _ := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS); flags&protections != 0 {
			_ = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags&^protections))
		}
		file.Close()
	}
	if stat.IsDir() && stat.Mode&unix.S_IRWXU != unix.S_IRWXU {
		_ = unix.Chmod(pathOf(pinned), stat.Mode&^unix.S_IFMT|unix.S_IRWXU)
	}
}

func isDir(stat *unix.Stat_t) bool { return stat.Mode&unix.S_IFMT == unix.S_IFDIR }
