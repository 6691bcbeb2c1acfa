package copies

import (
	"context"
	"crypto/rand"
	"io"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// PeerSource lets other servers find and read what is in this node's local stores, and in no other store.
func (m *Manager) PeerSource() peers.Source { return peerSource{m} }

type peerSource struct{ *Manager }

func (m peerSource) localStore(name string) (*catalog.Store, error) {
	if s := m.Catalog.Local().Named(name); s != nil {
		return s, nil
	}
	return nil, fault.Elsewhere.Errorf("the node %s has no such local store", m.NodeName)
}

func (m peerSource) Find(ctx context.Context, id string) error {
	if backupID, ok := backup.ParseID(id); ok {
		return m.findUpload(backupID)
	} else if csiid.KindOf(id) == csiid.Standby {
		return m.Standbys.Find(ctx, id)
	}
	spec := operation.Spec{Name: "FindForPeer", Limit: operation.ShortLimit, Background: true}
	return m.Runner.Await(ctx, spec, func(ctx context.Context) error {
		kind := csiid.KindOf(id)
		name, handle, _ := kind.Parse(id)
		s, err := m.localStore(name)
		if err != nil {
			return err
		}
		if grouper, ok := s.Adapter.(backends.GroupSnapshotter); ok && kind == csiid.Group {
			_, err = grouper.Group(ctx, backends.Ref{Handle: handle})
		} else {
			_, err = m.findSource(ctx, id)
		}
		if s.Excluded && fault.Of(err) == fault.Precondition { // the node need not have its disk
			return fault.Elsewhere.Errorf("%w", err)
		}
		return err
	})
}

// findUpload succeeds if this node is making the backup, or keeps its snapshot.
func (m peerSource) findUpload(id backup.ID) error {
	store, err := m.localStore(id.Store)
	if err != nil {
		return err
	}
	s, err := AsExportable(store)
	if err != nil || m.uploads.Running()[id.String()] == nil && !m.Journal.Has(s.backupSnapshotID(id)) {
		return fault.Elsewhere.Errorf("the node %s has nothing of this backup", m.NodeName)
	}
	return nil
}

func (m peerSource) Read(ctx context.Context, id string) io.ReadCloser {
	if csiid.KindOf(id) == csiid.Standby {
		return m.Standbys.Read(ctx, id)
	}
	spec := operation.Spec{Name: "SendToPeer", Limit: operation.LongLimit, Background: true, Observed: true}
	return stream(ctx, func(ctx context.Context, to outlet) error {
		return m.Runner.Run(ctx, spec, func(ctx context.Context) error {
			name, _, _ := kindOf(id).Parse(id)
			if _, err := m.localStore(name); err != nil {
				return err
			}
			from, err := m.findSource(ctx, id)
			if err != nil {
				return err
			}
			return m.send(ctx, from, rand.Text(), to)
		})
	})
}
