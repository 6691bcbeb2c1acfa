package schedule

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// inherit gives a claim the scheduled backups of the claims whose data it holds, so that each is pruned in its turn.
// That must come before its own first backup is adopted, which is numbered after them.
func (v *view) inherit(ctx context.Context, c *claim) error {
	hasOwn := slices.ContainsFunc(c.backups, func(b *backup) bool {
		return b.adopted() && !b.CreationTimestamp.Before(&c.CreationTimestamp) && !v.future(b.started())
	})
	if hasOwn || !slices.ContainsFunc(v.Schedules, func(s Schedule) bool { return s.selects(c) }) {
		return nil
	}
	var left []*backup
	for _, b := range v.ownerless[c.Namespace] {
		if c.isScheduledName(b.Spec.VolumeSnapshotRef.Name, b.Labels[scheduleLabel]) {
			left = append(left, b)
		}
	}
	if len(left) == 0 {
		return nil
	}
	volume, err := kube.Get(ctx, v.client.Volumes(), c.Spec.VolumeName)
	if err != nil || volume.Spec.CSI == nil {
		return err
	}
	last := map[string]int{} // by schedule
	for _, b := range c.backups {
		last[b.Labels[scheduleLabel]] = max(last[b.Labels[scheduleLabel]], b.sequence())
	}
	type turn struct{ claim, schedule, sequence string }
	numbered := map[turn]bool{}
	for _, b := range heritage(volume, left) {
		was := turn{b.Labels[claimLabel], b.Labels[scheduleLabel], b.Labels[sequenceLabel]}
		if !numbered[was] {
			numbered[was] = true
			last[was.schedule]++
		}
		err := b.Label(ctx, v.client, kube.Fields{claimLabel: c.UID, sequenceLabel: strconv.Itoa(last[was.schedule])})
		if err != nil {
			return err
		}
		b.claim, c.backups = c, append(c.backups, b)
	}
	slices.SortStableFunc(c.backups, func(a, b *backup) int { return a.started().Compare(b.started()) })
	return nil
}

// heritage returns, in the order in which they were made, the backups of the claims that the volume goes on from.
// A tenant cannot write a PersistentVolume, and an empty one names no claim and no backup.
func heritage(volume *corev1.PersistentVolume, left []*backup) []*backup {
	former, rank := strings.Split(volume.Annotations[mover.FormerUIDs], ","), map[string]int{}
	var restored *backup
	for _, b := range left {
		if _, seen := rank[b.Labels[claimLabel]]; !seen {
			rank[b.Labels[claimLabel]] = len(rank)
		}
		if b.SourceVolume() == volume.Spec.CSI.VolumeHandle { // the claim was made again on the same volume
			former = append(former, b.Labels[claimLabel])
		} else if b.ID() != "" && b.ID() == volume.Spec.CSI.VolumeAttributes[wellknown.RestoredFrom] {
			restored = b
		}
	}
	slices.SortStableFunc(left, func(a, b *backup) int {
		return cmp.Or(rank[a.Labels[claimLabel]]-rank[b.Labels[claimLabel]], a.sequence()-b.sequence())
	})
	// What restoreFrom passed over stays, since no person has chosen to give that data up. So the restored backup comes
	// last, and an interrupted pass still finds the rest by it.
	upToRestored := slices.Clone(left[:slices.Index(left, restored)+1])
	return slices.DeleteFunc(left, func(b *backup) bool {
		uid := b.Labels[claimLabel]
		return !slices.Contains(former, uid) && (!slices.Contains(upToRestored, b) || uid != restored.Labels[claimLabel])
	})
}
