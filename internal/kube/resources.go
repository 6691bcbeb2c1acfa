package kube

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Nodes returns the Nodes.
func (a API) Nodes() Resource[corev1.Node, *corev1.Node] {
	return In[corev1.Node](a.Core, "nodes", "")
}

// Pods returns the Pods of a namespace, or of all.
func (a API) Pods(namespace string) Resource[corev1.Pod, *corev1.Pod] {
	return In[corev1.Pod](a.Core, "pods", namespace)
}

// Claims returns the PersistentVolumeClaims of a namespace, or of all.
func (a API) Claims(namespace string) Resource[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim] {
	return In[corev1.PersistentVolumeClaim](a.Core, "persistentvolumeclaims", namespace)
}

// Volumes returns the PersistentVolumes.
func (a API) Volumes() Resource[corev1.PersistentVolume, *corev1.PersistentVolume] {
	return In[corev1.PersistentVolume](a.Core, "persistentvolumes", "")
}

// Events returns the Events of a namespace, or of all.
func (a API) Events(namespace string) Resource[corev1.Event, *corev1.Event] {
	return In[corev1.Event](a.Core, "events", namespace)
}

// Classes returns the StorageClasses.
func (a API) Classes() Resource[storagev1.StorageClass, *storagev1.StorageClass] {
	return In[storagev1.StorageClass](a.Storage, "storageclasses", "")
}

// Attachments returns the VolumeAttachments.
func (a API) Attachments() Resource[storagev1.VolumeAttachment, *storagev1.VolumeAttachment] {
	return In[storagev1.VolumeAttachment](a.Storage, "volumeattachments", "")
}

// ClaimsOf returns the names of the claims that a pod has.
func ClaimsOf(pod *corev1.Pod) (claims []string) {
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			claims = append(claims, v.PersistentVolumeClaim.ClaimName)
		} else if v.Ephemeral != nil {
			claims = append(claims, pod.Name+"-"+v.Name)
		}
	}
	return claims
}

// Finished reports whether a pod's containers have all ended for good.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// LastWarning returns the message of the last such event about an object, if there is one.
func (a API) LastWarning(ctx context.Context, about metav1.Object) (string, error) {
	selector := "type=Warning,involvedObject.uid=" + string(about.GetUID())
	events, err := a.Events(about.GetNamespace()).List(ctx, metav1.ListOptions{FieldSelector: selector})
	if len(events) == 0 {
		return "", err
	}
	when := func(e corev1.Event) int64 { return max(e.CreationTimestamp.Unix(), e.LastTimestamp.Unix()) }
	return slices.MaxFunc(events, func(a, b corev1.Event) int { return cmp.Compare(when(a), when(b)) }).Message, err
}
