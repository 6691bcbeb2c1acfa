package backups

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

const volumePath = "/volume"

// planPod finds a pod that the namespace admits.
func (r *reader) planPod(ctx context.Context) error {
	if servers := r.Installed.Servers(driverpod.Node); len(servers) > 0 {
		r.Image = cmp.Or(r.Image, servers[0].Container.Image)
	} else if r.Image == "" {
		return errors.New("no hawser-node pod runs; kubectl hawser status says why")
	}
	pod := r.newPod()
	// The nodes that have the class's store may be reserved for the claim's own pods.
	users, err := workload.Users(ctx, r.API, r.Namespace, r.backup.Claim)
	if err != nil {
		return err
	} else if len(users) > 0 {
		pod.Spec.Tolerations = users[0].Spec.Tolerations
	}
	r.template = pod
	if err = release.Fit(ctx, r.API.Pods(r.Namespace), pod, 1); err != nil && strings.Contains(err.Error(), "PodSecurity") {
		// The restricted level allows no root, so kubelet gives the temporary copy's files to the pod's group.
		const nobody = 65534
		security := pod.Spec.Containers[0].SecurityContext
		security.RunAsUser, security.RunAsNonRoot, security.Capabilities.Add = new(int64(nobody)), new(true), nil
		pod.Spec.SecurityContext.FSGroup = new(int64(nobody))
		r.log.say("start", "The namespace allows no root, so files will show their group's permissions as read and write")
		err = release.Fit(ctx, r.API.Pods(r.Namespace), pod, 1)
	}
	if err != nil {
		return fmt.Errorf("the namespace %s refuses the pod that would read the backup: %w", r.Namespace, err)
	}
	return nil
}

// newPod has the one capability that it takes to read any file. The baseline Pod Security level allows that.
func (r *reader) newPod() *corev1.Pod {
	container := corev1.Container{
		Name: "reader", Image: r.Image, ImagePullPolicy: corev1.PullIfNotPresent,
		Command: []string{"hawser", "files", "idle"}, TerminationMessagePath: "/termination-log",
		SecurityContext: &corev1.SecurityContext{
			RunAsUser: new(int64(0)), ReadOnlyRootFilesystem: new(true), AllowPrivilegeEscalation: new(false),
			Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: []corev1.Capability{"DAC_OVERRIDE"}},
		},
	}
	if r.raw {
		container.VolumeDevices = []corev1.VolumeDevice{{Name: "data", DevicePath: volumePath}}
	} else {
		container.VolumeMounts = []corev1.VolumeMount{{Name: "data", MountPath: volumePath, ReadOnly: true}}
	}
	// The node mounts the copy for writing, to replay its journal and to give it the pod's SELinux label and group.
	data := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: r.name}
	pod := &corev1.Pod{ObjectMeta: r.metadata(), Spec: corev1.PodSpec{
		Containers: []corev1.Container{container}, RestartPolicy: corev1.RestartPolicyNever,
		AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		TerminationGracePeriodSeconds: new(int64(1)),
		SecurityContext: &corev1.PodSecurityContext{
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
		Volumes: []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: data}}},
	}}
	// A mesh's sidecar has no use here, and may need privileges.
	pod.Labels["sidecar.istio.io/inject"], pod.Annotations = "false", map[string]string{"linkerd.io/inject": "disabled"}
	return pod
}
