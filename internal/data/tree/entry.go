package tree

import (
	"bytes"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// Entry is a file of any type, without its data. Backups store its JSON, in which names are bytes and not text.
type Entry struct {
	Name []byte `json:"name,omitempty"`
	// Mode includes the file type.
	Mode     uint32 `json:"mode"`
	UID      uint32 `json:"uid,omitempty"`
	GID      uint32 `json:"gid,omitempty"`
	Accessed Time   `json:"atime"`
	Modified Time   `json:"mtime"`
	// Size is set for a regular file, Target for a symlink, and Device for a device node.
	Size   int64   `json:"size,omitempty"`
	Target []byte  `json:"target,omitempty"`
	Device uint64  `json:"device,omitempty"`
	Xattrs []Xattr `json:"xattrs,omitempty"`
	// Link numbers the files that have hard links. Again marks each name after the first, which comes with no data.
	Link  int  `json:"link,omitempty"`
	Again bool `json:"again,omitempty"`
}

// Type returns the S_IFMT bits.
func (e Entry) Type() uint32 { return e.Mode & unix.S_IFMT }

// IsDir reports whether the entry is a directory.
func (e Entry) IsDir() bool { return e.Type() == unix.S_IFDIR }

// HasData reports whether the entry is a regular file, and not a further hard link to one.
func (e Entry) HasData() bool { return e.Type() == unix.S_IFREG && !e.Again }

// Time is seconds and nanoseconds.
type Time [2]int64

// A Receiver is given a tree from its root down. Between an Enter and its Leave come a directory's entries,
// or the parts of a file that are not zeros, in order.
type Receiver interface {
	Enter(Entry) error
	io.WriterAt
	Leave() error
}

// Stat is what stat(2) says of a file. Its Entry has no Target and no Xattrs until ReadExtras.
type Stat struct {
	Entry
	Inode   Inode
	Changed Time
	// Allocated is the space that the file takes, in bytes.
	Allocated int64
	// Linked means that the file has hard links.
	Linked bool
}

// Inode identifies a file on one machine.
type Inode struct{ Device, Number uint64 }

// Stat describes name itself. On a network filesystem it asks the server, and not the cache.
func (d Dir) Stat(name string) (Stat, error) { return d.stat(name, unix.AT_STATX_FORCE_SYNC) }

// peek is Stat from the cache.
func (d Dir) peek(name string) (Stat, error) { return d.stat(name, 0) }

func (d Dir) stat(name string, flags int) (stat Stat, err error) {
	err = d.at("stat", name, func(parent int, base string) error {
		stat, err = statx(parent, base, flags)
		return err
	})
	return stat, err
}

// StatOf is Stat for an open file.
func StatOf(file *os.File) (Stat, error) {
	stat, err := statx(int(file.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC)
	return stat, failed("stat", file.Name(), err)
}

// Pin opens a file of any type before describing it, so that it cannot turn into a device or a symlink in between.
func (d Dir) Pin(name string) (*os.File, Stat, error) {
	file, err := d.Open(name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return nil, Stat{}, err
	}
	stat, err := statx(int(file.Fd()), "", unix.AT_EMPTY_PATH)
	if err != nil {
		file.Close()
		return nil, Stat{}, failed("stat", name, err)
	}
	return file, stat, nil
}

// OpenPinned opens a regular file from Pin for reading.
func OpenPinned(pinned *os.File) (*os.File, error) {
	fd, err := unix.Open(pathOf(pinned), unix.O_RDONLY|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	return os.NewFile(uintptr(fd), pinned.Name()), failed("read", pinned.Name(), err)
}

func statx(dir int, name string, flags int) (Stat, error) {
	var s unix.Statx_t
	err := unix.Statx(dir, name, flags|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, unix.STATX_BASIC_STATS, &s)
	timeOf := func(t unix.StatxTimestamp) Time { return Time{t.Sec, int64(t.Nsec)} }
	e := Entry{
		Name: []byte(name), Mode: uint32(s.Mode), UID: s.Uid, GID: s.Gid,
		Device: unix.Mkdev(s.Rdev_major, s.Rdev_minor), Accessed: timeOf(s.Atime), Modified: timeOf(s.Mtime),
	}
	if e.HasData() {
		e.Size = int64(s.Size)
	}
	return Stat{
		Entry: e, Inode: Inode{unix.Mkdev(s.Dev_major, s.Dev_minor), s.Ino}, Changed: timeOf(s.Ctime),
		Allocated: int64(s.Blocks) * 512, Linked: s.Nlink > 1 && !e.IsDir(),
	}, err
}

// ReadExtras fills in Target and Xattrs from the entry's open file.
func (e *Entry) ReadExtras(file *os.File) (err error) {
	buffer := buffers.Get().(*[XattrMax]byte)
	defer buffers.Put(buffer)
	if e.Type() == unix.S_IFLNK {
		n, err := unix.Readlinkat(int(file.Fd()), "", buffer[:])
		if err != nil {
			return failed("readlink", file.Name(), err)
		}
		e.Target = bytes.Clone(buffer[:n])
	}
	e.Xattrs, err = readXattrs(file, buffer[:])
	return err
}

var buffers = sync.Pool{New: func() any { return new([XattrMax]byte) }}

// Make creates a directory, a symlink or a special file. Policy.Apply gives it the rest of the entry.
func (d Dir) Make(name string, e Entry) error {
	return e.Blame(d.at("make", name, func(parent int, base string) error {
		switch e.Type() {
		case unix.S_IFDIR:
			return unix.Mkdirat(parent, base, unix.S_IRWXU)
		case unix.S_IFLNK:
			return unix.Symlinkat(string(e.Target), parent, base)
		}
		return unix.Mknodat(parent, base, e.Mode, int(e.Device))
	}))
}

// Link gives the file first a hard link in the directory dir.
func (d Dir) Link(first string, dir Dir, name string) error {
	return Entry{Again: true}.Blame(d.at("link", first, func(firstParent int, firstBase string) error {
		return dir.at("as", name, func(parent int, base string) error {
			return unix.Linkat(firstParent, firstBase, parent, base, 0)
		})
	}))
}
