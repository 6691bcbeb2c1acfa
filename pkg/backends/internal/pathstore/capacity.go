package pathstore

import (
	"context"
	"maps"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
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
	return within(ctx, s, reading, "", openStore.unpromised)
}

func (s openStore) free() (int64, error) {
	var fs unix.Statfs_t
	err := unix.Fstatfs(s.top.Fd(), &fs)
	return int64(fs.Bavail) * fs.Frsize, err
}

// unpromised returns the space that would be left if every volume were filled. The caller holds admitting.
func (s openStore) unpromised() (int64, error) {
	handles, err := s.handles(volumeKind)
	if err != nil {
		return 0, err
	}
	owed := map[string]int64{}
	maps.Copy(owed, s.admitted)
	for _, handle := range handles {
		if e, err := s.find(handle); err == nil { // one bad record must not stop the whole store
			owed[handle] = max(owed[handle], e.Size) - s.used(e)
		}
	}
	left, err := s.free()
	for _, bytes := range owed {
		left -= max(0, bytes)
	}
	return max(0, left), err
}

// used returns the space that a volume is known to take. Nothing counts it for a directory without a quota.
func (s openStore) used(e Entry) int64 {
	if e.Project == 0 {
		return e.allocated
	}
	used, _ := e.Project.Used(s.top.Fd())
	return used
}

// admit agrees that a volume, which may be new and empty, is to have size bytes. The caller releases them once they are recorded.
func (s openStore) admit(e Entry, size int64) (release func(), err error) {
	switch s.Sizing {
	case FitsFree:
		free, err := s.free()
		if need := size - s.used(e); err == nil && need > free {
			err = fault.NoSpace.Errorf("the volume needs %d bytes and %s has %d free", need, s.Where, free)
		}
		return func() {}, err
	case FitsUnpromised:
		return s.reserve(e, size)
	default:
		return func() {}, nil
	}
}

func (s openStore) reserve(e Entry, size int64) (release func(), err error) {
	s.admitting.Lock()
	defer s.admitting.Unlock()
	left, err := s.unpromised()
	if err != nil {
		return nil, err
	}
	if need := size - e.Size; need > left {
		return nil, fault.NoSpace.Errorf("the volume needs %d bytes and %s has %d that are not promised to others", need, s.Where, left)
	}
	if s.admitted == nil {
		s.admitted = map[string]int64{}
	}
	s.admitted[e.Handle] = size
	return func() {
		s.admitting.Lock()
		defer s.admitting.Unlock()
		delete(s.admitted, e.Handle)
	}, nil
}
