package mounter

import (
	"errors"

	"golang.org/x/sys/unix"
)

// CanMount reports whether this process has the privilege to mount.
func CanMount() bool { return capable(unix.CAP_SYS_ADMIN) }

// CanGrowMountedExt4 reports whether this process may grow an ext4 while it is in use.
func CanGrowMountedExt4() bool { return capable(unix.CAP_SYS_RESOURCE) }

// KernelIsRecent reports whether the kernel has mount_setattr, the newest call that Bind needs.
func KernelIsRecent() bool {
	return !errors.Is(unix.MountSetattr(-1, "", unix.AT_EMPTY_PATH, &unix.MountAttr{}), unix.ENOSYS)
}

func capable(capability uint) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<capability) != 0
}
