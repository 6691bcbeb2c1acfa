package schedule

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/klog/v2"

	stored "github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// runSchedule starts one backup for any number of times that were missed, and none while the last is unfinished.
func (v *view) runSchedule(ctx context.Context, s Schedule) error {
	selected := map[string][]*claim{}
	for _, c := range v.claims {
		if s.selects(c) && v.stays(c) {
			selected[c.Namespace] = append(selected[c.Namespace], c)
		} else if len(c.by(s)) > 0 && c.idle(s) && v.isDue(c, s) && v.now.Sub(v.due(c, s)) < time.Hour {
			v.events.Warn(c.ref(), "BackupsStopped",
				"the schedule %s no longer selects the claim, or the claim is being deleted", s.name)
		}
	}
	var failures []error
	wants := func(c *claim) bool { return v.wants(c, s) }
	for _, claims := range selected {
		if !slices.ContainsFunc(claims, wants) {
			continue
		}
		groups, err := v.groups(ctx, s, claims)
		failures = append(failures, err)
		for _, group := range groups {
			if i := slices.IndexFunc(group, wants); i >= 0 {
				if err != nil {
					v.events.Warn(group[i].ref(), "PodsUnknown", "%v", err)
				}
				failures = append(failures, v.start(ctx, s, group))
			}
		}
	}
	return errors.Join(failures...)
}

// stays is also true of a claim that was deleted under a pod which goes on running, as after a mistake.
// A claim that was deleted with its pod is gone within a minute or so.
func (v *view) stays(c *claim) bool {
	return c.DeletionTimestamp == nil ||
		snapshots.DeletedInUse(c.PersistentVolumeClaim) && v.now.Sub(c.DeletionTimestamp.Time) >= time.Minute
}

// unfinished returns the schedule's backups of the claim that are under way.
func (c *claim) unfinished(s Schedule) []*backup {
	return append(c.waiting(s), slices.DeleteFunc(c.by(s), func(b *backup) bool { return !b.underWay() })...)
}

// idle reports whether a backup of the claim may start.
func (c *claim) idle(s Schedule) bool { return !c.unadopted && len(c.unfinished(s)) == 0 }

func (v *view) isDue(c *claim, s Schedule) bool {
	return !v.now.Before(v.due(c, s)) || v.owes(c, s, v.now.Add(-afterRestore))
}

// wants reports whether the claim needs a backup now: one is due, or its set has just turned out mixed.
// The cause is often gone by then. If the set before was mixed too it is not, and the claim waits for its next time.
func (v *view) wants(c *claim, s Schedule) bool {
	made := c.by(s)
	n := len(made)
	again := n > 0 && c.mayRepeat(s) && made[n-1].mixed() != "" &&
		(n == 1 && made[0].sequence() <= 1 || n > 1 && made[n-2].mixed() == "") // the one before may have been pruned
	return c.idle(s) && (again || v.isDue(c, s))
}

// member is a claim whose backup can start.
type member struct {
	*claim
	source snapshots.Source
}

// start backs up a group of claims as one set. If some cannot take part, the rest are backed up when they are due, as
// members of a set that the driver then finds incomplete and records as mixed.
func (v *view) start(ctx context.Context, s Schedule, group []*claim) error {
	for _, c := range group {
		if slices.ContainsFunc(c.unfinished(s), func(b *backup) bool { return v.awaits(s, group, b) }) {
			return nil
		}
	}
	var members []member
	var failures []error
	size := len(group)
	for _, c := range group {
		m, err := v.memberFor(ctx, c, s)
		if errors.Is(err, snapshots.ErrNoClass) {
			size--
		}
		if err == nil && c.idle(s) && (v.isDue(c, s) || c.mayRepeat(s) || v.owes(c, s, v.now)) {
			members = append(members, m)
		} else if err != nil && v.wants(c, s) {
			failures = append(failures, v.notStarted(c, s, err))
		}
	}
	if len(members) < size || size == 1 {
		members = slices.DeleteFunc(members, func(m member) bool { return !v.isDue(m.claim, s) })
	}
	if slices.ContainsFunc(members, func(m member) bool { return v.wants(m.claim, s) }) {
		failures = append(failures, v.create(ctx, s, members, size))
	}
	return errors.Join(failures...)
}

// patience is how long a set is put off for a slow member. It ends before the others' backups count as overdue.
const patience = 2 * time.Hour

// awaits reports whether a group's next set waits for a member's unfinished backup. Claims that have fallen behind that
// member wait until it ends, or two whose uploads outlast the schedule's interval would never be in a whole set again.
func (v *view) awaits(s Schedule, group []*claim, b *backup) bool {
	next := s.after(b.snapshot.CreationTimestamp.Time)
	level := func(c *claim) bool { return v.wants(c, s) && !v.due(c, s).Before(next) }
	return !b.snapshot.Failing() && (v.now.Sub(next) < patience || !slices.ContainsFunc(group, level))
}

func (v *view) notStarted(c *claim, s Schedule, err error) error {
	err = fmt.Errorf("the schedule %s cannot back up the claim: %w", s.name, err)
	v.events.Warn(c.ref(), "BackupNotStarted", "%v", err)
	return fmt.Errorf("the claim %s/%s: %w", c.Namespace, c.Name, err)
}

