package kube

import (
	"context"
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Readiness returns a node's Ready condition, which is empty until its kubelet has reported.
func Readiness(node *corev1.Node) corev1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition
		}
	}
	return corev1.NodeCondition{}
}

// AwaitedByJob is true of a pod that its Job keeps until it has ended, which a lost kubelet will never report.
func AwaitedByJob(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOf(pod)
	return owner != nil && owner.Kind == "Job" && !Finished(pod)
}

// failPod ends a pod as Kubernetes ends one whose node is gone. It never takes a later pod of the same name.
func (c Client) failPod(ctx context.Context, pod *corev1.Pod) error {
	body, err := json.Marshal(Fields{
		"metadata": Fields{"uid": pod.UID},
		"status": Fields{"phase": corev1.PodFailed, "conditions": []corev1.PodCondition{{
			Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(),
			Reason: "DeletionByHawserFailover", Message: "The node is unreachable",
		}}},
	})
	if err == nil {
		_, err = c.Pods(pod.Namespace).
			Patch(ctx, pod.Name, types.StrategicMergePatchType, body, metav1.PatchOptions{}, "status")
	}
	return err
}

// ForceDelete removes a pod without waiting for its kubelet. It never takes a later pod of the same name.
func (c Client) ForceDelete(ctx context.Context, pod *corev1.Pod) error {
	if AwaitedByJob(pod) {
		if err := c.failPod(ctx, pod); err != nil {
			return err
		}
	}
	return c.Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
		GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &pod.UID},
	})
}
