package route

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

const (
	// keepPlacement is far longer than the pause between a provisioner's retries.
	keepPlacement = time.Hour
	// takeover is how long a controller expects requests that an earlier controller may have placed.
	// A provisioner that starts, or becomes the leader, asks for all of its pending claims at once.
	takeover = 30 * time.Second
)

// placer keeps a request that several nodes could serve from getting a volume on each.
type placer struct {
	// sent has the topology value of the node that may have made each volume, by the volume's name.
	sent  memo[peers.Key]
	once  sync.Once
	began time.Time
}

func (p *placer) takingOver() bool {
	p.once.Do(func() { p.began = time.Now() })
	return time.Since(p.began) < takeover
}

// creation is a CreateVolume request, and where its source is.
type creation struct {
	Controller
	req      *csi.CreateVolumeRequest
	sourceID string
	// source is nil unless the source is in a local store, and sourceErr says why its node was not found.
	source    *peers.Node
	sourceErr error
	// standby means that the volume is to have one.
	standby bool
}

// CreateVolume goes to the node that the scheduler chose, or else to one that has room.
func (c Controller) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	class, err := c.Catalog.Class(ctx, req.GetParameters())
	if err != nil {
		return c.ControllerServer.CreateVolume(ctx, req)
	}
	choosing, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	kind, plan := csiid.Snapshot, creation{Controller: c, req: req, standby: class.StandbyEvery > 0}
	if plan.sourceID = req.GetVolumeContentSource().GetSnapshot().GetSnapshotId(); plan.sourceID == "" {
		kind, plan.sourceID = csiid.Volume, req.GetVolumeContentSource().GetVolume().GetVolumeId()
	}
	plan.source, plan.sourceErr = c.locate(choosing, kind, plan.sourceID)
	operation.SetStore(ctx, class.Store.Name)
	allowed := allowedNodes(req.GetAccessibilityRequirements())
	switch {
	case !class.Store.NodeLocal():
		return plan.on(ctx, nil)
	case len(allowed) != 1:
		return plan.place(ctx, class.Store, allowed)
	}
	// ResourceExhausted is the one code that makes the scheduler try another node.
	node, err := c.livingOrGone(choosing, allowed[0], fault.NoSpace)
	if err != nil {
		return nil, err
	}
	return plan.on(ctx, node)
}

// allowedNodes returns the nodes that a request names, the preferred ones first. None means any.
func allowedNodes(requirement *csi.TopologyRequirement) (nodes []peers.Key) {
	seen := map[string]bool{"": true}
	for _, topology := range slices.Concat(requirement.GetPreferred(), requirement.GetRequisite()) {
		if node := topology.GetSegments()[wellknown.TopologyKey]; !seen[node] {
			seen[node], nodes = true, append(nodes, peers.Key(node))
		}
	}
	return nodes
}

// on makes the volume on a node, or with no node on the controller. It does so even if the source cannot be
// reached, since an earlier attempt may have made the volume.
func (c creation) on(ctx context.Context, node *peers.Node) (*csi.CreateVolumeResponse, error) {
	var ticket peers.Ticket
	if c.source != nil && !c.hasSource(node) {
		ticket, c.sourceErr = c.source.Grant(ctx, c.sourceID)
	}
	// Even an empty ticket keeps the node from copying something of its own that has the source's name.
	if ticket.Address != "" || c.sourceErr != nil && !errors.Is(c.sourceErr, errNowhere) {
		ctx = peers.WithTicket(ctx, ticket)
	}
	reply, err := serve(ctx, node, c.req, c.ControllerServer.CreateVolume)
	if hasCode(err, codes.NotFound, fault.NotFound) {
		err = cmp.Or(c.sourceErr, err)
	} else if err == nil && c.standby {
		c.Placer.Touch(node.Name)
	}
	return reply, err
}

// hasSource compares names, since a node has a connection for each of its addresses, and a new one after a break.
func (c creation) hasSource(node *peers.Node) bool {
	return c.source != nil && node != nil && c.source.Name == node.Name
}

