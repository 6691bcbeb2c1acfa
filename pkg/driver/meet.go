package driver

import (
	"context"

	"github.com/hawser-csi/hawser/pkg/driver/internal/admin"
	"github.com/hawser-csi/hawser/pkg/driver/internal/copies"
	"github.com/hawser-csi/hawser/pkg/driver/internal/meeting"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// meetings returns where this server's volumes meet the others of their sets. Nodes never dial the controller, so
// a set that has local volumes meets on their node. Only a controller with peers has nodes.
func meetings(nodes *peers.Nodes, metrics *admin.Metrics) copies.Meetings {
	hall := &meeting.Hall{Ended: func(outcome meeting.Outcome) { metrics.Sets.WithLabelValues(string(outcome)).Inc() }}
	return copies.Meetings{
		Hall: hall,
		Meet: func(ctx context.Context, node string, key meeting.Key, volume string) meeting.Seat {
			if nodes == nil || node == "" {
				return hall.Join(key, volume)
			}
			return nodes.Meet(ctx, node, key, volume)
		},
	}
}
