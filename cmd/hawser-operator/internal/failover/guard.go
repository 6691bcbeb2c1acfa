package failover

import (
	"context"
	"maps"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube"
)

const (
	// pollEvery is half the time between a node's heartbeats.
	pollEvery = 5 * time.Second
	// silence is two missed heartbeats. Kubernetes takes longer to notice, and not equally long for each node.
	silence = 20 * time.Second
	// overdue is the least time without a heartbeat after which a node that does not answer is lost.
	overdue = 12 * time.Second
	// together is how close the losses of two nodes must be to count as one event.
	together = 5 * time.Minute
	// Nodes that are lost together are many if they are more than one in manyShare, or more than manyNodes.
	manyShare, manyNodes = 4, 10
	// gracePeriod is how long nodes get to come back after the network was in doubt.
	gracePeriod = 30 * time.Second
)

// unreachableSince does not count a node that reports itself as not ready: its kubelet can still unmount volumes.
func unreachableSince(node *corev1.Node) (since time.Time, lost bool) {
	ready := kube.Readiness(node)
	return ready.LastTransitionTime.Time, ready.Status == corev1.ConditionUnknown
}

// heartbeat is a node's last renewal of its lease. No two clocks are compared: renewed is by the node's clock,
// and serves only to show a change. heard is by this program's clock.
type heartbeat struct {
	renewed, heard time.Time
	// limit is when the next heartbeat is overdue, counted from heard.
	limit time.Duration
}

// after returns the latest heartbeat, given a lease that may or may not have been renewed.
func (h heartbeat) after(lease *coordinationv1.Lease) heartbeat {
	renewed := lease.Spec.RenewTime
	if renewed == nil || renewed.Time.Equal(h.renewed) {
		return h
	}
	// A kubelet renews its lease after a quarter of the lease's duration, and up to 4% later.
	interval := time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second / 4
	return heartbeat{renewed.Time, time.Now(), max(overdue, interval+interval/5)}
}

func (h heartbeat) silent() bool { return time.Since(h.heard) > silence }

// pollHeartbeats reads the nodes' heartbeats until ctx ends. A watch is not enough, since one that has stalled
// looks like silent nodes, whereas a list that fails shows that this program has lost the API server.
func (c *Controller) pollHeartbeats(ctx context.Context) {
	wait.NonSlidingUntilWithContext(ctx, func(ctx context.Context) {
		if _, err := c.readHeartbeats(ctx); err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Could not read the nodes' leases")
		}
	}, pollEvery)
}

// readHeartbeats reads the leases, and returns each node's latest heartbeat.
func (c *Controller) readHeartbeats(ctx context.Context) (map[string]heartbeat, error) {
	ctx, cancel := context.WithTimeout(ctx, stepLimit)
	defer cancel()
	leases, err := c.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).List(ctx, metav1.ListOptions{})
	if err != nil {
		c.doubt(everyNode)
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	beats := map[string]heartbeat{}
	for _, lease := range leases.Items {
		beats[lease.Name] = c.beats[lease.Name].after(&lease)
	}
	c.beats = maps.Clone(beats)
	return beats, nil
}

// everyNode stands for all nodes in a doubt.
const everyNode = ""

// doubt notes that the silence of these nodes may be the network's fault.
func (c *Controller) doubt(nodes ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.doubted, func(_ string, at time.Time) bool { return time.Since(at) >= gracePeriod })
	for _, name := range nodes {
		c.doubted[name] = time.Now()
	}
}

// trusted reports whether the network to a node has been free of doubt for the grace period.
func (c *Controller) trusted(node string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Since(c.doubted[everyNode]) >= gracePeriod && time.Since(c.doubted[node]) >= gracePeriod
}

// many reports whether so many nodes, if they were lost together, point to a fault of the network.
func many(lost, all int) bool { return lost > 1 && (lost*manyShare > all || lost > manyNodes) }

// mayBegin reports whether the node's loss looks like its own and not the network's.
func (f *failover) mayBegin(beats map[string]heartbeat) bool {
	if f.early {
		return f.vanished(f.name) && f.trusted(f.name)
	}
	nodes := f.nodes.List()
	if gone := f.lostTogether(nodes, beats); many(len(gone), len(nodes)) {
		f.doubt(gone...)
		f.events.Warn(f.ref(), reasonPaused,
			"%d of %d nodes were lost together, which is more likely a fault of the network, so no pod is moved",
			len(gone), len(nodes))
		return false
	}
	if !f.trusted(f.name) {
		return false
	}
	if !beats[f.name].silent() {
		f.events.Warn(f.ref(), reasonPaused, "The node still renews its lease, so no pod is moved")
		return false
	}
	return true
}

// lostTogether names the nodes that were lost at about the same time as this one, even if Kubernetes has yet to notice.
func (f *failover) lostTogether(nodes []*corev1.Node, beats map[string]heartbeat) (gone []string) {
	for _, node := range nodes {
		at, lost := unreachableSince(node)
		apart := at.Sub(f.since)
		if !lost {
			// A new leader notices an old loss anew, so a later silence counts only once Kubernetes has dated it.
			beat := beats[node.Name]
			apart = beat.heard.Sub(f.noticed)
			lost = beat.silent() && apart < silence
		}
		if lost && apart.Abs() <= together {
			gone = append(gone, node.Name)
		}
	}
	return gone
}
