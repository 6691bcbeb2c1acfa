package driver

import (
	"cmp"
	"context"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/relay"
	"github.com/hawser-csi/hawser/pkg/driver/internal/server"
)

// startRelays lets the stores whose data only a node can reach take part in copies and backups.
// It must come before any of those. The background work runs in the group until ctx ends.
func (d *Driver) startRelays(ctx context.Context, group *errgroup.Group, parts *server.Driver) *relay.Worker {
	worker := relay.NewWorker(d.catalog, &d.runner, d.options.StateDir)
	nodes := worker.Itself(d.options.NodeName)
	if d.options.Mode == ModeController {
		nodes = d.relayNodes(parts.Admin.Nodes)
	} else {
		group.Go(func() error { worker.KeepClean(ctx); return nil })
	}
	// A copy needs a target or a second store. Without either, the store is spared the search for scratch volumes.
	copies := len(d.targets.Names()) > 0 || len(d.catalog.Stores) > 1
	for _, s := range d.catalog.Stores {
		if relayed := relay.New(s, nodes, &d.runner); relayed != nil && d.options.Mode != ModeNode {
			s.Relay = relayed
			if copies {
				group.Go(func() error { relayed.KeepClean(ctx); return nil })
			}
		}
	}
	return worker
}

func (d *Driver) relayNodes(channel *peers.Nodes) relay.Nodes {
	return func(ctx context.Context) (nodes []relay.Node, _ error) {
		if channel == nil {
			return nil, fault.Precondition.Errorf("only a node can reach this store's data, " +
				"and the controller has no way to one; add peers to the config")
		}
		census := channel.Census(ctx)
		for _, node := range census.Living {
			dial := func(ctx context.Context) (io.ReadWriteCloser, error) { return d.peers.Relay(ctx, node) }
			nodes = append(nodes, relay.Node{Name: node.Name, Dial: dial})
		}
		if nodes == nil {
			return nil, cmp.Or(cmp.Or(census.Silent...), fault.Unavailable.Errorf("the controller has no nodes"))
		}
		return nodes, nil
	}
}
