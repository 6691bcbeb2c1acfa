package copies

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	// backupsAtOnce is how many backups upload to one target at a time.
	backupsAtOnce = 2
	// maxUnfinished bounds the temporary snapshots of one target's backups, including those whose uploads have failed.
	maxUnfinished = 4
	// readyWait is how long a repeated CreateSnapshot waits for its upload.
	readyWait = 5 * time.Second
	// memberWait is how long a member of a set holds its caller before the cut. The snapshotter has few workers,
	// and the other members need one to arrive.
	memberWait = 250 * time.Millisecond
	// queueWait is how long a backup waits for its turn before it is refused, so that it can be deleted.
	queueWait = 30 * time.Second
)

// errGivenUp is permanent. The snapshotter keeps the first creation time that it hears, and an application may have
// been quiesced for that instant, so a backup never moves to a later snapshot.
var errGivenUp = fault.Precondition.Errorf("%s, because its store needed the room or nobody asked for the backup; "+
	"delete this backup and make another", backup.GivenUp)

// BackupRequest asks for a backup of a volume.
type BackupRequest struct {
	Store        Exportable
	Volume       backends.Ref
	Name, Target string
	// Parameters are the CSI request's, which name the VolumeSnapshot.
	Parameters map[string]string
}

// BackupStatus is the state of a backup that has been asked for.
type BackupStatus struct {
	backup.Backup
	// Ready means that the upload has finished. Failed means that the backup's work has ended with an error.
	Ready, Failed bool
}

// upload is a backup in the making. It reads the backup snapshot: a temporary snapshot in the volume's store.
type upload struct {
	BackupRequest
	id backup.ID
	// volumeID is the CSI id of the volume.
	volumeID string
	// set is nil for a backup that is taken alone. cut is what is known of its part in the set.
	set *membership
	cut jobs.Cut
}

func newUpload(req BackupRequest, set *membership) upload {
	volumeID := req.Store.VolumeID(req.Volume.Handle)
	return upload{
		BackupRequest: req, id: BackupID(req.Store.Store, req.Target, volumeID, req.Name), volumeID: volumeID, set: set,
	}
}

// hasSiblings reports whether the backup is to be taken at one instant with others.
func (u upload) hasSiblings() bool { return u.set != nil && u.set.Members > 1 }

// BackupID returns the id that a volume's backup of this name has, the same every time.
func BackupID(s *catalog.Store, target, volumeID, name string) backup.ID {
	return backup.ID{Target: target, Store: s.Name, Repository: s.Digest(volumeID), Name: s.Digest(name)}
}

// backupSnapshot returns the handle of a backup's snapshot.
func (s Exportable) backupSnapshot(id backup.ID) string {
	return s.SnapshotHandle("backup " + id.Target + " " + id.Name)
}

func (s Exportable) backupSnapshotID(id backup.ID) string { return s.SnapshotID(s.backupSnapshot(id)) }

// snapshotOf names the snapshot of this backup, or of another backup of the volume.
func (u upload) snapshotOf(id backup.ID) backends.Ref {
	return backends.Ref{Handle: u.Store.backupSnapshot(id), Secrets: u.Volume.Secrets}
}

// Backup starts a backup, or asks after the one that is running. It returns a fault.Busy until the backup's
// instant is safe. The caller's retries are what resume a backup after a failure or a restart.
func (m *Manager) Backup(ctx context.Context, req BackupRequest) (BackupStatus, error) {
	u := newUpload(req, membershipOf(req))
	if err := operation.Lock(ctx, u.id.String()); err != nil {
		return BackupStatus{}, err
	}
	wait := readyWait
	if kept, _ := m.temporaries.get(u.Store.backupSnapshotID(u.id)); u.hasSiblings() && kept.Target == "" {
		wait = memberWait
	}
	for {
		described, err := m.askUpload(ctx, u, wait)
		if !errors.Is(err, jobs.ErrPending) {
			return BackupStatus{Backup: described, Ready: err == nil, Failed: err != nil}, err
		}
		if described.ID != "" {
			return BackupStatus{Backup: described}, nil
		}
		if progress := m.uploads.Running()[u.id.String()]; progress != nil && progress.Waiting() {
			return m.answerQueued(ctx, u, progress)
		} else if progress != nil && progress.Total.Load() > 0 { // the snapshotter has few workers to keep waiting
			return BackupStatus{}, fault.Busy.Errorf("the volume is being sent ahead of the backup's instant: %v",
				progress)
		}
		if u.hasSiblings() {
			return BackupStatus{}, fault.Busy.Errorf("the backup is being taken with the others of its set")
		}
		if deadline, ok := operation.CallerDeadline(ctx); ctx.Err() != nil || ok && time.Until(deadline) < readyWait {
			return BackupStatus{}, fault.Busy.Errorf("the backup's snapshot is still being taken")
		}
	}
}

