package tree

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// xattrMax is the kernel's limit on a list of extended attributes, and on one value.
const xattrMax = 64 << 10

// CopyOptions say how a copy may take its space.
type CopyOptions struct {
	// Reflink lets files share their blocks with their sources, where the filesystem can.
	Reflink bool
	// BeforeWrite, if set, is told of the bytes that are about to be written, and may stop the copy.
	BeforeWrite func(bytes int64) error
}

// Copy copies the file or tree from to the name to, keeping owners, modes, times, links, extended attributes and holes.
// The target may be an empty directory, and must be out of others' reach. Nothing is synced.
// Entries that vanish meanwhile are left out, but from itself must last.
func (d Dir) Copy(ctx context.Context, from, to string, options CopyOptions) (Seal, error) {
	c := copier{
		CopyOptions: options, top: d, to: to, target: trailFrom(d),
		linked: map[inode]copied{}, xattr: make([]byte, xattrMax),
	}
	defer c.target.close()
	enter := func(parent Dir, name string) (bool, error) { return c.enter(ctx, parent, name) }
	if err := d.walk(ctx, from, visitor{enter: enter, leave: c.leave}); err != nil {
		return Seal{}, err
	}
	_, err := d.Lstat(from)
	return c.seal, err
}

type copier struct {
	CopyOptions
	top Dir
	to  string
	// target follows the walk in the copy, and place names where it is. That is nil outside the root.
	target *trail
	place  *place
	// linked holds the first copy of each file that has several names.
	linked map[inode]copied
	xattr  []byte
	seal   Seal
}

// place is a path in the copy, which may be longer than the kernel takes at once.
type place struct {
	parent *place
	name   string
	// hash is of the path from the root.
	hash uint64
}

type copied struct {
	*place
	facts
}

func (c *copier) placeOf(name string) *place {
	if c.place == nil {
		return &place{name: c.to}
	}
	return &place{c.place, name, mix(c.place.hash, name)}
}

func (c *copier) enter(ctx context.Context, parent Dir, name string) (descend bool, err error) {
	entry, stat, err := parent.pin(name)
	if err != nil {
		return false, IgnoreMissing(err)
	}
	defer entry.Close()
	to, id := c.placeOf(name), inode{stat.Dev, stat.Ino}
	if first, ok := c.linked[id]; ok && stat.Nlink > 1 {
		c.seal.add(to.hash, first.facts)
		return false, c.link(first.place, to.name)
	}
	made := factsOf(stat)
	if err := c.copyContents(ctx, entry, stat, to.name, &made); err != nil {
		return false, err
	}
	c.seal.add(to.hash, made)
	if c.place == nil {
		c.disinherit()
	}
	if isDir(stat) {
		c.place = to
		return true, c.target.down(to.name)
	}
	if stat.Nlink > 1 {
		c.linked[id] = copied{to, made}
	}
	return false, c.finish(entry, stat, to.name)
}

// leave gives a directory its attributes last, so that its entries inherit nothing and do not change its times.
func (c *copier) leave(parent Dir, name string) error {
	to := c.place
	c.place = to.parent
	if err := c.target.up(); err != nil {
		return err
	}
	entry, stat, err := parent.pin(name)
	if err != nil {
		return IgnoreMissing(err)
	}
	defer entry.Close()
	if !isDir(stat) {
		return nil
	}
	return c.finish(entry, stat, to.name)
}

// pin opens an entry before it is looked at, so that it cannot turn into a device or a symlink.
func (d Dir) pin(name string) (*os.File, *unix.Stat_t, error) {
	entry, err := d.Open(name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return nil, nil, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(entry.Fd()), &stat); err != nil {
		return nil, nil, errors.Join(failed("stat", name, err), entry.Close())
	}
	return entry, &stat, nil
}