// place tries nodes until one has room. A retry goes to the node that may have the volume, even if that is silent.
func (c creation) place(ctx context.Context, s *catalog.Store, allowed []peers.Key) (*csi.CreateVolumeResponse, error) {
	name := c.req.GetName()
	if err := operation.Lock(ctx, "the placement of "+name); err != nil {
		return nil, err
	}
	var refusal error
	if earlier, sent := c.placer.sent.get(name); sent && (allowed == nil || slices.Contains(allowed, earlier)) {
		reply, err := c.try(ctx, earlier)
		if !noRoom(err) {
			return reply, err
		}
		c.placer.sent.forget(name)
		refusal = err
	}
	candidates, silence, err := c.candidates(ctx, s, allowed)
	if err != nil {
		return nil, err
	}
	for _, node := range candidates {
		reply, err := c.try(ctx, topologyKey(node))
		if !noRoom(err) && !c.lacksDisk(err) {
			return reply, err
		}
		c.placer.sent.forget(name)
		refusal = cmp.Or(refusal, err)
	}
	return nil, cmp.Or(refusal, silence, fault.Unavailable.Errorf("no node that the request allows is among the peers"))
}

func (c creation) try(ctx context.Context, key peers.Key) (*csi.CreateVolumeResponse, error) {
	c.placer.sent.put(c.req.GetName(), key, keepPlacement)
	choosing, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	node, err := c.livingOrGone(choosing, key, fault.NoSpace)
	if err != nil {
		return nil, err
	}
	return c.on(ctx, node)
}

func noRoom(err error) bool { return hasCode(err, codes.ResourceExhausted, fault.NoSpace) }

// lacksDisk recognises a node whose store is unmounted or read-only. A source on a node can give the same code,
// and would then be read again for each node that is tried.
func (c creation) lacksDisk(err error) bool {
	return hasCode(err, codes.FailedPrecondition, fault.Precondition) && c.source == nil && c.sourceErr == nil
}

func topologyKey(node *peers.Node) peers.Key { return peers.Key(catalog.TopologyValue(node.Name)) }

// candidates returns the living nodes that the request allows, best first, and why any other node is left out.
// With no preference the source's node is best, and the rest follow in an order that depends only on the names.
func (c creation) candidates(
	ctx context.Context, s *catalog.Store, allowed []peers.Key,
) (nodes []*peers.Node, silence, _ error) {
	all := c.Nodes.Census(ctx)
	silence = cmp.Or(all.Silent...)
	position := map[peers.Key]int{}
	for i, key := range allowed {
		position[key] = i + 1
	}
	lots := map[*peers.Node][]byte{}
	for _, node := range all.Living {
		if allowed == nil || position[topologyKey(node)] > 0 {
			nodes = append(nodes, node)
		}
		if !c.hasSource(node) { // a node with no lot sorts first
			lot := sha256.Sum256([]byte(c.req.GetName() + " " + node.Name))
			lots[node] = lot[:]
		}
	}
	slices.SortFunc(nodes, func(a, b *peers.Node) int {
		return cmp.Or(position[topologyKey(a)]-position[topologyKey(b)], bytes.Compare(lots[a], lots[b]))
	})
	if !c.placer.takingOver() {
		return nodes, silence, nil
	}
	maker, failure := c.earlierMaker(ctx, s, nodes)
	if maker != nil {
		return []*peers.Node{maker}, nil, nil
	} else if doubt := cmp.Or(failure, silence); doubt != nil {
		return nil, nil, fault.Unavailable.Errorf("an earlier controller may have made it on a node that cannot be "+
			"asked, so it waits up to %v: %v", takeover, doubt)
	}
	return nodes, nil, nil
}

// earlierMaker returns the node that has the volume already, if one does.
func (c creation) earlierMaker(
	ctx context.Context, s *catalog.Store, nodes []*peers.Node,
) (_ *peers.Node, failure error) {
	provisioner, err := catalog.Ability[backends.Provisioner](s, "create volumes")
	if err != nil {
		return nil, err
	}
	stem := strings.TrimSuffix(provisioner.VolumeHandle(c.req.GetName()), backends.NodeSuffix(c.NodeName))
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	for i, err := range each(nodes, func(_ int, node *peers.Node) error {
		return node.Find(ctx, s.VolumeID(stem+backends.NodeSuffix(node.Name)))
	}) {
		if err == nil {
			return nodes[i], nil
		} else if fault.Transient(err) {
			failure = err
		}
	}
	return nil, failure
}
