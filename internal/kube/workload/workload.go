// Package workload reads what makes a claim's pods, and says how to stop those pods without losing a claim.
package workload

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/hawser-csi/hawser/internal/kube"
)

// StatefulSets returns the StatefulSets of a namespace.
func StatefulSets(ctx context.Context, api kube.Client, namespace string) ([]appsv1.StatefulSet, error) {
	return kube.All[appsv1.StatefulSet](ctx, api.AppsV1().StatefulSets(namespace))
}

// Users returns the pods that name a claim, whatever their phase.
func Users(ctx context.Context, api kube.Client, namespace, claim string) ([]corev1.Pod, error) {
	return kube.Matching(ctx, api.Pods(namespace), func(pod *corev1.Pod) bool { return uses(pod, claim) })
}

func uses(pod *corev1.Pod, claim string) bool { return slices.Contains(kube.ClaimsOf(pod), claim) }

// IsPod reports whether an owner is a pod. A claim that a pod owns is deleted with that pod.
func IsPod(owner metav1.OwnerReference) bool { return owner.Kind == "Pod" }

// Advice is the next thing to do towards stopping some pods.
type Advice struct {
	Text string
	// Unsafe means that stopping the pods now would delete claims. Text then says only how to prevent that.
	Unsafe bool
}

// HowToStop says how to stop some pods of one namespace.
func HowToStop(ctx context.Context, api kube.Client, pods []corev1.Pod) (Advice, error) {
	if risk, err := Erases(ctx, api, pods, true); risk != "" || err != nil {
		return Advice{Text: risk, Unsafe: risk != ""}, err
	}
	var steps []string
	for _, pod := range pods {
		set, err := statefulSetOf(ctx, api, &pod)
		if err != nil {
			return Advice{}, err
		}
		if set != nil && deletesClaims(set) {
			return keepClaims(set), nil
		}
		steps = append(steps, stepFor(&pod, set))
	}
	slices.Sort(steps)
	return Advice{Text: strings.Join(slices.Compact(steps), "; ")}, nil
}

// Erases says what data would go with some pods of one namespace, and how to keep it, or returns "". A claim that has
// been deleted lasts only as long as its pods. With scaled, the other pods of the same controllers may stop too.
func Erases(ctx context.Context, api kube.Client, pods []corev1.Pod, scaled bool) (string, error) {
	if len(pods) == 0 {
		return "", nil
	}
	stops := func(user corev1.Pod) bool {
		return slices.ContainsFunc(pods, func(pod corev1.Pod) bool {
			a, b := metav1.GetControllerOf(&pod), metav1.GetControllerOf(&user)
			return pod.Name == user.Name || scaled && a != nil && b != nil && a.UID == b.UID
		})
	}
	claims, err := kube.Matching(ctx, api.Claims(pods[0].Namespace), func(c *corev1.PersistentVolumeClaim) bool {
		return c.DeletionTimestamp != nil && c.Spec.VolumeName != "" && !slices.ContainsFunc(c.OwnerReferences, IsPod)
	})
	for _, claim := range claims {
		volume, volumeErr := kube.Find(ctx, api.Volumes(), claim.Spec.VolumeName)
		if volumeErr != nil {
			return "", volumeErr
		} else if volume == nil || volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
			continue
		}
		users, err := Users(ctx, api, claim.Namespace, claim.Name)
		if i := slices.IndexFunc(users, stops); i >= 0 {
			return fmt.Sprintf("the pod %s has the claim %s, which is deleted, and whose data would go with the pod, so "+
				`keep that first: kubectl patch pv %s -p '{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}'`,
				users[i].Name, claim.Name, volume.Name), nil
		} else if err != nil {
			return "", err
		}
	}
	return "", err
}

func keepClaims(set *appsv1.StatefulSet) Advice {
	return Advice{Unsafe: true, Text: fmt.Sprintf("the StatefulSet %s deletes the claims of the replicas that "+
		"it stops, so have it keep them until those run again: kubectl -n %s patch statefulset/%[1]s -p "+
		`'{"spec":{"persistentVolumeClaimRetentionPolicy":{"whenScaled":"Retain"}}}'`, set.Name, set.Namespace)}
}

func scale(set *appsv1.StatefulSet, replicas int) string {
	return fmt.Sprintf("kubectl -n %s scale --replicas=%d statefulset/%s", set.Namespace, replicas, set.Name)
}

func statefulSetOf(ctx context.Context, api kube.Client, pod *corev1.Pod) (*appsv1.StatefulSet, error) {
	owner := metav1.GetControllerOf(pod)
	if owner == nil || !isApps(owner, "StatefulSet") {
		return nil, nil
	}
	sets, err := kube.Matching(ctx, api.AppsV1().StatefulSets(pod.Namespace), func(set *appsv1.StatefulSet) bool {
		return set.Name == owner.Name
	})
	if len(sets) == 0 {
		return nil, err
	}
	return &sets[0], nil
}

func deletesClaims(set *appsv1.StatefulSet) bool {
	policy := set.Spec.PersistentVolumeClaimRetentionPolicy
	return policy != nil && policy.WhenScaled == appsv1.DeletePersistentVolumeClaimRetentionPolicyType
}

// replicasBelow returns how many replicas a StatefulSet can have without the pod of this name.
func replicasBelow(set *appsv1.StatefulSet, podName string) (int, bool) {
	text, named := strings.CutPrefix(podName, set.Name+"-")
	ordinal, err := strconv.Atoi(text)
	if set.Spec.Ordinals != nil {
		ordinal -= int(set.Spec.Ordinals.Start)
	}
	if !named || err != nil || ordinal < 0 {
		return 0, false
	}
	return ordinal, true
}

func stepFor(pod *corev1.Pod, set *appsv1.StatefulSet) string {
	kubectl, owner := "kubectl -n "+pod.Namespace, metav1.GetControllerOf(pod)
	switch {
	case pod.DeletionTimestamp != nil:
		return "the pod " + pod.Name + " is ending"
	// A pod's author can write anything as its owner's name, and a person will paste the command into a shell.
	case owner == nil || kube.Finished(pod) || len(validation.IsDNS1123Subdomain(owner.Name)) > 0:
		return kubectl + " delete pod " + pod.Name
	case set != nil:
		replicas, _ := replicasBelow(set, pod.Name)
		return scale(set, replicas)
	case owner.Kind == "ReplicaSet" && pod.Labels["pod-template-hash"] != "":
		return kubectl + " scale --replicas=0 deployment/" +
			strings.TrimSuffix(owner.Name, "-"+pod.Labels["pod-template-hash"])
	case owner.Kind == "ReplicaSet" || owner.Kind == "ReplicationController":
		return kubectl + " scale --replicas=0 " + strings.ToLower(owner.Kind) + "/" + owner.Name
	}
	return fmt.Sprintf("have the %.63q %s stop its pod %s, and keep its claims", owner.Kind, owner.Name, pod.Name)
}
