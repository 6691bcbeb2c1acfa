package pathstore

import (
	"context"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// Available implements backends.Gauge. Unless the store takes any size, it leaves out what volumes were promised.
func (s *Store) Available(ctx context.Context, _ *params.Set, _ backends.Secrets) (int64, error) {
	if s.Sizing == AnySize {
		return within(ctx, s, reading, "", openStore.free)
	}
	s.admitting.Lock()
	defer s.admitting.Unlock()
	left, err := within(ctx, s, reading, "", openStore.unpromised)
	return max(0, left), err
}

func (s openStore) free() (int64, error) {
	var fs unix.Statfs_t
	err := unix.Fstatfs(s.top.Fd(), &fs)
	return max(0, int64(fs.Bavail)*fs.Frsize-s.Reserve.Of(int64(fs.Blocks)*fs.Frsize)), err
}

const (
	// headroom is kept from copies and from promises, for records and for the filesystem's own work.
	headroom = 2 << 20
	// indexShare is the part of its size that a filesystem may need to index a file written in any order.
	indexShare = 256
)

func withIndex(size int64) int64 { return size + size/indexShare }

// unpromised returns the largest size that could be filled along with every volume. The caller holds admitting.
func (s openStore) unpromised() (int64, error) {
	owed, err := s.owed()
	if err != nil {
		return 0, err
	}
	free, err := s.free() // second, so that a write meanwhile errs on the safe side
	left := free - owed - headroom
	return left - left/(indexShare+1) - 1, err
}

// owed returns the space that would be taken if every volume were overwritten in full and every copy ended.
func (s openStore) owed() (owed int64, err error) {
	handles, err := s.handles(volumeKind)
	if err != nil {
		return 0, err
	}
	sizes := maps.Clone(s.admitted)
	var shared []tree.Range
	for _, handle := range handles {
		if e, err := s.find(handle); err == nil { // one bad record must not stop the whole store
			ranges := s.sharedRanges(e.Layout, e.Path)
			owed += max(0, withIndex(max(sizes[handle], e.Size))-s.used(e)+tree.Covered(ranges))
			shared = append(shared, ranges...)
			delete(sizes, handle)
		}
	}
	for _, size := range sizes {
		owed += withIndex(size)
	}
	// A shared block is paid for once, by the last volume to hold it, unless a snapshot holds it too.
	return owed - s.beyondSnapshots(shared), nil
}

func (s openStore) sharedRanges(layout Layout, path string) []tree.Range {
	if layout != Image { // where space is promised, directories are never reflinked
		return nil
	}
	ranges, _ := s.top.SharedRanges(path) // an image that is lost shares nothing
	return ranges
}

// beyondSnapshots returns how many bytes of the ranges no snapshot holds.
func (s openStore) beyondSnapshots(ranges []tree.Range) int64 {
	if len(ranges) == 0 {
		return 0
	}
	var held []tree.Range
	for _, dir := range []string{snapshotsDir, workDir} {
		snapshots, err := s.top.Names(dir)
		if err != nil {
			return 0
		}
		for _, snapshot := range slices.DeleteFunc(snapshots, func(name string) bool {
			return kindOf(name) == volumeKind
		}) {
			members, _ := s.top.Names(dir + "/" + snapshot) // it may be going
			for _, member := range members {
				held = append(held, s.sharedRanges(Image, dir+"/"+snapshot+"/"+member)...)
			}
		}
	}
	return tree.Covered(ranges, held) - tree.Covered(held)
}

// used returns the space that a volume is known to take. Nothing counts it for a directory without a quota.
func (s openStore) used(e Entry) int64 {
	if e.Project == 0 {
		return e.allocated
	}
	used, _ := e.Project.Used(s.top.Fd())
	return used
}

// admit agrees that a volume, which may be new and empty, is to have size bytes. They count as its own until release.
func (s openStore) admit(e Entry, size int64) error {
	switch s.Sizing {
	case FitsFree:
		free, err := s.free()
		if need := size - s.used(e); err == nil && need > free {
			err = fault.NoSpace.Errorf("the volume needs %d bytes and %s has %d free", need, s.Where, free)
		}
		return err
	case FitsUnpromised:
		return s.promise(e.Handle, "volume", size, e.Size)
	}
	return nil
}

// promise sets size bytes aside for a handle, which has some already.
func (s openStore) promise(handle, what string, size, has int64) error {
	s.admitting.Lock()
	defer s.admitting.Unlock()
	delete(s.admitted, handle)
	left, err := s.unpromised()
	if err != nil {
		return err
	}
	if need := size - has; need > max(0, left) {
		return fault.NoSpace.Errorf("the %s needs %d bytes and %s has %d that are not promised to others",
			what, need, s.Where, max(0, left))
	}
	if s.admitted == nil {
		s.admitted = map[string]int64{}
	}
	s.admitted[handle] = size
	return nil
}

// release ends what admit and admitCopy set aside, once it is recorded or given up.
func (s *Store) release(handle string) {
	s.admitting.Lock()
	defer s.admitting.Unlock()
	delete(s.admitted, handle)
}

// admitCopy agrees to copies of sources that take these bytes, before any is written.
func (s openStore) admitCopy(handle string, transfers []transfer, bytes int64, reflinked bool) error {
	if s.Sizing == FitsUnpromised && kindOf(handle) != volumeKind { // a volume's whole size is set aside already
		for _, t := range transfers {
			if reflinked { // what another snapshot holds costs nothing more
				ranges := s.sharedRanges(t.Layout, t.path)
				bytes -= tree.Covered(ranges) - s.beyondSnapshots(ranges)
			}
		}
		return s.promise(handle, "snapshot", bytes, 0)
	}
	if reflinked {
		return nil
	}
	return s.checkRoom(bytes)
}

func (s openStore) checkRoom(bytes int64) error {
	free, err := s.free()
	if err == nil && bytes+headroom > free {
		err = fault.NoSpace.Errorf("the copy needs %d bytes more and %s has %d free; make room there",
			bytes, s.Where, free)
	}
	return err
}

// roomWatch stops a copy before it fills the store, which other writers may have drawn on since it was admitted.
func (s openStore) roomWatch(handle string, total int64) func(bytes int64) error {
	const every = 1 << 20
	var written, checked int64
	return func(bytes int64) error {
		if written += bytes; written-checked < every {
			return nil
		}
		checked = written
		if written > total && s.Sizing == FitsUnpromised && kindOf(handle) != volumeKind { // its source has grown
			total = written + 16*every
			return s.promise(handle, "snapshot", total-written, 0)
		}
		return s.checkRoom(max(total-written, every))
	}
}
