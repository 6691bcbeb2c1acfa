package server

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// promotes reports whether the source is a standby in the new volume's own store, on this node.
// Any other restore from a standby is an import. A ticket, even an empty one, says that the controller has not chosen
// this node's standby, which may be far older than another.
func (d *Driver) promotes(ctx context.Context, c creation) bool {
	store, _, isStandby := csiid.Standby.Parse(c.sourceID)
	return isStandby && store == c.class.Store.Name && c.class.Traits.Device &&
		peers.TicketIn(ctx) == nil && d.Standbys.Find(ctx, c.sourceID) == nil
}

func (d *Driver) promote(ctx context.Context, c creation, capacity *csi.CapacityRange) (backends.Volume, error) {
	return d.Standbys.Promote(ctx, c.sourceID, c.request.Ref,
		func(ctx context.Context, h transfer.Header, promoter backends.Provisioner) (backends.Volume, error) {
			c.provisioner, c.request.Contents = promoter, &backends.Contents{Size: h.Size}
			from := source{size: h.Size, format: backends.Format(h.Format), head: h.Head}
			return d.create(ctx, c, capacity, from, nil)
		})
}

func (d *Driver) describeStandby(id string) (*csi.Snapshot, error) {
	found, err := d.Standbys.Snapshot(id)
	if err != nil {
		return nil, err
	}
	return &csi.Snapshot{
		SnapshotId: id, SourceVolumeId: found.Volume, SizeBytes: max(0, found.Size-catalog.Overhead(found.Format)),
		CreationTime: timestamppb.New(found.Created), ReadyToUse: true,
	}, nil
}
