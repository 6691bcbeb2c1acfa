package recovery

import (
	"context"
	"slices"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// JoinCompanions gives each group that has no pod the claims that it is backed up with, unless those have a pod.
// Nothing else shows which claims belong together once a pod has gone.
func (c *Catalog) JoinCompanions(
	ctx context.Context, groups []workload.Group, want Criteria,
) (joined []workload.Group, _ error) {
	var taken []string
	for _, group := range groups {
		if slices.Contains(taken, group.Claims[0]) {
			continue
		}
		if len(group.Pods) == 0 {
			companions, err := c.Companions(ctx, group.Namespace, group.Claims, want)
			if err != nil {
				return nil, err
			}
			others, err := workload.Groups(ctx, c.api, group.Namespace, companions)
			if err != nil {
				return nil, err
			}
			for _, other := range others {
				if len(other.Pods) == 0 && !slices.Contains(taken, other.Claims[0]) {
					group.Claims = slices.Concat(group.Claims, other.Claims)
				}
			}
		}
		joined, taken = append(joined, group), append(taken, group.Claims...)
	}
	return joined, nil
}

// Companions returns the other claims that are backed up at one instant with any of these.
// A claim whose set went on without it has no companions.
func (c *Catalog) Companions(
	ctx context.Context, namespace string, claims []string, want Criteria,
) (found []string, _ error) {
	lineages, err := c.lineages(ctx, namespace, claims)
	for _, l := range lineages {
		var names []string
		for _, member := range c.newestSet(l, want) {
			if member.Origin() == namespace && member.Claim != "" && !slices.Contains(claims, member.Claim) {
				names = append(names, member.Claim)
			}
		}
		others, err := c.lineages(ctx, namespace, names)
		if err != nil {
			return nil, err
		}
		for _, other := range others {
			if slices.ContainsFunc(c.newestSet(other, want), l.isOf) && !slices.Contains(found, other.name) {
				found = append(found, other.name)
			}
		}
	}
	return found, err
}

// newestSet returns the members of the claim's newest set or group, whether or not they are of one instant.
func (c *Catalog) newestSet(l lineage, want Criteria) (members []backup.Backup) {
	for _, point := range c.pointsOf(l) {
		picks := picksIn(point, []lineage{l})
		if picks[0].Inherited && !want.Inherit || point.isAfter(want.At) {
			continue
		}
		set := picks[0].Copy.Set
		if set == nil && point.Kind == Snapshot && len(point.Members) > 1 {
			return point.Members
		} else if set == nil {
			continue
		}
		for _, other := range c.Points {
			if first := &other.Members[0]; first.Set != nil && first.Set.ID == set.ID {
				members = append(members, other.Members...)
			}
		}
		// A set whose other members are unfinished, or were lost with the node, does not name them.
		if len(members) >= set.Members {
			break
		}
	}
	return members
}
