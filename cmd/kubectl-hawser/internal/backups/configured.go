package backups

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// HasTargets reports whether the chart has any backup target, whether or not a pod that reads it is running.
func (c Client) HasTargets() bool {
	isTarget := func(mount corev1.VolumeMount) bool { return strings.HasPrefix(mount.MountPath, secretsDir) }
	return slices.ContainsFunc(c.Installed.Pods, func(pod corev1.Pod) bool {
		return slices.ContainsFunc(pod.Spec.Containers, func(container corev1.Container) bool {
			return slices.ContainsFunc(container.VolumeMounts, isTarget)
		})
	})
}
