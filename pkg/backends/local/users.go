package local

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/internal/linux/mountindex"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/pathstore"
)

// loopsOf returns the loop devices that an image backs, whoever attached them.
func loopsOf(image string) ([]string, error) {
	if !isOpen(image) {
		return nil, nil
	}
	devices, err := loop.Find(image)
	return devices, tree.IgnoreMissing(err)
}

// isOpen reports whether anything, a loop device included, may have the file at path open.
// The kernel grants a write lease only to a file's sole opener, at a cost that does not grow with the node.
func isOpen(path string) bool {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return true
	}
	defer file.Close()
	if _, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_WRLCK); err != nil {
		return true
	}
	// Closing would not end the lease while a child that is being started holds a copy of the descriptor.
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	return err != nil
}

// mounts finds the mounts of the directories that stores make.
var mounts = mountindex.Index{Prefix: "vol-"}

// mountsOf returns the mounts that show the directory name, or a part of it, and those made inside it.
func mountsOf(top tree.Dir, name string) ([]string, error) {
	topPath, err := top.Path()
	if err != nil {
		return nil, err
	}
	home, candidates, err := mounts.Mentioning(top.Fd(), name)
	if err != nil {
		return nil, err
	}
	dir := filepath.Join(topPath, name)
	// A bind mount names its source from the root of the filesystem, wherever that is mounted.
	source := filepath.Join(home.Root, strings.TrimPrefix(dir, home.Mountpoint))
	var users []string
	for _, m := range candidates {
		if m.Major == home.Major && m.Minor == home.Minor && within(m.Root, source) || within(m.Mountpoint, dir) {
			users = append(users, m.Mountpoint)
		}
	}
	return users, nil
}

func within(path, dir string) bool { return strings.HasPrefix(path+"/", dir+"/") }

func (d disk) followImage(path string) (*writelog.Log, error) {
	return writelog.Follow(filepath.Join(d.path, path))
}

// Close ends the logs of writes, whose trace would outlast this process.
func (s store) Close() error {
	s.ForgetAllChanges()
	return nil
}

// Recover ends the logs of writes that a killed driver has left.
func (store) Recover(context.Context) error {
	writelog.Sweep()
	return nil
}

func (s store) Ownership(ctx context.Context, ref backends.Ref) (backends.Ownership, error) {
	ownership, layout, err := s.ReadOwnership(ctx, ref.Handle)
	ownership.Path = filepath.Join(s.disk.path, ownership.Path)
	switch layout {
	case pathstore.Directory:
		ownership.Attributes = map[string]string{"layout": string(layout)}
	case pathstore.Image:
		loops, _ := loopsOf(ownership.Path) // a delete looks again, and fails if it cannot
		ownership.User = strings.Join(loops, ", ")
	}
	return ownership, err
}
