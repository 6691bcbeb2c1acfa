package schedule

import (
	"context"
	"errors"
	"slices"

	stored "github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// set is the backups whose VolumeSnapshots asked to be taken as one instant. Their names only bring them together.
// Whether they are one instant is for the target to say.
type set struct {
	members []*backup
	// claims are those that have a member among their backups, or had before a move.
	claims []*claim
	// awaited says that a member has no content yet.
	awaited bool
}

// joinSets gives each backup its set.
func (v *view) joinSets() {
	sets := map[name]*set{}
	setOf := func(namespace, snapshot string) *set {
		membership, ok := stored.ParseMembership(snapshot)
		key := name{namespace, membership.Name}
		if ok && sets[key] == nil {
			sets[key] = &set{}
		}
		return sets[key]
	}
	for _, b := range v.backups {
		ref := b.Spec.VolumeSnapshotRef
		if s := setOf(ref.Namespace, ref.Name); s != nil && b.Dynamic() && b.DeletionTimestamp == nil {
			b.set, s.members = s, append(s.members, b)
		}
	}
	for _, c := range v.claims {
		for _, b := range c.history() {
			if b.set != nil {
				b.set.claims = append(b.set.claims, c)
			}
		}
		for _, made := range c.unbound {
			if s := setOf(made.Namespace, made.Name); s != nil && made.DeletionTimestamp == nil {
				s.awaited = true
			}
		}
	}
}

// together returns the backups that are kept and pruned as one with b, which is among them.
func (b *backup) together() []*backup {
	if b.set == nil {
		return []*backup{b}
	}
	return b.set.members
}

// recordSet keeps on a member's content what the target says of its set.
func (v *view) recordSet(ctx context.Context, b *backup, found stored.Backup) error {
	switch {
	case b.set == nil || !b.Ready() || found.Set == nil && (found.Damage != "" || b.Set() != nil):
		return nil
	case found.Set == nil:
		return b.RecordSet(ctx, v.client, stored.Set{Mixed: "its driver took it alone; finish upgrading Hawser"})
	}
	return b.RecordSet(ctx, v.client, *found.Set)
}

// judge says why the set of b cannot be restored as one instant, if only the members that are sound can be restored.
// Nothing is wrong with a backup that has no set. The answer is not final while a member is unfinished or unchecked.
func (b *backup) judge(sound func(*backup) bool) (why string, final bool) {
	if b.set == nil {
		return "", true
	}
	var checked []stored.Backup
	pending := b.set.awaited
	for _, m := range b.set.members {
		record := stored.Backup{ID: m.ID(), Target: m.target, Volume: m.SourceVolume(), Set: m.Set()}
		if m.claim != nil {
			record.Claim = m.claim.Name
		}
		if !sound(m) {
			record.Damage = "not known to be whole"
		}
		checked = append(checked, record)
		pending = pending || m.underWay() || m.good() && record.Set == nil
	}
	members := stored.Sets(checked)[b.ID()]
	if members == nil {
		return "its record could not be read", b.damaged()
	}
	why = stored.WhyNotWhole(members)
	return why, why == "" || !pending || slices.ContainsFunc(members, func(m stored.Backup) bool {
		return m.Set.Mixed != ""
	})
}

// mixed says why the backup's set is known not to be one whole instant.
func (b *backup) mixed() string {
	if why, final := b.judge((*backup).good); final {
		return why
	}
	return ""
}

// mayBeOneInstant disregards damage, which a later backup or a bucket's old versions can repair.
func (b *backup) mayBeOneInstant() bool {
	why, final := b.judge(func(*backup) bool { return true })
	return b.set != nil && (why == "" || !final)
}

// newestMixed returns the schedule's newest backup of the claim whose set has been judged, if that set is mixed.
func (c *claim) newestMixed(s Schedule) *backup {
	for _, b := range slices.Backward(c.by(s)) {
		if why, final := b.judge((*backup).good); final && why != "" {
			return b
		} else if final && b.Ready() {
			break
		}
	}
	return nil
}

// reportMixed tells of each claim whose newest set is mixed, in an event and, for `kubectl hawser status`, on the content.
func (v *view) reportMixed(ctx context.Context) (err error) {
	current := map[*backup]string{}
	for _, c := range v.claims {
		for _, s := range v.Schedules {
			if b := c.newestMixed(s); b != nil && s.selects(c) {
				current[b] = b.mixed()
				v.events.Warn(c.ref(), "BackupSetMixed", "%s cannot be restored as one instant with its pod's other "+
					"claims (%s); %s", b.Spec.VolumeSnapshotRef.Name, current[b], snapshots.MixedCure)
			}
		}
	}
	for _, b := range v.backups {
		err = errors.Join(err, kube.IgnoreMissing(b.SetMixed(ctx, v.client, current[b])))
	}
	return err
}
