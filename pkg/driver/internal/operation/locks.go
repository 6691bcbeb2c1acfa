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
func Lock(ctx context.Context, keys ...string) error { return take(hold{op: of(ctx)}, keys) }

// Share is Lock for a reader, which other readers do not hinder.
func Share(ctx context.Context, keys ...string) error {
	return take(hold{op: of(ctx), shared: true}, keys)
}

var errNoOperation = errors.New("a bug in Hawser asked for a lock that nothing would free; please report it")

func take(want hold, keys []string) error {
	r := want.op.runner
	if r == nil {
		return errNoOperation
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.running[want.op] {
		return errNoOperation
	}
	for _, key := range keys {
		for _, other := range r.locks[key] {
			if other.op != want.op && (!want.shared || !other.shared) {
				return fault.Busy.Errorf("%s has been running on %s for %s; try again when it has finished",
					other.op.Name, key, time.Since(other.op.Began).Round(time.Millisecond))
			}
		}
	}
	for _, key := range keys {
		r.locks[key] = append(r.locks[key], want)
	}
	want.op.locks = append(want.op.locks, keys...)
	return nil
}

func (r *Runner) unlock(op *Operation) {
	for _, key := range op.locks {
		r.locks[key] = slices.DeleteFunc(r.locks[key], func(h hold) bool { return h.op == op })
		if len(r.locks[key]) == 0 {
			delete(r.locks, key)
		}
	}
}
