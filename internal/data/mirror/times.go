package mirror

import (
	"time"

	"golang.org/x/sys/unix"
)

// stableBefore returns the time before which a file must have last changed, for its change time to show the next write.
//
// That is the zero time, so that every pass compares every file, unless the filesystem is known to set the change time
// at each write. tmpfs does not for a write through a mapping. SMB, FUSE and 9p may report the modification time, which
// any program can set back, and may report it late.
func (v volume) stableBefore() time.Time {
	var fs unix.Statfs_t
	if unix.Fstatfs(int(v.Fd()), &fs) == nil {
		switch fs.Type {
		case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.NFS_SUPER_MAGIC:
			return time.Now().Add(-timeResolution)
		}
	}
	return time.Time{}
}
