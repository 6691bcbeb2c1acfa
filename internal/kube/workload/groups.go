package workload

import (
	"context"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// Group is claims that belong to one instant: those of a pod, or of several pods that share a claim.
// As in a schedule's sets, a claim that many nodes can mount is a group by itself, and ephemeral claims are in none.
type Group struct {
	Namespace string
	// Claims are sorted.
	Claims []string
	// Pods are the unfinished pods that use any of the claims.
	Pods []corev1.Pod
}

// Groups returns the groups that have these claims. Where no pod runs, it goes by StatefulSets and Deployments.
func Groups(ctx context.Context, api kube.Client, namespace string, claims []string) (groups []Group, _ error) {
	existing, err := kube.All[corev1.PersistentVolumeClaim](ctx, api.Claims(namespace))
	if err != nil {
		return nil, err
	}
	pods, err := kube.All[corev1.Pod](ctx, api.Pods(namespace))
	if err != nil {
		return nil, err
	}
	pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool {
		return kube.Finished(&pod) || pod.Labels[wellknown.NameLabel] == mover.Name
	})
	specs, err := plannedSpecs(ctx, api, namespace, claims)
	if err != nil {
		return nil, err
	}
	for _, pod := range pods {
		specs = append(specs, pod.Spec)
	}
	grouping := groupingOf(existing, specs)
	for _, claim := range slices.Sorted(slices.Values(claims)) {
		if slices.ContainsFunc(groups, func(g Group) bool { return slices.Contains(g.Claims, claim) }) {
			continue
		}
		group := Group{Namespace: namespace, Claims: grouping[claim]}
		if group.Claims == nil {
			group.Claims = []string{claim}
		}
		for _, pod := range pods {
			if slices.ContainsFunc(group.Claims, func(name string) bool { return uses(&pod, name) }) {
				group.Pods = append(group.Pods, pod)
			}
		}
		groups = append(groups, group)
	}
	return groups, nil
}

// plannedSpecs returns the pods that Deployments would make, and those that StatefulSets would make with these claims.
func plannedSpecs(
	ctx context.Context, api kube.Client, namespace string, claims []string,
) (specs []corev1.PodSpec, _ error) {
	sets, err := StatefulSets(ctx, api, namespace)
	if err != nil {
		return nil, err
	}
	for _, set := range sets {
		for _, claim := range claims {
			if replica := replicaIn(&set, claim); replica != nil {
				specs = append(specs, replica.podSpec())
			}
		}
	}
	deployments, err := kube.All[appsv1.Deployment](ctx, api.AppsV1().Deployments(namespace))
	for _, deployment := range deployments {
		specs = append(specs, deployment.Spec.Template.Spec)
	}
	return specs, err
}

// groupingOf links claims as schedules do, and also those that do not exist.
func groupingOf(existing []corev1.PersistentVolumeClaim, specs []corev1.PodSpec) snapshots.Grouping {
	grouping := snapshots.Grouping{}
	for _, spec := range specs {
		for _, name := range lastingClaims(spec) {
			grouping[name] = []string{name}
		}
	}
	for _, claim := range existing {
		delete(grouping, claim.Name)
		grouping.Add(&claim)
	}
	for _, spec := range specs {
		grouping.Link(lastingClaims(spec)...)
	}
	return grouping
}

// lastingClaims returns the claims that a pod names, which are all but its ephemeral ones.
func lastingClaims(spec corev1.PodSpec) (claims []string) {
	for _, v := range spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			claims = append(claims, v.PersistentVolumeClaim.ClaimName)
		}
	}
	return claims
}

// replicaIn returns the replica of this StatefulSet that a claim belongs to, or nil.
func replicaIn(set *appsv1.StatefulSet, claim string) *Replica {
	for _, template := range set.Spec.VolumeClaimTemplates {
		pod, prefixed := strings.CutPrefix(claim, template.Name+"-")
		if below, named := replicasBelow(set, pod); prefixed && named {
			return &Replica{Set: set, Template: &template, pod: pod, below: below}
		}
	}
	return nil
}

// podSpec returns the spec of the replica's pod, with its claims.
func (r *Replica) podSpec() corev1.PodSpec {
	spec := *r.Set.Spec.Template.Spec.DeepCopy()
	for _, template := range r.Set.Spec.VolumeClaimTemplates {
		source := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: template.Name + "-" + r.pod}
		spec.Volumes = append(spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: source}})
	}
	return spec
}
