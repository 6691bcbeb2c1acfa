package tree

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// xattrMax is the kernel's limit on a list of extended attributes, and on one value.
const xattrMax = 64 << 10

// Copy copies the file or tree from to the name to, keeping owners, modes, times, links, extended attributes and holes.
// The target may be an empty directory, and must be out of others' reach. Nothing is synced.
// Entries that vanish meanwhile are left out, but from itself must last.
func (d Dir) Copy(ctx context.Context, from, to string) error {
	c := copier{top: d, linked: map[inode]string{}, xattr: make([]byte, xattrMax)}
	if err := c.copy(ctx, d, from, to); err != nil {
		return err
	}
	_, err := d.Lstat(from)
	return err
}

type inode struct{ device, number uint64 }

type copier struct {
	top Dir
	// linked holds the first copy of each file that has several names.
	linked map[inode]string
	xattr  []byte
}

func (c *copier) copy(ctx context.Context, dir Dir, name, to string) error {
	// The entry is pinned before it is looked at, so that it cannot turn into a device or a symlink.
	entry, err := dir.Open(name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return IgnoreMissing(err)
	}
	defer entry.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(entry.Fd()), &stat); err != nil {
		return failed("stat", name, err)
	}
	if stat.Nlink > 1 && stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		id := inode{stat.Dev, stat.Ino}
		if first, ok := c.linked[id]; ok {
			return failed("link", to, unix.Linkat(c.top.Fd(), first, c.top.Fd(), to, 0))
		}
		c.linked[id] = to
	}
	if err := c.copyContents(ctx, entry, &stat, to); err != nil {
		return err
	}
	return c.top.at("set the attributes of", to, func(parent int, base string) error {
		return c.copyAttributes(procPath(int(entry.Fd())), &stat, procPath(parent)+"/"+base)
	})
}

func (c *copier) copyContents(ctx context.Context, entry *os.File, stat *unix.Stat_t, to string) error {
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		err := c.top.at("mkdir", to, func(parent int, base string) error { return unix.Mkdirat(parent, base, 0o700) })
		if err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
		return Dir{entry}.each(ctx, ".", func(dir Dir, child string) error { return c.copy(ctx, dir, child, path.Join(to, child)) })
	case unix.S_IFREG:
		return c.copyFile(ctx, entry, stat.Size, to)
	case unix.S_IFLNK:
		target := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(int(entry.Fd()), "", target)
		if err != nil {
			return failed("readlink", entry.Name(), err)
		}
		return c.top.at("symlink", to, func(parent int, base string) error { return unix.Symlinkat(string(target[:n]), parent, base) })
	default:
		return c.top.at("mknod", to, func(parent int, base string) error { return unix.Mknodat(parent, base, stat.Mode, int(stat.Rdev)) })
	}
}

func (c *copier) copyFile(ctx context.Context, entry *os.File, size int64, to string) error {
	source, err := os.OpenFile(procPath(int(entry.Fd())), os.O_RDONLY|unix.O_NOATIME, 0)
	if err != nil {
		return fmt.Errorf("read %s: %w", entry.Name(), err)
	}
	defer source.Close()
	target, err := c.top.Open(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	if err = reflink(source, target); err != nil {
		err = copySparse(ctx, source, target, size)
	}
	return errors.Join(err, target.Close())
}

// copyAttributes sets the owner first, since that clears capabilities and the set-id bits.
func (c *copier) copyAttributes(from string, stat *unix.Stat_t, to string) error {
	if err := unix.Lchown(to, int(stat.Uid), int(stat.Gid)); err != nil {
		return err
	}
	if err := c.copyXattrs(from, to); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFLNK {
		if err := unix.Chmod(to, stat.Mode&^unix.S_IFMT); err != nil {
			return err
		}
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, to, []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
}

func (c *copier) copyXattrs(from, to string) error {
	n, err := unix.Listxattr(from, c.xattr)
	if errors.Is(err, unix.ENOTSUP) {
		return nil
	} else if err != nil {
		return err
	}
	for name := range strings.FieldsFuncSeq(string(c.xattr[:n]), func(r rune) bool { return r == 0 }) {
		n, err := unix.Getxattr(from, name, c.xattr)
		if err == nil {
			err = unix.Lsetxattr(to, name, c.xattr[:n], 0)
		}
		// Some are listed though they have no value, or come from a mount option and cannot be set.
		if err != nil && !errors.Is(err, unix.ENODATA) && !errors.Is(err, unix.ENOTSUP) {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// Reflink makes the file to share the blocks that the file from has at one instant, if the filesystem can.
func (d Dir) Reflink(from, to string) error {
	source, err := d.Open(from, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := d.Open(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	if err := errors.Join(reflink(source, target), target.Close()); err != nil {
		return errors.Join(err, d.unlink(to, 0))
	}
	return nil
}

func reflink(source, target *os.File) error {
	return unix.IoctlFileClone(int(target.Fd()), int(source.Fd()))
}

var stampSeed = maphash.MakeSeed()

// Stamp returns a number that changes when anything in the file or tree name does,
// unless both changes fall within one tick of the filesystem's clock.
func (d Dir) Stamp(ctx context.Context, name string) (uint64, error) {
	stat, err := d.Lstat(name)
	if err != nil {
		return 0, IgnoreMissing(err)
	}
	stamp := maphash.Comparable(stampSeed, [...]int64{int64(stat.Ino), stat.Size, stat.Ctim.Nano()})
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return stamp, nil
	}
	err = d.each(ctx, name, func(dir Dir, child string) error {
		part, err := dir.Stamp(ctx, child)
		stamp += part
		return err
	})
	return stamp, err
}
