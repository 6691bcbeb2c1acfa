package tree

import (
	"context"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Summary describes a file or tree at one moment.
type Summary struct {
	// Stamp covers every entry's name, size and times.
	Stamp uint64
	// Newest is the latest change time, in nanoseconds by the filesystem's clock.
	Newest int64
	// Bytes is the space that the file or tree takes, apart from the blocks in Shared, which only ScanBlocks finds.
	Bytes   int64
	Shared  []changes.Extent
	Entries int64
}

// Add makes the summary cover another tree too.
func (s *Summary) Add(other Summary) {
	s.Stamp += other.Stamp
	s.Newest = max(s.Newest, other.Newest)
	s.Bytes += other.Bytes
	s.Shared = append(s.Shared, other.Shared...)
	s.Entries += other.Entries
}

// Scan looks at every entry of the file or tree name, and reads no data.
func (d Dir) Scan(ctx context.Context, name string) (Summary, error) { return d.scan(ctx, name, false) }

// ScanBlocks also reads every file's block map, to find the blocks that other files hold too.
func (d Dir) ScanBlocks(ctx context.Context, name string) (Summary, error) {
	return d.scan(ctx, name, true)
}

func (d Dir) scan(ctx context.Context, name string, blockMaps bool) (summary Summary, err error) {
	var mu sync.Mutex
	err = d.walk(ctx, name, visitor{concurrent: true, enter: func(parent Dir, name string) (bool, error) {
		stat, err := parent.Lstat(name)
		if err != nil {
			return false, IgnoreMissing(err)
		}
		if isDir(&stat) {
			stat.Nlink = 1
		}
		var shared []changes.Extent
		if blockMaps && stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Blocks > 0 {
			file, err := parent.Open(name, os.O_RDONLY|unix.O_NONBLOCK)
			if err != nil {
				return false, IgnoreMissing(err)
			}
			defer file.Close()
			shared = changes.SharedOnDisk(file)
		}
		mu.Lock()
		defer mu.Unlock()
		summary.Add(Summary{
			Stamp:  mix(stat.Ino, name, stat.Size, stat.Ctim.Nano(), stat.Mtim.Nano()),
			Newest: stat.Ctim.Nano(), Shared: shared, Entries: 1,
			Bytes: max(0, stat.Blocks*512-changes.Covered(shared)) / max(int64(stat.Nlink), 1),
		})
		return isDir(&stat), nil
	}})
	return summary, err
}

// Touch changes name and returns its change time. That reads the filesystem's clock, which may be a server's.
func (d Dir) Touch(name string) (nanoseconds int64, err error) {
	if err := d.at("touch", name, func(parent int, base string) error {
		return unix.UtimesNanoAt(parent, base, nil, unix.AT_SYMLINK_NOFOLLOW)
	}); err != nil {
		return 0, err
	}
	stat, err := d.Lstat(name)
	return stat.Ctim.Nano(), err
}
