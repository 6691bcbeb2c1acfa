package fsfreeze

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A mark is a file that holds markHeader and the path of a mount. Without a path, it stands for devices that an
// adapter may have suspended. Whoever ends another process's freeze empties the mark before removing it.
//
// The driver locks the start of the mark, and renews the mark by making that lock one byte longer.
// Unlike a write, a lock needs no room on the state disk, does not wait for that disk, and ends with its process.
const markHeader = "v1 "

// cgroupHeader takes the place of markHeader in the mark of a paused pod, whose path is that of a Cgroup.
const cgroupHeader = "cgroup-v1 "

// Patience is how long a mark may go without a renewal before its driver counts as hung.
const Patience = 3 * time.Second

// Dir returns the folder of a state directory that holds the marks.
func Dir(stateDir string) string { return filepath.Join(stateDir, "frozen") }

// Marks returns the files of the marks in a state directory.
func Marks(stateDir string) (files []string, err error) {
	entries, err := os.ReadDir(Dir(stateDir))
	for _, entry := range entries {
		files = append(files, filepath.Join(Dir(stateDir), entry.Name()))
	}
	return files, ignoreMissing(err)
}

// Mark is what a mark said when it was read.
type Mark struct {
	File string
	// Path is the frozen mount, or empty for suspended devices.
	Path string
	// Pod means that Path is a pod's Cgroup instead.
	Pod bool
	// Blank means that the mark is not yet written, or that its freeze has been ended.
	Blank bool
	// Renewals grows while the driver runs. It is zero once the driver has gone, and for release 0.2.0.
	Renewals int64
}

// ReadMark returns os.ErrNotExist for a mark that has been removed.
func ReadMark(name string) (Mark, error) {
	file, err := os.Open(name)
	if err != nil {
		return Mark{}, err
	}
	defer file.Close()
	// A driver locks before it writes, and removes before it unlocks. So in this order, a mark that has text,
	// no lock and still a name has been abandoned.
	text, readErr := io.ReadAll(io.LimitReader(file, int64(len(cgroupHeader)+unix.PathMax)))
	renewals, lockErr := lockedLength(file)
	_, statErr := os.Stat(name)
	path, written := strings.CutPrefix(string(text), markHeader)
	path, pod := strings.CutPrefix(path, cgroupHeader)
	m := Mark{File: name, Pod: pod, Blank: !written && !pod, Renewals: renewals}
	if !m.Blank {
		m.Path = path
	}
	return m, errors.Join(readErr, lockErr, statErr)
}

// Thaw ends the mark's freeze and removes the mark. A driver that is stopped, or that was killed inside the kernel,
// may have yet to complete its freeze. Then the mark stays and over is false, and the caller should try again.
func (m Mark) Thaw() (over bool, err error) {
	var thawed bool
	if m.Pod {
		thawed, err = Cgroup(m.Path).thaw()
	} else {
		thawed, err = Thaw(m.Path)
	}
	if err != nil || !thawed && m.Renewals > 0 {
		return false, err
	}
	return true, m.Revoke()
}

// Revoke removes the mark in a way that its driver notices.
func (m Mark) Revoke() error {
	return errors.Join(ignoreMissing(os.Truncate(m.File, 0)), ignoreMissing(os.Remove(m.File)))
}

// Claim shows a driver that a watchdog looks after the state directory, until the file is closed.
func Claim(stateDir string) (*os.File, error) {
	dir, err := os.Open(Dir(stateDir))
	if err != nil {
		return nil, err
	}
	if err := lock(dir, 1); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// Claimed reports whether a watchdog has called Claim, and still runs.
func Claimed(stateDir string) bool {
	dir, err := os.Open(Dir(stateDir))
	if err != nil {
		return false
	}
	defer dir.Close()
	return lockedByAnother(dir)
}

func lockedByAnother(file *os.File) bool {
	length, _ := lockedLength(file)
	return length > 0
}

// unlock does not rely on closing the file, of which a child that is being started may hold a copy.
func unlock(file *os.File) {
	_ = unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK})
}

func lock(file *os.File, length int64) error {
	request := unix.Flock_t{Type: unix.F_RDLCK, Len: length}
	return os.NewSyscallError("fcntl", unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &request))
}

// lockedLength returns the length of the lock that another open file has, or zero.
func lockedLength(file *os.File) (int64, error) {
	found := unix.Flock_t{Type: unix.F_WRLCK}
	err := unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, &found)
	return found.Len, os.NewSyscallError("fcntl", err)
}

func ignoreMissing(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}
