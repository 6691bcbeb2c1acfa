package route

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// Groups is CSI's GroupController service.
type Groups struct {
	csi.GroupControllerServer
	*Router
	// Controller finds the members of a group of backups.
	Controller Controller
}

// CreateVolumeGroupSnapshot goes to the one node that has all of the volumes.
func (g Groups) CreateVolumeGroupSnapshot(
	ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest,
) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	var first *peers.Node
	for i, id := range req.GetSourceVolumeIds() {
		switch node, err := g.locate(ctx, csiid.Volume, id); {
		case err != nil:
			return nil, err
		case i == 0:
			first = node
		case (node == nil) != (first == nil):
			return nil, fault.Precondition.Errorf("only some of its volumes are in local stores, and a group is taken " +
				"by one server; a schedule backs up such claims as a set")
		case node != nil && node.Name != first.Name:
			return nil, fault.Precondition.Errorf("its volumes are on the nodes %s and %s, and one instant can be "+
				"had on only one; select the claims of one pod", first.Name, node.Name)
		}
	}
	return serve(ctx, first, req, g.GroupControllerServer.CreateVolumeGroupSnapshot)
}

// GetVolumeGroupSnapshot goes to the group's node.
func (g Groups) GetVolumeGroupSnapshot(
	ctx context.Context, req *csi.GetVolumeGroupSnapshotRequest,
) (*csi.GetVolumeGroupSnapshotResponse, error) {
	own := g.GroupControllerServer.GetVolumeGroupSnapshot
	if id, ok := backup.ParseGroupID(req.GetGroupSnapshotId()); ok {
		return anywhere(ctx, g.Router, backup.ID{Target: id.Target}, req, own)
	}
	return byID(ctx, g.Router, csiid.Group, req.GetGroupSnapshotId(), req, own)
}

// DeleteVolumeGroupSnapshot is as DeleteVolume.
func (g Groups) DeleteVolumeGroupSnapshot(
	ctx context.Context, req *csi.DeleteVolumeGroupSnapshotRequest,
) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	own := g.GroupControllerServer.DeleteVolumeGroupSnapshot
	if id, ok := backup.ParseGroupID(req.GetGroupSnapshotId()); ok {
		members, err := id.Members(req.GetSnapshotIds())
		if err != nil {
			return nil, err
		}
		var uploader *peers.Node
		for i := 0; uploader == nil && i < len(members); i++ { // some may have been deleted
			uploader = g.Controller.uploaderOf(ctx, members[i])
		}
		return deleteBackups(ctx, g.Router, uploader, members[0], req, own)
	}
	return orEmpty(byID(ctx, g.Router, csiid.Group, req.GetGroupSnapshotId(), req, own))
}