func (c *claim) labelsFor(s Schedule) labels.Set {
	return labels.Set{scheduleLabel: s.name, claimLabel: string(c.UID)}
}

// create makes the members' VolumeSnapshots back to back, since the driver waits only so long for the last.
func (v *view) create(ctx context.Context, s Schedule, members []member, size int) (err error) {
	first := members[0]
	var sources []snapshots.Source
	for _, m := range members {
		sources = append(sources, m.source)
	}
	set := snapshots.NewSet(fmt.Sprint(s.name, first.UID, v.now.Unix()), size, sources)
	if size > 1 && !v.admit(s, first.Namespace, set) {
		return nil
	}
	uncached, err := v.readUncached(ctx, first.Namespace, s)
	if err != nil {
		return v.notStarted(first.claim, s, err)
	} else if slices.ContainsFunc(members, func(m member) bool { return uncached[string(m.UID)] }) {
		return nil
	}
	for _, m := range members {
		snapshot := m.source.NewSnapshot(nameTag(s.name, v.now), set, size == 1 && v.hasLeftSet(m.claim, s))
		snapshot.Namespace, snapshot.Labels = m.Namespace, m.labelsFor(s)
		klog.InfoS("Starting a backup", "snapshot", klog.KObj(&snapshot.ObjectMeta))
		if _, failure := m.source.Create(ctx, v.client, snapshot, m.PersistentVolumeClaim); failure != nil {
			err = errors.Join(err, v.notStarted(m.claim, s, failure))
		} else {
			v.acted = true
		}
	}
	return err
}

// readUncached returns the UIDs of the claims whose backups an earlier pass has started, and the cache does not show.
// A pass starts at most one backup for a claim and a schedule, so one live list serves the whole namespace.
func (v *view) readUncached(ctx context.Context, namespace string, s Schedule) (map[string]bool, error) {
	if claims := v.uncached[name{namespace, s.name}]; claims != nil {
		return claims, nil
	}
	claims, own := map[string]bool{}, metav1.ListOptions{LabelSelector: scheduleLabel + "=" + s.name}
	err := kube.Each(ctx, v.client.Snapshots.VolumeSnapshots(namespace), own, func(live *snapshotv1.VolumeSnapshot) error {
		if !v.known[live.UID] {
			claims[live.Labels[claimLabel]] = true
		}
		return nil
	})
	if err == nil {
		v.uncached[name{namespace, s.name}] = claims
	}
	return claims, err
}

// hasLeftSet is for a claim that s backs up alone. Its sets may have been those of a schedule that s has replaced.
// While another schedule goes on taking them, a restore must prefer them to the backups of s.
func (v *view) hasLeftSet(c *claim, s Schedule) bool {
	takesSets := func(s Schedule) bool {
		return s.oneInstant && s.selects(c) && c.lastMember(s) != nil
	}
	return takesSets(s) || !slices.ContainsFunc(v.Schedules, takesSets) &&
		slices.ContainsFunc(c.history(), func(b *backup) bool { return b.set != nil && b.adopted() })
}

// maxUnfinishedMembers is how many members a server takes for one namespace and target. It would take more one by one.
const maxUnfinishedMembers = 64

// meeting is the members that count towards one such limit.
type meeting struct{ namespace, target, node string }

// admit reports whether a set may start now, and if so counts its members. Members that still fail after an hour do not
// count, so that stuck backups stop no others.
func (v *view) admit(s Schedule, namespace string, set stored.Membership) bool {
	if v.meetings == nil {
		v.meetings = map[meeting]int{}
		for _, c := range v.claims {
			for _, s := range v.Schedules {
				for _, b := range c.unfinished(s) {
					stuck := b.snapshot.Failing() && v.now.Sub(b.snapshot.CreationTimestamp.Time) > time.Hour
					if m, ok := stored.ParseMembership(b.snapshot.Name); ok && !stuck {
						v.meetings[meeting{c.Namespace, s.target, m.Node}]++
					}
				}
			}
		}
	}
	at := meeting{namespace, s.target, set.Node}
	if v.meetings[at] > 0 && v.meetings[at]+set.Members > maxUnfinishedMembers {
		return false
	}
	v.meetings[at] += set.Members
	return true
}

// maxUnanswered is more than one, so that a single backup that is stuck stops no later one.
const maxUnanswered = 2

func (v *view) memberFor(ctx context.Context, c *claim, s Schedule) (member, error) {
	unanswered := slices.DeleteFunc(slices.Clone(v.unanswered[c.UID]), func(b *backup) bool {
		return b.target != s.target || b.Labels[scheduleLabel] != s.name
	})
	if len(unanswered) >= maxUnanswered {
		return member{}, errors.New("the driver has not answered for the last backups; kubectl hawser status says why")
	}
	volume, err := kube.Get(ctx, v.client.Volumes(), c.Spec.VolumeName)
	if err != nil {
		return member{}, err
	}
	if v.nodes.stateOf(volume, v.now) != nodeReady {
		return member{}, errors.New("its node is gone or not ready")
	}
	source, err := snapshots.SourceOf(c.Name, volume, v.classes, s.target)
	if err != nil {
		return member{}, fmt.Errorf("%w; leave the claim out of the selector, or use kubectl hawser move", err)
	}
	return member{c, source}, nil
}
