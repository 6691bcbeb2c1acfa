package schedule

import (
	"cmp"
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// lostAfter is how long an unfinished backup waits for a node that is not ready. Only once the backup is given up is
// its target asked whether the node finished it after all.
const lostAfter = 10 * time.Minute

// nodeState is the state of a volume's node, from the best to the worst.
type nodeState int

const (
	// nodeReady is also the state of a volume that depends on no node.
	nodeReady nodeState = iota
	nodeUnready
	// nodeLost has been unready for lostAfter.
	nodeLost
	// nodeGone has no Node.
	nodeGone
)

// nodeIndex has all of the cluster's nodes, by their value of the topology key.
type nodeIndex map[string]*corev1.Node

func indexNodes(nodes []*corev1.Node) nodeIndex {
	index := nodeIndex{}
	for _, node := range nodes {
		// A Node that was made again has no label until the driver has registered there.
		index[cmp.Or(node.Labels[wellknown.TopologyKey], node.Name)] = node
	}
	return index
}

func (n nodeIndex) stateOf(volume *corev1.PersistentVolume, now time.Time) nodeState {
	topology := kube.TopologyOf(volume)
	if topology == "" {
		return nodeReady
	}
	node := n[topology]
	if node == nil {
		return nodeGone
	}
	switch ready := kube.Readiness(node); {
	case ready.Status == corev1.ConditionTrue:
		return nodeReady
	case now.Sub(cmp.Or(ready.LastTransitionTime, node.CreationTimestamp).Time) < lostAfter:
		return nodeUnready
	}
	return nodeLost
}

// nodeOfBackup returns the state of the node that is to make a backup, or nodeReady if that cannot be read.
// Only a live read may show that the node is lost.
func (v *view) nodeOfBackup(ctx context.Context, c *claim, b *backup) (nodeState, error) {
	if b.Spec.Driver != wellknown.LocalDriver || c.Spec.VolumeName == "" {
		return nodeReady, nil
	}
	if known := v.cached.volumes.Get(c.Spec.VolumeName); known != nil && v.nodes.stateOf(known, v.now) < nodeLost {
		return v.nodes.stateOf(known, v.now), nil
	}
	volume, err := kube.Find(ctx, v.client.Volumes(), c.Spec.VolumeName)
	if volume == nil {
		return nodeReady, err
	}
	if v.liveNodes == nil {
		nodes, err := kube.All[corev1.Node](ctx, v.client.CoreV1().Nodes())
		if err != nil {
			return nodeReady, err
		}
		v.liveNodes = indexNodes(kube.Pointers(nodes))
	}
	return v.liveNodes.stateOf(volume, v.now), nil
}
