package schedule

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// reconcileClaim adopts and gives up a claim's backups.
func (v *view) reconcileClaim(ctx context.Context, c *claim) error {
	v.reportChoice(c)
	if err := v.inherit(ctx, c); err != nil {
		c.unadopted = true
		return fmt.Errorf("the claim %s/%s: %w", c.Namespace, c.Name, err)
	}
	var failures []error
	for _, s := range v.Schedules {
		if err := v.adopt(ctx, c, s); err != nil {
			c.unadopted, failures = true, append(failures, err)
		}
		for _, b := range c.waiting(s) {
			failures = append(failures, v.giveUp(ctx, c, b, s.name))
		}
	}
	for _, b := range c.backups {
		failures = append(failures, v.giveUp(ctx, c, b, b.Labels[scheduleLabel]))
	}
	if err := errors.Join(append(failures, v.markKept(ctx, c))...); err != nil {
		return fmt.Errorf("the claim %s/%s: %w", c.Namespace, c.Name, err)
	}
	return nil
}

func (c *claim) ref() *corev1.ObjectReference {
	return &corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: c.Namespace, Name: c.Name, UID: c.UID,
	}
}

// waiting returns a schedule's VolumeSnapshots that have no content yet, as backups whose contents are empty.
func (c *claim) waiting(s Schedule) (found []*backup) {
	for _, made := range c.unbound {
		ofChart := made.ClassName() == snapshots.ChartClass(wellknown.LocalDriver, s.target) ||
			made.ClassName() == snapshots.ChartClass(wellknown.NetworkDriver, s.target)
		if ofChart && made.DeletionTimestamp == nil && c.looksScheduled(made, s) {
			found = append(found, &backup{snapshot: made})
		}
	}
	return found
}

// giveUp deletes the VolumeSnapshot of an unfinished backup that should go. While the VolumeSnapshot exists, its
// claim cannot be deleted. Later the content is deleted too, unless the backup turns out to be finished.
func (v *view) giveUp(ctx context.Context, c *claim, b *backup, schedule string) error {
	if !b.underWay() {
		return nil
	}
	node, err := v.nodeOfBackup(ctx, c, b)
	why := v.hopeless(c, b, schedule, node)
	if why == "" {
		return err
	}
	if finished, err := v.hasFinished(ctx, b); err != nil || finished {
		return err
	}
	v.events.Warn(c.ref(), "BackupGivenUp", "%s is deleted, since %s", b.snapshot.Name, why)
	v.acted = true
	return kube.Remove(ctx, v.client.Snapshots.VolumeSnapshots(c.Namespace), b.snapshot.ObjectMeta)
}

// hasFinished reads a backup's content live. The view may lack that content, or have an old version of it.
func (v *view) hasFinished(ctx context.Context, b *backup) (bool, error) {
	name := b.Name
	if status := b.snapshot.Status; name == "" && status != nil {
		name = ptr.Deref(status.BoundVolumeSnapshotContentName, "")
	}
	if name == "" {
		return false, nil
	}
	live, err := snapshots.GetContent(ctx, v.client, name)
	return live.BoundTo(*b.snapshot) && live.Ready(), kube.IgnoreMissing(err)
}

// hopeless says why an unfinished backup should be given up, or returns "" if it should not.
func (v *view) hopeless(c *claim, b *backup, schedule string, node nodeState) (why string) {
	doomed, failure := c.DeletionTimestamp != nil, b.snapshot.Failure()
	i := slices.IndexFunc(v.Schedules, func(s Schedule) bool { return s.name == schedule })
	switch {
	case doomed && node == nodeGone:
		return "its claim is being deleted, and its node is gone"
	case schedule == "":
		return ""
	case node >= nodeLost:
		return "its node is lost"
	case b.failedForGood():
		return "it has failed for good: " + b.Failure()
	case doomed && b.snapshot.Failing():
		return "its claim is being deleted, and it is failing: " + failure
	case v.future(b.snapshot.CreationTimestamp.Time):
		return "it is dated in the future"
	case i >= 0 && v.now.Sub(b.snapshot.CreationTimestamp.Time) >= v.Schedules[i].giveUpAfter:
		return strings.TrimSpace("it is not ready after giveUpAfter. " + failure)
	}
	return ""
}
