package pathstore

import (
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
)

// The bounds on the time between two looks at the free space.
const (
	soonestCheck = 10 * time.Millisecond
	latestCheck  = 5 * time.Second
)

// CheckRoom implements backends.TemporarySnapshotter.
func (s *Store) CheckRoom(ctx context.Context, _ backends.Secrets) (time.Duration, error) {
	spare, err := within(ctx, s, reading, "", func(in openStore) (int64, error) { return in.spare(ctx, 0, 0) })
	if err == nil && spare < 0 {
		err = fault.NoSpace.Errorf("%s is short of free space or inodes; make room there", s.Where)
	}
	return min(max(reserve.Lasts(spare), soonestCheck), latestCheck), err
}

// admitTemporary checks the room for a temporary snapshot, counting the others that are being written.
func (s openStore) admitTemporary(ctx context.Context, handle string, bytes int64, reflinked bool) error {
	if reflinked {
		return s.checkSpare(ctx, 0, bytes)
	}
	all, err := onFilesystem(s, func(fs filesystem) (all int64, _ error) {
		fs.mu.Lock()
		defer fs.mu.Unlock()
		s.account.admitted[handle] = bytes
		for _, store := range fs.stores {
			for handle, bytes := range store.account.admitted {
				if store.IsTemporary(handle) {
					all += bytes
				}
			}
		}
		return all, nil
	})
	if err != nil {
		return err
	}
	return s.checkSpare(ctx, all, 0)
}

func (s openStore) checkSpare(ctx context.Context, write, pin int64) error {
	spare, err := s.spare(ctx, write, pin)
	if err == nil && spare < 0 {
		err = fault.NoSpace.Errorf("a temporary snapshot needs %d bytes more than %s can spare "+
			"beside its reserve and what pods may write; make room there", -spare, s.Where)
	}
	return err
}

// spare returns how much pods could write before the temporary snapshots must be deleted, supposing that the snapshots
// first write and pin these further bytes. The snapshots must leave most of the reserve free, and also a margin
// for the pods, or as much as the pods can still write if that is less. Far from that limit, spare costs one statfs.
func (s openStore) spare(ctx context.Context, write, pin int64) (int64, error) {
	return onFilesystem(s, func(fs filesystem) (int64, error) {
		free, err := fs.free()
		if err != nil || fs.fewInodes {
			return -1, err
		}
		margin := reserve.Margin(fs.size)
		atLeast := free - write - max(reserve.Floor(fs.reserve, math.MaxInt64), margin)
		if atLeast >= 0 {
			return atLeast, nil
		}
		// Pods must not fill the disk while a large tree is being measured.
		hurried, cancel := context.WithTimeout(ctx, time.Second+reserve.Lasts(free))
		defer cancel()
		spare, err := fs.answer(hurried, func(u usage, free, promised int64) (int64, bool) {
			writable := margin
			if s.Sizing != AnySize {
				writable = min(margin, promised-u.held+u.pinned+pin+headroom)
			}
			spare := free - write - max(reserve.Floor(fs.reserve, u.free+u.borrowed), writable)
			return spare, spare >= 0
		})
		if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			return atLeast, nil
		}
		return spare, err
	})
}

// measureTemporary returns the blocks that temporary images share, and whether two such images share a block.
func (s openStore) measureTemporary(ctx context.Context, u *usage) (shared []changes.Extent, overlap bool) {
	var apart int64
	for handle := range s.EachTemporary {
		if r, err := s.read(handle); err == nil {
			s.trimSources(r)
		}
		for _, dir := range []string{workPath(handle), snapshotPath(handle)} {
			stat, err := s.top.Lstat(memberPath(dir, 0))
			if err != nil {
				continue
			}
			blocks := s.blocks(ctx, memberPath(dir, 0))
			pinned := changes.Covered(blocks.Shared)
			u.borrowed, u.pinned = u.borrowed+blocks.Bytes, u.pinned+pinned
			if layoutOf(&stat) == Image {
				shared, apart = append(shared, blocks.Shared...), apart+pinned
			}
			break // the snapshot may be moving from the work directory to its place
		}
	}
	return shared, apart > changes.Covered(shared)
}

// trimSources frees the blocks that xfs sets aside while a reflinked image is overwritten, which can be half as many as
// were written. xfs keeps those blocks for minutes or until a writer closes the file, which a loop device never does.
func (s openStore) trimSources(snapshot record) {
	for _, m := range snapshot.Members {
		if m.Layout != Image || !s.mayReflink() {
			continue
		}
		// A standby's log of writes would take this close for that of a writer, and have the whole image compared.
		_ = writelog.Across(filepath.Join(s.Where, m.Volume), func() error {
			image, err := s.top.Open(m.Volume, os.O_WRONLY|unix.O_NONBLOCK)
			if err != nil {
				return err
			}
			return image.Close()
		})
	}
}

// freeInSteps frees the data of a temporary snapshot that is being removed, since pods may be about to need
// the room. It runs before the record's removal, which waits for a sync. An image is truncated in steps, since an
// unlink frees no block until all of the file has left the page cache. The removal that follows reports any failure.
func (s openStore) freeInSteps(ctx context.Context, path string) {
	const steps, leastStep = 256, 8 << 20
	if stat, err := s.top.Lstat(path); err == nil && layoutOf(&stat) == Image {
		if image, err := s.top.Open(path, os.O_WRONLY); err == nil {
			step := max(stat.Size/steps/leastStep, 1) * leastStep
			for size := stat.Size - step; size > 0 && err == nil; size -= step {
				err = image.Truncate(size)
			}
			image.Close()
		}
	}
	_ = s.top.RemoveAll(ctx, path)
}
