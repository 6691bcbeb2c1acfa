// Package trim gives the space of deleted files back to the stores that ask for it.
package trim

import (
	"context"
	"errors"
	"hash/crc32"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

const (
	// maxSlots is how many parts a period has, unless they would be shorter than a second.
	maxSlots = 96
	// stepLimit is how long a dead device can hold up the other volumes.
	stepLimit = time.Minute
	// busyWaits is how many times Now waits a second for a volume that other work holds.
	busyWaits = 30
)

// Volumes are those staged on this node.
type Volumes interface {
	Trimmable(store string) []string
	Trim(ctx context.Context, id string, offset int64) (mounter.TrimStep, error)
}

// Trimmer trims one volume at a time. A hash of the volume's id picks its slot in the store's period.
// That spreads the work over time and over the nodes, and a restart needs no record of what was trimmed.
type Trimmer struct {
	runner  *operation.Runner
	volumes Volumes
	stores  []*catalog.Store
	ended   func(store string, outcome adminapi.TrimOutcome)
	turn    flight.Slots
}

// New makes a Trimmer, which tells ended of each volume's outcome.
func New(
	runner *operation.Runner, volumes Volumes, stores []*catalog.Store, ended func(string, adminapi.TrimOutcome),
) *Trimmer {
	return &Trimmer{runner, volumes, stores, ended, flight.NewSlots(1, "another trim")}
}

// Run returns when ctx ends, or at once if no store asks for trims.
func (t *Trimmer) Run(ctx context.Context) {
	var group sync.WaitGroup
	for _, s := range t.stores {
		if s.TrimEvery > 0 {
			group.Go(func() { t.follow(ctx, s.Name, s.TrimEvery) })
		}
	}
	group.Wait()
}

func (t *Trimmer) follow(ctx context.Context, store string, every time.Duration) {
	slots := min(maxSlots, int64(every/time.Second))
	width := int64(every) / slots
	// due has the unfinished pass of each volume whose slot has come.
	due := map[string]*pass{}
	for last := time.Now().UnixNano() / width; ; {
		if !poll.Sleep(ctx, time.Duration(width-time.Now().UnixNano()%width)) {
			return
		}
		now := time.Now().UnixNano() / width
		for _, id := range t.volumes.Trimmable(store) {
			slotsAgo := (now%slots + slots - int64(crc32.ChecksumIEEE([]byte(id)))%slots) % slots
			if _, begun := due[id]; !begun && slotsAgo < now-last {
				due[id] = newPass(store, id)
			}
		}
		last = now
		for _, id := range slices.Sorted(maps.Keys(due)) {
			if t.advance(ctx, due[id]); due[id].ended {
				delete(due, id)
			}
		}
	}
}

// Now trims the volumes that are asked for, whatever their stores' periods, and returns when all have ended.
func (t *Trimmer) Now(ctx context.Context, req adminapi.TrimRequest) (results []adminapi.Trimmed, _ error) {
	for _, s := range t.stores {
		for _, id := range t.volumes.Trimmable(s.Name) {
			if len(req.Volumes) > 0 && !slices.Contains(req.Volumes, id) {
				continue
			}
			p := newPass(s.Name, id)
			for waits := 0; !p.ended; waits++ {
				before := p.offset
				if t.advance(ctx, p); p.offset != before {
					waits = 0
				}
				if !p.ended && (waits == busyWaits || !poll.Sleep(ctx, time.Second)) {
					p.Outcome, p.ended = adminapi.TrimFailed, true
				}
			}
			if p.Outcome != "" {
				results = append(results, p.Trimmed)
			}
		}
	}
	return results, ctx.Err()
}

// pass is one trim of a volume. It ends with no outcome if the volume is unstaged meanwhile.
type pass struct {
	adminapi.Trimmed
	store  string
	offset int64
	ended  bool
}

func newPass(store, id string) *pass {
	return &pass{Trimmed: adminapi.Trimmed{Volume: id}, store: store}
}

// advance waits for its turn, and goes on with a pass until that ends or has to give way to a CSI call.
func (t *Trimmer) advance(ctx context.Context, p *pass) {
	err := t.turn.Do(ctx, func() error { return t.takeSteps(ctx, p) })
	switch {
	case err == nil:
		p.Outcome = adminapi.TrimDone
	case errors.Is(err, fault.Busy), errors.Is(err, fault.Unavailable), ctx.Err() != nil:
		klog.V(2).InfoS("A trim will go on later", "reason", err)
	case errors.Is(err, fault.NotFound):
		p.ended = true
	case errors.Is(err, fault.Unsupported):
		klog.V(2).InfoS("A volume cannot be trimmed", "reason", err)
		p.Outcome = adminapi.TrimUnsupported
	default:
		klog.ErrorS(err, "A trim failed")
		p.Outcome = adminapi.TrimFailed
	}
	if p.Reason = ""; err != nil {
		p.Reason = err.Error()
	}
	if p.Outcome != "" {
		p.ended = true
		t.ended(p.store, p.Outcome)
	}
}

func (t *Trimmer) takeSteps(ctx context.Context, p *pass) error {
	spec := operation.Spec{
		Name: "Trim", Store: p.store, Subject: "volume " + p.Volume, Limit: stepLimit, Background: true, Preemptible: true,
	}
	for ctx.Err() == nil {
		// A step may outlive the wait for it, so its results are read only if the wait succeeds.
		var step mounter.TrimStep
		var preempted bool
		offset := p.offset
		err := t.runner.Await(ctx, spec, func(ctx context.Context) (err error) {
			step, err = t.volumes.Trim(ctx, p.Volume, offset)
			preempted = ctx.Err() != nil
			return err
		})
		if err != nil {
			return err
		}
		p.offset, p.Bytes = step.Next, p.Bytes+min(step.Discarded, max(0, step.Free-p.Bytes))
		if step.Next == 0 {
			return nil
		} else if preempted {
			return fault.Busy.Errorf("a call needs the volume")
		}
	}
	return ctx.Err()
}
