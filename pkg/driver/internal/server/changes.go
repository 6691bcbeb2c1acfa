package server

import (
	"cmp"
	"context"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// maxRangesPerMessage keeps a message far below gRPC's limit of 4 MiB.
const maxRangesPerMessage = 4096

// rangesRequest is what the two streams have in common.
type rangesRequest interface {
	GetStartingOffset() int64
	GetMaxResults() int32
	GetSecrets() map[string]string
}

func (d metadataServer) GetMetadataAllocated(req *csi.GetMetadataAllocatedRequest, stream csi.SnapshotMetadata_GetMetadataAllocatedServer) error {
	return d.streamRanges(stream.Context(), req, "", req.GetSnapshotId(), func(size int64, ranges []*csi.BlockMetadata) error {
		return stream.Send(&csi.GetMetadataAllocatedResponse{
			BlockMetadataType: csi.BlockMetadataType_VARIABLE_LENGTH, VolumeCapacityBytes: size, BlockMetadata: ranges,
		})
	})
}

func (d metadataServer) GetMetadataDelta(req *csi.GetMetadataDeltaRequest, stream csi.SnapshotMetadata_GetMetadataDeltaServer) error {
	if err := require(given("base snapshot id", req.GetBaseSnapshotId())); err != nil {
		return err
	}
	return d.streamRanges(stream.Context(), req, req.GetBaseSnapshotId(), req.GetTargetSnapshotId(), func(size int64, ranges []*csi.BlockMetadata) error {
		return stream.Send(&csi.GetMetadataDeltaResponse{
			BlockMetadataType: csi.BlockMetadataType_VARIABLE_LENGTH, VolumeCapacityBytes: size, BlockMetadata: ranges,
		})
	})
}

// streamRanges sends at least one message, so that the caller learns the volume's size.
func (d *Driver) streamRanges(ctx context.Context, req rangesRequest, baseID, targetID string, send func(int64, []*csi.BlockMetadata) error) error {
	operation.SetSubject(ctx, fmt.Sprintf("snapshot %.200q", targetID))
	operation.Conceal(ctx, secretsOf(req)...)
	tracker, request, size, err := d.planChanges(ctx, req, baseID, targetID)
	if err != nil {
		return err
	}
	batchSize := min(cmp.Or(int(req.GetMaxResults()), maxRangesPerMessage), maxRangesPerMessage)
	var batch []*csi.BlockMetadata
	for extent, err := range tracker.Changes(ctx, request) {
		if err != nil {
			return err
		}
		if extent.Offset+extent.Length <= request.From {
			continue
		}
		if len(batch) == batchSize {
			if err := send(size, batch); err != nil {
				return err
			}
			batch = nil
		}
		batch = append(batch, &csi.BlockMetadata{ByteOffset: extent.Offset, SizeBytes: extent.Length})
	}
	return send(size, batch)
}

func (d *Driver) planChanges(ctx context.Context, req rangesRequest, baseID, targetID string) (tracker backends.ChangeTracker, request backends.ChangesRequest, size int64, err error) {
	if req.GetMaxResults() < 0 {
		return nil, request, 0, fault.Invalid.Errorf("max_results cannot be negative")
	}
	s, ref, target, err := d.lookUpSnapshot(ctx, targetID, req.GetSecrets())
	if err != nil {
		return nil, request, 0, err
	}
	if tracker, err = catalog.Ability[backends.ChangeTracker](s, "track changed blocks"); err != nil {
		return nil, request, 0, err
	}
	request = backends.ChangesRequest{Ref: ref, From: req.GetStartingOffset()}
	if request.From < 0 || request.From > target.Size {
		return nil, request, 0, fault.OutOfRange.Errorf("the offset %d is outside the volume's %d bytes", request.From, target.Size)
	}
	if baseID != "" {
		if request.Base, err = baseOf(ctx, s, ref, target, baseID); err != nil {
			return nil, request, 0, err
		}
	}
	return tracker, request, target.Size, operation.Share(ctx, targetID, cmp.Or(baseID, targetID))
}

func baseOf(ctx context.Context, s *catalog.Store, ref backends.Ref, target backends.Snapshot, baseID string) (handle string, err error) {
	if ref.Handle, err = s.HandleIn(catalog.SnapshotID, baseID); err != nil {
		return "", err
	}
	base, err := s.Adapter.(backends.Snapshotter).Snapshot(ctx, ref)
	if err == nil && base.Volume != target.Volume {
		err = fault.Invalid.Errorf("the base %q is a snapshot of another volume", baseID)
	}
	return ref.Handle, err
}
