package volumes

import (
	"context"
	"slices"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Staged is the volumes that this node writes to, in the network stores whose snapshots may pause their writers.
type Staged struct {
	Catalog *catalog.Catalog
	Node    *node.Node
	Runner  *operation.Runner
}

// IDs also returns a channel that is closed when they may have changed.
func (s Staged) IDs() (ids []string, changed <-chan struct{}) {
	var stores []string
	for _, store := range s.Catalog.Stores {
		if !store.NodeLocal() && catalog.Has[backends.Snapshotter](store) {
			stores = append(stores, store.Name)
		}
	}
	if stores == nil {
		return nil, nil
	}
	records, changed := s.Node.Pausable()
	for _, record := range records {
		if slices.Contains(stores, record.Store) {
			ids = append(ids, record.ID)
		}
	}
	return ids, changed
}

// Flush begins a pause of these volumes.
func (s Staged) Flush(ctx context.Context, ids []string) node.Pause {
	return s.Node.Flush(ctx, s.Runner, ids)
}
