package tree

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/linux/ioctl"
)

// ErrHidesWrites means that a file may be mapped for writing, on a filesystem that would not show such writes.
// Each error that wraps it ends in a cure.
var ErrHidesWrites = errors.New("the filesystem does not show writes through a mapping")

// mappings says how a filesystem is made to show the next write through a shared mapping in the file's change time.
//
// A filesystem sets that time in the page fault that makes a clean page writable, and writeback cleans it again.
type mappings int

const (
	// syncAll has no cheaper way to write a file back than to sync the filesystem.
	syncAll mappings = iota
	// syncEach goes file by file, since a sync of the filesystem would wait for all that other volumes have written.
	syncEach
	// neverShown is a filesystem in memory, which has neither step. None of its files may be open for writing.
	neverShown
	// untimed is a filesystem that is not known to set the change time at each write, such as SMB, FUSE or 9p.
	// Every pass reads all of its files.
	untimed
	// unwatched is for a copy that does not look for later writes.
	unwatched
)

const zfsMagic = 0x2fc12fc1

// knownFilesystems is by the type that statfs gives.
var knownFilesystems = map[int64]mappings{
	unix.TMPFS_MAGIC: neverShown, unix.RAMFS_MAGIC: neverShown,
	unix.EXT4_SUPER_MAGIC: syncEach, unix.XFS_SUPER_MAGIC: syncEach, unix.BTRFS_SUPER_MAGIC: syncEach,
	unix.OVERLAYFS_SUPER_MAGIC: syncEach,
	unix.NFS_SUPER_MAGIC:       syncAll, unix.F2FS_SUPER_MAGIC: syncAll, zfsMagic: syncAll,
}

// prepareMappings comes before the calls of expose.
func (d Dir) prepareMappings() (mappings, error) {
	var fs unix.Statfs_t
	if err := unix.Fstatfs(d.Fd(), &fs); err != nil {
		return 0, err
	}
	m, known := knownFilesystems[fs.Type]
	if !known {
		m = untimed
	} else if m != syncAll {
		return m, nil
	}
	return m, os.NewSyscallError("syncfs", unix.Syncfs(d.Fd()))
}

// expose makes the next write through a mapping move the file's change time, or returns ErrHidesWrites.
func (m mappings) expose(fd int) error {
	switch m {
	case syncEach:
		return writeBack(fd)
	case neverShown:
		return checkNoWriter(fd)
	}
	return nil
}

// ExposeMappedWrites makes the next write through any shared mapping in the tree move its file's change time.
func (d Dir) ExposeMappedWrites(ctx context.Context, name string) error {
	m, err := d.prepareMappings()
	if err != nil || m == syncAll || m == untimed {
		return err
	}
	return d.walk(ctx, name, visitor{concurrent: true, enter: func(parent Dir, name string) (bool, error) {
		pinned, stat, err := parent.Pin(name)
		if err != nil {
			return false, IgnoreMissing(err)
		}
		defer pinned.Close()
		if !stat.HasData() {
			return stat.IsDir(), nil
		}
		file, err := OpenPinned(pinned)
		if err != nil {
			return false, err
		}
		defer file.Close()
		return false, failed("copy", name, m.expose(int(file.Fd())))
	}})
}

// writeBack cleans a file's pages by asking for its block map. Unlike sync_file_range, that reaches through an overlay.
// Unlike fdatasync, it flushes no disk cache, and leaves a write error for the pod's own next sync to report.
func writeBack(fd int) error {
	const ioctlFiemap, syncFirst = 0xc020660b, 0x1 // FS_IOC_FIEMAP and FIEMAP_FLAG_SYNC
	request := struct {
		start, length  int64
		flags, _, _, _ uint32
	}{length: 1, flags: syncFirst}
	err := ioctl.Call(fd, ioctlFiemap, &request)
	if errors.Is(err, unix.ENOTSUP) { // an overlay on memory, where a lease would not show a mapping either
		return fmt.Errorf("%w; keep the store on a disk", ErrHidesWrites)
	}
	return err
}

// checkNoWriter asks for a read lease, which the kernel refuses while the file is open or mapped for writing.
func checkNoWriter(fd int) error {
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK); err != nil {
		return fmt.Errorf("the file is open for writing, and %w; stop its writer", ErrHidesWrites)
	}
	// Closing would not end the lease while a child that is being started holds a copy of the descriptor.
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK)
	return nil
}
