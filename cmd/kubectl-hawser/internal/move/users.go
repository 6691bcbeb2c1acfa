package move

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
)

// users returns the pods that have the claim and a node, but for the move's own.
// One that has finished counts, since it keeps the claim from going. One without a node cannot get one after the lock.
func (m *move) users(ctx context.Context) ([]corev1.Pod, error) {
	pods, err := m.pods().All(ctx)
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool {
		ours := pod.Name == m.podName(sending, firstPass) || pod.Name == m.podName(sending, finalPass)
		return ours || pod.Spec.NodeName == "" || !slices.Contains(kube.ClaimsOf(&pod), m.Claim)
	}), err
}

func (m *move) awaitUnused(ctx context.Context) error {
	return until(ctx, func() (bool, error) {
		users, err := m.users(ctx)
		if len(users) > 0 {
			m.say("Waiting until no pod has the claim: %s", howToStop(users))
		}
		return len(users) == 0, err
	})
}

// howToStop returns the commands that take the pods away.
func howToStop(pods []corev1.Pod) string {
	var commands []string
	for _, pod := range pods {
		command, owner := "delete pod "+pod.Name, metav1.GetControllerOf(&pod)
		switch {
		case pod.DeletionTimestamp != nil:
			commands = append(commands, "the pod "+pod.Name+" is ending")
			continue
		case owner == nil || kube.Finished(&pod):
		case owner.Kind == "ReplicaSet" && pod.Labels["pod-template-hash"] != "":
			command = "scale --replicas=0 deployment/" +
				strings.TrimSuffix(owner.Name, "-"+pod.Labels["pod-template-hash"])
		case owner.Kind == "StatefulSet" && pod.Labels["apps.kubernetes.io/pod-index"] != "":
			command = fmt.Sprintf("scale --replicas=%s statefulset/%s",
				pod.Labels["apps.kubernetes.io/pod-index"], owner.Name)
		case slices.Contains([]string{"ReplicaSet", "ReplicationController", "StatefulSet"}, owner.Kind):
			command = "scale --replicas=0 " + strings.ToLower(owner.Kind) + "/" + owner.Name
		default:
			commands = append(commands, fmt.Sprintf("have the %s %s stop its pod %s", owner.Kind, owner.Name, pod.Name))
			continue
		}
		commands = append(commands, "kubectl -n "+pod.Namespace+" "+command)
	}
	slices.Sort(commands)
	return strings.Join(slices.Compact(commands), "; ")
}

// obstacle returns the last warning about an object, with which to explain a wait.
func (m *move) obstacle(ctx context.Context, about metav1.Object) string {
	if warning, _ := m.API.LastWarning(ctx, about); warning != "" { // a wait can do without
		return ": " + warning
	}
	return ""
}
