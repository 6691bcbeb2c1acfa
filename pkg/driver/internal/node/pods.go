package node

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/linux/cgroup"
	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// stopWait is how long a pause waits for tasks to leave their system calls. One that stays longer may be waiting for
// a filesystem that is frozen for the same set. It cannot return to its program, so the pause goes on beside it.
const stopWait = 500 * time.Millisecond

// kubeletTarget has the pod's UID, which the records of earlier releases lack. It overrules the volume context,
// in which a volume's own attributes can name any pod if the CSIDriver lacks podInfoOnMount.
var kubeletTarget = regexp.MustCompile(`/pods/([^/]+)/volumes/kubernetes\.io~csi/[^/]+/mount$`)

func (m mountRecord) podUID() string {
	if match := kubeletTarget.FindStringSubmatch(m.Path); match != nil {
		return match[1]
	}
	return m.PodUID
}

// podsOf returns the UIDs of the pods that may write to the volumes.
func (n *Node) podsOf(ids []string) (uids []string) {
	for _, id := range ids {
		for _, target := range n.targetsOf(id) {
			if !target.Options.ReadOnly {
				uids = append(uids, target.podUID())
			}
		}
	}
	slices.Sort(uids)
	return slices.Compact(uids)
}

// cgroupsOf fails with NotStaged or NoCgroup.
func cgroupsOf(uids []string) (cgroups []fsfreeze.Cgroup, err error) {
	if len(uids) == 0 {
		return nil, NotStaged
	}
	for _, uid := range uids {
		dir, err := cgroup.FreezerOfPod(uid)
		if err != nil {
			klog.V(2).InfoS("A pod cannot be paused", "err", err)
			return nil, NoCgroup
		}
		cgroups = append(cgroups, fsfreeze.Cgroup(dir))
	}
	return cgroups, nil
}

// withPodsPaused runs work while the volumes' pods are paused, and tells it whether all their tasks have stopped.
// The pods go on when ctx ends or after PauseLimit, even if work hangs. The error of a pause that failed is an Outcome,
// unless the node is at fault.
func (n *Node) withPodsPaused(ctx context.Context, ids []string, work func(stopped bool)) error {
	uids := n.podsOf(ids)
	cgroups, err := cgroupsOf(uids)
	if err != nil {
		return err
	}
	n.watchdog.ensure(n.dir)
	deadline := time.Now().Add(PauseLimit)
	ctx, end := context.WithDeadline(ctx, deadline)
	defer end()
	// Each pod's pause ends by itself, so that a state disk that hangs at one mark keeps no other pod paused.
	var pauses errgroup.Group
	for _, c := range cgroups {
		var pause *fsfreeze.PodPause
		if pause, err = fsfreeze.PausePod(n.dir, c, deadline); err != nil {
			break
		}
		pauses.Go(func() error {
			<-ctx.Done()
			if lasted, err := pause.End(); lasted || err != nil {
				return err
			}
			return Thawed
		})
	}
	if err == nil {
		stopErr := poll.Until(ctx, stopWait, "the pods to stop", func() (bool, error) {
			return !slices.ContainsFunc(cgroups, func(c fsfreeze.Cgroup) bool { return !c.Stopped() }), nil
		})
		work(stopErr == nil)
	}
	end()
	switch err = cmp.Or(err, pauses.Wait()); {
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return TimedOut
	case err != nil:
		return err
	case slices.ContainsFunc(n.podsOf(ids), func(uid string) bool { return !slices.Contains(uids, uid) }):
		return Busy
	}
	return nil
}

// localPods implements backends.Pods for a node-local store.
type localPods struct {
	node     *Node
	store    string
	ids      []string
	included bool
}

// add leaves out a volume whose filesystem can be frozen.
func (p *localPods) add(record Record) {
	if volume, ok := p.node.connected(record); ok && (!volume.onDevice() || volume.Options.Block) {
		p.store, p.ids = record.Store, append(p.ids, record.ID)
	}
}

func (p *localPods) Include(pods bool) { p.included = pods }

func (p *localPods) Flush() error {
	var stopped bool
	err := p.node.withPodsPaused(context.Background(), p.ids, func(all bool) { stopped = all })
	if err == nil && !stopped {
		return backends.ErrWritesPending
	}
	return explainPause(err)
}

// pause only runs work unless the pods are included.
func (p *localPods) pause(work func() error) (err error) {
	if !p.included {
		return work()
	}
	pauseErr := p.node.withPodsPaused(context.Background(), p.ids, func(bool) { err = work() })
	p.node.PodsPaused(p.store, outcomeOf(pauseErr))
	return cmp.Or(err, explainPause(pauseErr))
}

// explainPause adds the cause and the cure to an error of withPodsPaused.
func explainPause(err error) error {
	switch outcome := outcomeOf(err); outcome {
	case Failed:
		return err
	case NotStaged:
		return backends.ErrNoPods
	default:
		return outcome.Err()
	}
}

// runOnShares is run for volumes that a server shares, which can only see what this node has written out.
func (p *pause) runOnShares(ctx context.Context, n *Node, shares []staged) error {
	var ids []string
	w := writers{node: n}
	for _, share := range shares {
		ids, w.filesystems = append(ids, share.ID), append(w.filesystems, share.mountPoint())
	}
	flush := func() error {
		flushErr, err := n.flushes.Queue(ctx, strings.Join(ids, "\x00"), w.flush)
		return cmp.Or(err, flushErr)
	}
	if err := flush(); err != nil {
		return err
	}
	if _, err := cgroupsOf(n.podsOf(ids)); err != nil {
		return err
	}
	close(p.flushed)
	select {
	case <-p.freeze:
	case <-ctx.Done(): // the caller wanted only the flush
		return nil
	}
	var flushErr error
	err := n.withPodsPaused(ctx, ids, func(bool) {
		if flushErr = flush(); flushErr == nil {
			close(p.frozen)
			<-ctx.Done()
		}
	})
	if err = cmp.Or(err, flushErr); err == nil && p.ctx.Err() == nil { // the runner has ended the pause
		return ctx.Err()
	}
	return err
}
