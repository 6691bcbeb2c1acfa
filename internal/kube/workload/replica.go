package workload

import (
	"context"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube"
)

// Replica is the place of a claim in a StatefulSet, which makes that claim from Template whenever it is missing.
type Replica struct {
	Set      *appsv1.StatefulSet
	Template *corev1.PersistentVolumeClaim
	pod      string
	// below is how many replicas the StatefulSet can have without this one.
	below int
}

// ReplicaOf returns the replica that a claim belongs to, or nil. It goes by name, since the pod may be stopped.
func ReplicaOf(ctx context.Context, api kube.Client, namespace, claim string) (*Replica, error) {
	sets, err := StatefulSets(ctx, api, namespace)
	for _, set := range sets {
		if replica := replicaIn(&set, claim); replica != nil {
			return replica, nil
		}
	}
	return nil, err
}

// Running reports whether the StatefulSet is scaled to have this replica.
func (r *Replica) Running() bool { return int(ptr.Deref(r.Set.Spec.Replicas, 1)) > r.below }

// HowToStop says how to stop this replica.
func (r *Replica) HowToStop() string {
	if deletesClaims(r.Set) {
		return keepClaims(r.Set).Text
	}
	return scale(r.Set, r.below)
}

// Outgrows reports whether the template asks for more than this size.
func (r *Replica) Outgrows(size resource.Quantity) bool {
	return r.Template.Spec.Resources.Requests.Storage().Cmp(size) > 0
}

// Takes reports whether Kubernetes would bind the template's claim to such a volume, if that were reserved for it.
func (r *Replica) Takes(size resource.Quantity, attributesClass *string) bool {
	return !r.Outgrows(size) && ptr.Deref(r.Template.Spec.VolumeAttributesClassName, "") == ptr.Deref(attributesClass, "")
}

// PodsOf returns the pods that StatefulSets and Deployments make with a claim, whether or not they run now.
func PodsOf(ctx context.Context, api kube.Client, namespace, claim string) (pods []corev1.Pod, _ error) {
	replica, err := ReplicaOf(ctx, api, namespace, claim)
	if err != nil {
		return nil, err
	} else if replica != nil {
		pod := corev1.Pod{ObjectMeta: replica.Set.Spec.Template.ObjectMeta, Spec: replica.podSpec()}
		pod.Namespace, pod.Name = namespace, replica.pod
		if kind := appsv1.SchemeGroupVersion.WithKind("StatefulSet"); replica.Running() {
			pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(replica.Set, kind)}
		}
		pods = append(pods, pod)
	}
	deployments, err := kube.All[appsv1.Deployment](ctx, api.AppsV1().Deployments(namespace))
	for _, deployment := range deployments {
		if pod := (corev1.Pod{Spec: deployment.Spec.Template.Spec}); uses(&pod, claim) {
			pod.Namespace, pod.Name, pod.Labels = namespace, deployment.Name, deployment.Spec.Template.Labels
			pods = append(pods, pod)
		}
	}
	return pods, err
}
