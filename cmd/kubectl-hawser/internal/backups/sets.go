package backups

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// markMixed has each member of a set that cannot be restored as one instant say why. A target records only what a
// member knew of itself.
func (l List) markMixed() {
	sets := backup.Sets(l)
	for i, b := range l {
		if b.Set != nil {
			set := *b.Set
			set.Mixed = cmp.Or(set.Mixed, backup.WhyNotWhole(sets[b.ID]))
			l[i].Set = &set
		}
	}
}

// isMixed is for a backup of a List that markMixed has seen.
func isMixed(b backup.Backup) bool { return b.Set != nil && b.Set.Mixed != "" }

// setOf leaves out the namespace, which has its own column.
func setOf(b backup.Backup) string {
	if b.Set == nil {
		return "-"
	}
	return path.Base(b.Set.ID)
}

func stateOf(b backup.Backup) string {
	switch {
	case b.Damage != "":
		return "damaged: " + b.Damage
	case isMixed(b):
		return "mixed: " + b.Set.Mixed
	}
	return "ok"
}

// checkSetsStayWhole fails if deleting these backups would leave a part of a set that is one instant.
func (c Client) checkSetsStayWhole(ctx context.Context, names []string) error {
	doomed, byTarget := map[string]*snapshots.Content{}, map[string][]string{}
	for _, name := range names {
		if id, content, err := c.resolve(ctx, name); err == nil && id != (backup.ID{}) { // deleteOne reports the rest
			doomed[id.String()], byTarget[id.Target] = content, append(byTarget[id.Target], id.String())
		}
	}
	for target, ids := range byTarget {
		sets, err := c.setsOf(ctx, target, ids)
		if err != nil {
			return fmt.Errorf("%w; to delete without knowing whether that breaks a set, give --break-set", err)
		}
		for _, id := range ids {
			if len(sets[id]) < 2 || backup.WhyMixed(sets[id]) != "" {
				continue
			}
			var left []string
			for _, member := range sets[id] {
				if _, named := doomed[member.ID]; !named {
					left = append(left, member.ID)
				}
			}
			if len(left) > 0 {
				return fmt.Errorf("%s is of one instant with %s; name them all, or give --break-set",
					id, strings.Join(left, " "))
			}
			// One member that turned out to be imported would stay, after the others had gone.
			parsed, _ := backup.ParseID(id)
			if _, err := c.contentsOf(ctx, parsed, doomed[id]); err != nil {
				return fmt.Errorf("%s: %w", id, err)
			}
		}
	}
	return nil
}

// setsOf lists the whole target only if one of these backups is in a set.
func (c Client) setsOf(ctx context.Context, target string, ids []string) (map[string][]backup.Backup, error) {
	s, err := c.server("", target)
	if err != nil {
		return nil, err
	}
	listed, err := c.read(ctx, s, ids...)
	if err == nil && slices.ContainsFunc(listed, func(b backup.Backup) bool { return b.Set != nil }) {
		listed, err = c.read(ctx, s, "--target="+target)
	}
	return backup.Sets(listed), err
}
