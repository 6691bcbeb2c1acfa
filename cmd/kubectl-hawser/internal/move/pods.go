package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// Each pass has a pod at either end, since no one node may reach both volumes.
type (
	pass string
	role string
)

const (
	firstPass, finalPass pass = "first", "final"
	sending, receiving   role = "from", "to"
)

const volumePath = "/volume"

// The receiver of a final pass may start early, and wait until its pod has this annotation, which it sees as a file.
const gateKey, gateDir, gateFile = "csi.hawser.io/final-pass", "/gate", "open"

func podName(m *cutover.Member, r role, p pass) string {
	return m.ObjectName(string(p) + "-" + string(r))
}

func (c copying) findImage(ctx context.Context) error {
	if c.Image != "" {
		return nil
	}
	installed, err := release.Find(ctx, c.API)
	servers := installed.Servers(driverpod.Node)
	if len(servers) == 0 {
		return fmt.Errorf("give Hawser's image with --image: %w", cmp.Or(err, errors.New("no hawser-node pod runs")))
	}
	c.Image = servers[0].Container.Image
	return nil
}

func (c copying) pod(m *cutover.Member, r role, p pass, claim string, args ...string) *corev1.Pod {
	// These capabilities are needed to read and make any file, and the baseline Pod Security level allows them.
	security := &corev1.SecurityContext{
		RunAsUser: new(int64(0)), ReadOnlyRootFilesystem: new(true), AllowPrivilegeEscalation: new(false),
		Capabilities: &corev1.Capabilities{
			Drop: []corev1.Capability{"ALL"},
			Add:  []corev1.Capability{"CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"},
		},
	}
	if c.Privileged {
		security = &corev1.SecurityContext{RunAsUser: new(int64(0)), Privileged: new(true)}
	}
	container := corev1.Container{
		Name: "mover", Image: c.Image, ImagePullPolicy: corev1.PullIfNotPresent, SecurityContext: security,
		Command:                  append([]string{"hawser", "mover", volumePath, "--key=/key/" + cutover.KeyFile}, args...),
		VolumeMounts:             []corev1.VolumeMount{{Name: "key", MountPath: "/key", ReadOnly: true}},
		TerminationMessagePath:   "/termination-log",
		TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
	}
	if m.IsRaw() {
		container.VolumeDevices = []corev1.VolumeDevice{{Name: "data", DevicePath: volumePath}}
	} else {
		mount := corev1.VolumeMount{Name: "data", MountPath: volumePath, ReadOnly: r == sending}
		container.VolumeMounts = append(container.VolumeMounts, mount)
	}
	key := &corev1.SecretVolumeSource{
		SecretName: c.SecretName(), Items: []corev1.KeyToPath{{Key: cutover.KeyFile, Path: cutover.KeyFile}},
	}
	// Kubelet gives every file of a volume the pod's SELinux label, unless the volume is read-only here.
	data := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim, ReadOnly: r == sending && !m.IsRaw()}
	pod := &corev1.Pod{ObjectMeta: c.Metadata(podName(m, r, p)), Spec: corev1.PodSpec{
		Containers: []corev1.Container{container}, RestartPolicy: corev1.RestartPolicyNever,
		AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		Volumes: []corev1.Volume{
			{Name: "key", VolumeSource: corev1.VolumeSource{Secret: key}},
			{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: data}},
		},
	}}
	// A mesh's sidecar would keep the pod from finishing.
	pod.Labels["sidecar.istio.io/inject"], pod.Annotations = "false", map[string]string{"linkerd.io/inject": "disabled"}
	return pod
}

func onNode(name string) corev1.NodeSelectorTerm {
	return corev1.NodeSelectorTerm{MatchFields: []corev1.NodeSelectorRequirement{
		{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{name}},
	}}
}

// pin leaves the binding to the scheduler, because a claim that waits for its first consumer needs the scheduler.
func pin(pod *corev1.Pod, node string) {
	required := &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{onNode(node)}}
	pod.Spec.Affinity = &corev1.Affinity{
		NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: required},
	}
	pod.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
}

// sender runs beside a pod that has the volume, and may run on a node that is being drained.
func (c copying) sender(m *cutover.Member, p pass, users []corev1.Pod) *corev1.Pod {
	pod, node := c.pod(m, sending, p, m.Name()), m.From.Node
	var label *corev1.SELinuxOptions
	if i := slices.IndexFunc(users, func(user corev1.Pod) bool { return !kube.Finished(&user) }); i >= 0 {
		node = cmp.Or(node, users[i].Spec.NodeName)
		label = labelOf(&users[i])
	}
	// A pod with no level of its own has a random one, whose files only a level with every category can read.
	label = cmp.Or(label.DeepCopy(), &corev1.SELinuxOptions{})
	label.Level = cmp.Or(label.Level, "s0:c0.c1023")
	pod.Spec.SecurityContext = &corev1.PodSecurityContext{SELinuxOptions: label}
	pod.Spec.Tolerations = append(slices.Clone(m.Like.Tolerations),
		corev1.Toleration{Key: corev1.TaintNodeUnschedulable, Operator: corev1.TolerationOpExists})
	if node == "" && c.Kind == cutover.Drain { // whatever taints the node has
		node = c.Node
	}
	if node != "" {
		pin(pod, node)
	}
	if !m.ReadableInUse() && c.Evict {
		// The scheduler would refuse a second pod. Once this one has a node, it refuses the replacement instead.
		pod.Spec.NodeName = node
	}
	return pod
}

