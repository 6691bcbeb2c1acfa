package workload

import (
	"context"
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube"
)

// Resolved is what a command's argument CLAIM or KIND/NAME stands for.
type Resolved struct {
	// Claim is the claim that was named. It is empty if a workload was named.
	Claim  string
	Groups []Group
}

// Claims returns the names of all the groups' claims.
func (r Resolved) Claims() (names []string) {
	for _, group := range r.Groups {
		names = append(names, group.Claims...)
	}
	return names
}

// Resolve finds the claims that an argument names, with the other claims of their pods. It goes by a workload's
// template, so the workload may be scaled to zero. A claim that it returns need not exist.
func Resolve(ctx context.Context, api kube.Client, namespace, argument string) (found Resolved, err error) {
	kind, name, hasKind := strings.Cut(argument, "/")
	if !hasKind {
		kind, name = "pvc", argument
	}
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return found, fmt.Errorf("%.100q is neither a claim's name nor KIND/NAME, such as statefulset/db", argument)
	}
	var claims []string
	switch kind, _, _ = strings.Cut(strings.ToLower(kind), "."); kind {
	case "pvc", "persistentvolumeclaim", "persistentvolumeclaims":
		found.Claim, claims = name, []string{name}
	case "sts", "statefulset", "statefulsets":
		claims, err = claimsOfReplicas(ctx, api, namespace, name)
	default:
		var spec corev1.PodSpec
		spec, err = podSpecOf(ctx, api, namespace, kind, name)
		claims = lastingClaims(spec)
	}
	if err != nil {
		return found, fmt.Errorf("in the namespace %s: %w", namespace, err)
	} else if len(claims) == 0 {
		return found, fmt.Errorf("%s in the namespace %s has no claim that outlives its pods", argument, namespace)
	}
	found.Groups, err = Groups(ctx, api, namespace, claims)
	return found, err
}

func podSpecOf(ctx context.Context, api kube.Client, namespace, kind, name string) (corev1.PodSpec, error) {
	switch strings.TrimSuffix(kind, "s") {
	case "po", "pod":
		pod, err := kube.Get(ctx, api.Pods(namespace), name)
		return orZero(pod).Spec, err
	case "deploy", "deployment":
		deployment, err := kube.Get(ctx, api.AppsV1().Deployments(namespace), name)
		return orZero(deployment).Spec.Template.Spec, err
	case "r", "replicaset":
		set, err := kube.Get(ctx, api.AppsV1().ReplicaSets(namespace), name)
		return orZero(set).Spec.Template.Spec, err
	case "d", "daemonset":
		set, err := kube.Get(ctx, api.AppsV1().DaemonSets(namespace), name)
		return orZero(set).Spec.Template.Spec, err
	case "job":
		job, err := kube.Get(ctx, api.BatchV1().Jobs(namespace), name)
		return orZero(job).Spec.Template.Spec, err
	case "cj", "cronjob":
		job, err := kube.Get(ctx, api.BatchV1().CronJobs(namespace), name)
		return orZero(job).Spec.JobTemplate.Spec.Template.Spec, err
	}
	return corev1.PodSpec{}, fmt.Errorf("the kind %.40q is not pvc, pod, statefulset, deployment, replicaset, "+
		"daemonset, job or cronjob; name one of its pods or claims", kind)
}

func orZero[T any](object *T) (zero T) { return ptr.Deref(object, zero) }

// claimsOfReplicas leaves out the claims that scaling down has left, unless the StatefulSet is scaled to zero.
func claimsOfReplicas(ctx context.Context, api kube.Client, namespace, name string) (claims []string, _ error) {
	set, err := kube.Get(ctx, api.AppsV1().StatefulSets(namespace), name)
	if err != nil {
		return nil, err
	}
	claims = append(lastingClaims(set.Spec.Template.Spec), ReplicaClaims(set)...)
	if ptr.Deref(set.Spec.Replicas, 1) > 0 {
		return claims, nil
	}
	existing, err := kube.All[corev1.PersistentVolumeClaim](ctx, api.Claims(namespace))
	for _, claim := range existing {
		if replicaIn(set, claim.Name) != nil {
			claims = append(claims, claim.Name)
		}
	}
	return claims, err
}

// ReplicaClaims names the claims that a StatefulSet makes at its present scale, whether or not it has made them yet.
func ReplicaClaims(set *appsv1.StatefulSet) (claims []string) {
	const most = 1000 // a tenant can ask for billions
	for i := range min(ptr.Deref(set.Spec.Replicas, 1), most) {
		for _, template := range set.Spec.VolumeClaimTemplates {
			claims = append(claims, fmt.Sprintf("%s-%s-%d", template.Name, set.Name, orZero(set.Spec.Ordinals).Start+i))
		}
	}
	return claims
}
