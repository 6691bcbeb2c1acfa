package status

import (
	"context"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// checkTargets gives one problem for each target, with the words of one of the servers that it fails on.
func (s *collector) checkTargets() {
	nodes, example := map[string][]string{}, map[string]string{}
	for _, target := range s.targets {
		if target.Problem != "" {
			nodes[target.Name], example[target.Name] = append(nodes[target.Name], target.Node), target.Problem
		}
	}
	for name, failure := range example {
		s.add("target "+name, "TargetUnreachable", adminapi.TargetCure, "on %s: %s", driverpod.Some(nodes[name]),
			strings.TrimPrefix(failure, `backup target "`+name+`": `))
	}
}

// checkSecrets finds the Secrets of stores and targets that are deleted. A running pod keeps the files of such a
// Secret, so no server can tell. It passes over those that the user may not read.
func (s *collector) checkSecrets(ctx context.Context) error {
	needed := map[string]bool{}
	for _, pod := range s.Pods {
		for _, volume := range pod.Spec.Volumes {
			if secret := volume.Secret; secret != nil && (secret.Optional == nil || !*secret.Optional) {
				needed[secret.SecretName] = true
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(needed)) {
		switch _, err := kube.Get(ctx, s.api.CoreV1().Secrets(s.Namespace), name); {
		case apierrors.IsNotFound(err):
			s.add("secret "+name, "SecretMissing", "create it again in "+s.Namespace+" with the same keys; if you "+
				"have no copy of a passphrase, restart none of Hawser's pods, and read it with kubectl exec from "+
				"/etc/hawser in one that runs", "Hawser's pods mount it, and cannot start without it")
		case err != nil && !apierrors.IsForbidden(err):
			return err
		}
	}
	return nil
}
