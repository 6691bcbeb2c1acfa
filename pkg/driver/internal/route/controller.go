package route

import (
	"context"
	"errors"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// Controller is CSI's Controller service. A method that it lacks is the same for every store, or calls Collect.
type Controller struct {
	csi.ControllerServer
	*Router
}

// DeleteVolume succeeds for a volume whose Node is deleted, and leaves that node's disk as it is.
func (c Controller) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return orEmpty(byID(ctx, c.Router, csiid.Volume, req.GetVolumeId(), req, c.ControllerServer.DeleteVolume))
}

// ControllerGetVolume goes to the volume's node.
func (c Controller) ControllerGetVolume(
	ctx context.Context, req *csi.ControllerGetVolumeRequest,
) (*csi.ControllerGetVolumeResponse, error) {
	return byID(ctx, c.Router, csiid.Volume, req.GetVolumeId(), req, c.ControllerServer.ControllerGetVolume)
}

// ControllerGetVolumeHealth goes to the volume's node.
func (c Controller) ControllerGetVolumeHealth(
	ctx context.Context, req *csi.ControllerGetVolumeHealthRequest,
) (*csi.ControllerGetVolumeHealthResponse, error) {
	return byID(ctx, c.Router, csiid.Volume, req.GetVolumeId(), req, c.ControllerServer.ControllerGetVolumeHealth)
}

// ValidateVolumeCapabilities goes to the volume's node.
func (c Controller) ValidateVolumeCapabilities(
	ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest,
) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	return byID(ctx, c.Router, csiid.Volume, req.GetVolumeId(), req, c.ControllerServer.ValidateVolumeCapabilities)
}

// ControllerExpandVolume goes to the volume's node. If it cannot tell which that is, NodeExpandVolume does the work.
func (c Controller) ControllerExpandVolume(
	ctx context.Context, req *csi.ControllerExpandVolumeRequest,
) (*csi.ControllerExpandVolumeResponse, error) {
	reply, err := byID(ctx, c.Router, csiid.Volume, req.GetVolumeId(), req, c.ControllerServer.ControllerExpandVolume)
	if errors.Is(err, errAmbiguous) {
		return c.ControllerServer.ControllerExpandVolume(ctx, req)
	}
	return reply, err
}

// CreateSnapshot goes to the volume's node.
func (c Controller) CreateSnapshot(
	ctx context.Context, req *csi.CreateSnapshotRequest,
) (*csi.CreateSnapshotResponse, error) {
	deadline := time.Now().Add(answerLimit)
	node, err := c.locate(ctx, csiid.Volume, req.GetSourceVolumeId())
	if id, isBackup := c.backupOf(req); isBackup {
		return c.createBackup(ctx, req, id, located{node, err}, deadline)
	} else if err != nil {
		return nil, err
	}
	return serve(ctx, node, req, c.ControllerServer.CreateSnapshot)
}

// DeleteSnapshot is as DeleteVolume.
func (c Controller) DeleteSnapshot(
	ctx context.Context, req *csi.DeleteSnapshotRequest,
) (*csi.DeleteSnapshotResponse, error) {
	if id, ok := backup.ParseID(req.GetSnapshotId()); ok {
		return c.deleteBackup(ctx, req, id)
	} else if isStandby(req.GetSnapshotId()) { // which goes with its volume, and not with an object that names it
		return &csi.DeleteSnapshotResponse{}, nil
	}
	return orEmpty(byID(ctx, c.Router, csiid.Snapshot, req.GetSnapshotId(), req, c.ControllerServer.DeleteSnapshot))
}

// GetSnapshot goes to the snapshot's node.
func (c Controller) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	if id, ok := backup.ParseID(req.GetSnapshotId()); ok {
		return anywhere(ctx, c.Router, id, req, c.ControllerServer.GetSnapshot)
	}
	return byID(ctx, c.Router, csiid.Snapshot, req.GetSnapshotId(), req, c.ControllerServer.GetSnapshot)
}

// ListSnapshots goes to one node if the request has a filter.
func (c Controller) ListSnapshots(
	ctx context.Context, req *csi.ListSnapshotsRequest,
) (*csi.ListSnapshotsResponse, error) {
	own := c.ControllerServer.ListSnapshots
	if id, ok := backup.ParseID(req.GetSnapshotId()); ok {
		return anywhere(ctx, c.Router, id, req, own)
	} else if req.GetSnapshotId() != "" {
		return orEmpty(byID(ctx, c.Router, csiid.Snapshot, req.GetSnapshotId(), req, own))
	}
	return orEmpty(byID(ctx, c.Router, csiid.Volume, req.GetSourceVolumeId(), req, own))
}
