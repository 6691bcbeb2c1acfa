package server

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hawser-csi/hawser/internal/backup"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	backupsAtOnce = 2
	// readyWait is how long a repeated CreateSnapshot waits for its upload.
	readyWait = 5 * time.Second
)

// upload is a backup in the making. Its instant is a snapshot in the volume's store, the cut.
type upload struct {
	backup.ID
	store      *catalog.Store
	cut        backends.SnapshotRequest
	parameters map[string]string
}

func cutOf(s *catalog.Store, id backup.ID) string {
	return s.Adapter.(backends.Snapshotter).SnapshotHandle("backup " + id.Target + " " + id.Name)
}

func (u upload) volumeID() string { return catalog.VolumeID.Encode(u.store.Name, u.cut.Volume) }

// createBackup answers not-ready or a final code once the cut exists: the snapshotter will not delete a snapshot
// while the outcome of its creation is unknown. Its retries are what resume the upload after a failure.
func (d *Driver) createBackup(
	ctx context.Context, req *csi.CreateSnapshotRequest, plan snapshotPlan,
) (*csi.Snapshot, error) {
	s := plan.store
	u := upload{store: s, cut: plan.request, parameters: req.GetParameters()}
	u.ID = backup.ID{
		Target: plan.backupTo, Store: s.Name, Repository: s.Digest(u.volumeID()), Name: s.Digest(req.GetName()),
	}
	u.cut.Handle = cutOf(s, u.ID)
	if err := operation.Lock(ctx, u.String()); err != nil {
		return nil, err
	}
	if taken, running, err := d.uploads.Await(ctx, u.String(), readyWait); running {
		described := u.pending(taken)
		if described.ReadyToUse = err == nil; errors.Is(err, jobs.ErrPending) {
			err = nil
		}
		return described, final(err)
	}
	var earlier []backup.Backup
	// The lock keeps two first backups from both making the repository.
	prepareErr := operation.Lock(ctx, "the backups of "+u.volumeID())
	if prepareErr == nil {
		earlier, prepareErr = d.backups.Prepare(ctx, u.ID)
	}
	if i := slices.IndexFunc(earlier, func(b backup.Backup) bool { return b.ID == u.String() }); i >= 0 {
		d.settleCuts(ctx, u, earlier)
		return describeBackup(earlier[i]), nil
	}
	taken, err := s.Adapter.(backends.Snapshotter).Snapshot(ctx, u.cut.Ref)
	switch kind := fault.Of(err); {
	case err == nil && taken.Volume != u.cut.Volume:
		return nil, fault.Exists.Errorf("a backup of this name is being made of another volume")
	case err == nil: // the snapshotter needs the id to delete the cut, so a failure waits for its next call
	case prepareErr != nil:
		return nil, final(prepareErr)
	case kind != fault.NotFound && kind != fault.Elsewhere:
		return nil, final(err)
	default:
		if taken, err = d.takeCut(ctx, u); err != nil {
			return nil, err
		}
	}
	spec := operation.Spec{Name: "Backup", Limit: longLimit, Secrets: valuesOf(u.cut.Secrets)}
	d.uploads.Start(jobs.Job[backends.Snapshot]{
		Key: u.String(), Store: s.Name, For: u.volumeID(), Spec: d.observed(spec), Meanwhile: taken,
		Work: func(ctx context.Context, progress *jobs.Progress) (backends.Snapshot, error) {
			if prepareErr != nil {
				return taken, prepareErr
			}
			return taken, progress.InTurn(ctx, func() error { return d.upload(ctx, u, taken, earlier, progress) })
		},
	})
	return u.pending(taken), nil
}

func (d *Driver) takeCut(ctx context.Context, u upload) (backends.Snapshot, error) {
	remains := u.remains()
	if err := d.journal.Add(remains); err != nil {
		return backends.Snapshot{}, err
	}
	taken, err := d.cut(ctx, u.store, u.cut)
	if err != nil && !fault.Passing(err) {
		return taken, errors.Join(err, d.journal.Remove(remains.ID))
	}
	return taken, err
}

func (u upload) remains() jobs.Remains {
	return jobs.Remains{ID: catalog.SnapshotID.Encode(u.store.Name, u.cut.Handle), Volume: u.volumeID()}
}

// final turns any failure into one after which the snapshotter can delete.
func final(err error) error {
	if code := codeOf(err); code == codes.Unavailable || code == codes.Aborted || code == codes.DeadlineExceeded ||
		code == codes.ResourceExhausted {
		return fault.Precondition.Errorf("%w", err)
	}
	return err
}

func (u upload) pending(taken backends.Snapshot) *csi.Snapshot {
	described := describeSnapshot(u.store, taken)
	described.SnapshotId, described.ReadyToUse = u.String(), false
	return described
}

func describeBackup(b backup.Backup) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: b.ID, SourceVolumeId: b.Volume, SizeBytes: b.SizeBytes, CreationTime: timestamppb.New(b.Created),
		ReadyToUse: true,
	}
}

// deleteBackup works on any node. A cut that lies on another is left to that node.
func (d *Driver) deleteBackup(ctx context.Context, id backup.ID, secrets map[string]string) error {
	if err := cmp.Or(d.backups.Check(id.Target), operation.Lock(ctx, id.String())); err != nil {
		return err
	}
	if err := d.uploads.Cancel(ctx, id.String()); err != nil {
		return err
	}
	if s := d.catalog.Named(id.Store); s != nil && catalog.Has[backends.Exporter](s) && d.reaches(s) {
		cut := jobs.Remains{ID: catalog.SnapshotID.Encode(s.Name, cutOf(s, id))}
		ref, err := s.Ref(ctx, cutOf(s, id), secrets)
		if err == nil {
			_, err = s.Adapter.(backends.Snapshotter).Snapshot(ctx, ref)
		}
		if err == nil || d.journal.Has(cut.ID) {
			err = d.removeRemains(ctx, cut, secrets)
		}
		if fault.NotFound.Ignore(err) != nil {
			return err
		}
	}
	return d.backups.Delete(ctx, id)
}
