package backups

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// Filter chooses backups. An empty field chooses all.
type Filter struct {
	Target, Namespace, Claim string
	IDs                      []string
	// Latest keeps only each claim's newest whole set, with all of its members, or else its newest undamaged backup.
	Latest bool
	// Mixed takes each claim by itself, whatever instant the others' backups are of.
	Mixed bool
}

func (f Filter) matches(b backup.Backup) bool {
	claimed := b.Claim == f.Claim || b.Claim == "" && strings.HasPrefix(b.SnapshotName, f.Claim+"-")
	return (f.Claim == "" || claimed) && (f.Namespace == "" || f.Namespace == b.Origin()) &&
		(len(f.IDs) == 0 || slices.Contains(f.IDs, b.ID))
}

// choose also returns the newer backups that Latest passed over.
func (f Filter) choose(all List) (chosen List, skipped []backup.Skipped, err error) {
	for _, id := range f.IDs {
		if !slices.ContainsFunc(all, func(b backup.Backup) bool { return b.ID == id }) {
			return nil, nil, fmt.Errorf("there is no backup %.140q; kubectl hawser backup list shows the ids", id)
		}
	}
	all, keep := all.namedFor(f.Claim), f.matches
	if f.Latest {
		keep, skipped = f.latest(all, f.matches)
	}
	chosen = slices.DeleteFunc(all, func(b backup.Backup) bool { return !keep(b) })
	slices.SortFunc(chosen, func(a, b backup.Backup) int {
		return cmp.Or(cmp.Compare(a.Source(), b.Source()), a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID))
	})
	return chosen, skipped, nil
}

// latest returns a test for what backup.Latest chooses.
func (f Filter) latest(all List, wanted func(backup.Backup) bool) (func(backup.Backup) bool, []backup.Skipped) {
	if f.Mixed {
		all = slices.Clone(all)
		for i := range all {
			all[i].Set = nil
		}
	}
	chosen, skipped := backup.Latest(all, wanted)
	ids := map[string]bool{}
	for _, b := range chosen {
		ids[b.ID] = true
	}
	return func(b backup.Backup) bool { return ids[b.ID] }, skipped
}

// chooseToImport is choose, but unless Mixed is set it never gives two members of a mixed set.
func (f Filter) chooseToImport(all List) (List, []backup.Skipped, error) {
	chosen, skipped, err := f.choose(all)
	if f.Mixed {
		return chosen, skipped, err
	}
	together := backup.Sets(slices.DeleteFunc(slices.Clone(chosen), func(b backup.Backup) bool { return !isMixed(b) }))
	chosen = slices.DeleteFunc(chosen, func(b backup.Backup) bool {
		skip := len(together[b.ID]) > 1 && b.Damage == ""
		if skip {
			skipped = append(skipped, backup.Skipped{Backup: b, Why: "its set is mixed: " + b.Set.Mixed})
		}
		return skip
	})
	return chosen, skipped, err
}

// superseded returns what Latest would choose from each claim's earlier volume, unless a move replaced that volume.
// A GitOps controller recreates a lost claim empty, and the schedule then backs up the empty volume.
func (f Filter) superseded(all, chosen List) List {
	if !f.Latest {
		return nil
	}
	all, bySource := all.namedFor(f.Claim), chosen.bySource()
	earlier, _ := f.latest(all, func(b backup.Backup) bool {
		return slices.ContainsFunc(bySource[b.Source()], func(latest backup.Backup) bool {
			return latest.Volume != b.Volume && latest.Draft == "" && !b.Created.After(latest.Created)
		})
	})
	return slices.DeleteFunc(all, func(b backup.Backup) bool { return !earlier(b) })
}

func (l List) bySource() map[string]List {
	sources := map[string]List{}
	for _, b := range l {
		sources[b.Source()] = append(sources[b.Source()], b)
	}
	return sources
}
