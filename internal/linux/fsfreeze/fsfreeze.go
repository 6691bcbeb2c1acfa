// Package fsfreeze freezes and thaws filesystems, and the cgroups of pods.
//
// The kernel never ends a freeze, not even when the process that began it dies. So the driver leaves a mark in its
// state directory for each freeze, from which hawser-watchdog or the next driver can end it.
// The watchdog runs on every node, so this package links as little as it can.
package fsfreeze

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/linux/mountroot"
)

const (
	ioctlFreeze = 0xc0045877 // FIFREEZE
	ioctlThaw   = 0xc0045878 // FITHAW
)

// Sync writes out the filesystem mounted at path, so that a freeze has little left to do.
func Sync(path string) error { return mountroot.Do("sync", path, unix.Syncfs) }

// Freeze blocks every writer of the filesystem mounted at path, and leaves no mark.
// It returns false if someone else, such as a backup hook, has frozen the filesystem already.
func Freeze(path string) (bool, error) { return setFrozen("freeze", path, ioctlFreeze, unix.EBUSY) }

// Thaw undoes Freeze. It returns false if the filesystem was not frozen.
func Thaw(path string) (bool, error) { return setFrozen("thaw", path, ioctlThaw, unix.EINVAL) }

func setFrozen(op, path string, request uint, already unix.Errno) (changed bool, err error) {
	err = mountroot.Do(op, path, func(fd int) error { return unix.IoctlSetInt(fd, request, 0) })
	if errors.Is(err, already) {
		return false, nil
	}
	return err == nil, err
}
