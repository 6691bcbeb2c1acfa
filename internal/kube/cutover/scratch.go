package cutover

import (
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
)

// checkEmptyDirs refuses, as kubectl drain does, to discard what pods have written to their emptyDir volumes.
// A promotion is never refused, since no person is there to allow it.
func (u *Unit) checkEmptyDirs(pods []corev1.Pod) error {
	if u.DeleteEmptyDirs || u.Kind == Promote {
		return nil
	}
	var losses []string
	for _, pod := range pods {
		if names := u.scratchOf(pod, keepsFiles); names != "" {
			losses = append(losses, fmt.Sprintf("%s (%s)", pod.Name, names))
		}
	}
	if len(losses) == 0 {
		return nil
	}
	return fmt.Errorf("stopping the pods would delete the data in the emptyDir volumes of %s; "+
		"save what you need, and give --delete-emptydir-data", strings.Join(losses, ", "))
}

// describeLoss follows the name of a pod in a plan.
func (u *Unit) describeLoss(pod corev1.Pod) string {
	names := u.scratchOf(pod, func(pod corev1.Pod, v corev1.Volume) bool { return keepsFiles(pod, v) || v.Ephemeral != nil })
	if names == "" {
		return ""
	}
	return ", which deletes the data in its volumes " + names
}

// scratchOf names the chosen volumes of a pod that may have written to them. The volumes of a finished pod, or of one on
// a lost node, are already out of reach.
func (u *Unit) scratchOf(pod corev1.Pod, chosen func(corev1.Pod, corev1.Volume) bool) string {
	if !hasRun(pod) || kube.Finished(&pod) || pod.Spec.NodeName == u.Lost {
		return ""
	}
	var names []string
	for _, v := range pod.Spec.Volumes {
		if chosen(pod, v) {
			names = append(names, v.Name)
		}
	}
	return strings.Join(names, ", ")
}

// keepsFiles reports whether a volume is an emptyDir, other than memory that is mounted only at /dev/shm.
// That only enlarges the shared memory which every pod has, and loses when it stops.
func keepsFiles(pod corev1.Pod, v corev1.Volume) bool {
	if v.EmptyDir == nil || v.EmptyDir.Medium != corev1.StorageMediumMemory {
		return v.EmptyDir != nil
	}
	return slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(c corev1.Container) bool {
		return slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool {
			return m.Name == v.Name && path.Clean(m.MountPath) != "/dev/shm"
		})
	})
}

// EmptyDirFlag returns what a Command needs for another run to have the same DeleteEmptyDirs.
func EmptyDirFlag(deleteEmptyDirs bool) string {
	if deleteEmptyDirs {
		return " --delete-emptydir-data"
	}
	return ""
}
