package server

import (
	"cmp"
	"context"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/copies"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
)

const takeSnapshots = "take snapshots"

func (d controllerServer) CreateSnapshot(
	ctx context.Context, req *csi.CreateSnapshotRequest,
) (*csi.CreateSnapshotResponse, error) {
	if err := require(given("name", req.GetName()), given("source volume id", req.GetSourceVolumeId())); err != nil {
		return nil, err
	}
	s, volume, err := d.Catalog.ResolveRef(ctx, csiid.Volume, req.GetSourceVolumeId(), req.GetSecrets())
	if err != nil {
		return nil, err
	}
	p := params.New(req.GetParameters())
	if p.String("backupTo", "") != "" {
		described, err := d.createBackup(ctx, req, s, volume, p)
		return &csi.CreateSnapshotResponse{Snapshot: described}, err
	}
	snapshotter, err := catalog.Ability[backends.Snapshotter](s, takeSnapshots)
	if err := cmp.Or(err, checkSnapshotStore(s, p)); err != nil {
		return nil, err
	}
	request := backends.SnapshotRequest{Ref: volume, Volume: volume.Handle}
	request.Handle = snapshotter.SnapshotHandle(req.GetName())
	request.Writers, err = d.Writers.LockForCopy(ctx, s, s.SnapshotID(request.Handle), request.Volume)
	if err != nil {
		return nil, deletableRefusal(err, req.GetParameters())
	}
	snapshot, err := snapshotter.CreateSnapshot(ctx, request)
	if err != nil {
		return nil, deletableRefusal(outcomeUnknown(err), req.GetParameters())
	}
	if snapshot.Volume != request.Volume {
		return nil, fault.Exists.Errorf("a snapshot of this name already exists, of another volume")
	}
	return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(s, snapshot)}, nil
}

// createBackup answers Aborted until the backup snapshot exists, and not-ready until it is uploaded. The snapshotter
// will not delete a snapshot while the outcome of its creation is unknown, so a failed backup gets a final code.
func (d *Driver) createBackup(
	ctx context.Context, req *csi.CreateSnapshotRequest, s *catalog.Store, volume backends.Ref, p *params.Set,
) (*csi.Snapshot, error) {
	request, err := d.backupRequest(req, s, volume, p)
	if err != nil {
		return nil, err
	}
	status, err := d.Copies.Backup(ctx, request)
	if status.Failed {
		err = final(err)
	}
	return describeBackup(status.Backup, status.Ready), err
}

// snapshotRequest asks for a snapshot or for a group of them.
type snapshotRequest interface {
	GetName() string
	GetParameters() map[string]string
}

func (d *Driver) backupRequest(
	req snapshotRequest, s *catalog.Store, volume backends.Ref, p *params.Set,
) (copies.BackupRequest, error) {
	target := strings.ToLower(p.String("backupTo", ""))
	if err := d.Copies.Targets.Check(target); err != nil {
		p.Fail("backupTo", "%v", err)
	}
	store, err := copies.AsExportable(s)
	return copies.BackupRequest{
		Store: store, Volume: volume, Name: req.GetName(), Target: target, Parameters: req.GetParameters(),
	}, cmp.Or(err, checkSnapshotStore(s, p))
}

// deletableRefusal departs from the spec's ResourceExhausted for Kubernetes' snapshotter, which is recognised by the
// parameters that it adds. The snapshotter takes that code to mean that the snapshot may still be taken, and then
// deletes neither the snapshot nor its claim, so that nobody could make room.
func deletableRefusal(err error, parameters map[string]string) error {
	for key := range parameters {
		if strings.HasPrefix(key, catalog.KubernetesKey) && codeOf(err) == codes.ResourceExhausted {
			return final(err)
		}
	}
	return err
}

// checkSnapshotStore accepts only a store that is the source's.
func checkSnapshotStore(s *catalog.Store, p *params.Set) error {
	if name := p.String("store", s.Name); !strings.EqualFold(name, s.Name) {
		p.Fail("store", "%q is not the source's store; leave it out", name)
	}
	return p.Err()
}

func (d controllerServer) DeleteSnapshot(
	ctx context.Context, req *csi.DeleteSnapshotRequest,
) (*csi.DeleteSnapshotResponse, error) {
	if id, ok := backup.ParseID(req.GetSnapshotId()); ok {
		return &csi.DeleteSnapshotResponse{}, d.Copies.DeleteBackup(ctx, id, req.GetSecrets())
	}
	s, ref, err := volumes.ResolveAndLock(ctx, d.Catalog, csiid.Snapshot, req.GetSnapshotId(), req.GetSecrets())
	if err != nil {
		return &csi.DeleteSnapshotResponse{}, fault.NotFound.Ignore(err)
	}
	snapshotter, err := catalog.Ability[backends.Snapshotter](s, takeSnapshots)
	if err != nil {
		return nil, err
	}
	if catalog.Has[backends.GroupSnapshotter](s) {
		if snapshot, err := snapshotter.Snapshot(ctx, ref); err == nil && snapshot.Group != "" {
			return nil, fault.Invalid.Errorf("it is part of the group %s; delete the group",
				csiid.Group.Encode(s.Name, snapshot.Group))
		}
	}
	return &csi.DeleteSnapshotResponse{}, fault.NotFound.Ignore(snapshotter.DeleteSnapshot(ctx, ref))
}

func (d controllerServer) GetSnapshot(
	ctx context.Context, req *csi.GetSnapshotRequest,
) (*csi.GetSnapshotResponse, error) {
	described, err := d.describeByID(ctx, req.GetSnapshotId(), req.GetSecrets())
	return &csi.GetSnapshotResponse{Snapshot: described}, err
}

func (d *Driver) describeByID(ctx context.Context, id string, secrets map[string]string) (*csi.Snapshot, error) {
	if backupID, ok := backup.ParseID(id); ok {
		found, err := d.Copies.Targets.Find(ctx, backupID)
		return describeBackup(found, found.Damage == ""), err
	} else if csiid.KindOf(id) == csiid.Standby {
		return d.describeStandby(id)
	}
	s, _, snapshot, err := d.lookUpSnapshot(ctx, id, secrets)
	if err != nil {
		return nil, err
	}
	return describeSnapshot(s, snapshot), nil
}

func (d *Driver) lookUpSnapshot(
	ctx context.Context, id string, secrets map[string]string,
) (s *catalog.Store, ref backends.Ref, snapshot backends.Snapshot, err error) {
	if s, ref, err = d.Catalog.ResolveRef(ctx, csiid.Snapshot, id, secrets); err != nil {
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
		SnapshotId:     s.SnapshotID(snapshot.Handle),
		SourceVolumeId: s.VolumeID(snapshot.Volume),
		SizeBytes:      max(0, snapshot.Size-catalog.Overhead(snapshot.Format)),
		CreationTime:   timestamppb.New(snapshot.Created), ReadyToUse: true,
	}
	if snapshot.Group != "" {
		described.GroupSnapshotId = csiid.Group.Encode(s.Name, snapshot.Group)
	}
	return described
}

func describeBackup(b backup.Backup, ready bool) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: b.ID, SourceVolumeId: b.Volume, SizeBytes: b.SizeBytes, CreationTime: timestamppb.New(b.Created),
		ReadyToUse: ready,
	}
}
