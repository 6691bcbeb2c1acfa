package workload

import (
	"context"
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube"
)

// IsReady reports whether a pod serves, and is not ending.
func IsReady(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// CheckReplaced refuses a pod that nothing would make again.
func CheckReplaced(ctx context.Context, api kube.Client, pod *corev1.Pod) error {
	owner := metav1.GetControllerOf(pod)
	set, err := statefulSetOf(ctx, api, pod)
	gone := owner != nil && isApps(owner, "StatefulSet") && (set == nil || set.DeletionTimestamp != nil)
	if err == nil && (owner == nil || owner.Kind == "Node" || gone) {
		return fmt.Errorf("nothing would replace the pod %s; save it, and stop it yourself with: "+
			"kubectl -n %s delete pod %[1]s", pod.Name, pod.Namespace)
	}
	return err
}

func isApps(owner *metav1.OwnerReference, kind string) bool {
	return owner.Kind == kind && owner.APIVersion == appsv1.SchemeGroupVersion.String()
}

// WakeKey is an annotation that is set for a moment, so that a controller looks at an object again.
const WakeKey = "csi.hawser.io/wake"

// Wake has the StatefulSets of some claims look at their pods now. One that has met a claim that was being deleted
// waits twice as long each time before it tries again, and watches no claims. Any change to it ends that wait.
func Wake(ctx context.Context, api kube.Client, namespace string, claims []string) {
	sets, _ := StatefulSets(ctx, api, namespace)
	for _, set := range sets {
		if !slices.ContainsFunc(claims, func(claim string) bool { return replicaIn(&set, claim) != nil }) {
			continue
		}
		for _, value := range []any{"true", nil} {
			patch := kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{WakeKey: value}}}
			_, _ = kube.MergePatch(ctx, api.AppsV1().StatefulSets(namespace), set.Name, patch)
		}
	}
}

// AwaitWhole waits until the controllers of some pods of one namespace have all their replicas ready.
func AwaitWhole(ctx context.Context, api kube.Client, pods []corev1.Pod, report func(string, ...any)) error {
	return awaitReady(ctx, api, pods, report, true)
}

// AwaitReplaced is AwaitWhole for only those replicas that have the claims of these pods.
func AwaitReplaced(ctx context.Context, api kube.Client, pods []corev1.Pod, report func(string, ...any)) error {
	return awaitReady(ctx, api, pods, report, false)
}

func awaitReady(ctx context.Context, api kube.Client, pods []corev1.Pod, report func(string, ...any), whole bool) error {
	if len(pods) == 0 {
		return nil
	}
	return kube.Until(ctx, time.Second, func() (bool, error) {
		all, err := kube.All[corev1.Pod](ctx, api.Pods(pods[0].Namespace))
		if err != nil {
			return false, err
		}
		for i := range pods {
			owner := metav1.GetControllerOf(&pods[i])
			if owner == nil || owner.Kind == "Job" { // a Job's pods need never be ready
				continue
			}
			replicas := slices.DeleteFunc(slices.Clone(all), func(pod corev1.Pod) bool {
				by := metav1.GetControllerOf(&pod)
				used := func(claim string) bool { return uses(&pod, claim) }
				shares := slices.ContainsFunc(lastingClaims(pods[i].Spec), used)
				return by == nil || by.UID != owner.UID || kube.Finished(&pod) || !whole && !shares
			})
			want, err := replicasOf(ctx, api, pods[i].Namespace, owner, max(1, len(replicas)))
			if !whole {
				want = min(want, 1)
			}
			ready := len(slices.DeleteFunc(replicas, func(pod corev1.Pod) bool { return !IsReady(&pod) }))
			if err != nil {
				return false, err
			} else if ready < want {
				report("Waiting for the %.63q %s to have %d pods ready; it has %d", owner.Kind, owner.Name, want, ready)
				return false, nil
			}
		}
		return true, nil
	})
}

// replicasOf returns how many pods a controller is to have, or otherwise if it is of a kind that does not say.
func replicasOf(
	ctx context.Context, api kube.Client, namespace string, owner *metav1.OwnerReference, otherwise int,
) (int, error) {
	switch {
	case isApps(owner, "StatefulSet"):
		set, err := kube.Find(ctx, api.AppsV1().StatefulSets(namespace), owner.Name)
		if set == nil || set.UID != owner.UID {
			return 0, err
		}
		return int(ptr.Deref(set.Spec.Replicas, 1)), nil
	case isApps(owner, "ReplicaSet"):
		set, err := kube.Find(ctx, api.AppsV1().ReplicaSets(namespace), owner.Name)
		if set == nil || set.UID != owner.UID {
			return 0, err
		}
		return int(ptr.Deref(set.Spec.Replicas, 1)), nil
	}
	return otherwise, nil
}
