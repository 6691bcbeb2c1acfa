package server

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/backup"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

func (d *Driver) upload(
	ctx context.Context, u upload, taken backends.Snapshot, earlier []backup.Backup, progress *jobs.Progress,
) error {
	described, request := u.describe(ctx, taken), backends.ExportRequest{Ref: u.cut.Ref}
	base := u.base(ctx, taken, earlier)
	if base.Name != "" {
		request.Base = cutOf(u.store, base)
	}
	err := d.backups.Store(ctx, u.ID, described, base.Name, func(ctx context.Context, to *transfer.Writer) error {
		to.OnBegin, to.OnData = func(h transfer.Header) { progress.Total.Store(h.Bytes) }, d.metrics.copying(progress)
		// An operation of its own, so that its locks have ended when the cuts are removed.
		spec := operation.Spec{Name: "Backup", Limit: longLimit, Background: true, Secrets: valuesOf(u.cut.Secrets)}
		return d.runner.Run(ctx, spec, func(ctx context.Context) error { return export(ctx, u.store, request, to) })
	})
	if err == nil {
		d.settleCuts(ctx, u, append(earlier, described))
	}
	return err
}

func (u upload) describe(ctx context.Context, taken backends.Snapshot) backup.Backup {
	format, known := catalog.ParseFormat(taken.Format)
	b := backup.Backup{
		ID: u.String(), Volume: u.volumeID(), Created: taken.Created, SizeBytes: u.pending(taken).GetSizeBytes(),
		Block: known && format.Filesystem == "", Filesystem: format.Filesystem, Encrypted: format.Encrypted,
		SnapshotNamespace: u.parameters[catalog.KubernetesKey+"volumesnapshot/namespace"],
		SnapshotName:      u.parameters[catalog.KubernetesKey+"volumesnapshot/name"],
	}
	if describer, ok := u.store.Adapter.(backends.Describer); ok {
		// A backup that names no claim is better than none.
		volume, _ := describer.Describe(ctx, backends.Ref{Handle: u.cut.Volume, Secrets: u.cut.Secrets})
		b.Namespace, b.Claim, b.PersistentVolume = volume.Claim.Namespace, volume.Claim.Name, volume.Claim.Volume
	}
	return b
}

// previous returns the latest backup from before this time.
func previous(backups []backup.Backup, before time.Time) (id backup.ID) {
	var latest time.Time
	for _, b := range backups {
		if b.Created.Before(before) && b.Created.After(latest) {
			latest = b.Created
			id, _ = backup.ParseID(b.ID)
		}
	}
	return id
}

// base returns the backup whose cut the store can give changes from, if there is one.
func (u upload) base(ctx context.Context, taken backends.Snapshot, earlier []backup.Backup) backup.ID {
	id := previous(earlier, taken.Created)
	if id.Name == "" || !u.store.Adapter.(backends.Exporter).ExportsChanges(ctx, u.cut.Volume) {
		return backup.ID{}
	}
	ref := backends.Ref{Handle: cutOf(u.store, id), Secrets: u.cut.Secrets}
	if kept, err := u.store.Adapter.(backends.Snapshotter).Snapshot(ctx, ref); err != nil ||
		kept.Volume != taken.Volume || kept.Size != taken.Size {
		return backup.ID{}
	}
	return id
}

// settleCuts follows a finished backup. Only the cut of a volume's latest stays, and only if it can be a base.
// Any other that stays by some failure goes with its backup.
func (d *Driver) settleCuts(ctx context.Context, u upload, finished []backup.Backup) {
	newestFirst := slices.SortedFunc(slices.Values(finished), func(a, b backup.Backup) int {
		return b.Created.Compare(a.Created)
	})
	_, err := u.store.Adapter.(backends.Provisioner).Volume(ctx, backends.Ref{
		Handle: u.cut.Volume, Secrets: u.cut.Secrets,
	})
	if fault.Of(err) == fault.Elsewhere {
		return
	}
	keep := err == nil && u.store.Adapter.(backends.Exporter).ExportsChanges(ctx, u.cut.Volume)
	for age, b := range newestFirst {
		other := u
		other.ID, _ = backup.ParseID(b.ID)
		other.cut.Handle = cutOf(u.store, other.ID)
		switch remains := other.remains(); {
		case age == 0 && keep && d.journal.Has(remains.ID):
			remains.Kept = true
			if err := d.journal.Add(remains); err != nil {
				klog.FromContext(ctx).Error(err, "A backup's snapshot will outlast its volume")
			}
		case age == 0 && keep:
		case age <= 1 && keep, other.ID == u.ID, d.journal.Has(remains.ID): // the journal may have been lost
			d.undo(ctx, remains, u.cut.Secrets)
		}
	}
}

// dropKeptCuts follows the deletion of a volume, which will have no further backup.
func (d *Driver) dropKeptCuts(ctx context.Context, volumeID string, secrets backends.Secrets) error {
	all, _ := d.journal.All() // one that cannot be read goes with its backup
	for _, remains := range all {
		if remains.Kept && remains.Volume == volumeID {
			if err := d.removeRemains(ctx, remains, secrets); err != nil {
				return err
			}
		}
	}
	return nil
}

// maintainEvery is a mean. Rounds come at random times, so that nodes do not all ask the target at once.
const maintainEvery = 4 * time.Hour

func (d *Driver) maintainBackups(ctx context.Context) {
	for pause := 10*time.Minute + rand.N(time.Hour); ; pause = maintainEvery/2 + rand.N(maintainEvery) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		for _, target := range d.backups.Names() {
			spec := d.observed(operation.Spec{Name: "MaintainBackups", Limit: longLimit, Background: true})
			_ = d.runner.Run(ctx, spec, func(ctx context.Context) error { return d.backups.Maintain(ctx, target) })
		}
	}
}
