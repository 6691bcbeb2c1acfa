package schedule

import (
	"context"
	"slices"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// inherit gives a claim that restoreFrom has filled the scheduled backups of the claim that it replaced, so that they
// are pruned in their turn. It goes by the volume's attribute, which a tenant cannot write, so an empty claim inherits
// nothing. Backups that are newer than the restored one hold data that the claim lacks, and stay until they are deleted.
func (v *view) inherit(ctx context.Context, c *claim) error {
	left := v.ownerless[c.Namespace]
	named := func(b *backup) bool { return c.isScheduledName(b.Spec.VolumeSnapshotRef.Name, b.Labels[scheduleLabel]) }
	hasOwn := slices.ContainsFunc(c.backups, func(b *backup) bool {
		return b.adopted() && !b.CreationTimestamp.Before(&c.CreationTimestamp)
	})
	if hasOwn || !slices.ContainsFunc(v.Schedules, func(s Schedule) bool { return s.selects(c) }) ||
		!slices.ContainsFunc(left, named) {
		return nil
	}
	volume, err := kube.Get(ctx, v.client.Volumes(), c.Spec.VolumeName)
	if err != nil || volume.Spec.CSI == nil {
		return err
	}
	source := volume.Spec.CSI.VolumeAttributes[wellknown.RestoredFrom]
	last := slices.IndexFunc(left, func(b *backup) bool { return source != "" && b.ID() == source })
	// The restored backup comes last, since it is the link by which an interrupted pass finds the rest.
	for _, b := range left[:last+1] {
		if b.Labels[claimLabel] != left[last].Labels[claimLabel] {
			continue
		} else if err := b.Label(ctx, v.client, kube.Fields{claimLabel: c.UID}); err != nil {
			return err
		}
		b.claim, c.backups = c, append(c.backups, b)
	}
	slices.SortStableFunc(c.backups, func(a, b *backup) int { return a.started().Compare(b.started()) })
	return nil
}
