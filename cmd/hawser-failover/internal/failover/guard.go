package failover

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	// silence is two missed heartbeats. Kubernetes takes longer to notice, and not equally long for each node.
	silence = 20 * time.Second
	// together is how close the losses of two nodes must be to count as one event.
	together = 5 * time.Minute
	// Nodes that are lost together are many if they are more than one in manyShare, or more than manyNodes.
	manyShare, manyNodes = 4, 10
	// settle is how long nodes get to come back after the network was in doubt.
	settle = 30 * time.Second
)

func readiness(node *corev1.Node) corev1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition
		}
	}
	return corev1.NodeCondition{}
}

// unreachableSince does not count a node that reports itself as not ready: its kubelet can still let go of volumes.
func unreachableSince(node *corev1.Node) (since time.Time, lost bool) {
	ready := readiness(node)
	return ready.LastTransitionTime.Time, ready.Status == corev1.ConditionUnknown
}

func (c *Controller) doubt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.doubted = time.Now()
}

func (c *Controller) settled() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Since(c.doubted) >= settle
}

// mayBegin reports whether the node's loss, at since, looks like its own and not the network's.
func (f *failover) mayBegin(ctx context.Context, since time.Time) (bool, error) {
	beats, err := f.cluster.Heartbeats(ctx)
	if err != nil {
		return false, err
	}
	nodes, gone := f.cluster.Nodes(), 0
	for _, node := range nodes {
		at, lost := unreachableSince(node)
		if !lost {
			at, lost = beats[node.Name], time.Since(beats[node.Name]) > silence
		}
		if lost && at.Sub(since).Abs() <= together {
			gone++
		}
	}
	if gone > 1 && (gone*manyShare > len(nodes) || gone > manyNodes) {
		f.doubt()
		f.warn(ctx, f.ref(), reasonPaused,
			"%d of %d nodes were lost together, which is more likely a fault of the network, so no pod is moved",
			gone, len(nodes))
		return false, nil
	}
	return f.settled() && time.Since(beats[f.name]) > silence, nil
}
