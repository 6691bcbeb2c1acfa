package driverpod

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/hawser-csi/hawser/internal/kube"
)

// CheckSecrets finds the Secrets of stores and targets that are deleted. A running pod keeps the files of such a
// Secret, so no server can tell. It passes over those that the caller may not read.
func CheckSecrets(ctx context.Context, api kube.Client, namespace string, pods []corev1.Pod) ([]Problem, error) {
	needed := map[string]bool{}
	for _, pod := range pods {
		for _, volume := range pod.Spec.Volumes {
			if secret := volume.Secret; secret != nil && (secret.Optional == nil || !*secret.Optional) {
				needed[secret.SecretName] = true
			}
		}
	}
	var problems []Problem
	for _, name := range slices.Sorted(maps.Keys(needed)) {
		switch _, err := kube.Get(ctx, api.CoreV1().Secrets(namespace), name); {
		case apierrors.IsNotFound(err):
			problems = append(problems, Problem{
				About: "secret " + name, Reason: "SecretMissing",
				Message: "Hawser's pods mount it, and cannot start without it",
				Cure: "create it again in " + namespace + " with the same keys; if you have no copy of a passphrase, " +
					"restart none of Hawser's pods, and read it with kubectl exec from /etc/hawser in one that runs",
			})
		case err != nil && !apierrors.IsForbidden(err):
			return problems, err
		}
	}
	return problems, nil
}
