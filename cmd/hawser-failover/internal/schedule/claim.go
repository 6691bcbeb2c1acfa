package schedule

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/snapshots"
)

// What a schedule writes on its VolumeSnapshots.
const (
	scheduleLabel = "csi.hawser.io/schedule"
	// claimLabel is the claim's UID, so that an empty claim of the same name cannot push out a lost one's backups.
	claimLabel = "csi.hawser.io/claim-uid"
	// askedKey is by this program's clock. The API server's may be behind it, and still before the scheduled time.
	askedKey = "csi.hawser.io/scheduled-at"
)

func (b backup) ready() bool { return b.Status.Ready && b.content.Status.Ready && b.target != "" }

func (b backup) asked() time.Time {
	if at, err := time.Parse(time.RFC3339, b.Annotations[askedKey]); err == nil {
		return at
	}
	return b.CreationTimestamp.Time
}

// by returns the backups that a schedule made, the newest first.
func (c *claim) by(s Schedule) []backup {
	made := slices.DeleteFunc(slices.Clone(c.backups), func(b backup) bool { return b.Labels[scheduleLabel] != s.name })
	slices.SortFunc(made, func(a, b backup) int { return b.asked().Compare(a.asked()) })
	return made
}

func (v *view) tend(ctx context.Context, c *claim) error {
	var failures []error
	for _, b := range c.backups {
		if why := v.hopeless(c, b); why != "" {
			failures = append(failures, v.remove(ctx, b, why))
		}
	}
	for _, s := range v.Schedules {
		if s.selects(c.PersistentVolumeClaim) {
			failures = append(failures, v.prune(ctx, c, s), v.start(ctx, c, s))
		}
	}
	if err := errors.Join(failures...); err != nil {
		return fmt.Errorf("the claim %s/%s: %w", c.Namespace, c.Name, err)
	}
	return nil
}

// hopeless says why an unfinished backup should go. While it stays, its claim cannot be deleted.
func (v *view) hopeless(c *claim, b backup) (why string) {
	name, scheduled := b.Labels[scheduleLabel]
	node, doomed := b.content.Labels[snapshots.ManagedBy], c.DeletionTimestamp != nil
	i := slices.IndexFunc(v.Schedules, func(s Schedule) bool { return s.name == name })
	switch {
	case b.Status.Ready || b.content.Status.Ready:
		return ""
	case doomed && b.content.Spec.Driver == snapshots.LocalDriver && v.nodes.Gone(node):
		return "its claim is being deleted, and its node is gone"
	case !scheduled:
		return ""
	case node != "" && v.nodes.Lost(node, v.HandOverAfter):
		return "its node is lost"
	case doomed && b.Status.Error.Message != "":
		return "its claim is being deleted, and it is failing: " + b.Status.Error.Message
	case i >= 0 && v.now.Sub(b.asked()) >= v.Schedules[i].giveUpAfter:
		return strings.TrimSpace("it is not ready after giveUpAfter. " + b.Status.Error.Message)
	}
	return ""
}

func (v *view) prune(ctx context.Context, c *claim, s Schedule) error {
	var failures []error
	ready := slices.DeleteFunc(c.by(s), func(b backup) bool { return !b.ready() })
	for _, b := range ready[min(s.keep, len(ready)):] {
		failures = append(failures, v.remove(ctx, b, fmt.Sprintf("there are %d newer ones", s.keep)))
	}
	return errors.Join(failures...)
}

// remove deletes the data too where Retain came from the class, which is there to outlast a namespace.
// Where someone has set Retain on the one content, the data stays.
func (v *view) remove(ctx context.Context, b backup, why string) error {
	fromClass := slices.ContainsFunc(v.classes, func(class snapshots.Class) bool {
		return class.Name == b.content.Spec.Class && class.DeletionPolicy == snapshots.Retain
	})
	if fromClass && b.content.Spec.DeletionPolicy == snapshots.Retain {
		policy := snapshots.Fields{"spec": snapshots.Fields{"deletionPolicy": snapshots.Delete}}
		// The next pass deletes it. The snapshot-controller goes by its cache, which must have seen this by then.
		return snapshots.Contents(v.api).Patch(ctx, b.content.Name, policy)
	}
	klog.InfoS("Deleting a backup", "snapshot", klog.KObj(&b.ObjectMeta), "why", why)
	return snapshots.In(v.api, b.Namespace).Remove(ctx, b.ObjectMeta)
}

// start makes one backup for any number of times that were missed, and none while the last is unfinished.
func (v *view) start(ctx context.Context, c *claim, s Schedule) error {
	made, last := c.by(s), c.CreationTimestamp.Time
	if len(made) > 0 {
		last = made[0].asked()
	}
	unfinished := slices.ContainsFunc(made, func(b backup) bool { return !b.Status.Ready })
	if unfinished || c.DeletionTimestamp != nil || s.after(last).After(v.now) {
		return nil
	}
	class, err := v.classFor(ctx, c, s)
	if err != nil {
		return fmt.Errorf("the schedule %s cannot back it up: %w", s.name, err)
	}
	snapshot := snapshots.NewSnapshot(metav1.ObjectMeta{
		Name: snapshotName(c.Name, s.name, v.now), Namespace: c.Namespace,
		Labels:      map[string]string{scheduleLabel: s.name, claimLabel: string(c.UID)},
		Annotations: map[string]string{askedKey: v.now.UTC().Format(time.RFC3339)},
	})
	snapshot.Spec.Class, snapshot.Spec.Source.Claim = class, c.Name
	klog.InfoS("Starting a backup", "snapshot", klog.KObj(&snapshot.ObjectMeta))
	_, err = snapshots.In(v.api, c.Namespace).Create(ctx, snapshot)
	return err
}

func (v *view) classFor(ctx context.Context, c *claim, s Schedule) (string, error) {
	volume, err := v.api.Volumes().Read(ctx, c.Spec.VolumeName)
	if err != nil {
		return "", err
	}
	if node, local := v.nodes.Of(volume); local && v.nodes.Lost(node, 0) {
		return "", errors.New("its node is gone or not ready")
	}
	if source := volume.Spec.CSI; source != nil {
		for _, class := range v.classes {
			if class.Driver == source.Driver && class.Target() == s.target &&
				class.Labels["app.kubernetes.io/name"] == "hawser" {
				return class.Name, nil
			}
		}
	}
	return "", fmt.Errorf("the chart has no VolumeSnapshotClass for its driver and the target %s; "+
		"leave it out of the selector, or use kubectl hawser move", s.target)
}

// snapshotName starts with the claim's name, which a backup of an old volume records in no other way.
func snapshotName(claim, schedule string, at time.Time) string {
	suffix := "-" + schedule + at.UTC().Format("-20060102-1504")
	if len(claim)+len(suffix) > validation.DNS1123SubdomainMaxLength {
		suffix = fmt.Sprintf("-%08x%s", crc32.ChecksumIEEE([]byte(claim)), suffix)
		claim = strings.TrimRight(claim[:validation.DNS1123SubdomainMaxLength-len(suffix)], ".-")
	}
	return claim + suffix
}
