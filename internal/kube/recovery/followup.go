package recovery

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// FollowUp backs up claims that have gone back to older data. Only their PersistentVolumes record that, so a rebuilt
// cluster or a recreated namespace would get the newest backup, with the writes that were given up.
//
// It is for claims that are backed up by hand. A schedule makes such a backup by itself. The zero value does nothing.
type FollowUp struct {
	List Lister
	// BackUp backs up a claim with its pod's other claims, and waits until the backups are ready.
	BackUp func(ctx context.Context, namespace, claim, target string) error
}

// After adds the backups to an engine's Cleanup, so that a run which is killed makes them when it is resumed.
func (f FollowUp) After(cleanup cutover.Hook) cutover.Hook {
	return func(ctx context.Context, u *cutover.Unit) error {
		wentBack := u.Kind == cutover.Restore || slices.ContainsFunc(u.Members, func(m *cutover.Member) bool { return m.Back })
		if err := cleanup(ctx, u); err != nil || f.BackUp == nil || !u.Copied || !wentBack {
			return err
		}
		// The swap is over. Neither a target that is down nor an interrupted upload may keep the journal in the way of
		// later commands, since a person who has restored the wrong instant needs to restore again at once.
		if err := f.run(ctx, u); err != nil {
			fmt.Fprintf(u.Stderr, "Warning: %v\nA target's newest backup may still hold the writes that were undone. "+
				"Make a new one with: kubectl hawser backup now -n %s CLAIM\n", err, u.Namespace)
		}
		return nil
	}
}

func (f FollowUp) run(ctx context.Context, u *cutover.Unit) error {
	listed, unread := f.List(ctx)
	if len(listed) == 0 { // the cluster may not even have the snapshot CRDs
		return unread
	}
	c, err := Read(ctx, u.API, func(context.Context) ([]backup.Backup, error) { return listed, unread })
	if err != nil {
		return err
	}
	groups, err := workload.Groups(ctx, u.API, u.Namespace, u.Claims())
	failures := []error{unread, err}
	for _, group := range groups {
		claims, err := c.lineages(ctx, u.Namespace, group.Claims)
		if slices.ContainsFunc(claims, func(l lineage) bool { return l.volume == nil }) {
			// A backup of the other claims alone would come before every whole set.
			failures = append(failures, fmt.Errorf("not all of %s have volumes yet", namesOf(claims)))
			continue
		}
		failures = append(failures, err)
		done := map[string]bool{}
		for _, l := range claims {
			for _, target := range c.outdatedTargets(l) {
				if !done[target] {
					u.Say("The claims have their volumes. Backing up %s, since its newest backup in %s has writes that "+
						"were undone", l.name, target)
					done[target], failures = true, append(failures, f.BackUp(ctx, u.Namespace, l.name, target))
				}
			}
		}
	}
	return errors.Join(failures...)
}

// outdatedTargets returns the targets whose newest backup of the claim holds undone writes, and to which no schedule
// backs it up. Other clusters' backups do not count, so that a drill never writes to the target that it restores from.
func (c *Catalog) outdatedTargets(l lineage) (targets []string) {
	seen, scheduled := map[string]bool{}, map[string]bool{}
	for _, point := range c.pointsOf(l) {
		for _, pick := range picksIn(point, []lineage{l}) {
			b := pick.Copy
			if point.Kind != Backup || b.Cluster != c.cluster && c.asked[b.ID].IsZero() {
				continue
			} else if !seen[b.Target] && !l.undoneAt(pick).IsZero() {
				targets = append(targets, b.Target)
			}
			seen[b.Target], scheduled[b.Target] = true, scheduled[b.Target] || b.Series() != ""
		}
	}
	return slices.DeleteFunc(targets, func(target string) bool { return scheduled[target] })
}
