package machine

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// done is the result of an operation that has none.
type done bool

var (
	callReadFile  = define[readFile]()
	callWriteFile = define[writeFile]()
	callReadAt    = define[readAt]()
	callWriteAt   = define[writeAt]()
	callChange    = define[change]()
	callDiscard   = define[discard]()
	callGlob      = define[glob]()
	callWalk      = define[walk]()
	callStat      = define[stat]()
	callStatfs    = define[statfs]()
	callSize      = define[size]()
)

// ReadFile is os.ReadFile.
func (m *Machine) ReadFile(path string) ([]byte, error) { return callReadFile(m, readFile(path)) }

type readFile string

func (path readFile) run() ([]byte, error) { return os.ReadFile(string(path)) }

// WriteFile is os.WriteFile. It does not sync, so it suits sysfs and configfs too.
func (m *Machine) WriteFile(path string, data []byte, mode fs.FileMode) error {
	_, err := callWriteFile(m, writeFile{path, data, mode})
	return err
}

type writeFile struct {
	Path string
	Data []byte
	Mode fs.FileMode
}

func (w writeFile) run() (done, error) { return true, os.WriteFile(w.Path, w.Data, w.Mode) }

// ReadAt reads n bytes of a file or device, after asking the kernel to drop what it has cached.
func (m *Machine) ReadAt(path string, offset int64, n int) ([]byte, error) {
	return callReadAt(m, readAt{path, offset, n})
}

type readAt struct {
	Path   string
	Offset int64
	N      int
}

func (r readAt) run() ([]byte, error) {
	data := make([]byte, r.N)
	return data, with(r.Path, os.O_RDONLY, func(f *os.File) error {
		if err := unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
			return err
		}
		_, err := f.ReadAt(data, r.Offset)
		return err
	})
}

// WriteAt writes to a device or a file, which it creates if need be. When it returns nil,
// the data and the file's name are synced and must survive a power cut.
func (m *Machine) WriteAt(path string, offset int64, data []byte) error {
	_, err := callWriteAt(m, writeAt{path, offset, data})
	return err
}

type writeAt struct {
	Path   string
	Offset int64
	Data   []byte
}

func (w writeAt) run() (done, error) {
	_, missing := os.Lstat(w.Path)
	err := with(w.Path, os.O_WRONLY|os.O_CREATE, func(f *os.File) error {
		if _, err := f.WriteAt(w.Data, w.Offset); err != nil {
			return err
		}
		return f.Sync()
	})
	if err == nil && missing != nil {
		err = with(filepath.Dir(w.Path), os.O_RDONLY, (*os.File).Sync)
	}
	return true, err
}

// Discard discards a range of a block device.
func (m *Machine) Discard(path string, offset, length int64) error {
	_, err := callDiscard(m, discard{path, [2]int64{offset, length}})
	return err
}

type discard struct {
	Path  string
	Range [2]int64
}

func (d discard) run() (done, error) {
	return true, with(d.Path, os.O_WRONLY, func(f *os.File) error {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), unix.BLKDISCARD, uintptr(unsafe.Pointer(&d.Range))); errno != 0 {
			return errno
		}
		return f.Sync()
	})
}

// MkdirAll is os.MkdirAll, with mode 0755.
func (m *Machine) MkdirAll(path string) error { return m.change(change{Verb: mkdirAll, Path: path}) }

// Remove is os.Remove.
func (m *Machine) Remove(path string) error { return m.change(change{Verb: remove, Path: path}) }

// RemoveAll is os.RemoveAll.
func (m *Machine) RemoveAll(path string) error { return m.change(change{Verb: removeAll, Path: path}) }

// Symlink is os.Symlink.
func (m *Machine) Symlink(target, path string) error {
	return m.change(change{Verb: symlink, Path: path, From: target})
}

// Rename is os.Rename.
func (m *Machine) Rename(from, path string) error {
	return m.change(change{Verb: rename, Path: path, From: from})
}

// Truncate sets the size of a file, which it creates if need be.
func (m *Machine) Truncate(path string, size int64) error {
	return m.change(change{Verb: truncate, Path: path, Size: size})
}

// Sync writes out the filesystem that holds path.
func (m *Machine) Sync(path string) error { return m.change(change{Verb: syncfs, Path: path}) }

func (m *Machine) change(c change) error {
	_, err := callChange(m, c)
	return err
}

type verb int

const (
	mkdirAll verb = iota
	remove
	removeAll
	symlink
	rename
	truncate
	syncfs
)

type change struct {
	Verb       verb
	Path, From string
	Size       int64
}

func (c change) run() (done, error) {
	switch c.Verb {
	case mkdirAll:
		return true, os.MkdirAll(c.Path, 0o755)
	case remove:
		return true, os.Remove(c.Path)
	case removeAll:
		return true, os.RemoveAll(c.Path)
	case symlink:
		return true, os.Symlink(c.From, c.Path)
	case rename:
		return true, os.Rename(c.From, c.Path)
	case truncate:
		return true, with(c.Path, os.O_WRONLY|os.O_CREATE, func(f *os.File) error { return f.Truncate(c.Size) })
	case syncfs:
		return true, with(c.Path, os.O_RDONLY, func(f *os.File) error { return unix.Syncfs(int(f.Fd())) })
	}
	return false, fmt.Errorf("unknown verb %d", c.Verb)
}

// Glob is filepath.Glob.
func (m *Machine) Glob(pattern string) ([]string, error) { return callGlob(m, glob(pattern)) }

type glob string

func (pattern glob) run() ([]string, error) { return filepath.Glob(string(pattern)) }

// Files lists the regular files beneath a directory. A missing directory has none.
func (m *Machine) Files(dir string) ([]string, error) { return callWalk(m, walk(dir)) }

type walk string

func (dir walk) run() (files []string, err error) {
	err = filepath.WalkDir(string(dir), func(path string, entry fs.DirEntry, err error) error {
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		if err == nil && entry.Type().IsRegular() {
			files = append(files, path)
		}
		return err
	})
	return files, err
}

// Stat is the stat system call.
func (m *Machine) Stat(path string) (unix.Stat_t, error) { return callStat(m, stat(path)) }

type stat string

func (path stat) run() (st unix.Stat_t, err error) {
	err = unix.Stat(string(path), &st)
	return st, os.NewSyscallError("stat "+string(path), err)
}

// Statfs is the statfs system call.
func (m *Machine) Statfs(path string) (unix.Statfs_t, error) { return callStatfs(m, statfs(path)) }

type statfs string

func (path statfs) run() (st unix.Statfs_t, err error) {
	err = unix.Statfs(string(path), &st)
	return st, os.NewSyscallError("statfs "+string(path), err)
}

// Size is the size of a file or block device.
func (m *Machine) Size(path string) (int64, error) { return callSize(m, size(path)) }

type size string

func (path size) run() (n int64, err error) {
	err = with(string(path), os.O_RDONLY, func(f *os.File) (err error) {
		n, err = f.Seek(0, io.SeekEnd)
		return err
	})
	return n, err
}

func with(path string, flags int, use func(*os.File) error) error {
	f, err := os.OpenFile(path, flags, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}