// askUpload starts the backup's job, unless it is running, and waits a while for its outcome.
func (m *Manager) askUpload(ctx context.Context, u upload, wait time.Duration) (backup.Backup, error) {
	m.temporaries.update(u.Store.backupSnapshotID(u.id), func(t *temporary) {
		if until := time.Now().Add(jobs.IdleLimit); t.Kind == jobs.BackupSnapshot && t.expires.Before(until) {
			t.expires = until
		}
	})
	return m.uploads.Ask(ctx, wait, jobs.Job[backup.Backup]{
		Key: u.id.String(), Store: u.Store.Name, For: u.volumeID, Queue: u.Target,
		Spec: operation.Spec{Name: "Backup", Limit: operation.LongLimit, Secrets: u.Volume.Secrets},
		Work: func(ctx context.Context, progress *jobs.Progress) (backup.Backup, error) {
			if u.hasSiblings() {
				return m.backUpMember(ctx, u, progress)
			}
			return jobs.InTurn(ctx, progress, func() (backup.Backup, error) { return m.backUp(ctx, u, progress) })
		},
	})
}

// answerQueued answers for a backup that waits for its turn. After queueWait it leaves the queue with a final error,
// since the snapshotter deletes no snapshot that may still be in progress. The next retry joins the queue again.
func (m *Manager) answerQueued(ctx context.Context, u upload, progress *jobs.Progress) (BackupStatus, error) {
	waiting := fault.Busy.Errorf("the backup is waiting for others to the target %q, and will be made in its turn",
		u.Target)
	if time.Since(progress.Began) < queueWait {
		return BackupStatus{}, waiting
	}
	err := m.uploads.Cancel(ctx, u.id.String())
	return BackupStatus{Failed: err == nil}, cmp.Or(err, waiting)
}

// backUp runs in the backup's turn.
func (m *Manager) backUp(ctx context.Context, u upload, progress *jobs.Progress) (none backup.Backup, _ error) {
	earlier, finished, err := m.findEarlier(ctx, u)
	if err != nil || finished.ID != "" {
		return finished, err
	}
	if m.sendsLive(ctx, u) {
		return m.backUpLive(ctx, u, earlier, progress, &lateWriters{Manager: m, ctx: ctx, u: u}, nil)
	}
	if err := m.limitUnfinished(ctx, u); err != nil {
		return none, err
	}
	snapshot, taken, err := m.takeBackupSnapshot(ctx, &u, nil)
	if err != nil {
		return none, err
	}
	return u.describe(taken), m.upload(ctx, u, snapshot, taken, earlier, progress)
}

// findEarlier returns the volume's other backups, or else this one if an earlier attempt has finished it.
func (m *Manager) findEarlier(ctx context.Context, u upload) (_ []backup.Backup, finished backup.Backup, _ error) {
	earlier, err := m.prepare(ctx, u)
	i := slices.IndexFunc(earlier, func(b backup.Backup) bool { return b.ID == u.id.String() })
	if err != nil || i < 0 {
		return earlier, finished, err
	}
	if earlier[i].Damage == "" {
		m.pruneSnapshots(ctx, u, earlier)
		return nil, earlier[i], nil
	}
	if _, err := u.Store.Snapshot(ctx, u.snapshotOf(u.id)); err != nil {
		return nil, finished, fault.Precondition.Errorf("the backup is damaged (%s), and %s; delete it and make another",
			earlier[i].Damage, backup.GivenUp)
	}
	return slices.Delete(earlier, i, i+1), finished, nil
}

