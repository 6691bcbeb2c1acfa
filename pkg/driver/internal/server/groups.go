package server

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
)

const takeGroups = "take group snapshots"

func (d groupServer) CreateVolumeGroupSnapshot(
	ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest,
) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	sources := slices.Compact(slices.Sorted(slices.Values(req.GetSourceVolumeIds())))
	if err := require(given("name", req.GetName()), field{"source volume ids", len(sources) > 0}); err != nil {
		return nil, err
	}
	if params.New(req.GetParameters()).Has("backupTo") {
		described, err := d.createBackupGroup(ctx, req, sources)
		return &csi.CreateVolumeGroupSnapshotResponse{GroupSnapshot: described}, err
	}
	s, ref, err := d.Catalog.ResolveRef(ctx, csiid.Volume, sources[0], req.GetSecrets())
	if err != nil {
		return nil, err
	}
	grouper, err := catalog.Ability[backends.GroupSnapshotter](s, takeGroups)
	if err != nil {
		return nil, err
	}
	ref.Handle = grouper.GroupHandle(req.GetName())
	request := backends.GroupRequest{Ref: ref, Volumes: make([]string, len(sources))}
	for i, id := range sources {
		if request.Volumes[i], err = s.HandleIn(csiid.Volume, id); err != nil {
			return nil, recast(err, fault.Invalid, fault.Precondition)
		}
	}
	if err := checkSnapshotStore(s, params.New(req.GetParameters())); err != nil {
		return nil, err
	}
	if request.Writers, err = d.Writers.LockForCopy(ctx, s, csiid.Group.Encode(s.Name, request.Handle),
		request.Volumes...); err != nil {
		return nil, deletableRefusal(err, req.GetParameters())
	}
	group, err := grouper.CreateGroup(ctx, request)
	if err != nil {
		return nil, deletableRefusal(outcomeUnknown(err), req.GetParameters())
	}
	described := describeGroup(s, group)
	if !sameMembers(described, (*csi.Snapshot).GetSourceVolumeId, sources) {
		return nil, fault.Exists.Errorf("it already exists, of other volumes")
	}
	return &csi.CreateVolumeGroupSnapshotResponse{GroupSnapshot: described}, nil
}

func (d groupServer) GetVolumeGroupSnapshot(
	ctx context.Context, req *csi.GetVolumeGroupSnapshotRequest,
) (*csi.GetVolumeGroupSnapshotResponse, error) {
	if id, ok := backup.ParseGroupID(req.GetGroupSnapshotId()); ok {
		described, err := d.getBackupGroup(ctx, id, req.GetSnapshotIds())
		return &csi.GetVolumeGroupSnapshotResponse{GroupSnapshot: described}, err
	}
	s, ref, err := d.Catalog.ResolveRef(ctx, csiid.Group, req.GetGroupSnapshotId(), req.GetSecrets())
	if err != nil {
		return nil, err
	}
	grouper, err := catalog.Ability[backends.GroupSnapshotter](s, takeGroups)
	if err != nil {
		return nil, err
	}
	found, err := grouper.Group(ctx, ref)
	group := describeGroup(s, found)
	if err == nil && len(req.GetSnapshotIds()) > 0 &&
		!sameMembers(group, (*csi.Snapshot).GetSnapshotId, req.GetSnapshotIds()) {
		err = fault.Invalid.Errorf("the snapshot ids given are not the group's")
	}
	return &csi.GetVolumeGroupSnapshotResponse{GroupSnapshot: group}, recast(err, fault.Elsewhere, fault.NotFound)
}

func (d groupServer) DeleteVolumeGroupSnapshot(
	ctx context.Context, req *csi.DeleteVolumeGroupSnapshotRequest,
) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	if id, ok := backup.ParseGroupID(req.GetGroupSnapshotId()); ok {
		return &csi.DeleteVolumeGroupSnapshotResponse{}, d.deleteBackupGroup(ctx, id, req)
	}
	s, ref, err := volumes.ResolveAndLock(ctx, d.Catalog, csiid.Group, req.GetGroupSnapshotId(), req.GetSecrets())
	if err != nil {
		return &csi.DeleteVolumeGroupSnapshotResponse{}, fault.NotFound.Ignore(err)
	}
	grouper, err := catalog.Ability[backends.GroupSnapshotter](s, takeGroups)
	if err != nil {
		return nil, err
	}
	group, err := grouper.Group(ctx, ref)
	if fault.Of(err) == fault.NotFound {
		group.Snapshots = nil
	} else if err != nil {
		return nil, err
	}
	// A half-deleted group has fewer members than the request names, but never others.
	for _, member := range group.Snapshots {
		id := s.SnapshotID(member.Handle)
		if named := req.GetSnapshotIds(); len(named) > 0 && !slices.Contains(named, id) {
			return nil, fault.Invalid.Errorf("the snapshot ids given are not the group's")
		}
		if err := operation.Lock(ctx, id); err != nil {
			return nil, err
		}
	}
	return &csi.DeleteVolumeGroupSnapshotResponse{}, fault.NotFound.Ignore(grouper.DeleteGroup(ctx, ref))
}

func describeGroup(s *catalog.Store, group backends.Group) *csi.VolumeGroupSnapshot {
	described := &csi.VolumeGroupSnapshot{
		GroupSnapshotId: csiid.Group.Encode(s.Name, group.Handle), CreationTime: timestamppb.New(group.Created),
		ReadyToUse: true,
	}
	for _, snapshot := range group.Snapshots {
		described.Snapshots = append(described.Snapshots, describeSnapshot(s, snapshot))
	}
	return described
}

func sameMembers(group *csi.VolumeGroupSnapshot, idOf func(*csi.Snapshot) string, want []string) bool {
	var have []string
	for _, snapshot := range group.GetSnapshots() {
		have = append(have, idOf(snapshot))
	}
	slices.Sort(have)
	return slices.Equal(have, slices.Sorted(slices.Values(want)))
}
