package pathstore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/quota"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const (
	// headroom is never given to volumes or copies. Records and the filesystem's own work need it.
	headroom = 2 << 20
	// indexShare is the part of its size that a filesystem may need to index a file written in any order.
	indexShare = 256
	// drift is the change of free space that shows that pods have been writing since a measurement.
	drift = 256 << 10
)

func withIndex(size int64) int64 { return size + size/indexShare }

// Available implements backends.CapacityReporter.
// Unless the store takes any size, the answer leaves out the room that volumes were promised.
func (s *Store) Available(ctx context.Context, _ *params.Set, _ backends.Secrets) (int64, error) {
	return within(ctx, s, reading, "", func(in openStore) (int64, error) {
		return onFilesystem(in, func(fs filesystem) (int64, error) {
			return fs.answer(ctx, func(u usage, free, promised int64) (int64, bool) {
				quiet := max(u.free-free, free-u.free) < drift
				u.free = free
				if s.Sizing == AnySize {
					return max(0, free+u.borrowed-fs.reserve), quiet
				}
				return largestVolume(fs.unpromised(u, promised)), quiet
			})
		})
	})
}

// unpromised returns the room that would be left if every volume were overwritten in full and every copy ended.
func (fs filesystem) unpromised(u usage, promised int64) int64 {
	return u.free + u.borrowed + u.held - promised - fs.reserve - headroom
}

func largestVolume(room int64) int64 { return max(0, room-room/(indexShare+1)-1) }

// admit agrees that a volume, which may be new and empty, is to have size bytes.
func (s openStore) admit(ctx context.Context, r record, size int64) error {
	switch s.Sizing {
	case FitsFree:
		s.noteAdmitted(r.Handle, size-r.Size)
		return s.checkRoom(ctx, "volume", size-s.held(&r))
	case FitsUnpromised:
		return s.promise(ctx, r.Handle, "volume", size-r.Size)
	}
	return nil
}

// promise sets room aside for a handle until its call ends, beyond the size in its record. If the free space covers
// every promise in full, no volume is measured. Otherwise as few volumes as possible are.
func (s openStore) promise(ctx context.Context, handle, what string, need int64) error {
	_, err := onFilesystem(s, func(fs filesystem) (none struct{}, err error) {
		fs.mu.Lock()
		defer fs.mu.Unlock()
		// The account must have a growing volume's record first, since it reads no record of an admitted handle.
		if _, err := fs.promised(false); err != nil {
			return none, err
		}
		s.account.admitted[handle] = withIndex(need)
		left, err := fs.roomLeft(ctx)
		if err == nil && left < 0 && need > 0 {
			err = fault.NoSpace.Errorf("the %s needs %d bytes and %s has %d free that are not promised to others%s",
				what, need, s.Where, largestVolume(left+withIndex(need)), fs.besideReserve())
		}
		if err != nil {
			delete(s.account.admitted, handle)
		}
		return none, err
	})
	return err
}

// roomLeft returns the unpromised room, or a cheaper underestimate if that is not negative. The caller holds mu.
func (fs filesystem) roomLeft(ctx context.Context) (int64, error) {
	promised, err := fs.promised(false)
	if err != nil {
		return 0, err
	}
	free, err := fs.free()
	left := fs.unpromised(usage{free: free}, promised)
	if err != nil || left >= 0 {
		return left, err
	}
	held := fs.heldAtLeast(ctx, headroom-left)
	after, err := fs.free()
	if left = fs.unpromised(usage{free: min(free, after), held: held}, promised); err != nil || left >= 0 {
		return left, err
	}
	if promised, err = fs.promised(true); err != nil {
		return 0, err
	}
	u, err := fs.measure(ctx, fs.copyAccounts())
	return fs.unpromised(u, promised), err
}

