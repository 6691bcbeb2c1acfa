package snapshots

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
)

// Grouping maps the name of each of a namespace's claims to those that are backed up at one instant with it, in order
// and itself among them.
type Grouping map[string][]string

// Add lets a claim be grouped, unless its writers may be on several nodes, where they cannot all be paused.
func (g Grouping) Add(claim *corev1.PersistentVolumeClaim) {
	modes := claim.Spec.AccessModes
	if !slices.Contains(modes, corev1.ReadWriteMany) && !slices.Contains(modes, corev1.ReadOnlyMany) {
		g[claim.Name] = []string{claim.Name}
	}
}

// Link puts claims in one group, with all that were grouped with any of them. It ignores claims that g does not have.
func (g Grouping) Link(claims ...string) {
	var merged []string
	for _, claim := range claims {
		if !slices.Contains(merged, claim) {
			merged = append(merged, g[claim]...)
		}
	}
	slices.Sort(merged)
	for _, claim := range merged {
		g[claim] = merged
	}
}

// LinkByPods groups the claims of each pod, and so those of pods that share a claim. It returns the claims that pods
// use now. It lists the pods, since a cache of all of a cluster's pods would be the largest thing in the operator.
func (g Grouping) LinkByPods(ctx context.Context, client kube.Client, namespace string) (map[string]bool, error) {
	inUse := map[string]bool{}
	var ofIdlePods [][]string
	small := metav1.ListOptions{Limit: kube.PageSize / 10} // a namespace's users decide how large its pods are
	err := kube.Each(ctx, client.Pods(namespace), small, func(pod *corev1.Pod) error {
		var claims []string
		// An ephemeral claim is left out. It goes with its pod, and would then hold the others' backups for ever.
		for _, volume := range pod.Spec.Volumes {
			if source := volume.PersistentVolumeClaim; source != nil && g[source.ClaimName] != nil {
				claims = append(claims, source.ClaimName)
			}
		}
		if pod.Spec.NodeName == "" || kube.Finished(pod) {
			ofIdlePods = append(ofIdlePods, claims)
			return nil
		}
		g.Link(claims...)
		for _, claim := range claims {
			inUse[claim] = true
		}
		return nil
	})
	// A pod that has ended, or has no node, says nothing of claims that other pods use, perhaps on different nodes.
	for _, claims := range ofIdlePods {
		g.Link(slices.DeleteFunc(claims, func(claim string) bool { return inUse[claim] })...)
	}
	return inUse, err
}
