package server

import (
	"cmp"
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/copies"
)

// createBackupGroup answers as createBackup does.
func (d *Driver) createBackupGroup(
	ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest, sources []string,
) (*csi.VolumeGroupSnapshot, error) {
	if len(sources) > backup.MaxMembers {
		return nil, fault.Invalid.Errorf("a group of backups has at most %d volumes, and this one has %d",
			backup.MaxMembers, len(sources))
	}
	requests := make([]copies.BackupRequest, len(sources))
	for i, id := range sources {
		s, volume, err := d.Catalog.ResolveRef(ctx, csiid.Volume, id, req.GetSecrets())
		if err != nil {
			return nil, err
		}
		if requests[i], err = d.backupRequest(req, s, volume, params.New(req.GetParameters())); err != nil {
			return nil, err
		}
	}
	status, err := d.Copies.BackUpGroup(ctx, requests)
	if status.Failed {
		return nil, final(err)
	} else if err != nil {
		return nil, err
	} else if !status.Ready && !d.listsSnapshots() {
		// Without ListSnapshots, the snapshotter takes each member whose id it knows to be ready.
		return nil, fault.Busy.Errorf("the group has been taken, and is being uploaded")
	}
	return describeBackupGroup(status.ID, status.Members, status.Ready), nil
}

func (d *Driver) getBackupGroup(
	ctx context.Context, id backup.GroupID, snapshotIDs []string,
) (*csi.VolumeGroupSnapshot, error) {
	ids, err := id.Members(snapshotIDs)
	if err != nil {
		return nil, err
	}
	members := make([]backup.Backup, len(ids))
	err = flight.Each(ids, func(i int, member backup.ID) (err error) {
		members[i], err = d.Copies.Targets.Find(ctx, member)
		return err
	})
	if err != nil {
		return nil, err
	} else if why := backup.WhyMixed(members); why != "" {
		return nil, fault.Invalid.Errorf("the snapshot ids given are not the group's: %s", why)
	}
	damaged := slices.ContainsFunc(members, func(b backup.Backup) bool { return b.Damage != "" })
	return describeBackupGroup(id, members, !damaged), nil
}

func (d *Driver) deleteBackupGroup(
	ctx context.Context, id backup.GroupID, req *csi.DeleteVolumeGroupSnapshotRequest,
) error {
	members, err := id.Members(req.GetSnapshotIds())
	if err := cmp.Or(err, d.Copies.Targets.Check(id.Target)); err != nil {
		return err
	}
	return d.Copies.DeleteGroup(ctx, id, members, req.GetSecrets())
}

// describeBackupGroup alone gives a backup a group id. The snapshotter never deletes a snapshot that has one, and
// a member that is imported by itself must be deletable.
func describeBackupGroup(id backup.GroupID, members []backup.Backup, ready bool) *csi.VolumeGroupSnapshot {
	described := &csi.VolumeGroupSnapshot{
		GroupSnapshotId: id.String(), CreationTime: timestamppb.New(members[0].Set.Instant), ReadyToUse: ready,
	}
	for _, b := range members {
		member := describeBackup(b, ready)
		member.GroupSnapshotId = id.String()
		described.Snapshots = append(described.Snapshots, member)
	}
	return described
}
