package iscsi

import (
	"context"
	"errors"
	"time"

	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/internal/poll"
)

// retry repeats a step for as long as it is a fault.Busy and there is time, and returns its last result.
func retry(ctx context.Context, limit time.Duration, step func() error) (err error) {
	_ = poll.Until(ctx, limit, "", func() (bool, error) {
		err = step()
		return !errors.Is(err, fault.Busy), nil
	})
	return err
}

// interruptible stops waiting for a system call that a dead portal blocks. The session's recovery timeout ends the call itself.
func interruptible(ctx context.Context, call func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() { done <- call() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fault.Unavailable.Errorf("the target does not answer: %w", ctx.Err())
	}
}

// turn is a lock that a caller stops waiting for when its context ends.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) do(ctx context.Context, work func() error) error {
	select {
	case t <- struct{}{}:
		defer func() { <-t }()
		return work()
	case <-ctx.Done():
		return fault.Busy.Errorf("another volume of the target is being worked on: %w", ctx.Err())
	}
}