// admitCopy checks that there is room to copy sources of this many bytes, before any data is written.
func (s openStore) admitCopy(
	ctx context.Context, handle string, transfers []transfer, bytes int64, reflinked bool,
) error {
	switch {
	case s.IsTemporary(handle):
		return s.admitTemporary(ctx, handle, bytes, reflinked)
	case reflinked && !slices.ContainsFunc(transfers, transfer.isImage) && !quota.Enforced(s.top.Fd()):
		return nil // such a directory counts as empty, so the blocks that it comes to share are paid for
	case s.promisesCopy(handle) && reflinked:
		return s.promiseReflinks(ctx, handle, transfers, bytes)
	case s.promisesCopy(handle):
		return s.promise(ctx, handle, "snapshot", bytes)
	case reflinked:
		return nil
	case kindOf(handle) != volumeKind:
		s.noteAdmitted(handle, bytes)
	}
	return s.checkRoom(ctx, "copy", bytes+headroom)
}

func (t transfer) isImage() bool     { return t.Layout == Image }
func (t transfer) isDirectory() bool { return t.Layout == Directory }

// promisesCopy is false for a volume, whose whole size is set aside already.
func (s *Store) promisesCopy(handle string) bool {
	return s.Sizing == FitsUnpromised && kindOf(handle) != volumeKind
}

// promiseReflinks sets room aside for a snapshot of these bytes, less those that other snapshots hold already.
// The writers are paused meanwhile, so it reads only the newest snapshot of each source, unless it would then refuse.
func (s openStore) promiseReflinks(ctx context.Context, handle string, transfers []transfer, bytes int64) error {
	own, err := onFilesystem(s, func(fs filesystem) (accountCopy, error) {
		fs.mu.Lock()
		defer fs.mu.Unlock()
		_, err := fs.promised(false) // brings the account up to date
		return fs.copyAccounts()[0], err
	})
	if err != nil {
		return err
	}
	newest, older := own.snapshotImages()
	var shared []changes.Extent
	var ofSources []string
	for _, t := range transfers {
		_, extents := s.measureImage(ctx, &record{Path: t.path, Shape: t.Shape})
		shared = append(shared, extents...)
		if image, ok := newest[t.path]; ok {
			ofSources = append(ofSources, image)
		}
	}
	promiseBeside := func(images []string) error {
		held := s.heldByImages(ctx, images, slices.Clone(shared))
		return s.promise(ctx, handle, "snapshot", bytes-changes.Covered(held))
	}
	if err := promiseBeside(ofSources); !errors.Is(err, fault.NoSpace) {
		return err
	}
	return promiseBeside(slices.AppendSeq(older, maps.Values(newest)))
}

// checkRoom fails unless these bytes could be written now, or once the temporary snapshots are deleted.
func (s openStore) checkRoom(ctx context.Context, what string, need int64) error {
	_, err := onFilesystem(s, func(fs filesystem) (none struct{}, _ error) {
		free, err := fs.free()
		if err != nil || need <= max(0, free-fs.reserve) {
			return none, err
		}
		room, err := fs.answer(ctx, func(u usage, free, _ int64) (int64, bool) {
			room := free + u.borrowed - fs.reserve
			return room, need <= room
		})
		if err == nil && need > room {
			err = fault.NoSpace.Errorf("the %s needs %d bytes more and %s has %d free%s; make room there",
				what, need, s.Where, max(0, room), fs.besideReserve())
		}
		return none, err
	})
	return err
}

// besideReserve explains why a refusal finds less room than df does.
func (fs filesystem) besideReserve() string {
	if fs.reserve == 0 {
		return ""
	}
	return fmt.Sprintf(", beyond its reserve of %d", fs.reserve)
}

// roomWatch stops a copy before it fills the store, where others may have written since the copy was admitted.
func (s openStore) roomWatch(ctx context.Context, handle string, total int64) func(bytes int64) error {
	const every = 1 << 20
	var written, checked int64
	return func(bytes int64) error {
		if written += bytes; written-checked < every {
			return nil
		}
		checked = written
		if s.IsTemporary(handle) {
			return s.checkSpare(ctx, max(total-written, every), 0)
		}
		if written > total && s.promisesCopy(handle) { // its source has grown
			total = written + 16*every
			return s.promise(ctx, handle, "snapshot", total)
		}
		return s.checkRoom(ctx, "copy", max(total-written, every)+headroom)
	}
}
