package relay

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	// sweepEvery finds what a killed controller's last request made late, and what a second controller left.
	sweepEvery = 10 * time.Minute
	// releaseLimit is how long a node gets to disconnect, before the store cuts it off.
	releaseLimit = time.Minute
	// asksAtOnce bounds a question to every node.
	asksAtOnce = 64
)

// mark puts a handle into inUse or released, or takes it out.
func (s *Store) mark(set map[string]bool, handle string, member bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if member {
		set[handle] = true
	} else {
		delete(set, handle)
	}
}

func (s *Store) marked(set map[string]bool, handle string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return set[handle]
}

// KeepClean removes unused scratch volumes until ctx ends. A store that has no credentials of its own is cleaned only
// by the calls that bring some.
func (s *Store) KeepClean(ctx context.Context) {
	spec := operation.Spec{Name: "Sweep", Store: s.store.Name, Limit: operation.ShortLimit, Background: true}
	for pause := time.Second; s.store.SelfSufficient(); {
		err := s.runner.Run(ctx, spec, func(ctx context.Context) error {
			secrets, err := s.store.Secrets(ctx, nil)
			if err != nil {
				return err
			}
			return s.sweep(ctx, secrets)
		})
		wait := sweepEvery
		if err == nil {
			pause = time.Second
		} else {
			wait, pause = pause, min(2*pause, sweepEvery)
		}
		// A volume is in use for another controller's copy, or as the parent of a ZFS clone.
		if err != nil && !errors.Is(err, fault.InUse) && ctx.Err() == nil {
			klog.ErrorS(err, "Could not look for or remove unused scratch volumes")
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		case <-s.sweepSoon:
		}
	}
}

func (s *Store) sweepLater() {
	time.AfterFunc(time.Second, func() {
		select {
		case s.sweepSoon <- struct{}{}:
		default:
		}
	})
}

// sweep removes the scratch volumes that neither this server nor any node that answers is using.
// If a silent node does use one, its copy fails, and nothing is lost.
func (s *Store) sweep(ctx context.Context, secrets backends.Secrets) error {
	handles, err := s.Scratches(ctx, secrets)
	for _, handle := range handles {
		if s.marked(s.inUse, handle) {
			continue
		}
		failure := s.releaseEverywhere(ctx, handle)
		if failure == nil {
			failure = s.remove(ctx, backends.Ref{Handle: handle, Secrets: secrets})
			s.mark(s.released, handle, failure != nil)
		}
		err = errors.Join(err, failure)
	}
	return err
}

func (s *Store) releaseEverywhere(ctx context.Context, handle string) error {
	if s.marked(s.released, handle) {
		return nil
	}
	nodes, _ := s.nodes(ctx) // the nodes may never come back
	var asks errgroup.Group
	asks.SetLimit(asksAtOnce)
	for _, node := range nodes {
		asks.Go(func() error {
			if err := s.release(ctx, node, handle); fault.Of(err) == fault.Busy {
				return fault.InUse.Errorf("node %s: %w", node.Name, err)
			}
			return nil
		})
	}
	return asks.Wait()
}

// release waits for the node to disconnect, since a device that is taken away under it is slow to remove.
func (s *Store) release(ctx context.Context, node Node, handle string) error {
	ctx, cancel := context.WithTimeout(ctx, releaseLimit)
	defer cancel()
	conn, err := node.Dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = newSession(conn).ask(claim{Store: s.store.Name, Handle: handle, Release: true})
	return err
}

func (s *Store) remove(ctx context.Context, scratch backends.Ref) error {
	ctx, cancel := context.WithTimeout(ctx, operation.ShortLimit)
	defer cancel()
	if err := fault.NotFound.Ignore(s.detach(ctx, scratch)); err != nil {
		return err
	}
	return fault.NotFound.Ignore(s.Delete(ctx, scratch))
}

func (s *Store) detach(ctx context.Context, scratch backends.Ref) (err error) {
	if attacher, ok := s.store.Adapter.(backends.Attacher); ok {
		_, err = attacher.Detach(ctx, scratch, backends.Node{})
	}
	return err
}
