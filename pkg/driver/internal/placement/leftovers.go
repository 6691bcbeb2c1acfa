package placement

import (
	"context"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
)

// Leftovers returns the standbys that follow no volume, and that only a person can judge.
func (p *Placer) Leftovers(ctx context.Context) (items []adminapi.Item) {
	v := p.everything(ctx)
	for volume, copies := range v.copies {
		for _, c := range copies {
			source := v.sources[volume]
			if source != nil && !c.Sealed && !c.Diverged && !c.NoRoom {
				continue
			}
			// The node's record of a volume outlasts the disk that had it.
			exists := source != nil && source.has(ctx, volume)
			store, handle, _ := csiid.Volume.Parse(volume)
			id, described := csiid.Standby.Encode(store, handle), v.describeCopy(c)
			if len(copies) > 1 { // the plain id stands for the newest
				id = csiid.OnKeeper(id, c.on.Name)
			}
			items = append(items, adminapi.Item{
				ID: id, Snapshot: true, Size: c.Size, Created: described.Instant,
				Node: c.on.Name, Topology: catalog.Topology(c.on.Name), Claim: described.Claim,
				Owner: adminapi.ThisCluster, Detached: exists,
			})
		}
	}
	return items
}

func (s *seen) has(ctx context.Context, volume string) bool {
	ctx, cancel := context.WithTimeout(ctx, roomLimit)
	defer cancel()
	return s.client().Vouch(ctx, standby.Copy{Volume: volume}) == nil
}

// Discard deletes a standby that a person has named by its id, whatever its state.
func Discard(ctx context.Context, node *peers.Node, id string) error {
	return standby.Client{Node: node}.Drop(ctx, volumeOf(id), true)
}
