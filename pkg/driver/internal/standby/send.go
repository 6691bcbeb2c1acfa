package standby

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// patchesAtOnce is how many passes may be sending their changes. Each reads into several buffers of a MiB.
const patchesAtOnce = 8

// sender is one pass, on the volumes' node.
type sender struct {
	*Manager
	session peers.PassSession
	request passRequest
	arrived time.Time
	feed    *feed
	volumes []followed
	writers *writers
	// planned means that the plan was sent, so that a failure belongs in the stream.
	planned bool
	// asking keeps the questions of two stores, and their answers, in order.
	asking sync.Mutex
	// compared counts the members that have been compared. hasTurn means that the pass holds a share of patching.
	compared atomic.Int32
	hasTurn  bool
}

// Send implements peers.Standbys.
func (m *Manager) Send(ctx context.Context, request json.RawMessage, session peers.PassSession) {
	s := &sender{Manager: m, session: session, arrived: time.Now()}
	spec := operation.Spec{Name: "SendToStandby", Limit: operation.LongLimit, Background: true}
	err := m.Runner.Run(ctx, spec, func(ctx context.Context) error { return s.run(ctx, request) })
	if err != nil && !s.planned {
		d, diverged := errors.AsType[divergence](err)
		refusal := plan{Failure: new(transfer.FailureOf(err)), Diverged: diverged, Ahead: diverged && d.how != missing}
		_ = session.Plan(refusal) // the peer may have left
	}
}

func (s *sender) run(ctx context.Context, request json.RawMessage) (err error) {
	switch err := json.Unmarshal(request, &s.request); {
	case err == nil && s.request.Version != version:
		return fault.Precondition.Errorf("the standby's node speaks version %d, and this release %d; "+
			"finish the upgrade", s.request.Version, version)
	case err != nil, !s.request.valid():
		return fault.Invalid.Errorf("the request for a pass cannot be read")
	}
	if s.feed, err = s.takeFeed(s.request.Members, s.session.Close); err != nil {
		return err
	}
	defer s.feed.serving.Unlock()
	defer context.AfterFunc(s.life, s.session.Close)()
	s.writers = &writers{Manager: s.Manager, ctx: ctx}
	for _, member := range s.request.Members {
		store, v, err := s.findFollowed(ctx, member.Volume)
		if err != nil {
			return err
		}
		s.volumes = append(s.volumes, v)
		s.writers.add(store, v)
	}
	s.feed.learn(s.request.Has)
	if s.request.Flush {
		if err := backends.Flush(s.writers); err != nil {
			return err
		}
	}
	compares := slices.ContainsFunc(s.request.Members, func(m wantedMember) bool { return m.Compare.Length > 0 })
	if !compares && s.feed.idle() {
		return s.session.Plan(plan{Idle: true})
	}
	return s.send(ctx)
}

func (s *sender) send(ctx context.Context) error {
	var planned plan
	for i, v := range s.volumes {
		found, err := s.check(ctx, v, s.request.Members[i])
		if err != nil {
			s.feed.forget()
			return err
		}
		planned.Members = append(planned.Members, found)
	}
	if err := s.feed.follow(ctx, s.volumes); err != nil {
		return err
	}
	s.planned = true
	if err := s.session.Plan(planned); err != nil {
		return err
	}
	return transfer.Write(s.session, func(stream *transfer.Writer) error {
		if err := stream.Begin(headerFor(len(s.volumes))); err != nil {
			return err
		}
		var targets []*target
		for i, found := range planned.Members {
			part := s.request.Members[i].Compare
			part.Offset = max(0, part.Offset-part.Offset%changes.BlockSize)
			targets = append(targets, &target{shifted: shifted{stream, i}, sender: s, size: found.Size, part: part})
		}
		instant, err := s.pass(ctx, targets)
		if err != nil {
			return err
		}
		result := outcome{Instant: rand.Text(), After: instant.Sub(s.arrived)}
		for i, v := range s.volumes {
			next, err := s.advance(ctx, v, s.request.Members[i])
			if err != nil {
				return err
			}
			result.Members = append(result.Members, memberOutcome{next, targets[i].comparedAll})
		}
		s.feed.sent = result.Instant
		return result.write(stream)
	})
}

// pass runs the passes of all the stores, which meet in one pause for their cuts if there are several. The thaw itself
// writes to a filesystem, so a set falls idle only by a pass with no pause. While nothing is written, the stores'
// own instants are as good as one.
func (s *sender) pass(ctx context.Context, targets []*target) (time.Time, error) {
	stores, ctx := errgroup.WithContext(ctx)
	cut := newJointCut(ctx, s.writers, len(s.feed.trails))
	still := s.feed.still()
	instants := make([]time.Time, len(s.feed.trails))
	for n, trail := range s.feed.trails {
		req := backends.PassRequest{Writers: new(*s.writers)}
		if len(s.feed.trails) > 1 && !still {
			req.Writers = &party{jointCut: cut}
		}
		for _, i := range trail.members {
			req.To = append(req.To, targets[i])
		}
		stores.Go(func() error {
			return flight.Guard(func() (err error) {
				instants[n], err = trail.Pass(ctx, req)
				return err
			})
		})
	}
	err := stores.Wait()
	if s.hasTurn {
		s.patching.Release(1)
	}
	if err == nil && still && !s.feed.still() {
		err = fault.Busy.Errorf("the volumes were written to during a pass that paused nothing; the next pass pauses them")
	}
	if s.feed.rested = ""; err == nil {
		s.feed.rested = s.feed.progress()
	}
	return slices.MinFunc(instants, time.Time.Compare), err
}
