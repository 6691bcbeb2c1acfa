package schedule

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
)

// grouping maps each claim to the claims that are backed up at one instant with it, itself among them.
type grouping map[*claim][]*claim

// link puts claims in one group, with all that were grouped with any of them. It ignores claims that g does not have.
func (g grouping) link(claims ...*claim) {
	var merged []*claim
	for _, c := range claims {
		if !slices.Contains(merged, c) {
			merged = append(merged, g[c]...)
		}
	}
	slices.SortFunc(merged, byName)
	for _, c := range merged {
		g[c] = merged
	}
}

func byName(a, b *claim) int { return cmp.Compare(a.Name, b.Name) }

// singleNode is false for a claim whose writers may be on several nodes, where they cannot all be paused.
func (c *claim) singleNode() bool {
	return !slices.Contains(c.Spec.AccessModes, corev1.ReadWriteMany) &&
		!slices.Contains(c.Spec.AccessModes, corev1.ReadOnlyMany)
}

// groups divides the claims that a schedule selects in one namespace. The single-node claims of a pod are one group, and
// so are those of pods that share a claim. If the pods cannot be read, it goes by the last sets and returns an error too.
func (v *view) groups(ctx context.Context, s Schedule, claims []*claim) (groups [][]*claim, err error) {
	g := grouping{}
	for _, c := range claims {
		if s.oneInstant && c.singleNode() {
			g[c] = []*claim{c}
		}
	}
	if len(g) > 1 {
		var inUse map[*claim]bool
		inUse, err = v.linkByPods(ctx, g, claims[0].Namespace)
		g.linkByLastSets(s, inUse)
	}
	for _, c := range slices.SortedFunc(slices.Values(claims), byName) {
		if g[c] == nil {
			groups = append(groups, []*claim{c})
		} else if g[c][0] == c {
			groups = append(groups, g[c])
		}
	}
	return groups, err
}

// podsPerPage is small, since a namespace's users decide how large its pods are.
const podsPerPage = 50

// linkByPods returns the claims that pods use now. It lists the pods, and only when a backup is due, since a cache of
// all of a cluster's pods would be the largest thing in this program.
func (v *view) linkByPods(ctx context.Context, g grouping, namespace string) (map[*claim]bool, error) {
	named, inUse := map[string]*claim{}, map[*claim]bool{}
	for c := range g {
		named[c.Name] = c
	}
	var ofIdlePods [][]*claim
	err := kube.Each(ctx, v.client.Pods(namespace), metav1.ListOptions{Limit: podsPerPage}, func(pod *corev1.Pod) error {
		var claims []*claim
		// An ephemeral claim is left out. It goes with its pod, and would then hold the others' backups for ever.
		for _, volume := range pod.Spec.Volumes {
			if source := volume.PersistentVolumeClaim; source != nil && named[source.ClaimName] != nil {
				claims = append(claims, named[source.ClaimName])
			}
		}
		if pod.Spec.NodeName == "" || kube.Finished(pod) {
			ofIdlePods = append(ofIdlePods, claims)
			return nil
		}
		g.link(claims...)
		for _, c := range claims {
			inUse[c] = true
		}
		return nil
	})
	// A pod that has ended, or has no node, says nothing of claims that other pods use, perhaps on different nodes.
	for _, claims := range ofIdlePods {
		g.link(slices.DeleteFunc(claims, func(c *claim) bool { return inUse[c] })...)
	}
	if err != nil {
		err = fmt.Errorf("the pods of %s could not be listed, so its claims are grouped as they last were: %w",
			namespace, err)
	}
	return inUse, err
}

// linkByLastSets keeps a claim that no pod uses in its last set, as while its pod restarts or is scaled to zero.
// After a mixed set it leaves the claims that are in use, whose pod may have gone on without it to another node.
func (g grouping) linkByLastSets(s Schedule, inUse map[*claim]bool) {
	for c := range g {
		if last := c.lastMember(s); last != nil && !inUse[c] {
			mixed := last.mixed() != ""
			g.link(slices.DeleteFunc(slices.Clone(last.set.claims), func(c *claim) bool { return mixed && inUse[c] })...)
		}
	}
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