// labelOf returns the SELinux label that a pod asks for. A container's own comes before the pod's.
func labelOf(pod *corev1.Pod) *corev1.SELinuxOptions {
	for _, container := range pod.Spec.Containers {
		if security := container.SecurityContext; security != nil && security.SELinuxOptions != nil {
			return security.SELinuxOptions
		}
	}
	return cmp.Or(pod.Spec.SecurityContext, &corev1.PodSecurityContext{}).SELinuxOptions
}

// receiver decides where a new local volume is made: on the node that was asked for, or else with the claim's pod.
func (c copying) receiver(m *cutover.Member, p pass, senderIP string) *corev1.Pod {
	// A sender that starts before the pods stop may have cached the times of a file that another node then changes.
	checksum := c.Checksum || c.Evict && slices.Contains(m.Saved.Spec.AccessModes, corev1.ReadWriteMany)
	pod := c.pod(m, receiving, p, c.DraftName(m), "--from="+net.JoinHostPort(senderIP, strconv.Itoa(mover.Port)),
		"--receipts=.hawser-move-"+c.ID, fmt.Sprint("--final=", p == finalPass),
		fmt.Sprint("--checksum=", checksum && p == finalPass))
	if c.AnyOwner {
		pod.Spec.Containers[0].Command = append(pod.Spec.Containers[0].Command, "--allow-owner-loss")
	}
	if m.To.Node != "" {
		pin(pod, m.To.Node)
		return pod
	}
	pod.Spec.NodeSelector, pod.Spec.Tolerations = m.Like.NodeSelector, m.Like.Tolerations
	if m.Like.NodeName != "" {
		near := cmp.Or(cmp.Or(m.Like.Affinity, &corev1.Affinity{}).NodeAffinity.DeepCopy(), &corev1.NodeAffinity{})
		near.PreferredDuringSchedulingIgnoredDuringExecution = []corev1.PreferredSchedulingTerm{
			{Weight: 100, Preference: onNode(m.Like.NodeName)},
		}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: near}
	}
	return pod
}

// gate makes a receiver catch up while the claim's pods run, and then wait until they have stopped.
func gate(receiver *corev1.Pod) {
	field := &corev1.ObjectFieldSelector{FieldPath: "metadata.annotations['" + gateKey + "']"}
	file := &corev1.DownwardAPIVolumeSource{Items: []corev1.DownwardAPIVolumeFile{{Path: gateFile, FieldRef: field}}}
	receiver.Spec.Volumes = append(receiver.Spec.Volumes,
		corev1.Volume{Name: "gate", VolumeSource: corev1.VolumeSource{DownwardAPI: file}})
	container := &receiver.Spec.Containers[0]
	container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: "gate", MountPath: gateDir})
	container.Command = append(container.Command, "--after="+gateDir+"/"+gateFile)
	receiver.Annotations[gateKey] = ""
}

// isGated reports whether a receiver has yet to be told to make its final pass.
func isGated(receiver *corev1.Pod) bool {
	opened, found := receiver.Annotations[gateKey]
	return found && opened == ""
}

// removePods deletes the pods of some members' passes, and waits until they have gone.
func (c copying) removePods(ctx context.Context, members []*cutover.Member, passes ...pass) error {
	var names []string
	for _, m := range members {
		for _, p := range passes {
			names = append(names, podName(m, receiving, p), podName(m, sending, p))
		}
	}
	return kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		var left []string
		for _, name := range names {
			pod, err := kube.Find(ctx, c.pods(), name)
			if pod != nil && pod.DeletionTimestamp != nil && time.Since(pod.DeletionTimestamp.Time) > time.Minute {
				c.Say("Waiting for the pod %s to end on the node %s", pod.Name, pod.Spec.NodeName)
			} else if pod != nil && pod.DeletionTimestamp == nil {
				err = kube.IgnoreMissing(c.pods().Delete(ctx, pod.Name, metav1.DeleteOptions{}))
			}
			if err != nil {
				return false, err
			} else if pod != nil {
				left = append(left, name)
			}
		}
		names = left
		return len(left) == 0, nil
	})
}
