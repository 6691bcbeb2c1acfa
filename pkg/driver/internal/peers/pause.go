package peers

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
)

const (
	renewEvery = 500 * time.Millisecond
	// renewalLimit is how long a node keeps a pause after the controller's last word.
	renewalLimit = 3 * time.Second
	// stepLimit is longer than the node's own bound on any step.
	stepLimit = max(node.FlushLimit, node.PauseLimit) + 2*time.Second
)

// Staged is the volumes of network stores that this node writes to.
type Staged interface {
	// IDs also returns a channel that is closed when they may have changed.
	IDs() (ids []string, changed <-chan struct{})
	// Flush begins a pause of these volumes, which ends with ctx at the latest.
	Flush(ctx context.Context, ids []string) node.Pause
}

// fingerprint stands for a volume's id, so that the controller keeps 8 bytes for each staged volume.
// Two ids that share one cost a needless call.
type fingerprint uint64

func fingerprintOf(id string) fingerprint {
	sum := sha256.Sum256([]byte(id))
	return fingerprint(binary.BigEndian.Uint64(sum[:]))
}

// fingerprints is sorted, and never nil.
func fingerprints(ids []string) []fingerprint {
	all := make([]fingerprint, len(ids))
	for i, id := range ids {
		all[i] = fingerprintOf(id)
	}
	slices.Sort(all)
	return all
}

type pauseRequest struct {
	IDs []string `json:"ids"`
}

// step is what the controller sends during a pause. Each renews the pause.
type step string

const (
	renewStep  step = "renew"
	freezeStep step = "freeze"
	thawStep   step = "thaw"
)

// stepDone answers the request and each step but a renewal. Only the last has an outcome.
type stepDone struct {
	Outcome node.Outcome `json:"outcome,omitempty"`
}

func (s *Server) pause(req pauseRequest, stream grpc.ServerStream) error {
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	steps := make(chan step)
	go func() {
		defer end(node.Unreachable)
		receiveSteps(ctx, stream, steps, func() { end(node.Unreachable) })
	}()
	next := func() step {
		_ = stream.SendMsg(stepDone{}) // a failure ends ctx
		select {
		case received := <-steps:
			return received
		case <-ctx.Done():
			return thawStep
		}
	}
	pause := s.staged.Flush(ctx, req.IDs)
	if next() == freezeStep {
		if outcome := pause.Freeze(); outcome != node.Clean {
			// The answer goes first, since a thaw may wait for a stalled disk past the controller's stepLimit.
			defer func() { _ = pause.Thaw() }()
			return stream.SendMsg(stepDone{Outcome: outcome})
		}
		next()
	}
	return stream.SendMsg(stepDone{Outcome: pause.Thaw()})
}

// receiveSteps returns when the stream ends. It calls silent if the controller hangs or the network drops its packets.
func receiveSteps(ctx context.Context, stream grpc.ServerStream, steps chan<- step, silent func()) {
	silence := time.AfterFunc(renewalLimit, silent)
	defer silence.Stop()
	for received := renewStep; stream.RecvMsg(&received) == nil; {
		silence.Reset(renewalLimit)
		if received != renewStep {
			select {
			case steps <- received:
			case <-ctx.Done():
			}
		}
	}
}

// Flush begins a pause on each living node that has one of the volumes staged, and calls no other node.
// A volume that only a silent node was known to have gets a pause that has failed already.
func (n *Nodes) Flush(ctx context.Context, ids []string) []node.Pause {
	var writers []writer
	var silent bool
	_ = n.await(ctx, func() (all bool) { // a node that has yet to answer counts as having no volumes
		writers, all, silent = n.writersOf(ids)
		return all
	})
	pauses := make([]node.Pause, len(writers))
	_ = flight.Each(writers, func(i int, w writer) error {
		pauses[i] = w.flush(ctx)
		return nil
	})
	if silent {
		pauses = append(pauses, &remotePause{outcome: node.Unreachable})
	}
	return pauses
}

// Roster notes which nodes have the volumes staged, ahead of a Flush. The check that it returns says why the pauses
// of that Flush may have missed a writer, or returns node.Clean.
func (n *Nodes) Roster(ctx context.Context, ids []string) (check func() node.Outcome) {
	var before []writer
	_ = n.await(ctx, func() (all bool) {
		before, all, _ = n.writersOf(ids)
		return all
	})
	return func() node.Outcome {
		n.mu.Lock()
		defer n.mu.Unlock()
		now, all, _ := n.writersOf(ids)
		switch {
		case !all && !n.allAnswer(): // a node may stage a volume while it is cut off from the controller
			return node.Unreachable
		case !all && !n.allPausePods():
			return node.OldNode
		case slices.ContainsFunc(now, func(w writer) bool { return !slices.ContainsFunc(before, w.within) }):
			return node.Busy
		}
		return node.Clean
	}
}

