package route

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/copies"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// anyServer returns a node that can reach a backup's target, or no node if the controller can.
// The choice is random, so that a retry gets past a node that has no way to the target.
func (r *Router) anyServer(ctx context.Context, id backup.ID) (*peers.Node, error) {
	if r.Targets.Check(id.Target) == nil || !r.hasLocalStores() {
		return nil, nil
	}
	nodes := r.Nodes.Census(ctx)
	if len(nodes.Living) == 0 {
		return nil, cmp.Or(cmp.Or(nodes.Silent...), fault.Unavailable.Errorf("the controller has no nodes"))
	}
	return nodes.Living[rand.N(len(nodes.Living))], nil
}

// anywhere runs a call that needs only a backup's target.
func anywhere[Q, A any](ctx context.Context, r *Router, id backup.ID, req *Q, own handler[Q, A]) (*A, error) {
	node, err := r.anyServer(ctx, id)
	if err != nil {
		return nil, err
	}
	return serve(ctx, node, req, own)
}

func (c Controller) findBackup(ctx context.Context, id backup.ID) (*csi.Snapshot, error) {
	node, err := c.anyServer(ctx, id)
	if err != nil {
		return nil, err
	}
	var reply *csi.GetSnapshotResponse
	if req := (&csi.GetSnapshotRequest{SnapshotId: id.String()}); node == nil {
		reply, err = c.ControllerServer.GetSnapshot(ctx, req)
	} else {
		reply, err = csi.NewControllerClient(node).GetSnapshot(ctx, req)
	}
	return reply.GetSnapshot(), err
}

// backupOf returns the id of the backup that a request asks for, if the volume is a local one.
func (r *Router) backupOf(req *csi.CreateSnapshotRequest) (id backup.ID, ok bool) {
	target := strings.ToLower(params.New(req.GetParameters()).String("backupTo", ""))
	name, _, _ := csiid.Volume.Parse(req.GetSourceVolumeId())
	s := r.Catalog.Local().Named(name)
	if target == "" || s == nil {
		return id, false
	}
	return copies.BackupID(s, target, req.GetSourceVolumeId(), req.GetName()), true
}

// createBackup looks in the target when the volume is gone or its node is silent,
// since that node may have finished the upload first.
func (c Controller) createBackup(
	ctx context.Context, req *csi.CreateSnapshotRequest, id backup.ID, volume located, deadline time.Time,
) (*csi.CreateSnapshotResponse, error) {
	if volume.err == nil {
		c.uploaders.put(id.String(), volume.node, jobs.IdleLimit)
		return forward[csi.CreateSnapshotResponse](ctx, volume.node, req)
	}
	gone := fault.Of(volume.err) == fault.NotFound
	if !gone { // a silent node must not hold the snapshotter's workers
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	found, err := c.findBackup(ctx, id)
	if err != nil && !gone || hasCode(err, codes.NotFound, fault.NotFound) || err == nil && !found.GetReadyToUse() {
		return nil, volume.err
	}
	return &csi.CreateSnapshotResponse{Snapshot: found}, err
}

func (c Controller) deleteBackup(
	ctx context.Context, req *csi.DeleteSnapshotRequest, id backup.ID,
) (*csi.DeleteSnapshotResponse, error) {
	return deleteBackups(ctx, c.Router, c.uploaderOf(ctx, id), id, req, c.ControllerServer.DeleteSnapshot)
}

// deleteBackups prefers the node that made the backups, which can also end their uploads and delete their snapshots.
func deleteBackups[Q, A any](
	ctx context.Context, r *Router, uploader *peers.Node, id backup.ID, req *Q, own handler[Q, A],
) (*A, error) {
	if uploader == nil {
		return anywhere(ctx, r, id, req, own)
	}
	reply, err := forward[A](ctx, uploader, req)
	if !hasCode(err, codes.FailedPrecondition, fault.Precondition) {
		return reply, err
	}
	// The node has lost its disk or the target, and so uploads nothing.
	others := slices.DeleteFunc(r.Nodes.Census(ctx).Living, func(n *peers.Node) bool { return n.Name == uploader.Name })
	if len(others) == 0 {
		return nil, err
	}
	return forward[A](ctx, others[rand.N(len(others))], req)
}

// uploaderOf returns the node that made a backup, if that lives. A backup's id names no node, but its volume's does.
func (c Controller) uploaderOf(ctx context.Context, id backup.ID) *peers.Node {
	if c.Catalog.Local().Named(id.Store) == nil {
		return nil
	}
	if node, known := c.uploaders.get(id.String()); known && node.Alive() {
		return node
	}
	if found, err := c.findBackup(ctx, id); err == nil {
		node, _ := c.locate(ctx, csiid.Volume, found.GetSourceVolumeId())
		return node
	}
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	uploaders, _ := askAll(ctx, c.Nodes.Census(ctx).Living, id.String(), fault.Elsewhere)
	return cmp.Or(uploaders...)
}
