package pathstore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// Kubernetes repeats a refused call for ever. A repeat copies nothing while the cause of the refusal lasts.
const (
	// The sources must first hold still for as long as two passes took, within these bounds.
	shortestWatch, longestWatch = time.Second, 5 * time.Second
	// If the pods could be paused, a rest follows that is so many times as long as their pauses, and as the wasted copy.
	restPerPause, restPerCopy = 60, 10
	// It also doubles with each refusal within these bounds, since Kubernetes comes to wait minutes between repeats.
	shortestRest, longestDoubledRest = time.Minute, time.Hour
	// forgetRefusal outlasts the longest time between two repeats.
	forgetRefusal = time.Hour
)

type refusal struct {
	err error
	// watch is how long the sources must hold still for a new try.
	watch time.Duration
	// rest is when the pods may be paused again. It is zero if they could not be paused.
	rest       time.Time
	restLength time.Duration
	repeated   time.Time
}

// refusals are keyed by the paths of their sources.
type refusals struct {
	mu  sync.Mutex
	all map[string]refusal
}

func refusalKey(transfers []transfer) (key string) {
	for _, t := range transfers {
		key += t.path + "\x00"
	}
	return key
}

func (r *refusals) find(transfers []transfer) (refusal, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.all, func(_ string, old refusal) bool { return time.Since(old.repeated) > forgetRefusal })
	found, ok := r.all[refusalKey(transfers)]
	return found, ok
}

func (r *refusals) remember(transfers []transfer, last refusal) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.all == nil {
		r.all = map[string]refusal{}
	}
	last.repeated = time.Now()
	r.all[refusalKey(transfers)] = last
	return last.err
}

func (r *refusals) forget(transfers []transfer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.all, refusalKey(transfers))
}

// refuse explains why no cut counted.
func (c *treeCapture) refuse(cause error) error {
	last := refusal{watch: min(max(2*c.took, shortestWatch), longestWatch)}
	why := cause.Error()
	switch {
	case c.unpausable == nil:
		before, _ := c.refusals.find(c.transfers)
		last.restLength = max(restPerPause*c.paused, restPerCopy*c.firstTook,
			shortestRest, min(2*before.restLength, longestDoubledRest))
		last.rest = time.Now().Add(last.restLength)
		why += fmt.Sprintf(" (while it changes, it is not tried again before %s)", last.rest.UTC().Format(time.RFC3339))
	case errors.Is(cause, errKeptChanging):
		why = fmt.Sprintf("it kept changing, and its writers cannot be paused: %v", c.unpausable)
	}
	last.err = fault.InUse.Errorf("the source cannot be copied at one instant: %s; "+
		"stop its writers meanwhile, or use a class with allowFuzzyCopy", why)
	return c.refusals.remember(c.transfers, last)
}

// refuseAgain repeats the last refusal of these sources, unless they have stopped changing or can be paused now.
func (c *treeCapture) refuseAgain(ctx context.Context) error {
	last, ok := c.refusals.find(c.transfers)
	if !ok {
		return nil
	}
	if c.remote || time.Now().After(last.rest) {
		if c.flush(); c.unpausable == nil && time.Now().After(last.rest) {
			return nil
		}
	}
	before, err := c.stamp(ctx)
	if err == nil && !poll.Sleep(ctx, last.watch) {
		return ctx.Err()
	}
	if c.remote {
		c.flush()
	}
	after, afterErr := c.stamp(ctx)
	err = errors.Join(err, afterErr)
	if errors.Is(err, tree.ErrHidesWrites) || errors.Is(err, tree.ErrMoved) || err == nil && before != after {
		return c.refusals.remember(c.transfers, last)
	}
	return nil // the copy reports any other failure
}

// stamp changes with any later write to a source that cannot be frozen.
func (c *treeCapture) stamp(ctx context.Context) (stamp uint64, err error) {
	err = c.withFreshCache(ctx, func(in openStore) error {
		for _, t := range c.transfers {
			if !t.isDirectory() && !c.raw {
				continue
			}
			summary, err := in.top.Scan(ctx, t.path)
			if err == nil {
				err = in.top.ExposeMappedWrites(ctx, t.path)
			}
			if stamp += summary.Stamp; err != nil {
				return err
			}
		}
		return nil
	})
	return stamp, err
}
