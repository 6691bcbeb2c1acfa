package standby

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
)

// writers are those of a set's volumes. They lock the volumes only for the length of each call, and a CSI call waits
// for that, so that passes keep no pod from starting or stopping, and no volume from growing or going.
type writers struct {
	*Manager
	ctx      context.Context
	sources  []node.Source
	withPods bool
}

func (w *writers) add(s *catalog.Store, v followed) {
	at := 0
	if s.Traits.Suspends { // the node goes by the last source
		at = len(w.sources)
	}
	w.sources = slices.Insert(w.sources, at, node.Source{ID: v.id, Storage: volumes.StorageOf(w.ctx, s, v.handle)})
}

func (w *writers) locked(work func(backends.Writers) error) error {
	spec := operation.Spec{Name: "PauseForStandby", Limit: operation.LongLimit, Background: true, Preemptible: true}
	return w.Runner.Run(w.ctx, spec, func(ctx context.Context) error {
		found, err := w.Node.Writers(ctx, w.sources...)
		if err != nil {
			return err
		}
		return work(found)
	})
}

func (w *writers) Pause(work func() error) error {
	return w.locked(func(found backends.Writers) error {
		backends.PodsOf(found).Include(w.withPods)
		return found.Pause(work)
	})
}

// Raw is true in doubt.
func (w *writers) Raw() bool {
	raw := true
	_ = w.locked(func(found backends.Writers) error { raw = found.Raw(); return nil })
	return raw
}

func (w *writers) Pods() backends.Pods { return pods{w} }

type pods struct{ *writers }

func (p pods) Include(pods bool) { p.withPods = pods }

func (p pods) Flush() error {
	return p.locked(func(found backends.Writers) error { return backends.PodsOf(found).Flush() })
}

// jointCut is one pause, in which the passes of several stores take their cuts.
type jointCut struct {
	ctx     context.Context
	writers *writers
	parties int
	// done is closed once err is set.
	done chan struct{}
	err  error

	mu      sync.Mutex
	ready   map[*party]bool
	cuts    []func() error
	started bool
}

func newJointCut(ctx context.Context, w *writers, parties int) *jointCut {
	return &jointCut{ctx: ctx, writers: w, parties: parties, done: make(chan struct{}), ready: map[*party]bool{}}
}

// party implements backends.SetWriters for one store.
type party struct {
	*jointCut
	paused bool
}

func (p *party) Raw() bool    { return p.writers.Raw() }
func (p *party) Flush() error { return backends.Flush(p.writers) }

func (p *party) CutNow() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ready[p] = true
	return len(p.ready) == p.parties
}

// Pause lets the last party to arrive run the cuts of all.
func (p *party) Pause(cut func() error) error {
	if p.paused {
		return fault.Busy.Errorf("a store missed the cut that it shared with another; the next pass tries again")
	}
	p.paused = true
	p.mu.Lock()
	p.ready[p], p.cuts = true, append(p.cuts, cut)
	last := len(p.cuts) == p.parties && p.ctx.Err() == nil
	p.started = last
	p.mu.Unlock()
	if last {
		defer close(p.done)
		p.err = p.run()
		return p.err
	}
	select {
	case <-p.done:
		return p.err
	case <-p.ctx.Done():
	}
	p.mu.Lock()
	running := p.started
	p.mu.Unlock()
	if running { // this party's cut uses what the party is about to close
		<-p.done
	}
	return p.ctx.Err()
}

// run pauses the pods of a raw volume too, since nothing else holds that volume still between the stores' cuts.
func (c *jointCut) run() error {
	return c.writers.locked(func(found backends.Writers) error {
		if pods := backends.PodsOf(found); found.Raw() {
			pods.Include(!errors.Is(pods.Flush(), backends.ErrNoPods))
		}
		return found.Pause(func() error {
			return flight.Each(c.cuts, func(_ int, cut func() error) error { return cut() })
		})
	})
}
