package route

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

const (
	// answerLimit is how long a call may wait to learn where it goes. The sidecars have few workers.
	answerLimit = 4500 * time.Millisecond
	searchLimit = time.Minute
	// keepFound is how long a search's node is remembered. keepSlow lets a retry collect any result of a slow search.
	keepFound, keepSlow = time.Minute, 30 * time.Second
)

// errAmbiguous is in the error for an existing volume's name that several nodes have.
var errAmbiguous = errors.New("give each a name of its own")

// errNowhere is in the error for an existing volume's name that no node has.
var errNowhere = errors.New("no node has it")

// located is the result of a search.
type located struct {
	node *peers.Node
	err  error
}

// locate returns the node that has an id of a local store, and no node for any other id.
// The error is a fault.NotFound only if no node can have the id.
func (r *Router) locate(ctx context.Context, kind csiid.Kind, id string) (*peers.Node, error) {
	if kind == csiid.Snapshot && isStandby(id) {
		kind = csiid.Standby
	}
	name, handle, ours := kind.Parse(id)
	if s := r.Catalog.Named(name); !ours || s == nil || !s.NodeLocal() {
		return nil, nil
	}
	operation.SetStore(ctx, name)
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	if kind == csiid.Standby { // whose handle names the volume's node, which may well be lost
		return r.Placer.Locate(ctx, id)
	}
	search := func(ctx context.Context) (*peers.Node, error) { return r.searchExisting(ctx, id) }
	if home, named := backends.HomeOf(handle); named {
		node, silence := r.Nodes.Living(ctx, peers.Key(home.Suffix), home.Name)
		if !errors.Is(silence, peers.ErrSilent) {
			return node, silence
		}
		search = func(ctx context.Context) (*peers.Node, error) { return r.searchRenamed(ctx, id, home, silence) }
	}
	return r.searchOnce(ctx, id, search)
}

func isStandby(id string) bool { return csiid.KindOf(id) == csiid.Standby }

// searchOnce shares one search among the calls and retries for an id.
func (r *Router) searchOnce(
	ctx context.Context, id string, search func(context.Context) (*peers.Node, error),
) (*peers.Node, error) {
	if known, ok := r.found.get(id); ok && (known.node == nil || known.node.Alive()) {
		return known.node, known.err
	}
	result, err := r.searches.Share(ctx, id, func() (result located) {
		searching, cancel := context.WithTimeout(context.Background(), searchLimit)
		defer cancel()
		if result.node, result.err = search(searching); result.err == nil {
			r.found.put(id, result, keepFound)
		} else if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			r.found.put(id, result, keepSlow)
		}
		return result
	})
	if err != nil {
		return nil, fault.Unavailable.Errorf("the controller is still looking for its node: %w", err)
	}
	return result.node, result.err
}

// searchRenamed is for an id whose node does not answer. While that Node exists no other is asked,
// since one with a copy of the disk would answer with old data.
func (r *Router) searchRenamed(ctx context.Context, id string, home backends.Home, silence error) (*peers.Node, error) {
	gone, err := r.isGone(ctx, peers.Key(home.Suffix), home.Name)
	if err != nil || !gone && r.ServiceAccountDir != "" {
		return nil, cmp.Or(err, errors.Join(silence, errIfGone))
	}
	// A node answers NotFound, and not Elsewhere, for an id that it has deleted or begun to delete.
	holders, failure := askAll(ctx, r.Nodes.Census(ctx).Living, id, fault.Elsewhere)
	switch {
	case len(holders) > 1:
		return nil, fault.Precondition.Errorf("the nodes %s all have it, and so share a disk or have copies of one; "+
			"give each node its own", namesOf(holders))
	case len(holders) == 1:
		return holders[0], nil
	case gone:
		return nil, cmp.Or(r.silentOwner(ctx, id),
			fault.NotFound.Errorf("its node %s has been deleted, and no other node has it", home.Name))
	}
	return nil, errors.Join(silence, failure)
}

// silentOwner returns an error if a volume's PersistentVolume is bound to a node that is down and not deleted.
// That is how a renamed node that does not answer differs from a lost one.
func (r *Router) silentOwner(ctx context.Context, id string) error {
	pinned, err := r.pinnedTo(ctx, id)
	for _, name := range pinned {
		_, silence := r.livingOrGone(ctx, peers.Key(name), fault.NotFound)
		err = cmp.Or(err, fault.NotFound.Ignore(silence))
	}
	return err
}

var errIfGone = errors.New("if the node and its disk are gone for good, delete its Node")

// searchExisting is for an id that names no node. Nodes may well use one name for different data, and the right
// node may have no address just now, so the PersistentVolume's node affinity decides if there is one.
func (r *Router) searchExisting(ctx context.Context, id string) (*peers.Node, error) {
	switch pinned, err := r.pinnedTo(ctx, id); {
	case err != nil:
		return nil, err
	case len(pinned) == 1:
		return r.livingOrGone(ctx, peers.Key(pinned[0]), fault.NotFound)
	case len(pinned) > 1:
		return nil, ambiguous(strings.Join(pinned, ", "))
	}
	nodes := r.Nodes.Census(ctx)
	holders, failure := askAll(ctx, nodes.Living, id, fault.Elsewhere, fault.NotFound)
	switch doubt := cmp.Or(failure, cmp.Or(nodes.Silent...)); {
	case len(holders) > 1:
		return nil, ambiguous(namesOf(holders))
	case len(holders) == 1:
		return holders[0], nil
	case doubt != nil:
		return nil, fault.Unavailable.Errorf("no node that answered has it, and %w", doubt)
	}
	return nil, fault.NotFound.Errorf("%w", errNowhere)
}

func ambiguous(nodes string) error {
	return fault.Precondition.Errorf("the nodes %s each have a volume of this name; %w", nodes, errAmbiguous)
}

// livingOrGone returns the node with this topology value, or an error of the given kind if its Node is deleted.
func (r *Router) livingOrGone(ctx context.Context, value peers.Key, ifGone fault.Kind) (*peers.Node, error) {
	node, silence := r.Nodes.Living(ctx, value, string(value))
	if !errors.Is(silence, peers.ErrSilent) {
		return node, silence
	}
	if gone, _ := r.isGone(ctx, value, string(value)); gone {
		return nil, ifGone.Errorf("the node %s has been deleted", value)
	}
	return nil, silence
}

// askAll returns the nodes that have an id, and the first failure. An answer of one of the given kinds means no.
func askAll(
	ctx context.Context, nodes []*peers.Node, id string, no ...fault.Kind,
) (holders []*peers.Node, failure error) {
	for i, err := range each(nodes, func(_ int, node *peers.Node) error { return node.Find(ctx, id) }) {
		switch kind := fault.Of(err); {
		case slices.Contains(no, kind):
		case err == nil, kind == fault.NotFound:
			holders = append(holders, nodes[i])
		case failure == nil:
			failure = fault.Unavailable.Errorf("%v", err)
		}
	}
	return holders, failure
}

func namesOf(nodes []*peers.Node) string {
	var names []string
	for _, node := range nodes {
		names = append(names, node.Name)
	}
	slices.Sort(names)
	return strings.Join(names, ", ")
}
