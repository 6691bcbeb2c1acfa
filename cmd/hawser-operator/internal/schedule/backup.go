package schedule

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// reconcileBackup does what a backup needs whether or not its claim still exists.
func (v *view) reconcileBackup(ctx context.Context, b *backup) error {
	switch {
	case b.DeletionTimestamp == nil && v.leftByImport(b):
		// The content can never be bound again, and would keep its backup from being pruned.
		return v.deleteUnbound(ctx, b, snapshots.Retain)
	case b.abandoned() && !b.unsure():
		// Under Retain the snapshotter would go on trying to make the backup, and never delete what the driver keeps for it.
		return v.deleteUnbound(ctx, b, snapshots.Delete)
	}
	return v.protect(ctx, b)
}

// protect sets a backup's policy to Retain where it should be. A content has the policy that its class had at the time.
func (v *view) protect(ctx context.Context, b *backup) error {
	if b.DeletionTimestamp == nil && b.Dynamic() && (v.retains(b) || v.imported[b.ID()]) {
		return b.Protect(ctx, v.client)
	}
	return nil
}

// deleteUnbound deletes a content that has no VolumeSnapshot, once live reads have confirmed that.
func (v *view) deleteUnbound(ctx context.Context, b *backup, policy snapshots.Policy) error {
	live, err := snapshots.GetContent(ctx, v.client, b.Name)
	if err != nil || live.UID != b.UID || live.ID() != b.ID() { // only the target can judge a backup that has an id
		return kube.IgnoreMissing(err)
	}
	if snapshot, err := snapshots.SnapshotOf(ctx, v.client, live); err != nil || snapshot != nil {
		return err
	}
	klog.InfoS("Deleting an import or an unfinished backup whose VolumeSnapshot has gone", "content", b.Name)
	return snapshots.Dispose(ctx, v.client, b.asListed(), policy)
}

// leftByImport gives an import some time to make its VolumeSnapshot, which comes second.
func (v *view) leftByImport(b *backup) bool {
	return b.Labels[snapshots.ImportedLabel] != "" && !b.Dynamic() && b.Spec.DeletionPolicy == snapshots.Retain &&
		b.snapshot == nil && (b.Spec.VolumeSnapshotRef.UID != "" || v.now.Sub(b.started()) > time.Hour)
}

// retains is false only where the backup's class says Delete.
func (v *view) retains(b *backup) bool {
	for _, class := range v.classes {
		if class.Name == b.ClassName() {
			return class.DeletionPolicy == snapshots.Retain
		}
	}
	return true
}
