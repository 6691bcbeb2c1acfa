package server

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// locks refuses a second call on a busy volume. Queueing it would only pile up callers that have since given up.
type locks struct {
	mu   sync.Mutex
	held map[string][]hold
}

type hold struct {
	call   *call
	shared bool
}

// lock takes ids or paths for the rest of the call.
func (l *locks) lock(ctx context.Context, keys ...string) error {
	return l.take(hold{call: callOf(ctx)}, keys)
}

// share lets other calls share the keys too, as restores from one snapshot do.
func (l *locks) share(ctx context.Context, keys ...string) error {
	return l.take(hold{call: callOf(ctx), shared: true}, keys)
}

func (l *locks) take(want hold, keys []string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, key := range keys {
		for _, other := range l.held[key] {
			if other.call != want.call && (!want.shared || !other.shared) {
				return fault.Busy.Errorf("%s has been running on %s for %s; try again when it has finished",
					other.call.method, key, time.Since(other.call.began).Round(time.Millisecond))
			}
		}
	}
	if l.held == nil {
		l.held = map[string][]hold{}
	}
	for _, key := range keys {
		l.held[key] = append(l.held[key], want)
	}
	want.call.keys = append(want.call.keys, keys...)
	return nil
}

func (l *locks) release(c *call) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, key := range c.keys {
		if l.held[key] = slices.DeleteFunc(l.held[key], func(h hold) bool { return h.call == c }); len(l.held[key]) == 0 {
			delete(l.held, key)
		}
	}
}