// allAnswer reports whether every node is connected. The caller holds mu.
func (n *Nodes) allAnswer() bool {
	for _, l := range n.links {
		if l.node == nil && !n.answersElsewhere(l) {
			return false
		}
	}
	return n.untried == 0 && n.lookup == nil
}

// allPausePods reports whether every connected node lists all of its staged volumes. The caller holds mu.
func (n *Nodes) allPausePods() bool {
	for _, l := range n.links {
		if l.node != nil && !l.node.pausesPods {
			return false
		}
	}
	return true
}

// writer is a node, and those of a snapshot's volumes that it has staged.
type writer struct {
	node *Node
	ids  []string
}

func (w writer) within(other writer) bool {
	return w.node.instance == other.node.instance &&
		!slices.ContainsFunc(w.ids, func(id string) bool { return !slices.Contains(other.ids, id) })
}

// writersOf also reports whether each volume has a living node, and whether one that has none had a silent node.
func (n *Nodes) writersOf(ids []string) (writers []writer, all, silent bool) {
	all = true
	for _, id := range ids {
		var living, listed bool
		wanted := fingerprintOf(id)
		for _, l := range n.links {
			if _, found := slices.BinarySearch(l.staged, wanted); !found {
				continue
			}
			if listed = true; l.node != nil {
				living, writers = true, addWriter(writers, l.node, id)
			}
		}
		all, silent = all && living, silent || listed && !living
	}
	return writers, all, silent
}

// addWriter lists a server that has two addresses once.
func addWriter(writers []writer, owner *Node, id string) []writer {
	i := slices.IndexFunc(writers, func(w writer) bool { return w.node.instance == owner.instance })
	if i < 0 {
		return append(writers, writer{owner, []string{id}})
	}
	writers[i].ids = slices.Compact(append(writers[i].ids, id))
	return writers
}

func (n *Nodes) setStaged(l *link, staged []fingerprint) {
	n.mu.Lock()
	defer n.mu.Unlock()
	l.staged = slices.Clone(staged) // without the room that decoding left
}

// remotePause is the controller's end of a pause. Once it has an outcome, its steps do nothing.
type remotePause struct {
	stream  grpc.ClientStream
	steps   chan step
	hangUp  context.CancelFunc
	outcome node.Outcome
}

func (w writer) flush(ctx context.Context) *remotePause {
	ctx, hangUp := context.WithCancel(ctx)
	p := &remotePause{steps: make(chan step, 1), hangUp: hangUp}
	var err error
	if p.stream, err = open(ctx, w.node.conn, pauseMethod, pauseRequest{IDs: w.ids}); err != nil {
		p.finish(node.Unreachable)
		return p
	}
	go p.send(ctx)
	p.awaitStep()
	return p
}

// send is the stream's only sender.
func (p *remotePause) send(ctx context.Context) {
	for {
		next := renewStep
		select {
		case next = <-p.steps:
		case <-time.After(renewEvery):
		case <-ctx.Done():
			return
		}
		if p.stream.SendMsg(next) != nil {
			return // RecvMsg fails too
		}
	}
}

func (p *remotePause) Freeze() node.Outcome {
	p.take(freezeStep)
	return cmp.Or(p.outcome, node.Clean)
}

func (p *remotePause) Thaw() node.Outcome {
	p.take(thawStep)
	return p.outcome
}

func (p *remotePause) take(next step) {
	if p.outcome == "" {
		p.steps <- next
		p.awaitStep()
	}
}

// awaitStep fails as soon as the node misses its beats, since that closes the connection.
func (p *remotePause) awaitStep() {
	defer time.AfterFunc(stepLimit, p.hangUp).Stop()
	var done stepDone
	if err := p.stream.RecvMsg(&done); err != nil {
		p.finish(node.Unreachable)
	} else if done.Outcome != "" {
		p.finish(done.Outcome)
	}
}

func (p *remotePause) finish(outcome node.Outcome) {
	p.outcome = outcome
	p.hangUp()
}