// disinherit takes from the copy's root the ACLs of its parent, which would let in users whom the source does not.
func (c *copier) disinherit() {
	for _, acl := range []string{"system.posix_acl_default", "system.posix_acl_access"} {
		_ = unix.Lremovexattr(procPath(c.top.Fd())+"/"+c.to, acl) // most have none
	}
}

func (c *copier) link(first *place, name string) error {
	var names []string
	for p := first.parent; p != nil; p = p.parent {
		names = append(names, p.name)
	}
	slices.Reverse(names)
	way := trailFrom(c.top)
	defer way.close()
	for part := range slices.Chunk(names, unix.PathMax/(unix.NAME_MAX+1)-2) {
		if err := way.down(strings.Join(part, "/")); err != nil {
			return err
		}
	}
	return failed("link", name, unix.Linkat(way.here().Fd(), first.name, c.target.here().Fd(), name, 0))
}

func (c *copier) copyContents(ctx context.Context, entry *os.File, stat *unix.Stat_t, to string, made *facts) error {
	dir := c.target.here()
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return dir.mkdir(to, ownerMayAll)
	case unix.S_IFREG:
		return c.copyFile(ctx, entry, to, made)
	case unix.S_IFLNK:
		target := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(int(entry.Fd()), "", target)
		if err != nil {
			return failed("readlink", entry.Name(), err)
		}
		made.size, made.checksum = int64(n), crc32.Checksum(target[:n], castagnoli)
		return dir.at("symlink", to, func(parent int, base string) error {
			return unix.Symlinkat(string(target[:n]), parent, base)
		})
	default:
		return dir.at("mknod", to, func(parent int, base string) error {
			return unix.Mknodat(parent, base, stat.Mode, int(stat.Rdev))
		})
	}
}

func (c *copier) copyFile(ctx context.Context, entry *os.File, to string, made *facts) error {
	source, err := os.OpenFile(procPath(int(entry.Fd())), os.O_RDONLY|unix.O_NOATIME, 0)
	if err != nil {
		return fmt.Errorf("read %s: %w", entry.Name(), err)
	}
	defer source.Close()
	target, err := c.target.here().Open(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	if c.Reflink && reflink(source, target) == nil {
		made.unread = true
		made.size, err = target.Seek(0, io.SeekEnd)
		return errors.Join(err, target.Close())
	}
	// Blocks of zeros are left out as well as holes, since NFS before 4.2 shows no holes.
	err = Diff(ctx, nil, source, 0, made.size, func(offset int64, data []byte) error {
		if c.BeforeWrite != nil {
			if err := c.BeforeWrite(int64(len(data))); err != nil {
				return err
			}
		}
		made.read(offset, data)
		_, err := target.WriteAt(data, offset)
		return err
	})
	if err == nil {
		err = target.Truncate(made.size)
	}
	return errors.Join(err, target.Close())
}

func (c *copier) finish(entry *os.File, stat *unix.Stat_t, to string) error {
	return c.target.here().at("set the attributes of", to, func(parent int, base string) error {
		return c.copyAttributes(procPath(int(entry.Fd())), stat, procPath(parent)+"/"+base)
	})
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
func (d Dir) Reflink(from, to string) (Seal, error) {
	source, err := d.Open(from, os.O_RDONLY)
	if err != nil {
		return Seal{}, err
	}
	defer source.Close()
	target, err := d.Open(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return Seal{}, err
	}
	if err := errors.Join(reflink(source, target), target.Close()); err != nil {
		return Seal{}, errors.Join(err, d.unlink(to, 0))
	}
	return d.SealOfFile(to)
}

// CanReflink reports whether files in the directory name can share blocks.
func (d Dir) CanReflink(name string) bool {
	var files [2]*os.File
	for i := range files {
		file, err := d.Open(name, os.O_RDWR|unix.O_TMPFILE)
		if err != nil {
			return false
		}
		defer file.Close()
		files[i] = file
	}
	return reflink(files[0], files[1]) == nil
}

func reflink(source, target *os.File) error {
	return unix.IoctlFileClone(int(target.Fd()), int(source.Fd()))
}
