package standby

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Snapshot is a whole standby, as its snapshot id shows it.
type Snapshot struct {
	// Volume is the id of the volume that it is a standby of.
	Volume  string
	Size    int64
	Format  backends.Format
	Created time.Time
}

// Snapshot returns a fault.NotFound unless the node has a whole standby with this snapshot id.
func (m *Manager) Snapshot(id string) (Snapshot, error) {
	store, handle, _ := csiid.Standby.Parse(id)
	r := m.get(csiid.Volume.Encode(store, handle))
	if !r.whole() {
		return Snapshot{}, fault.NotFound.Errorf("the node has no whole standby %.128q", id)
	}
	return Snapshot{r.Volume, r.Holds.Size, r.Holds.Format, r.Holds.AsOf.Wall}, nil
}

// Find implements peers.Source, for the ids of standbys.
func (m *Manager) Find(_ context.Context, id string) error {
	if _, err := m.Snapshot(id); err != nil {
		return fault.Elsewhere.Errorf("%v", err)
	}
	return nil
}

// holdWhole is hold for the standby that a snapshot id names.
func (m *Manager) holdWhole(
	ctx context.Context, name, id string, work func(ctx context.Context, r record, set []record) error,
) error {
	found, err := m.Snapshot(id)
	if err != nil {
		return err
	}
	return m.hold(ctx, name, []string{found.Volume}, func(ctx context.Context, set []record) error {
		if _, err := m.Snapshot(id); err != nil {
			return err
		}
		return work(ctx, m.get(found.Volume), set)
	})
}

// Read implements peers.Source. The standby's set has no passes meanwhile.
func (m *Manager) Read(ctx context.Context, id string) io.ReadCloser {
	return transfer.Pipe(ctx, func(ctx context.Context, out io.Writer) error {
		return transfer.Write(out, func(to *transfer.Writer) error {
			return m.holdWhole(ctx, "ReadStandby", id, func(ctx context.Context, r record, _ []record) error {
				return m.inspect(ctx, r, func(file sizedFile, header transfer.Header) error {
					if err := to.Begin(header); err != nil {
						return err
					}
					return changes.CopyData(ctx, file.File, header.Size, changes.Into(to))
				})
			})
		})
	})
}

// inspect opens a standby, and describes it as a copy's stream would.
func (m *Manager) inspect(ctx context.Context, r record, work func(sizedFile, transfer.Header) error) (err error) {
	file, err := m.openWhole(ctx, r.Volume)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Release()) }()
	header := transfer.Header{Size: r.Holds.Size, SectorSize: r.Holds.SectorSize, Format: string(r.Holds.Format)}
	if r.PromotedTo != "" { // a volume that has shared its blocks may have grown
		header.Size = file.size
	}
	_, hasData, err := changes.FirstData(ctx, file.File, header.Size)
	if err == nil && hasData {
		header.Head = make([]byte, catalog.SampleBytes)
		err = changes.ReadPadded(file.File, header.Head, 0)
	}
	if err != nil {
		return err
	}
	return work(file, header)
}

// Promote makes the volume ref of a standby, in the standby's own store. create checks that the class can use the
// standby, and then calls Create on the provisioner that it is given. That seals the standby's set.
func (m *Manager) Promote(
	ctx context.Context, id string, ref backends.Ref,
	create func(context.Context, transfer.Header, backends.Provisioner) (backends.Volume, error),
) (volume backends.Volume, err error) {
	err = m.holdWhole(ctx, "PromoteStandby", id, func(ctx context.Context, r record, set []record) error {
		store := storeOf(r.Volume)
		p := promotion{manager: m, standby: r, set: set, id: csiid.Volume.Encode(store, ref.Handle)}
		if p.StandbyKeeper, err = m.keeper(store); err != nil {
			return err
		}
		if err := operation.Lock(ctx, p.id); err != nil {
			return err
		}
		if volume, err = p.Volume(ctx, ref); fault.NotFound.Ignore(err) != nil || err == nil && volume.Origin != nil {
			return err
		}
		if err := m.abandonPromotion(ctx, r); err != nil {
			return err
		}
		var header transfer.Header
		if err := m.inspect(ctx, r, func(_ sizedFile, h transfer.Header) error { header = h; return nil }); err != nil {
			return err
		}
		volume, err = create(ctx, header, p)
		return err
	})
	return volume, err
}

// promotion is a store whose Create promotes a standby.
type promotion struct {
	backends.StandbyKeeper
	manager *Manager
	standby record
	set     []record
	id      string
}

// abandonPromotion removes what a promotion that was cut short has left, and leaves a finished volume alone.
func (m *Manager) abandonPromotion(ctx context.Context, r record) error {
	store, handle, promoted := csiid.Volume.Parse(r.PromotedTo)
	if !promoted {
		return nil
	}
	keeper, err := m.keeper(store)
	if importer, ok := keeper.(backends.Importer); ok {
		return importer.Abandon(ctx, backends.Ref{Handle: handle})
	}
	return err
}

// Create records the promotion first, so that no pass can reach a volume.
func (p promotion) Create(ctx context.Context, req backends.CreateRequest) (backends.Volume, error) {
	m := p.manager
	if err := m.setSealed(p.set, true); err != nil {
		return backends.Volume{}, err
	}
	if err := m.update(p.standby.Volume, func(r *record) { r.PromotedTo = p.id }); err != nil {
		return backends.Volume{}, err
	}
	req.Contents = nil
	volume, err := p.Promote(ctx, p.standby.Volume, p.standby.Holds.SectorSize, req)
	if kind := fault.Of(err); kind != fault.NoSpace && kind != fault.Invalid {
		return volume, err
	}
	// The store has refused, so the standbys are as they were.
	for _, was := range p.set {
		undo := func(r *record) { r.Sealed, r.PromotedTo = was.Sealed, was.PromotedTo }
		err = errors.Join(err, m.update(was.Volume, undo))
	}
	return volume, err
}
