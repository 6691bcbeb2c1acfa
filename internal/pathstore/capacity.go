package pathstore

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/internal/params"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// Available implements backends.Gauge. Unless the store takes any size, it leaves out what volumes were promised.
func (s *Store) Available(ctx context.Context, _ *params.Set, _ backends.Secrets) (int64, error) {
	if s.Sizing == AnySize {
		return within(ctx, s, reading, "", session.free)
	}
	return within(ctx, s, reading, "", session.unpromised)
}

func (s session) free() (int64, error) {
	var fs unix.Statfs_t
	err := unix.Fstatfs(s.top.Fd(), &fs)
	return int64(fs.Bavail) * fs.Frsize, err
}

// unpromised returns the space that would be left if every volume were filled.
func (s session) unpromised() (int64, error) {
	handles, err := s.handles(volumeKind)
	if err != nil {
		return 0, err
	}
	left, err := s.free()
	for _, handle := range handles {
		// One bad record must not stop the whole store.
		if e, err := s.find(handle); err == nil {
			left -= max(0, e.Size-s.used(e))
		}
	}
	return max(0, left), err
}

// used returns the space that a volume is known to take. Nothing counts it for a directory without a quota.
func (s session) used(e Entry) int64 {
	if e.Project == 0 {
		return e.allocated
	}
	used, _ := e.Project.Used(s.top.Fd())
	return used
}

// admit agrees to promise more bytes to a volume, which will then have unwritten bytes to fill.
// The caller releases them once they are recorded.
func (s session) admit(more, unwritten int64) (release func(), err error) {
	switch s.Sizing {
	case FitsFree:
		free, err := s.free()
		if err == nil && unwritten > free {
			err = fault.NoSpace.Errorf("the volume needs %d bytes and %s has %d free", unwritten, s.Where, free)
		}
		return func() {}, err
	case FitsUnpromised:
		return s.reserve(more)
	default:
		return func() {}, nil
	}
}

func (s session) reserve(more int64) (release func(), err error) {
	s.admitting.Lock()
	defer s.admitting.Unlock()
	left, err := s.unpromised()
	if err != nil {
		return nil, err
	}
	if left -= s.admitted; more > left {
		return nil, fault.NoSpace.Errorf("the volume needs %d bytes and %s has %d that are not promised to others", more, s.Where, max(0, left))
	}
	s.admitted += more
	return func() {
		s.admitting.Lock()
		defer s.admitting.Unlock()
		s.admitted -= more
	}, nil
}
