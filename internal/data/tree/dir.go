// Package tree reads, copies and removes directory trees whose contents cannot be trusted.
// Every name is resolved beneath an open directory, through no symlink and across no mount.
//
// Entry is the one model of a file. Dir.Send reads a tree into a Receiver, a Builder makes a tree from that,
// and Policy says what a copy must keep. Each works on many files at once, through a pipeline.
package tree

import (
	"errors"
	"io"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/statefile"
)

// Dir is an open directory. Its methods take relative, slash-separated names.
type Dir struct{ file *os.File }

// OpenDir opens a directory that an operator named, so the path itself may hold symlinks.
func OpenDir(dir string) (Dir, error) {
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	return Dir{file}, err
}

// File returns the open directory.
func (d Dir) File() *os.File { return d.file }

// Close releases the directory.
func (d Dir) Close() error { return d.file.Close() }

// Fd returns the directory's descriptor.
func (d Dir) Fd() int { return int(d.file.Fd()) }

// Open opens name with the flags of open(2). A file that it creates is private.
// A name that is longer than the kernel takes is opened in parts.
func (d Dir) Open(name string, flags int) (*os.File, error) { return d.open(name, flags, private) }

const private = 0o600

func (d Dir) open(name string, flags int, mode uint32) (*os.File, error) {
	fd, rest := d.Fd(), name
	for first := true; ; first = false {
		part, partFlags := rest, flags
		if len(rest) >= unix.PathMax {
			// The search stops a byte early, so that a final slash does not leave an empty last part.
			if end := strings.LastIndexByte(rest[:unix.PathMax-1], '/'); end > 0 {
				part, partFlags = rest[:end], unix.O_PATH|unix.O_DIRECTORY
			}
		}
		next, err := openBeneath(fd, part, partFlags, mode)
		if !first {
			unix.Close(fd)
		}
		if err != nil {
			return nil, failed("open", name, err)
		} else if part == rest {
			return os.NewFile(uintptr(next), name), nil
		}
		fd, rest = next, rest[len(part)+1:]
	}
}

// OpenBeneath is Open for bare descriptors.
func OpenBeneath(dir int, name string, flags int) (int, error) {
	return openBeneath(dir, name, flags, private)
}

func openBeneath(dir int, name string, flags int, mode uint32) (int, error) {
	how := unix.OpenHow{
		Flags:   uint64(flags | unix.O_CLOEXEC),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	}
	if flags&os.O_CREATE != 0 {
		how.Mode = uint64(mode)
	}
	return unix.Openat2(dir, name, &how)
}

// Sub opens the directory name.
func (d Dir) Sub(name string) (Dir, error) {
	file, err := d.Open(name, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOATIME)
	return Dir{file}, err
}

// at runs a system call on the last element of name, which the call must not follow.
func (d Dir) at(op, name string, call func(parent int, base string) error) error {
	dir, base := path.Split(name)
	if base == ".." {
		return failed(op, name, unix.EXDEV)
	}
	if dir == "" {
		return failed(op, name, call(d.Fd(), base))
	}
	parent, err := d.Open(dir, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer parent.Close()
	return failed(op, name, call(int(parent.Fd()), base))
}

func failed(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &os.PathError{Op: op, Path: bounded.Text(name), Err: err}
}

// Lstat describes name itself.
func (d Dir) Lstat(name string) (stat unix.Stat_t, err error) {
	err = d.at("stat", name, func(parent int, base string) error {
		return unix.Fstatat(parent, base, &stat, unix.AT_SYMLINK_NOFOLLOW)
	})
	return stat, err
}

// Exists reports whether anything has this name.
func (d Dir) Exists(name string) (bool, error) {
	_, err := d.Lstat(name)
	return err == nil, IgnoreMissing(err)
}

// IgnoreMissing returns err unless it says that a file does not exist.
func IgnoreMissing(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

// Names lists the directory name, in no order.
func (d Dir) Names(name string) ([]string, error) {
	dir, err := d.Sub(name)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.file.Readdirnames(0)
}

// MkdirAll makes the directory name and any missing parents.
func (d Dir) MkdirAll(name string, mode uint32) error {
	if parent := path.Dir(name); parent != "." && parent != "/" {
		if err := d.MkdirAll(parent, mode); err != nil {
			return err
		}
	}
	return d.mkdir(name, mode)
}

// mkdir accepts a name that exists.
func (d Dir) mkdir(name string, mode uint32) error {
	err := d.at("mkdir", name, func(parent int, base string) error { return unix.Mkdirat(parent, base, mode) })
	if errors.Is(err, os.ErrExist) {
		return nil
	}
	return err
}

// Chmod sets the mode of name itself.
func (d Dir) Chmod(name string, mode uint32) error {
	pinned, _, err := d.Pin(name)
	if err != nil {
		return err
	}
	defer pinned.Close()
	return failed("chmod", name, unix.Chmod(pathOf(pinned), mode))
}

// Rename is rename(2).
func (d Dir) Rename(from, to string) error {
	return d.at("move", from, func(fromParent int, fromBase string) error {
		return d.at("to", to, func(toParent int, toBase string) error {
			return unix.Renameat(fromParent, fromBase, toParent, toBase)
		})
	})
}

// Sync makes the file or directory name durable.
func (d Dir) Sync(name string) error {
	file, err := d.Open(name, os.O_RDONLY)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// ReadFile returns at most limit bytes of the file name.
func (d Dir) ReadFile(name string, limit int64) ([]byte, error) {
	file, err := d.Open(name, os.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, limit))
}

// temporarySuffix ends the name of a file that WriteFile has not finished.
const temporarySuffix = "~"

// WriteFile replaces the file name atomically and durably. A file must have one writer at a time.
func (d Dir) WriteFile(name string, data []byte) error {
	return d.at("write", name, func(parent int, base string) error {
		path := procPath(parent) + "/" + base
		err := statefile.Replace(path, path+temporarySuffix, data)
		if errno, ok := errors.AsType[unix.Errno](err); ok { // the rest of the error shows only a path in /proc
			return errno
		}
		return err
	})
}

// RemoveFile durably removes what WriteFile wrote or began to write.
func (d Dir) RemoveFile(name string) error {
	if err := IgnoreMissing(d.unlink(name+temporarySuffix, 0)); err != nil {
		return err
	}
	if err := d.unlink(name, 0); err != nil {
		return IgnoreMissing(err)
	}
	return d.Sync(path.Dir(name))
}

// Unlink removes a file of any type but a directory.
func (d Dir) Unlink(name string) error { return d.unlink(name, 0) }

// Rmdir removes the directory name if it is empty.
func (d Dir) Rmdir(name string) error { return d.unlink(name, unix.AT_REMOVEDIR) }

func (d Dir) unlink(name string, flags int) error {
	return d.at("remove", name, func(parent int, base string) error { return unix.Unlinkat(parent, base, flags) })
}

// procPath names an open descriptor, for the calls that take only paths.
func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// pathOf is procPath for a file. For a pinned symlink, it leads to the symlink itself.
func pathOf(file *os.File) string { return procPath(int(file.Fd())) }

// Path returns where the directory is now, with no symlink in it.
func (d Dir) Path() (string, error) { return os.Readlink(procPath(d.Fd())) }
