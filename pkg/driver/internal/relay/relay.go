// Package relay reads and fills the volumes of stores whose data only a node can reach.
//
// The controller makes a scratch volume and attaches it to a node, whose Worker passes the device's blocks over the
// channel. Nothing is mounted. A snapshot is read through a scratch volume made from it. A new volume is filled as a
// scratch volume, and gets its own name only when it is whole.
//
// Each attempt has a scratch volume with a new random name, and cleanup deletes nothing else. The store's own list
// shows what a kill has left, since a controller's state directory may not outlast its pod.
package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// nodesTried is how many nodes one copy tries. The caller's retry goes on with others.
const nodesTried = 3

// Nodes returns the nodes that answer, or an error if there are none.
type Nodes func(context.Context) ([]Node, error)

// Store is the backends.Exporter and backends.Importer of a backends.ScratchKeeper.
type Store struct {
	backends.ScratchKeeper
	store  *catalog.Store
	nodes  Nodes
	runner *operation.Runner
	// sweepSoon wakes KeepClean when a scratch volume could not be removed.
	sweepSoon chan struct{}

	mu sync.Mutex
	// inUse has the handles of this server's scratch volumes, from before they exist.
	inUse map[string]bool
	// released has those that no node uses, and that are still there. None is ever used again.
	released map[string]bool
	// ranks has, by name, -1 for a node whose last copy worked, and otherwise the time of its failure.
	ranks map[string]int64
}

// New returns nil for a store that needs no relay, or cannot have one.
func New(s *catalog.Store, nodes Nodes, runner *operation.Runner) *Store {
	keeper, ok := s.Adapter.(backends.ScratchKeeper)
	if !ok {
		return nil
	}
	return &Store{
		ScratchKeeper: keeper, store: s, nodes: nodes, runner: runner, sweepSoon: make(chan struct{}, 1),
		inUse: map[string]bool{}, released: map[string]bool{}, ranks: map[string]int64{},
	}
}

// nodeFailure is an error that another node might not have.
type nodeFailure struct{ error }

func (f nodeFailure) Unwrap() error { return f.error }

// onSomeNode runs a copy on one node after another, until one works or the copy has begun to move data.
func (s *Store) onSomeNode(ctx context.Context, secrets backends.Secrets, work func(*attempt) error) error {
	nodes, err := s.nodes(ctx)
	if err != nil {
		return err
	}
	var failures []error
	for _, node := range s.bestFirst(nodes)[:min(len(nodes), nodesTried)] {
		a := s.newAttempt(ctx, node, secrets)
		err := a.run(work)
		if _, blamed := errors.AsType[nodeFailure](err); !blamed || ctx.Err() != nil {
			if err == nil {
				s.rank(node, -1)
			}
			return err
		}
		s.rank(node, time.Now().UnixNano())
		err = fmt.Errorf("node %s: %w", node.Name, err)
		if a.begun {
			return fault.Busy.Errorf("the copy broke off, and will start again: %w", err)
		}
		klog.FromContext(ctx).Error(err, "A node cannot reach the store for a copy")
		failures = append(failures, err)
	}
	return fault.Unavailable.Errorf("a node must read or write this store's data, and none of the %d tried can: %w",
		len(failures), errors.Join(failures...))
}

// bestFirst puts the nodes that have worked before the untried ones, and those that have failed last.
func (s *Store) bestFirst(nodes []Node) []Node {
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	s.mu.Lock()
	defer s.mu.Unlock()
	slices.SortStableFunc(nodes, func(a, b Node) int { return cmp.Compare(s.ranks[a.Name], s.ranks[b.Name]) })
	return nodes
}

func (s *Store) rank(node Node, rank int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ranks[node.Name] = rank
}
