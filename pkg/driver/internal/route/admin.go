package route

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/placement"
)

// statusLimit is for all nodes together, and listLimit for each. Both end before the plugin gives up.
const statusLimit, listLimit = 30 * time.Second, time.Minute

// AdminServer has the methods of package adminapi.
type AdminServer interface {
	Status(context.Context, []adminapi.Class) (adminapi.Status, error)
	CheckTargets(context.Context, struct{}) ([]adminapi.Target, error)
	Inventory(context.Context, struct{}) (adminapi.Inventory, error)
	Describe(context.Context, adminapi.DescribeRequest) ([]adminapi.Item, error)
	Delete(context.Context, adminapi.DeleteRequest) (struct{}, error)
}

// Admin is an AdminServer that answers for the nodes too.
type Admin struct {
	AdminServer
	*Router
}

// Status adds each living node's status to the controller's.
func (a Admin) Status(ctx context.Context, classes []adminapi.Class) (adminapi.Status, error) {
	nodes := a.Nodes.Census(ctx).Living
	status, err := a.AdminServer.Status(ctx, classes)
	if err != nil {
		return status, err
	}
	entries := map[string]*adminapi.Node{}
	for i, entry := range status.Channel.Nodes {
		entries[entry.Address] = &status.Channel.Nodes[i]
	}
	ctx, cancel := context.WithTimeout(ctx, statusLimit)
	defer cancel()
	each(nodes, func(_ int, node *peers.Node) error {
		answer, err := peers.Ask[adminapi.Status](ctx, node, adminapi.GetStatus, classes)
		switch entry := entries[node.Address]; {
		case entry == nil, entry.Problem != "": // it has fallen silent since the census
		case err != nil:
			entry.Problem, entry.Failed = err.Error(), adminapi.Call
		default:
			entry.Status = &answer
		}
		return nil
	})
	if a.hasLocalStores() {
		standbys, _ := a.Placer.List(ctx, adminapi.StandbyRequest{}) // which names the nodes that fail
		status.Standbys = &standbys
	}
	return status, nil
}

// CheckTargets adds what each living node sees. It asks all at once, since each may wait for a silent target.
// A node that does not answer is left out, since Status reports it.
func (a Admin) CheckTargets(ctx context.Context, none struct{}) ([]adminapi.Target, error) {
	own, err := a.AdminServer.CheckTargets(ctx, none)
	if err != nil || !a.hasLocalStores() {
		return own, err
	}
	nodes := a.Nodes.Census(ctx).Living
	ctx, cancel := context.WithTimeout(ctx, statusLimit)
	defer cancel()
	lists := make([][]adminapi.Target, len(nodes))
	_ = flight.Each(nodes, func(i int, node *peers.Node) error { // which logs a panic
		lists[i], _ = peers.Ask[[]adminapi.Target](ctx, node, adminapi.CheckTargets, none)
		return nil
	})
	return slices.Concat(append(lists, own)...), nil
}

// Inventory adds the local stores of each living node.
func (a Admin) Inventory(ctx context.Context, none struct{}) (adminapi.Inventory, error) {
	all, err := a.AdminServer.Inventory(ctx, none)
	if err != nil || !a.hasLocalStores() {
		return all, err
	}
	nodes := a.Nodes.Census(ctx)
	lists := make([]adminapi.Inventory, len(nodes.Living))
	errs := each(nodes.Living, func(i int, node *peers.Node) (err error) {
		ctx, cancel := context.WithTimeout(ctx, listLimit)
		defer cancel()
		lists[i], err = peers.Ask[adminapi.Inventory](ctx, node, adminapi.ListInventory, none)
		return err
	})
	for i, node := range nodes.Living {
		if errs[i] != nil {
			nodes.Silent = append(nodes.Silent, errs[i])
			continue
		}
		all.Items, all.Searched = append(all.Items, lists[i].Items...), append(all.Searched, node.Name)
		for _, why := range lists[i].Unlisted {
			all.Unlisted = append(all.Unlisted, fmt.Sprintf("node %s: %s", node.Name, why))
		}
	}
	for _, silence := range nodes.Silent {
		all.Unlisted = append(all.Unlisted, silence.Error())
	}
	all.Items = append(all.Items, a.Placer.Leftovers(ctx)...)
	return all, nil
}

// Describe has each item described where it was listed. An item whose node does not answer is kept.
func (a Admin) Describe(ctx context.Context, req adminapi.DescribeRequest) (described []adminapi.Item, _ error) {
	byNode := map[string][]adminapi.Item{}
	for _, item := range req.Items {
		if isStandby(item.ID) { // of which the list says all
			described = append(described, item)
		} else {
			byNode[item.Node] = append(byNode[item.Node], item)
		}
	}
	own, err := a.AdminServer.Describe(ctx, adminapi.DescribeRequest{Items: byNode[""], Pending: req.Pending})
	delete(byNode, "")
	names := slices.Sorted(maps.Keys(byNode))
	lists := make([][]adminapi.Item, len(names))
	each(names, func(i int, name string) error {
		lists[i] = a.describeOn(ctx, name, adminapi.DescribeRequest{Items: byNode[name], Pending: req.Pending})
		return nil
	})
	return slices.Concat(own, described, slices.Concat(lists...)), err
}

func (r *Router) describeOn(ctx context.Context, name string, req adminapi.DescribeRequest) (items []adminapi.Item) {
	ctx, cancel := context.WithTimeout(ctx, listLimit)
	defer cancel()
	node, err := r.named(ctx, name)
	if err == nil {
		items, err = peers.Ask[[]adminapi.Item](ctx, node, adminapi.DescribeItems, req)
	}
	if err == nil {
		return items
	}
	for i := range req.Items {
		req.Items[i].Kept = "it cannot be looked up: " + err.Error()
	}
	return req.Items
}

// Delete goes to the node that listed the item, whatever node its id names.
func (a Admin) Delete(ctx context.Context, req adminapi.DeleteRequest) (none struct{}, _ error) {
	if req.Node == "" {
		return a.AdminServer.Delete(ctx, req)
	}
	node, err := a.named(ctx, req.Node)
	if err != nil {
		return none, err
	} else if isStandby(req.ID) {
		return none, placement.Discard(ctx, node, req.ID)
	}
	return peers.Ask[struct{}](ctx, node, adminapi.DeleteItem, req)
}

func (r *Router) named(ctx context.Context, name string) (*peers.Node, error) {
	return r.Nodes.Living(ctx, peers.Key(catalog.TopologyValue(name)), name)
}
