package schedule

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// groups divides the claims that a schedule selects in one namespace. The single-node claims of a pod are one group, and
// so are those of pods that share a claim. If the pods cannot be read, it goes by the last sets and returns an error too.
func (v *view) groups(ctx context.Context, s Schedule, claims []*claim) (groups [][]*claim, err error) {
	g, named := snapshots.Grouping{}, map[string]*claim{}
	for _, c := range claims {
		if named[c.Name] = c; s.oneInstant {
			g.Add(c.PersistentVolumeClaim)
		}
	}
	if len(g) > 1 {
		var inUse map[string]bool
		if inUse, err = g.LinkByPods(ctx, v.client, claims[0].Namespace); err != nil {
			err = fmt.Errorf("the pods of %s could not be listed, so its claims are grouped as they last were: %w",
				claims[0].Namespace, err)
		}
		for name := range g {
			named[name].linkToLastSet(g, s, inUse)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(named)) {
		if g[name] == nil {
			groups = append(groups, []*claim{named[name]})
		} else if g[name][0] == name {
			var group []*claim
			for _, member := range g[name] {
				group = append(group, named[member])
			}
			groups = append(groups, group)
		}
	}
	return groups, err
}

// linkToLastSet keeps a claim that no pod uses in its last set, as while its pod restarts or is scaled to zero.
// After a mixed set it leaves the claims that are in use, whose pod may have gone on without it to another node.
func (c *claim) linkToLastSet(g snapshots.Grouping, s Schedule, inUse map[string]bool) {
	last := c.lastMember(s)
	if last == nil || inUse[c.Name] {
		return
	}
	mixed := last.mixed() != ""
	var others []string
	for _, other := range last.set.claims {
		if !mixed || !inUse[other.Name] {
			others = append(others, other.Name)
		}
	}
	g.Link(others...)
}

// lastMember returns the schedule's newest backup of the claim that has a set, or nil.
func (c *claim) lastMember(s Schedule) *backup {
	for _, b := range slices.Backward(c.history()) {
		if b.set != nil && b.Labels[scheduleLabel] == s.name {
			return b
		}
	}
	return nil
}
