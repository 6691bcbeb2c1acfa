package copies

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// uploadTries allows for a base that is deleted during the upload, and for data that the target loses meanwhile.
const uploadTries = 3

func (m *Manager) upload(
	ctx context.Context, u upload, snapshot temporary, taken backends.Snapshot, earlier []backup.Backup,
	progress *jobs.Progress,
) error {
	described, base := u.withClaim(ctx, u.describe(taken)), u.base(ctx, taken, earlier)
	for try := 1; ; try++ {
		switch err := m.uploadOnce(ctx, u, snapshot, base, described, progress); {
		case err == nil:
			m.pruneSnapshots(ctx, u, append(earlier, described))
			return nil
		case snapshot.life.Err() != nil:
			return errGivenUp
		case fault.Of(err) != fault.Busy || try == uploadTries:
			m.temporaries.update(snapshot.ID, func(t *temporary) { t.failing = cmp.Or(t.failing, time.Now()) })
			return err
		}
		base = backup.ID{}
	}
}

// uploadOnce sends the backup snapshot, or its changes since a base. It stops if either snapshot is given up.
func (m *Manager) uploadOnce(
	ctx context.Context, u upload, snapshot temporary, base backup.ID, described backup.Backup, progress *jobs.Progress,
) error {
	request, needed := backends.ExportRequest{Ref: u.snapshotOf(u.id)}, []temporary{snapshot}
	if base.Name != "" {
		request.Base = u.Store.backupSnapshot(base)
		// The store can have a base that the journal lacks, if the state directory was lost.
		if kept, ok := m.temporaries.get(u.Store.backupSnapshotID(base)); ok {
			needed = append(needed, kept)
		}
	}
	ctx, done := whileAlive(ctx, needed...)
	defer done()
	progress.Done.Store(0)
	err := m.Targets.Store(ctx, u.id, described, base.Name, func(ctx context.Context, to *transfer.Writer) error {
		to.OnBegin, to.OnData = func(h transfer.Header) { progress.Total.Store(h.Bytes) }, m.counting(progress)
		return m.exportApart(ctx, u.Store, request, to)
	})
	if err != nil && errors.Is(context.Cause(ctx), errReclaimed) {
		return errReclaimed
	}
	return err
}

func (u upload) describe(taken backends.Snapshot) backup.Backup {
	format, known := catalog.ParseFormat(taken.Format)
	return backup.Backup{
		ID: u.id.String(), Volume: u.volumeID, Created: taken.Created, Set: u.recordedSet(taken.Created),
		SizeBytes: max(0, taken.Size-catalog.Overhead(taken.Format)),
		Block:     known && format.Filesystem == "", Filesystem: format.Filesystem, Encrypted: format.Encrypted,
		SnapshotNamespace: u.Parameters[catalog.KubernetesKey+"volumesnapshot/namespace"],
		SnapshotName:      u.Parameters[catalog.KubernetesKey+"volumesnapshot/name"],
	}
}

func (u upload) withClaim(ctx context.Context, described backup.Backup) backup.Backup {
	if reporter, ok := u.Store.Adapter.(backends.OwnershipReporter); ok {
		volume, _ := reporter.Ownership(ctx, u.Volume) // a backup that names no claim is better than no backup
		claim := volume.Claim
		described.Namespace, described.Claim, described.PersistentVolume = claim.Namespace, claim.Name, claim.Volume
	}
	if u.set != nil {
		described.Namespace = cmp.Or(described.Namespace, u.set.namespace)
	}
	described.SetSubject(u.Parameters)
	return described
}

// previous returns the latest backup from before this time that is not damaged.
func previous(backups []backup.Backup, before time.Time) (id backup.ID) {
	var latest time.Time
	for _, b := range backups {
		if b.Damage == "" && b.Created.Before(before) && b.Created.After(latest) {
			latest = b.Created
			id, _ = backup.ParseID(b.ID)
		}
	}
	return id
}

// base returns the earlier backup from whose snapshot the store can export changes, if there is one.
func (u upload) base(ctx context.Context, taken backends.Snapshot, earlier []backup.Backup) backup.ID {
	id := previous(earlier, taken.Created)
	if id.Name == "" || !u.Store.ExportsChanges(ctx, u.Volume.Handle) {
		return backup.ID{}
	}
	kept, err := u.Store.Snapshot(ctx, u.snapshotOf(id))
	if err != nil || kept.Volume != taken.Volume || kept.Size != taken.Size {
		return backup.ID{}
	}
	return id
}

// pruneSnapshots follows a finished backup. Only the snapshot of the volume's latest backup stays, and only if it can
// be a base. If deleting an older snapshot fails here, deleting its backup removes it later.
func (m *Manager) pruneSnapshots(ctx context.Context, u upload, finished []backup.Backup) {
	_, err := u.Store.Volume(ctx, u.Volume)
	if fault.Of(err) == fault.Elsewhere {
		return
	}
	keep := err == nil && u.Store.ExportsChanges(ctx, u.Volume.Handle)
	needless := map[string]bool{u.Store.backupSnapshotID(u.id): true}
	for _, t := range m.basesOf(u.volumeID) { // their backups may have been deleted elsewhere
		if t.Target == u.Target {
			needless[t.ID] = true
		}
	}
	newestFirst := slices.SortedFunc(slices.Values(finished), func(a, b backup.Backup) int {
		return b.Created.Compare(a.Created)
	})
	for rank, b := range newestFirst {
		backupID, _ := backup.ParseID(b.ID)
		id := u.Store.backupSnapshotID(backupID)
		switch t, known := m.temporaries.get(id); {
		case rank == 0 && keep && (!known || !t.givenUp()):
			delete(needless, id)
			if known {
				t.Cleanup = jobs.Cleanup{Kind: jobs.BackupBase, ID: id, Volume: u.volumeID, Target: u.Target}
				t.expires = time.Time{}
				if err := m.temporaries.save(t); err != nil {
					klog.FromContext(ctx).Error(err, "The next backup may have to read the whole volume")
				}
			}
		case known || rank == 1 && keep: // the previous backup may have a base that a lost journal no longer lists
			needless[id] = true
		}
	}
	for id := range needless {
		m.cleanUpOrLog(ctx, id, u.Volume.Secrets)
	}
}

func (m *Manager) basesOf(volumeID string) []temporary {
	return m.temporaries.where(func(t temporary) bool { return t.Kind == jobs.BackupBase && t.Volume == volumeID })
}

// DeleteBases follows the deletion of a volume, which will have no further backup.
func (m *Manager) DeleteBases(ctx context.Context, volumeID string, secrets backends.Secrets) error {
	for _, t := range m.basesOf(volumeID) {
		if err := m.cleanUp(ctx, t.ID, secrets); err != nil {
			return err
		}
	}
	return nil
}

// maintainEvery is a mean. Rounds come at random times, so that nodes do not all ask the target at once.
const maintainEvery = 4 * time.Hour

func (m *Manager) maintainBackups(ctx context.Context, target string) {
	spec := operation.Spec{Name: "MaintainBackups", Limit: operation.LongLimit, Background: true, Observed: true}
	pause := 10*time.Minute + rand.N(time.Hour)
	for poll.Sleep(ctx, pause) {
		_ = m.Runner.Run(ctx, spec, func(ctx context.Context) error { return m.Targets.Maintain(ctx, target) })
		pause = maintainEvery/2 + rand.N(maintainEvery)
	}
}
