package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	// FlushLimit bounds the flush before a pause, during which the pods still write.
	FlushLimit = 10 * time.Second
	// PauseLimit bounds the time for which a snapshot in a network store blocks its volume's writers.
	PauseLimit = backends.PodPauseLimit
	// lockWait lets a call on the volume end. Few take longer.
	lockWait = 2 * time.Second
)

// Outcome says how the pause for a snapshot in a network store went. Unless it is Clean, the snapshot is
// crash-consistent. It is an error only so that it can be the cause of a cancellation.
type Outcome string

// The outcomes, which are a metric's labels.
const (
	// Clean means that the filesystems were frozen for all of the snapshot.
	Clean Outcome = "clean"
	// NotStaged means that no node is known to write to the volume.
	NotStaged Outcome = "not-staged"
	// RawBlock means that a raw block volume was flushed, since it cannot be frozen.
	RawBlock Outcome = "raw-block"
	// NoCgroup means that a directory was flushed, but has a pod whose cgroup is not known.
	NoCgroup Outcome = "no-cgroup"
	// MultiNode means that a volume that its store mounts may have writers on other nodes.
	MultiNode Outcome = "multi-node"
	// OldNode means that a node of an earlier release may have the volume, and would not say so.
	OldNode Outcome = "old-node"
	// Busy means that the volume was being staged, unstaged or expanded, or was given to another pod.
	Busy Outcome = "busy"
	// SlowFlush means that the flush took longer than FlushLimit.
	SlowFlush Outcome = "slow-flush"
	// TimedOut means that the freeze and the snapshot took longer than PauseLimit.
	TimedOut Outcome = "timed-out"
	// Thawed means that another process ended the freeze.
	Thawed Outcome = "thawed"
	// Unreachable means that the controller and the node lost touch.
	Unreachable Outcome = "unreachable"
	// Failed means that the node's log has an error, or that the thaw is waiting for its device.
	Failed Outcome = "failed"
)

func (o Outcome) Error() string { return string(o) }

// Err returns nothing if no writer can have written during the pause, and otherwise the cause and the cure.
func (o Outcome) Err() error {
	kind, why := fault.Unavailable, "the log of its node has the cause"
	switch o {
	case Clean, NotStaged:
		return nil
	case RawBlock:
		kind, why = fault.Precondition, "a raw block volume cannot be frozen; back it up by itself"
	case NoCgroup:
		kind, why = fault.Precondition, "the cgroup of one of its pods was not found; "+
			"kubelet needs cgroupsPerQOS, and the CSIDriver podInfoOnMount"
	case MultiNode:
		kind, why = fault.Precondition, "it may be written on several nodes; back it up by itself"
	case OldNode:
		why = "a node that may have it runs an earlier release; finish the upgrade"
	case Busy:
		why = "it was being staged, unstaged, expanded or given to another pod; try again"
	case SlowFlush:
		why = fmt.Sprintf("its node took over %v to write it out; try again when it is less busy", FlushLimit)
	case TimedOut:
		why = fmt.Sprintf("a pause lasts at most %v; try again when the store is less busy", PauseLimit)
	case Thawed:
		why = "another process ended the pause; try again"
	case Unreachable:
		why = "a node that may have it does not answer the controller; kubectl hawser status says more"
	}
	return kind.Errorf("a volume's writers were not held back for all of the copy (%w): %s", o, why)
}

// pauseKey is the lock that the pauses of a volume share. A backup has ContentsKey for much longer than its pause.
func pauseKey(id string) string { return "the writers of " + id }

// Pausable returns the volumes that are staged for writing, and a channel that is closed when they may have
// changed.
func (n *Node) Pausable() (records []Record, changed <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, record := range n.volumes {
		mount := n.mounts[record.Staging]
		if mount.Volume == record.ID && mount.Connection != nil && !record.Options.ReadOnly {
			records = append(records, record)
		}
	}
	if n.stagedChanged == nil {
		n.stagedChanged = make(chan struct{})
	}
	return records, n.stagedChanged
}

// noteStagedChange wakes the callers of Pausable. The caller holds mu.
func (n *Node) noteStagedChange() {
	if n.stagedChanged != nil {
		close(n.stagedChanged)
		n.stagedChanged = nil
	}
}

// Pause holds back one node's writers of some volumes while a network store takes their snapshot. It begins with
// a flush. Each step returns within a bound, whatever the volumes' devices do. After a failure the rest do nothing.
type Pause interface {
	// Freeze freezes the volumes' filesystems, or pauses the pods of shares and flushes them again, until Thaw or for PauseLimit.
	// It returns Clean while the pause stands, and otherwise what Thaw will return.
	Freeze() Outcome
	// Thaw ends the pause.
	Thaw() Outcome
}

// pause is an operation of its own, which keeps its locks until a freeze that came too late has been undone.
type pause struct {
	caller, ctx context.Context
	// end thaws. The first cause is the outcome, unless it is Clean and result is not.
	end                            context.CancelCauseFunc
	flushed, freeze, frozen, ended chan struct{}
	result                         Outcome
}

