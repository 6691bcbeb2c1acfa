package pathstore

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const (
	captureTries = 3
	// clockTick is longer than a tick of the kernel's coarse clock, so a write after it moves a file's change time.
	clockTick = 20 * time.Millisecond
)

var errMoved = fault.InUse.Errorf("the source was written to during each of %d copies, and cannot be frozen, so none was consistent; "+
	"pause its writers, or use a class with allowFuzzyCopy", captureTries)

// source is data to be copied.
type source struct {
	Shape
	path string
	// live means that it is a volume, which may change.
	live  bool
	fuzzy bool
}

type transfer struct {
	source
	to string
}

func (s openStore) volumeSource(handle string) (source, error) {
	e, err := s.find(handle)
	if err == nil {
		err = e.Usable()
	}
	return source{Shape: e.Shape, path: e.Path, live: true, fuzzy: e.Fuzzy}, err
}

// capture makes durable copies that show their sources at one instant. They go in work, which prepare sets up for each try.
func (s openStore) capture(ctx context.Context, writers backends.Writers, work string, prepare func() error, transfers []transfer) error {
	for range captureTries {
		if err := prepare(); err != nil {
			return err
		}
		err := s.tryCapture(ctx, writers, transfers)
		if err == nil {
			return s.syncCopies(transfers)
		}
		if !errors.Is(err, errMoved) {
			return err
		}
		if err := s.top.RemoveAll(ctx, work); err != nil {
			return err
		}
	}
	return errMoved
}

func (s openStore) tryCapture(ctx context.Context, writers backends.Writers, transfers []transfer) error {
	first, alone := transfers[0], len(transfers) == 1
	if !first.live {
		return s.copyAll(ctx, transfers)
	}
	frozen := !writers.Raw() && !slices.ContainsFunc(transfers, func(t transfer) bool { return t.Layout == Directory })
	return writers.Pause(func() error {
		switch {
		case alone && first.Layout == Image && s.top.Reflink(first.path, first.to) == nil:
			return nil
		case alone && first.fuzzy:
			return s.copyAll(ctx, transfers)
		default:
			return s.copyIfStill(ctx, transfers, frozen)
		}
	})
}

// copyIfStill returns errMoved unless every source was the same after the copying as before.
func (s openStore) copyIfStill(ctx context.Context, transfers []transfer, frozen bool) error {
	before, err := s.stamp(ctx, transfers)
	if err != nil {
		return err
	}
	if !frozen {
		time.Sleep(clockTick)
	}
	copyErr := s.copyAll(ctx, transfers)
	after, err := s.stamp(ctx, transfers)
	if err == nil && after != before {
		return errMoved
	}
	return errors.Join(copyErr, err)
}

func (s openStore) stamp(ctx context.Context, transfers []transfer) (sum uint64, err error) {
	for _, t := range transfers {
		stamp, err := s.top.Stamp(ctx, t.path)
		if err != nil {
			return 0, err
		}
		sum += stamp
	}
	return sum, nil
}

func (s openStore) copyAll(ctx context.Context, transfers []transfer) error {
	for _, t := range transfers {
		if err := s.top.Copy(ctx, t.path, t.to); err != nil {
			return err
		}
	}
	return nil
}

// syncCopies runs once the writers are going again.
func (s openStore) syncCopies(transfers []transfer) error {
	for _, t := range transfers {
		if t.Layout == Directory {
			return unix.Syncfs(s.top.Fd()) // far quicker than a sync for each file
		}
		if err := s.top.Sync(t.to); err != nil {
			return err
		}
	}
	return nil
}