// takeBackupSnapshot takes or finds the backup snapshot, and tells the caller of its instant.
// The writers are nil unless the backup is taken together with others.
func (m *Manager) takeBackupSnapshot(
	ctx context.Context, u *upload, writers backends.Writers,
) (temporary, backends.Snapshot, error) {
	request := backends.SnapshotRequest{Ref: u.snapshotOf(u.id), Volume: u.Volume.Handle, Writers: writers}
	purpose := jobs.Cleanup{Kind: jobs.BackupSnapshot, Volume: u.volumeID, Target: u.Target}
	snapshot, taken, err := m.takeTemporary(ctx, u.Store, request, purpose)
	if err != nil {
		return snapshot, taken, err
	}
	if snapshot.Cut != nil {
		u.cut = *snapshot.Cut
	}
	m.uploads.Publish(u.id.String(), u.describe(taken))
	return snapshot, taken, nil
}

// prepare returns the volume's backups. Its lock keeps two first backups from both making the repository.
func (m *Manager) prepare(ctx context.Context, u upload) (earlier []backup.Backup, err error) {
	spec := operation.Spec{Name: "PrepareBackup", Limit: operation.LongLimit, Background: true}
	err = poll.While(ctx, queueWait, fault.Busy, func() error {
		return m.Runner.Run(ctx, spec, func(ctx context.Context) (err error) {
			if err := operation.Lock(ctx, "the backups of "+u.volumeID+" in "+u.Target); err != nil {
				return err
			}
			earlier, err = m.Targets.Prepare(ctx, u.id)
			return err
		})
	})
	return earlier, err
}

// limitUnfinished keeps backup snapshots from piling up while a target fails. A snapshot whose upload has been failing
// for long is given up, so that a few volumes which cannot be uploaded do not stop the backups of all others.
func (m *Manager) limitUnfinished(ctx context.Context, u upload) error {
	if _, resumed := m.temporaries.get(u.Store.backupSnapshotID(u.id)); resumed {
		return nil
	}
	unfinished := m.temporaries.where(func(t temporary) bool {
		return t.Target == u.Target && t.Kind == jobs.BackupSnapshot && !t.givenUp() && t.Cut == nil
	})
	if len(unfinished) < maxUnfinished {
		return nil
	}
	for _, t := range unfinished {
		if !t.failing.IsZero() && time.Since(t.failing) > jobs.IdleLimit {
			return m.giveUp(ctx, t)
		}
	}
	return fault.Precondition.Errorf("%d earlier backups to the target %q are unfinished, and go first; "+
		"see their errors", len(unfinished), u.Target)
}

// DeleteBackup works on any node. A backup snapshot on another node expires there, since nobody asks for it.
func (m *Manager) DeleteBackup(ctx context.Context, id backup.ID, secrets map[string]string) error {
	if err := cmp.Or(m.Targets.Check(id.Target), operation.Lock(ctx, id.String())); err != nil {
		return err
	}
	if err := m.uploads.Cancel(ctx, id.String()); err != nil {
		return err
	}
	if err := m.deleteBackupSnapshot(ctx, id, secrets); fault.NotFound.Ignore(err) != nil {
		return err
	}
	return m.Targets.Delete(ctx, id)
}

func (m *Manager) deleteBackupSnapshot(ctx context.Context, id backup.ID, secrets map[string]string) error {
	store := m.Catalog.Named(id.Store)
	if store == nil || !store.ReachableIn(m.Mode) {
		return nil
	}
	s, err := AsExportable(store)
	if err != nil {
		return fault.Unsupported.Ignore(err)
	}
	ref, err := s.Ref(ctx, s.backupSnapshot(id), secrets)
	if err == nil {
		_, err = s.Snapshot(ctx, ref)
	}
	if err != nil && !m.Journal.Has(s.backupSnapshotID(id)) {
		return err
	}
	return m.cleanUp(ctx, s.backupSnapshotID(id), secrets)
}
