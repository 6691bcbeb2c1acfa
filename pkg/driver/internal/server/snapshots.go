package server

import (
	"context"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

const takeSnapshots = "take snapshots"

func (d controllerServer) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	s, request, err := d.planSnapshot(ctx, req)
	if err != nil {
		return nil, err
	}
	snapshot, err := d.takeSnapshot(ctx, s, request)
	return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(s, snapshot)}, err
}

func (d *Driver) takeSnapshot(
	ctx context.Context, s *catalog.Store, request backends.SnapshotRequest,
) (snapshot backends.Snapshot, err error) {
	id := catalog.SnapshotID.Encode(s.Name, request.Handle)
	if request.Writers, err = d.lockForCopy(ctx, s, id, request.Volume); err != nil {
		return snapshot, err
	}
	if snapshot, err = s.Adapter.(backends.Snapshotter).CreateSnapshot(ctx, request); err != nil {
		return snapshot, outcomeUnknown(err)
	}
	if snapshot.Volume != request.Volume {
		return snapshot, fault.Exists.Errorf("a snapshot of this name already exists, of another volume")
	}
	return snapshot, nil
}

func (d *Driver) planSnapshot(
	ctx context.Context, req *csi.CreateSnapshotRequest,
) (s *catalog.Store, request backends.SnapshotRequest, err error) {
	if err := require(given("name", req.GetName()), given("source volume id", req.GetSourceVolumeId())); err != nil {
		return nil, request, err
	}
	if s, request.Ref, err = d.catalog.ResolveRef(ctx, catalog.VolumeID, req.GetSourceVolumeId(), req.GetSecrets()); err != nil {
		return nil, request, err
	}
	snapshotter, err := catalog.Ability[backends.Snapshotter](s, takeSnapshots)
	if err != nil {
		return nil, request, err
	}
	request.Volume, request.Handle = request.Handle, snapshotter.SnapshotHandle(req.GetName())
	return s, request, checkSnapshotClass(s, req.GetParameters())
}

// checkSnapshotClass accepts only a store that is the source's: snapshots have no settings.
func checkSnapshotClass(s *catalog.Store, parameters map[string]string) error {
	p := params.New(parameters)
	if name := p.String("store", s.Name); !strings.EqualFold(name, s.Name) {
		p.Fail("store", "%q is not the source's store; leave it out", name)
	}
	return p.Err()
}

func (d controllerServer) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	s, ref, err := d.resolveAndLock(ctx, catalog.SnapshotID, req.GetSnapshotId(), req.GetSecrets())
	if err != nil {
		return &csi.DeleteSnapshotResponse{}, fault.NotFound.Ignore(err)
	}
	snapshotter, err := catalog.Ability[backends.Snapshotter](s, takeSnapshots)
	if err != nil {
		return nil, err
	}
	if catalog.Has[backends.GroupSnapshotter](s) {
		if snapshot, err := snapshotter.Snapshot(ctx, ref); err == nil && snapshot.Group != "" {
			return nil, fault.Invalid.Errorf("it is part of the group %s; delete the group", catalog.GroupID.Encode(s.Name, snapshot.Group))
		}
	}
	return &csi.DeleteSnapshotResponse{}, fault.NotFound.Ignore(snapshotter.DeleteSnapshot(ctx, ref))
}

func (d controllerServer) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	s, _, snapshot, err := d.lookUpSnapshot(ctx, req.GetSnapshotId(), req.GetSecrets())
	if err != nil {
		return nil, err
	}
	return &csi.GetSnapshotResponse{Snapshot: describeSnapshot(s, snapshot)}, nil
}

func (d *Driver) lookUpSnapshot(ctx context.Context, id string, secrets map[string]string) (s *catalog.Store, ref backends.Ref, snapshot backends.Snapshot, err error) {
	if s, ref, err = d.catalog.ResolveRef(ctx, catalog.SnapshotID, id, secrets); err != nil {
		return nil, ref, snapshot, err
	}
	snapshotter, err := catalog.Ability[backends.Snapshotter](s, takeSnapshots)
	if err == nil {
		snapshot, err = snapshotter.Snapshot(ctx, ref)
	}
	return s, ref, snapshot, recast(err, fault.Elsewhere, fault.NotFound)
}

func describeSnapshot(s *catalog.Store, snapshot backends.Snapshot) *csi.Snapshot {
	described := &csi.Snapshot{
		SnapshotId: catalog.SnapshotID.Encode(s.Name, snapshot.Handle), SourceVolumeId: catalog.VolumeID.Encode(s.Name, snapshot.Volume),
		SizeBytes:    max(0, snapshot.Size-catalog.Overhead(snapshot.Format)),
		CreationTime: timestamppb.New(snapshot.Created), ReadyToUse: true,
	}
	if snapshot.Group != "" {
		described.GroupSnapshotId = catalog.GroupID.Encode(s.Name, snapshot.Group)
	}
	return described
}
