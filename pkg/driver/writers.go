package driver

import (
	"context"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/admin"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
)

// writers returns the way in which this server's copies pause their volumes. Only a controller with peers has nodes.
func (d *Driver) writers(records *node.Node, nodes *peers.Nodes, metrics *admin.Metrics) *volumes.Writers {
	paused := func(store string, outcome node.Outcome) {
		metrics.Freezes.WithLabelValues(store, string(outcome)).Inc()
	}
	records.PodsPaused = paused
	return &volumes.Writers{
		Node: records,
		Flush: func(ctx context.Context, ids []string) []node.Pause {
			switch {
			case nodes != nil:
				return nodes.Flush(ctx, ids)
			case d.options.Mode == ModeController:
				return nil
			}
			return []node.Pause{records.Flush(ctx, &d.runner, ids)}
		},
		Roster: func(ctx context.Context, ids []string) (func() node.Outcome, error) {
			switch {
			case nodes != nil:
				return nodes.Roster(ctx, ids), nil
			case d.options.Mode == ModeController:
				return nil, fault.Precondition.Errorf("the controller cannot pause the volume's writers " +
					"without a channel to the nodes; set peers in the config")
			}
			return func() node.Outcome { return node.Clean }, nil // the server is its only node
		},
		Paused: paused,
	}
}
