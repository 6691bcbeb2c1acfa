package schedule

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	stored "github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// A schedule writes the first two labels on its VolumeSnapshots, where a namespace's users can write them too.
// They count only once adopt has copied them to the content.
const (
	scheduleLabel = "csi.hawser.io/schedule"
	claimLabel    = snapshots.ClaimLabel
	// sequenceLabel numbers the contents of one claim and schedule, since a wrong clock may have dated some of them.
	// Two backups that were made for one scheduled time have the same number, and count as one.
	sequenceLabel = "csi.hawser.io/sequence"
	// keptLabel is on a content that its schedule neither counts nor prunes.
	keptLabel = "csi.hawser.io/kept"
)

func (b *backup) adopted() bool { return b.Labels[scheduleLabel] != "" }

func (b *backup) sequence() int {
	number, _ := strconv.Atoi(b.Labels[sequenceLabel])
	return number
}

// started errs on the late side, so that a backup never seems older than the scheduled time that it is for.
func (b *backup) started() time.Time { return b.CreationTimestamp.Add(clockSkew) }

// by returns the backups of a schedule, the oldest first.
func (c *claim) by(s Schedule) []*backup {
	return slices.DeleteFunc(slices.Clone(c.backups), func(b *backup) bool { return b.Labels[scheduleLabel] != s.name })
}

// dueAfter returns the schedule's first time after its newest backup that counts, or else after the claim was made.
func (v *view) dueAfter(c *claim, s Schedule, counts func(*backup) bool) time.Time {
	for _, b := range slices.Backward(c.history()) {
		if b.Labels[scheduleLabel] == s.name && b.target == s.target && !v.future(b.started()) && counts(b) {
			return s.after(b.started())
		}
	}
	if v.future(c.CreationTimestamp.Time) {
		return s.after(time.Unix(0, 0))
	}
	return s.after(c.CreationTimestamp.Time)
}

// due returns when the schedule is to start the claim's next backup.
func (v *view) due(c *claim, s Schedule) time.Time {
	return v.dueAfter(c, s, func(*backup) bool { return true })
}

// mayRepeat reports whether the claim may have a backup that is not due, so that it can take part in a set.
// It may have one for each scheduled time.
func (c *claim) mayRepeat(s Schedule) bool {
	made := c.by(s)
	return len(made) < 2 || made[len(made)-1].sequence() != made[len(made)-2].sequence()
}

// adopt labels the contents of a schedule's new backups.
//
// Nothing shows who made a VolumeSnapshot, so it takes only a backup that the schedule would have made: of this volume,
// to this target, and at a time when one was due. A forged backup then only replaces one of the schedule's own.
// A member of a set, or the first backup after a restore, may also come when none is due. It shares the number of the
// backup before it, and pushes out none.
// Release 0.2.0 labelled no content, and its schedule may have had other times. Its backups, whose classes said Delete,
// are taken whenever they were made, but only as a claim's first.
func (v *view) adopt(ctx context.Context, c *claim, s Schedule) error {
	first, last := true, 0
	for _, b := range c.by(s) {
		first, last = false, max(last, b.sequence())
	}
	for _, b := range c.backups {
		if b.adopted() || b.snapshot == nil || !c.looksScheduled(b.snapshot, s) ||
			b.ClassName() != snapshots.ChartClass(b.Spec.Driver, b.target) {
			continue
		}
		inherited := first && b.MadeUnprotected()
		repeats := !inherited && b.started().Before(v.due(c, s))
		allowed := b.set != nil && c.mayRepeat(s) || v.owes(c, s, b.CreationTimestamp.Time)
		if !inherited && (b.target != s.target || v.future(b.started())) || repeats && !allowed {
			continue
		}
		volume, err := kube.Get(ctx, v.client.Volumes(), c.Spec.VolumeName)
		if err == nil && volume.Spec.CSI != nil && volume.Spec.CSI.VolumeHandle == b.SourceVolume() {
			if !repeats {
				last++
			}
			err = b.Label(ctx, v.client,
				kube.Fields{scheduleLabel: s.name, claimLabel: c.UID, sequenceLabel: strconv.Itoa(last)})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// markKept records on the contents which backups a person wants for good, since their VolumeSnapshots may go.
func (v *view) markKept(ctx context.Context, c *claim) (err error) {
	for _, b := range c.backups {
		if b.adopted() && b.Labels[keptLabel] == "" && b.kept() {
			err = errors.Join(err, b.Label(ctx, v.client, kube.Fields{keptLabel: "true"}))
		}
	}
	return err
}

func (b *backup) kept() bool {
	return b.Labels[keptLabel] != "" || b.RetainedByHand() ||
		b.snapshot != nil && b.snapshot.Labels[scheduleLabel] == ""
}

// looksScheduled asks for the name too, which nobody can change: labels alone could be added to any backup.
func (c *claim) looksScheduled(made *snapshots.Snapshot, s Schedule) bool {
	return c.isScheduledName(made.Name, s.name) &&
		made.Labels[scheduleLabel] == s.name && made.Labels[claimLabel] == string(c.UID)
}

func (c *claim) isScheduledName(name, schedule string) bool {
	// Only a claim's name that does not fit is cut. This spares the parsing of most other claims' names.
	if len(c.Name)+len(name) <= validation.DNS1123SubdomainMaxLength && !strings.HasPrefix(name, c.Name) {
		return false
	}
	endsIn := func(membership string) bool {
		start := strings.TrimSuffix(name, membership)
		at, err := time.Parse(nameLayout, start[max(0, len(start)-len(nameLayout)):])
		return err == nil && name == snapshotName(c.Name, schedule, at, membership)
	}
	set, isMember := stored.ParseMembership(name)
	return endsIn("") || isMember && endsIn(set.Suffix())
}

const nameLayout = "-20060102-1504"

// nameTag follows the claim's name in that of a schedule's VolumeSnapshot.
func nameTag(schedule string, at time.Time) string {
	return "-" + schedule + at.UTC().Format(nameLayout)
}

// snapshotName ends with membership, which is empty or the suffix of a set.
func snapshotName(claim, schedule string, at time.Time, membership string) string {
	return snapshots.Name(claim, nameTag(schedule, at)+membership)
}
