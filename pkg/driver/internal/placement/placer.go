// Package placement is the controller's side of standbys: it decides which node keeps each, and when one may go.
//
// The controller stores nothing. A volume's node records that the volume wants a standby, and where that belongs. It
// changes the place only for a controller that knows the present one, so several controllers can work at once.
//
// A whole standby is deleted only on the word of the volume's node: that the volume has been deleted, or that it
// has all that the standby has, and that belongs elsewhere. Silence, and absence from a list, delete nothing.
package placement

import (
	"context"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

const (
	// Rounds are usualRest apart, or shortestRest after a Touch. restPerNode bounds the calls in a second.
	usualRest, shortestRest, restPerNode = 2 * time.Second, 200 * time.Millisecond, 30 * time.Millisecond
	// idleRounds is how seldom a node is asked while it has no part in standbys.
	idleRounds = 20
	// taskLimit is for the work on one node's volumes. The rest waits for the next round.
	taskLimit = 2 * time.Minute
)

// Placer keeps each volume's standby on a fit node.
type Placer struct {
	nodes *peers.Nodes
	kube  *kubernetes
	// replaceAfter is how long a standby may be away or failing.
	replaceAfter time.Duration
	wake         chan struct{}
	tasks        flight.Group[error]

	mu sync.Mutex
	// latest is the view of the last round, and touched has the nodes to ask in the next.
	latest  *view
	touched map[string]bool
	// notes are by node, and then by volume.
	notes map[string]map[string]note
	// sealed has, by volume, the newest standby that was sealed when its node last answered.
	sealed map[string]adminapi.Standby
}

// note is what the controller remembers of a volume. Losing it only delays a replacement, or repeats a check.
type note struct {
	// failing is when the standby on the node failingOn was first seen to be away or failing.
	failing   time.Time
	failingOn string
	// checked is when the node was last judged, for these pods.
	checked time.Time
	pods    string
	// trouble is why the standby is not as it should be. No node is sought before retry.
	trouble error
	retry   time.Time
	// apart means that the standbys of the volume's pod fit on no one node, and unwanted that it needs none.
	apart, unwanted bool
}

// New returns a Placer. With no serviceAccountDir it knows nothing of zones, pods or PersistentVolumes.
func New(nodes *peers.Nodes, serviceAccountDir string, replaceAfter time.Duration) *Placer {
	return &Placer{
		nodes: nodes, kube: newKubernetes(serviceAccountDir), replaceAfter: replaceAfter, wake: make(chan struct{}, 1),
		latest: &view{}, touched: map[string]bool{}, notes: map[string]map[string]note{},
		sealed: map[string]adminapi.Standby{},
	}
}

// Touch says that a node's volumes have changed, so that the next round comes early and asks that node.
func (p *Placer) Touch(node string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.touched[node] = true
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// Run works in rounds until ctx ends.
func (p *Placer) Run(ctx context.Context) {
	for {
		v := p.round(ctx)
		rest := max(shortestRest, restPerNode*time.Duration(len(v.nodes)))
		if !poll.Sleep(ctx, rest) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-p.wake:
		case <-time.After(usualRest - rest):
		}
	}
}

// round starts a task for each node that has none, and waits for no task, since any node's disk may hang.
func (p *Placer) round(ctx context.Context) *view {
	p.mu.Lock()
	last, touched := p.latest, p.touched
	p.touched = map[string]bool{}
	p.mu.Unlock()
	busy := map[string]bool{} // what is about to be read of these nodes may be older than their tasks' changes
	for name := range last.nodes {
		busy[name] = p.tasks.Running(name)
	}
	named := last.named()
	v := p.survey(ctx, func(node *peers.Node) *seen {
		if s := last.nodes[node.Name]; s != nil && s.Node == node && s.idle() && s.skipped < idleRounds &&
			!touched[node.Name] && !named[node.Name] {
			return &seen{Node: node, skipped: s.skipped + 1, failure: s.failure}
		}
		return nil
	})
	p.mu.Lock()
	p.latest = v
	p.mu.Unlock()
	started, leave := context.WithCancel(ctx)
	leave()
	for name, s := range v.nodes {
		if !s.idle() && !busy[name] {
			_, _ = p.tasks.Share(started, name, func() error { p.tendNode(ctx, v, s); return nil })
		}
	}
	return v
}

func (p *Placer) tendNode(ctx context.Context, v *view, s *seen) {
	ctx, cancel := context.WithTimeout(ctx, taskLimit)
	defer cancel()
	p.mu.Lock()
	t := &task{Placer: p, view: v, source: s, before: p.notes[s.Name], after: map[string]note{}}
	p.mu.Unlock()
	if err := t.run(ctx); err != nil && ctx.Err() == nil {
		klog.V(2).InfoS("Some standbys that are no longer needed stay for now", "node", s.Name, "reason", err.Error())
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.notes[s.Name] = t.after
}