// Flush begins a pause by writing out the volumes. The caller must call Thaw.
func (n *Node) Flush(ctx context.Context, runner *operation.Runner, ids []string) Pause {
	p := &pause{
		flushed: make(chan struct{}), freeze: make(chan struct{}), frozen: make(chan struct{}),
		ended: make(chan struct{}), caller: ctx,
	}
	p.ctx, p.end = context.WithCancelCause(ctx)
	spec := operation.Spec{
		Name: "Freeze", Subject: strings.Join(ids, ", "), Limit: operation.ShortLimit, Background: true,
	}
	go func() {
		defer close(p.ended)
		err := runner.Run(p.ctx, spec, func(ctx context.Context) error { return p.run(ctx, n, ids) })
		if p.result = outcomeOf(err); p.result == Failed && !errors.Is(err, context.Canceled) {
			klog.ErrorS(err, "Could not freeze a volume for its snapshot")
		}
		p.end(p.result)
	}()
	defer time.AfterFunc(FlushLimit, func() { p.end(SlowFlush) }).Stop()
	p.await(p.flushed)
	return p
}

func (p *pause) Freeze() Outcome {
	limit := time.AfterFunc(PauseLimit, func() { p.end(TimedOut) })
	context.AfterFunc(p.ctx, func() { limit.Stop() })
	close(p.freeze)
	if p.await(p.frozen); p.ctx.Err() != nil {
		return outcomeOf(context.Cause(p.ctx))
	}
	return Clean
}

func (p *pause) Thaw() Outcome {
	// A caller can see its own context end before the cause has reached ctx.
	p.end(cmp.Or[error](context.Cause(p.caller), Clean))
	result := Failed
	select {
	case <-p.ended:
		result = p.result
	case <-time.After(thawWait):
	}
	if cause := outcomeOf(context.Cause(p.ctx)); cause != Clean {
		return cause
	}
	return result
}

func (p *pause) await(step <-chan struct{}) {
	select {
	case <-step:
	case <-p.ctx.Done():
	}
}

func outcomeOf(err error) Outcome {
	outcome, known := errors.AsType[Outcome](err)
	switch {
	case known:
		return outcome
	case err == nil:
		return Clean
	case errors.Is(err, errThawed):
		return Thawed
	case errors.Is(err, fault.Busy):
		return Busy
	}
	return Failed
}

func (p *pause) run(ctx context.Context, n *Node, ids []string) error {
	var w writers
	var dirs []staged
	err := poll.While(ctx, lockWait, fault.Busy, func() (err error) {
		w, dirs, err = n.lockForPause(ctx, ids)
		return err
	})
	if err != nil {
		return err
	} else if len(dirs) > 0 && dirs[0].Share { // a store has volumes of one kind
		return p.runOnShares(ctx, n, dirs)
	} else if len(dirs) > 0 { // only the member of a set is paused, and that is one volume
		return p.runOnStoreMount(ctx, n, dirs[0])
	} else if len(w.filesystems)+len(w.devices) == 0 {
		return NotStaged
	}
	// Snapshots of a volume whose device is dead block one thread between them.
	flushErr, err := n.flushes.Queue(ctx, strings.Join(ids, "\x00"), w.flush)
	if err := cmp.Or(err, flushErr); err != nil {
		return err
	}
	close(p.flushed)
	select {
	case <-p.freeze:
	case <-ctx.Done():
	}
	if err = ctx.Err(); err == nil {
		err = p.hold(ctx, n, w.filesystems)
	}
	if err == nil && p.ctx.Err() == nil { // the runner, and not the caller, has ended the freeze
		err = ctx.Err()
	}
	if err == nil && w.Raw() {
		return RawBlock
	}
	return err
}

// hold freezes each filesystem on its own, so that one whose device hangs keeps no other frozen past the bound.
func (p *pause) hold(ctx context.Context, n *Node, filesystems []string) error {
	var freezing sync.WaitGroup
	freezing.Add(len(filesystems))
	go func() {
		freezing.Wait()
		close(p.frozen)
	}()
	return flight.Each(filesystems, func(_ int, path string) error {
		release, err := n.freeze(path)
		freezing.Done()
		if err != nil {
			return err
		}
		<-ctx.Done()
		return release()
	})
}

func (n *Node) lockForPause(ctx context.Context, ids []string) (w writers, dirs []staged, err error) {
	w = writers{node: n}
	for _, id := range ids {
		if err := operation.Share(ctx, ContentsKey(id), pauseKey(id)); err != nil {
			return w, nil, err
		}
		record, _, err := n.Record(id)
		switch volume, ok := n.connected(record); {
		case !ok, volume.Options.ReadOnly:
		case volume.onDevice():
			err = w.add(ctx, volume)
		default:
			dirs = append(dirs, volume)
		}
		if err != nil {
			return w, nil, err
		}
	}
	return w, dirs, nil
}
