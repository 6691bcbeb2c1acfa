package lvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// probeFor is how long the volumes of a pod are watched, to tell whether their cut needs a pause.
const probeFor = 100 * time.Millisecond

// trail keeps a snapshot of each volume at the last delivered pass, and sends what a new snapshot adds to that.
type trail struct {
	*store
	members []*member
}

type member struct {
	volume
	// base is the last delivered pass, and next one that may be delivered. They may be the same.
	base, next cut
}

// cut is a volume at one instant.
type cut struct {
	*passSnapshot
	// before was read before the instant.
	before activity
}

func (s *store) Follow(ctx context.Context, handles []string) (backends.Trail, error) {
	in, err := s.readInventory(ctx)
	t := &trail{store: s}
	for _, handle := range handles {
		v, absent := in.volume(handle)
		err, t.members = cmp.Or(err, absent), append(t.members, &member{volume: v})
	}
	return t, err
}

func (t *trail) unchanged(m *member, since cut) bool {
	return since.before.same(t.activityOf(m.volume, since.before.device))
}

func (t *trail) Idle() bool {
	return !slices.ContainsFunc(t.members, func(m *member) bool { return !t.unchanged(m, m.base) })
}

func (t *trail) Progress() (all string) {
	for _, m := range t.members {
		now := t.activityOf(m.volume, m.next.before.device)
		if now.writes == "" || now.device != m.next.before.device { // the kernel may not count that device's writes
			return ""
		}
		all += fmt.Sprint(now)
	}
	return all
}

func (t *trail) Delivered() {
	for _, m := range t.members {
		if m.base.passSnapshot != m.next.passSnapshot {
			t.discard(m.base.passSnapshot)
		}
		m.base = m.next
	}
	go t.sweepAndLog()
}

func (t *trail) Close() {
	t.dropNext()
	for _, m := range t.members {
		t.discard(m.base.passSnapshot)
	}
	t.sweepAndLog()
}

func (t *trail) dropNext() {
	for _, m := range t.members {
		if m.next.passSnapshot != m.base.passSnapshot {
			t.discard(m.next.passSnapshot)
		}
		m.next = m.base
	}
}

func (t *trail) Pass(ctx context.Context, req backends.PassRequest) (time.Time, error) {
	began := time.Now()
	keep, err := t.cut(ctx, req.Writers)
	for i := 0; i < len(t.members) && err == nil; i++ {
		err = t.send(ctx, t.members[i], req.To[i])
	}
	if err != nil {
		t.dropNext()
	}
	for _, m := range t.members {
		if !keep {
			t.discard(m.next.passSnapshot)
		}
	}
	go t.sweepAndLog()
	return began, err
}

// cut takes the pass's snapshots, and reports whether they may stay as the next pass's bases. They may not in a pool
// that fails writes as soon as it is full, since they could not yield in time.
func (t *trail) cut(ctx context.Context, w backends.Writers) (keep bool, err error) {
	take := func(how func(inventory) error) error {
		t.dropNext()
		return t.applyAndWait(ctx, func(in inventory) error {
			keep = in.pool.WhenFull != "error"
			return how(in)
		})
	}
	together := func(in inventory) error {
		var handles []string
		for _, m := range t.members {
			handles = append(handles, m.handle())
		}
		return in.whileSuspended(ctx, handles, func() error { return t.takeAll(ctx, in, t.members) })
	}
	if _, inSet := w.(backends.SetWriters); inSet { // whose other members may need the changeSlot
		for !backends.CutNow(w) {
			if !poll.Sleep(ctx, probeFor) {
				break
			}
		}
		err = w.Pause(func() error {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, setPauseLimit)
			defer cancel()
			return take(together)
		})
		return keep, err
	}
	if order, quiet := t.probe(ctx); quiet {
		if err = take(func(in inventory) error { return t.takeRunning(ctx, in, order) }); !errors.Is(err, errWritten) {
			return keep, err
		}
	}
	err = take(func(in inventory) error { return w.Pause(func() error { return together(in) }) })
	return keep, err
}

// probe reports whether at most one of the volumes is being written to, and puts that one last.
func (t *trail) probe(ctx context.Context) (order []*member, quiet bool) {
	if len(t.members) == 1 {
		return t.members, true
	}
	var before []cut
	for _, m := range t.members {
		before = append(before, cut{before: t.activityOf(m.volume, m.base.before.device)})
	}
	poll.Sleep(ctx, probeFor)
	var busy []*member
	for i, m := range t.members {
		if t.unchanged(m, before[i]) {
			order = append(order, m)
		} else {
			busy = append(busy, m)
		}
	}
	return append(order, busy...), len(busy) <= 1
}

var errWritten = errors.New("several volumes were written to")

// takeRunning pauses nothing. The last snapshot's instant is that of all, if the others' volumes were still until then.
// A freeze would not let volumes fall idle, since the thaw itself writes to them.
func (t *trail) takeRunning(ctx context.Context, in inventory, order []*member) error {
	if err := t.takeAll(ctx, in, order); err != nil {
		return err
	}
	if slices.ContainsFunc(order[:len(order)-1], func(m *member) bool { return !t.unchanged(m, m.next) }) {
		return errWritten
	}
	return nil
}

func (t *trail) takeAll(ctx context.Context, in inventory, members []*member) error {
	for _, m := range members {
		v, err := in.volume(m.handle())
		if err != nil {
			return err
		}
		m.volume = v
		if t.holds(m.base.passSnapshot) && t.unchanged(m, m.base) {
			continue
		}
		before := t.activityOf(m.volume, m.base.before.device)
		// A read would wait for a gate that is suspended, but this device lies below the gate.
		if before.device != "" && !counts(before.device) {
			before = activity{}
		}
		taken, err := in.takeForPass(ctx, m.volume)
		if err != nil {
			return err
		}
		m.next = cut{taken, before}
	}
	return nil
}

func (t *trail) send(ctx context.Context, m *member, to backends.PassTarget) error {
	if m.Size != to.Size() {
		return fault.Busy.Errorf("the volume grew during the pass")
	}
	from, err := t.openForPass(ctx, m.next.passSnapshot)
	if err != nil {
		return err
	}
	delta, known := t.delta(ctx, m, from)
	if err = to.Compare(ctx, from.File, !known); err == nil {
		err = changes.Patch(ctx, from.File, to, delta...)
	}
	if !t.holds(m.next.passSnapshot) {
		return fault.NoSpace.Errorf("the pass's snapshot has yielded its room in %s to pods; grow the pool with lvextend",
			t.path(t.pool))
	}
	return err
}

// delta returns where a member's next snapshot differs from its base, if that can be known.
func (t *trail) delta(ctx context.Context, m *member, next opened) (extents []changes.Extent, known bool) {
	if !t.holds(m.base.passSnapshot) || m.base.passSnapshot == m.next.passSnapshot {
		return nil, t.holds(m.base.passSnapshot)
	}
	all, err := t.changed(ctx, next, m.base.ThinID)
	if err != nil {
		klog.FromContext(ctx).Info("Comparing all of a volume, since its changes cannot be listed", "err", err)
		return nil, false
	}
	_ = changes.Of(all...).RoundedOut(changes.BlockSize, next.Size)(func(e changes.Extent) error {
		extents = append(extents, e)
		return nil
	})
	if !t.holds(m.base.passSnapshot) { // its number may have been another volume's by then
		return nil, false
	}
	return extents, true
}
