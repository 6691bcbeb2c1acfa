package failover

import (
	"context"
	"errors"
	"net"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
)

const (
	// probeLimit is how long a node has to answer a probe, and the time between probes of a node that is suspect.
	probeLimit = time.Second
	// probeEvery is the time between probes otherwise.
	probeEvery = 10 * time.Second
	// missesToVanish is how many probes in a row a node must miss.
	missesToVanish = 3
)

// contact is what the probes of one node have shown.
type contact struct {
	probed, answered time.Time
	// misses counts the probes since the last answer.
	misses int
	// crowded means that many nodes stopped answering together with this one, so the fault may be the operator's own.
	crowded bool
	// vanished is the verdict for which the node was last queued.
	vanished bool
}

// probeNodes finds lost nodes before Kubernetes does, until ctx ends.
func (c *Controller) probeNodes(ctx context.Context) {
	// The watch only dates each heartbeat exactly. A live read of the leases comes before any action.
	leases := c.client.CoordinationV1().Leases(corev1.NamespaceNodeLease)
	informer.Start(ctx, leases, &coordinationv1.Lease{}, nil).OnChange(func(lease *coordinationv1.Lease) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.beats[lease.Name] = c.beats[lease.Name].after(lease)
	})
	var probes sync.WaitGroup
	defer probes.Wait()
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		for node, address := range c.review() {
			probes.Go(func() { c.probe(ctx, address, node) })
		}
	}, eagerly)
}

// review queues the nodes that have vanished or returned, and returns the addresses of those that are due a probe.
func (c *Controller) review() map[*contact]string {
	nodes := c.nodes.List()
	c.mu.Lock()
	defer c.mu.Unlock()
	contacts := make(map[string]*contact, len(nodes))
	var mute []*contact
	// All nodes are probed while one begins to look lost, to learn in time whether it is the only one.
	rollCall := false
	for _, node := range nodes {
		n := c.contacts[node.Name]
		if n == nil {
			n = &contact{}
		}
		contacts[node.Name] = n
		if n.misses > 0 && time.Since(n.answered) < together {
			mute = append(mute, n)
			rollCall = rollCall || n.suspect(c.beats[node.Name])
		}
	}
	c.contacts = contacts
	if many(len(mute), len(nodes)) {
		for _, n := range mute {
			n.crowded = true
		}
	}
	due := map[*contact]string{}
	for _, node := range nodes {
		n, beat := contacts[node.Name], c.beats[node.Name]
		if vanished := n.lost(beat); vanished != n.vanished {
			n.vanished = vanished
			c.queue.Add(node.Name)
		}
		every := probeEvery
		if rollCall || n.suspect(beat) {
			every = probeLimit
		}
		if host := addressOf(node); host != "" && time.Since(n.probed) >= every {
			n.probed = time.Now()
			due[n] = net.JoinHostPort(host, strconv.Itoa(c.ProbePort))
		}
	}
	return due
}

// suspect is true from just before a node's heartbeat is overdue, so that the probes add nothing to the wait for it.
func (n *contact) suspect(beat heartbeat) bool {
	return time.Since(beat.heard) >= beat.limit-missesToVanish*probeLimit && n.misses <= 2*missesToVanish
}

// lost is true of a node that stopped answering at about the time of its last heartbeat. If the node went on renewing
// its lease after that, a firewall drops the probes, and they say nothing.
func (n *contact) lost(beat heartbeat) bool {
	return !beat.heard.IsZero() && time.Since(beat.heard) >= beat.limit && n.misses >= missesToVanish && !n.crowded &&
		beat.heard.Sub(n.answered) < probeEvery+missesToVanish*probeLimit
}

// vanished reports whether a node neither renews its lease nor answers, whatever Kubernetes shows.
func (c *Controller) vanished(node string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The verdict of the last review is needed too, since only a review counts the other nodes.
	n := c.contacts[node]
	return n != nil && n.vanished && n.lost(c.beats[node])
}

// answers reports whether a node answered its last probe.
func (c *Controller) answers(node string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := c.contacts[node]
	return n != nil && n.misses == 0 && !n.answered.IsZero()
}

func (c *Controller) probe(ctx context.Context, address string, n *contact) {
	ctx, cancel := context.WithTimeout(ctx, probeLimit)
	defer cancel()
	err := c.dial(ctx, address)
	c.mu.Lock()
	defer c.mu.Unlock()
	var timeout net.Error
	switch {
	case err == nil, errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ECONNRESET):
		n.answered, n.misses, n.crowded = time.Now(), 0, false
	case errors.As(err, &timeout) && timeout.Timeout(), errors.Is(err, syscall.EHOSTUNREACH),
		errors.Is(err, syscall.ENETUNREACH):
		n.misses++
	} // Any other error, such as a lack of file descriptors, says nothing about the node.
}

// connect needs only the node's kernel to answer, which it does however busy or dead the node's programs are.
func connect(ctx context.Context, address string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	return conn.Close()
}

func addressOf(node *corev1.Node) string {
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		if i := slices.IndexFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool { return a.Type == kind }); i >= 0 {
			return node.Status.Addresses[i].Address
		}
	}
	return ""
}
