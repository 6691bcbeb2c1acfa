package kube

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// TopologyOf returns a local volume's value of the topology key, and "" for any other volume.
func TopologyOf(volume *corev1.PersistentVolume) string {
	if affinity := volume.Spec.NodeAffinity; affinity != nil && affinity.Required != nil {
		for _, term := range affinity.Required.NodeSelectorTerms {
			for _, match := range term.MatchExpressions {
				if match.Key == wellknown.TopologyKey && match.Operator == corev1.NodeSelectorOpIn &&
					len(match.Values) == 1 {
					return match.Values[0]
				}
			}
		}
	}
	return ""
}
