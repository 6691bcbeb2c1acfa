package copies

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
)

// sendsLive reports whether the backup is to read the volume itself. One that has had a snapshot keeps to that instant.
func (m *Manager) sendsLive(ctx context.Context, u upload) bool {
	live, ok := u.Store.Adapter.(backends.LiveExporter)
	if !ok || m.Journal.Has(u.Store.backupSnapshotID(u.id)) || !live.ExportsLive(ctx, u.Volume.Handle) {
		return false
	}
	_, err := u.Store.Snapshot(ctx, u.snapshotOf(u.id))
	return fault.Of(err) == fault.NotFound
}

// liveUpload is a backup that is sent before its instant is chosen. That instant does not outlast a failure,
// and the snapshotter keeps the first creation time that it hears, so the backup reports none until it is saved.
type liveUpload struct {
	upload
	writers backends.Writers
	// afterCut, if set, says what the backup's set has proven of its instant.
	afterCut  func(instant time.Time) jobs.Cut
	described backup.Backup
	base      backup.Backup
}

// backUpLive takes the place of both the backup snapshot and its upload.
func (m *Manager) backUpLive(
	ctx context.Context, u upload, earlier []backup.Backup, progress *jobs.Progress,
	writers backends.Writers, afterCut func(time.Time) jobs.Cut,
) (backup.Backup, error) {
	l := &liveUpload{upload: u, writers: writers, afterCut: afterCut}
	latest := previous(earlier, time.Now()).String()
	if i := slices.IndexFunc(earlier, func(b backup.Backup) bool { return b.ID == latest }); i >= 0 {
		l.base = earlier[i]
	}
	var sendErr error
	send := func(ctx context.Context, to *transfer.Writer) error {
		progress.Done.Store(0)
		to.OnBegin = func(h transfer.Header) { progress.Total.Store(max(h.Bytes, 1)) } // Backup looks for a total
		to.OnData = m.counting(progress)
		sendErr = l.send(ctx, to)
		return sendErr
	}
	for try := 1; ; try++ {
		base, _ := backup.ParseID(l.base.ID)
		err := m.Targets.Store(ctx, u.id, backup.Backup{}, base.Name, send)
		if fault.Of(err) != fault.Busy || try == uploadTries {
			return l.described, err
		} else if fault.Of(sendErr) != fault.Busy { // it is the target that lacks something
			l.base = backup.Backup{}
		}
	}
}

func (l *liveUpload) send(ctx context.Context, to *transfer.Writer) error {
	volume, err := l.Store.Volume(ctx, l.Volume)
	if err != nil {
		return err
	}
	instant, err := l.Store.Adapter.(backends.LiveExporter).ExportLive(ctx, backends.LiveRequest{
		Volume: l.Volume.Handle, Size: volume.Size, Writers: l.writers,
		Series: "backups to " + l.Target, Since: l.base.Created,
		Begin: func(shape backends.Shape, patches bool) (changes.Passes, error) {
			return to, to.Begin(transfer.Header{
				Live: true, Changes: patches, Since: l.base.Created,
				Size: volume.Size, Format: string(volume.Format), SectorSize: shape.SectorSize, Bytes: shape.Bytes,
			})
		},
	})
	if err != nil {
		return err
	}
	if instant = instant.UTC(); l.afterCut != nil {
		l.cut = l.afterCut(instant)
	}
	taken := backends.Snapshot{Size: volume.Size, Format: volume.Format, Created: instant}
	l.described = l.withClaim(ctx, l.describe(taken))
	var cut transfer.Cut
	if cut.Head, err = l.Store.Sample(ctx, backends.Origin{Volume: l.Volume.Handle}); err != nil {
		return err
	}
	if cut.Description, err = json.Marshal(l.described); err != nil {
		return err
	}
	return to.Cut(cut)
}
