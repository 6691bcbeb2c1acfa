package volumes

import (
	"cmp"
	"context"
	"slices"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Writers finds what writes to the volumes that are being copied.
type Writers struct {
	Node *node.Node
	// Flush begins a pause on each node that may have one of these volumes of a network store staged.
	Flush func(ctx context.Context, ids []string) []node.Pause
	// Roster precedes a Flush. Its check returns node.Clean unless a node that was not paused may have a volume.
	// Roster fails if this server cannot reach nodes at all.
	Roster func(ctx context.Context, ids []string) (check func() node.Outcome, err error)
	// Paused is told how each pause for a network store went.
	Paused func(store string, outcome node.Outcome)
}

// LockForCopy locks the id that is being made, shares the volumes that it is copied from, and returns their writers.
func (w *Writers) LockForCopy(
	ctx context.Context, s *catalog.Store, made string, handles ...string,
) (backends.Writers, error) {
	if err := operation.Lock(ctx, made, node.ContentsKey(made)); err != nil {
		return nil, err
	}
	var sources []node.Source
	for _, handle := range handles {
		if handle != "" {
			sources = append(sources, node.Source{ID: s.VolumeID(handle), Storage: StorageOf(ctx, s, handle)})
		}
	}
	if s.NodeLocal() {
		return w.Node.Writers(ctx, sources...)
	}
	network := networkWriters{Writers: w, ctx: ctx, store: s, withPods: new(bool)}
	for _, source := range sources {
		if err := operation.Share(ctx, node.ContentsKey(source.ID)); err != nil {
			return nil, err
		}
		network.ids = append(network.ids, source.ID)
	}
	return network, nil
}

// Strict returns writers whose Pause fails unless every writer, on every node, was held back for all of the work.
// It may fail after the work has succeeded. The error wraps the node.Outcome, if the pause began.
// The writers of a local store are strict already, except for raw volumes, of which Raw tells.
func Strict(w backends.Writers) backends.Writers {
	if network, ok := w.(networkWriters); ok {
		network.strict = true
		return network
	}
	return w
}

// networkWriters fail no snapshot unless they are strict, since a network store takes it at one instant
// with or without a pause.
type networkWriters struct {
	*Writers
	ctx    context.Context
	store  *catalog.Store
	ids    []string
	strict bool
	// withPods is set by Pods.Include.
	withPods *bool
}

func (networkWriters) Raw() bool { return false }

func (w networkWriters) Pause(work func() error) error {
	switch {
	case *w.withPods:
		w.strict = true
		return w.pauseStrictly(work)
	// The copy of a share shows by itself that nothing changed.
	case len(w.ids) == 0, w.store.Traits.ShareType != "", !w.store.Traits.Device && !w.strict:
		return work()
	case w.strict:
		return w.pauseStrictly(work)
	}
	outcome, err := w.pause(work)
	if gravity(outcome) > gravity(node.RawBlock) {
		klog.FromContext(w.ctx).Info("The volume was not frozen for all of its snapshot, which is crash-consistent",
			"outcome", string(outcome))
	}
	w.Paused(w.store.Name, outcome)
	return err
}

func (w networkWriters) pauseStrictly(work func() error) error {
	check, err := w.Roster(w.ctx, w.ids)
	if err != nil {
		return err
	}
	outcome := check()
	if outcome == node.Clean {
		outcome, err = w.pause(work)
		if missed := check(); missed != node.Clean {
			outcome = worst(outcome, missed)
		}
	}
	w.Paused(w.store.Name, outcome)
	return cmp.Or(err, outcome.Err())
}

// pause freezes only when every node has flushed, so that one node's flush does not lengthen another's pause.
func (w networkWriters) pause(work func() error) (outcome node.Outcome, err error) {
	pauses := w.Flush(w.ctx, w.ids)
	defer func() { outcome = each(pauses, node.Pause.Thaw) }()
	if frozen := each(pauses, node.Pause.Freeze); w.strict && gravity(frozen) > gravity(node.RawBlock) {
		return frozen, nil
	}
	return "", work()
}

// each takes a step in every pause at once, and returns the worst outcome.
func each(pauses []node.Pause, step func(node.Pause) node.Outcome) node.Outcome {
	outcomes := make([]node.Outcome, len(pauses))
	_ = flight.Each(pauses, func(i int, p node.Pause) error { outcomes[i] = step(p); return nil })
	return worst(append(outcomes, node.NotStaged)...)
}

func worst(outcomes ...node.Outcome) node.Outcome {
	return slices.MaxFunc(outcomes, func(a, b node.Outcome) int { return gravity(a) - gravity(b) })
}

func gravity(outcome node.Outcome) int {
	switch outcome {
	case node.NotStaged:
		return 0
	case node.Clean:
		return 1
	case node.RawBlock:
		return 2
	}
	return 3
}
