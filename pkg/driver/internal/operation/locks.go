package operation

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

type hold struct {
	op     *Operation
	shared bool
}

// Lock takes all of the keys or none, for the rest of the operation. A key that another holds is a fault.Busy:
// to wait for it would only pile up callers that have since given up.
func Lock(ctx context.Context, keys ...string) error { return take(ctx, hold{op: of(ctx)}, keys) }

// Share is Lock for a reader, which other readers do not hinder.
func Share(ctx context.Context, keys ...string) error {
	return take(ctx, hold{op: of(ctx), shared: true}, keys)
}

var errNoOperation = errors.New("a bug in Hawser asked for a lock that nothing would free; please report it")

// yieldLimit is how long yielding work gets to end. It takes longer only if it is stuck in the kernel.
const yieldLimit = 20 * time.Second

func take(ctx context.Context, want hold, keys []string) error {
	for {
		holder, err := tryToTake(want, keys)
		if holder == nil || holder.yielded == nil || want.op.yielded != nil {
			return err
		}
		holder.cancel()
		select {
		case <-holder.yielded:
		case <-ctx.Done():
			return err
		case <-time.After(yieldLimit):
			return err
		}
	}
}

// tryToTake returns the operation that is in the way, if that is why it fails.
func tryToTake(want hold, keys []string) (*Operation, error) {
	r := want.op.runner
	if r == nil {
		return nil, errNoOperation
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.running[want.op] {
		return nil, errNoOperation
	}
	for _, key := range keys {
		for _, other := range r.locks[key] {
			if other.op != want.op && (!want.shared || !other.shared) {
				return other.op, fault.Busy.Errorf("%s has been running on %s for %s; try again when it has finished",
					other.op.Name, key, time.Since(other.op.Began).Round(time.Millisecond))
			}
		}
	}
	for _, key := range keys {
		r.locks[key] = append(r.locks[key], want)
	}
	want.op.locks = append(want.op.locks, keys...)
	return nil, nil
}

func (r *Runner) unlock(op *Operation) {
	for _, key := range op.locks {
		r.locks[key] = slices.DeleteFunc(r.locks[key], func(h hold) bool { return h.op == op })
		if len(r.locks[key]) == 0 {
			delete(r.locks, key)
		}
	}
}
