package kube

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// NodeIndex finds nodes by the labels that pin a local volume to one: Hawser's own, and for a static volume
// the hostname.
type NodeIndex map[[2]string]*corev1.Node

// IndexNodes indexes all of a cluster's nodes.
func IndexNodes(nodes []*corev1.Node) NodeIndex {
	index := NodeIndex{}
	for _, node := range nodes {
		for _, key := range []string{wellknown.TopologyKey, corev1.LabelHostname} {
			value, labelled := node.Labels[key]
			if !labelled { // a Node that was made again has no label until the driver has registered there
				value = node.Name
			}
			index[[2]string{key, value}] = node
		}
	}
	return index
}

// Home is the node that has a local volume.
type Home struct {
	// Name is empty for a volume that depends on no one node.
	Name string
	// Node is nil if the Node is deleted.
	Node *corev1.Node
}

// Lost reports whether the volume is out of reach, because its node is deleted or not ready.
func (h Home) Lost() bool {
	return h.Name != "" && (h.Node == nil || Readiness(h.Node).Status != corev1.ConditionTrue)
}

// HomeOf returns the node to which one of Hawser's local volumes is pinned.
func (n NodeIndex) HomeOf(pv *corev1.PersistentVolume) Home {
	affinity := pv.Spec.NodeAffinity
	if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != wellknown.LocalDriver || affinity == nil ||
		affinity.Required == nil || len(affinity.Required.NodeSelectorTerms) != 1 {
		return Home{}
	}
	for _, match := range affinity.Required.NodeSelectorTerms[0].MatchExpressions {
		if match.Operator != corev1.NodeSelectorOpIn || len(match.Values) != 1 ||
			match.Key != wellknown.TopologyKey && match.Key != corev1.LabelHostname {
			continue
		}
		if node := n[[2]string{match.Key, match.Values[0]}]; node != nil {
			return Home{node.Name, node}
		}
		return Home{Name: match.Values[0]}
	}
	return Home{}
}
