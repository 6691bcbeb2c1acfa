package rbd

import (
	"context"

	"github.com/hawser-csi/hawser/internal/fault"
)

// uninterrupted runs work on an image that cannot or must not be cancelled, and may block while Ceph is away.
// When ctx ends it leaves the work running, and settle waits for it.
func (s *store) uninterrupted(ctx context.Context, image string, work func() error) error {
	if err := s.settle(ctx, image); err != nil {
		return err
	}
	var outcome error
	done := make(chan struct{})
	s.pending.Store(image, done)
	go func() {
		outcome = work()
		s.pending.CompareAndDelete(image, done)
		close(done)
	}()
	if err := await(ctx, done); err != nil {
		return err
	}
	return outcome
}

func (s *store) settle(ctx context.Context, image string) error {
	entry, _ := s.pending.Load(image)
	if done, ok := entry.(chan struct{}); ok {
		return await(ctx, done)
	}
	return nil
}

func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return fault.Unavailable.Errorf("still waiting for Ceph: %w", ctx.Err())
	}
}
