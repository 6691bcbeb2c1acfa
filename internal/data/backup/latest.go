package backup

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Origin returns the namespace in which the backup was made, if that is known.
func (b Backup) Origin() string { return cmp.Or(b.Namespace, b.SnapshotNamespace) }

// Source is the same for the backups of one claim, whichever volumes the claim has had.
func (b Backup) Source() string { return b.Origin() + " " + cmp.Or(b.Claim, b.Volume) }

// PlainName is the name of the backup's VolumeSnapshot, without the suffix of a set.
func (b Backup) PlainName() string {
	set, _ := ParseMembership(b.SnapshotName)
	return strings.TrimSuffix(b.SnapshotName, set.Suffix())
}

var scheduledName = regexp.MustCompile(`^(.+-.+)-[0-9]{8}-[0-9]{4}$`)

// Series returns CLAIM-SCHEDULE if the backup has a name such as schedules give, and otherwise nothing.
func (b Backup) Series() string {
	if match := scheduledName.FindStringSubmatch(b.PlainName()); match != nil {
		return match[1]
	}
	return ""
}

// Sets returns the members of each backup's set, by the backup's id. A backup that was taken alone has no entry.
// Anyone in a namespace can reuse a set's name, so a whole set of one instant is told apart from later arrivals.
func Sets(all []Backup) map[string][]Backup {
	type key struct {
		target, id string
		instant    time.Time
	}
	instants, sets := map[key][]Backup{}, map[key][]Backup{}
	keyOf := func(b Backup) key { return key{b.Target, b.Set.ID, b.Set.Instant.UTC()} }
	all = slices.DeleteFunc(slices.Clone(all), func(b Backup) bool { return b.Set == nil })
	for _, b := range all {
		instants[keyOf(b)] = append(instants[keyOf(b)], b)
	}
	for _, b := range all {
		k := keyOf(b)
		if WhyMixed(instants[k]) != "" {
			k.instant = time.Time{}
		}
		sets[k] = append(sets[k], b)
	}
	byID := map[string][]Backup{}
	for _, members := range sets {
		for _, b := range members {
			byID[b.ID] = members
		}
	}
	return byID
}

// WhyNotWhole says why a set's members cannot be restored as one instant, and returns nothing if they can.
func WhyNotWhole(members []Backup) string {
	why := WhyMixed(members)
	if i := slices.IndexFunc(members, func(b Backup) bool { return b.Damage != "" }); i >= 0 && why == "" {
		return "the backup of " + cmp.Or(members[i].Claim, members[i].Volume) + " is damaged"
	}
	return why
}

// Skipped is a backup that Latest did not choose, although it is newer than any that Latest chose for its claim.
type Skipped struct {
	Backup
	// Why completes the sentence "The backup was skipped, since".
	Why string
}

// Latest chooses what to restore the wanted claims from, the newest first. A claim that belongs to a set gets its
// newest whole set, with all of that set's members, wanted or not. Any other claim gets its newest undamaged backup.
// No claim gets two backups, and a claim may get none.
func Latest(all []Backup, wanted func(Backup) bool) (chosen []Backup, skipped []Skipped) {
	all = slices.SortedFunc(slices.Values(all), func(a, b Backup) int {
		return cmp.Or(b.Created.Compare(a.Created), cmp.Compare(b.ID, a.ID))
	})
	sets, inSets, served := Sets(all), map[string][]Backup{}, map[string]bool{}
	for _, b := range all {
		if b.Set != nil {
			inSets[b.Source()] = append(inSets[b.Source()], b)
		}
	}
	for _, b := range all {
		if !wanted(b) || served[b.Source()] {
			continue
		}
		members, why := sets[b.ID], ""
		switch other := slices.IndexFunc(members, func(m Backup) bool { return served[m.Source()] }); {
		case b.Damage != "":
			why = "it is damaged: " + b.Damage
		case b.Set == nil && b.yieldsTo(inSets[b.Source()]):
			why = "it was taken alone, and its claim belongs to a set"
		case b.Set == nil:
			members = []Backup{b}
		case WhyNotWhole(members) != "":
			why = "its set is mixed: " + WhyNotWhole(members)
		case other >= 0:
			why = "it was taken with " + cmp.Or(members[other].Claim, members[other].Volume) + ", which has a newer backup"
		}
		if why != "" {
			skipped = append(skipped, Skipped{b, why})
			continue
		}
		for _, member := range members {
			chosen, served[member.Source()] = append(chosen, member), true
		}
	}
	return chosen, skipped
}

// yieldsTo reports whether a backup that was taken alone gives way to those of its claim in sets, the newest first.
// It does not if the claim has left those sets or has a new volume, nor if it was scheduled and they were made by hand.
func (b Backup) yieldsTo(inSets []Backup) bool {
	for _, member := range inSets {
		switch earlier := member.Created.Before(b.Created); {
		case earlier && member.Volume != b.Volume:
		case earlier && member.Set.Members == 1:
			return false
		case member.Set.Members > 1 && (member.Series() != "" || b.Series() == ""):
			return true
		}
	}
	return false
}
