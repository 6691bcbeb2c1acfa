// Package failover moves pods off a lost node. All that it needs to resume is in an annotation of that node.
//
// Local volumes cannot be fenced. Where their claims ask for it, it promotes their standbys instead.
//
// It fences nothing itself. It lets Kubernetes detach the volumes, which the driver does only by fencing.
// The cache of nodes says which nodes to look at, and how many were lost together. Every other read is live.
package failover

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/events"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// Options describe a controller.
type Options struct {
	// After is how long Kubernetes must have shown a node as unreachable.
	After time.Duration
	// ProbePort is a port of the nodes. Unless it is zero, a node that neither renews its lease nor answers there is
	// lost before Kubernetes shows it.
	ProbePort int
	// MaxLag is the greatest lag of a standby that is promoted. With zero, none is.
	MaxLag time.Duration
	// Ask reaches a controller's methods for standbys.
	Ask driverpod.Asker
	// Namespace is that of the driver's pods.
	Namespace string
}

// How long to wait before a node's next step, unless the node changes.
const (
	eagerly = 250 * time.Millisecond
	soon    = 2 * time.Second
	seldom  = 30 * time.Second
)

// stepLimit bounds one step, so that a dead connection holds up no node for long.
const stepLimit = 30 * time.Second

// Controller watches the nodes, and works on each that is lost or has not recovered.
type Controller struct {
	Options
	client  kube.Client
	nodes   *informer.Cache[*corev1.Node]
	events  events.Recorder
	metrics *metrics
	// isStaged asks the driver at an address whether its node has a mount or a disk of a volume.
	isStaged func(ctx context.Context, address, node, volumeID string) (bool, error)
	// dial opens a connection and closes it.
	dial  func(ctx context.Context, address string) error
	queue workqueue.TypedDelayingInterface[string]
	// alone starts work that may outlast a step, unless work with the same key is running.
	alone func(key string, work func(context.Context))

	mu sync.Mutex
	// active has the failovers that are not over, by node.
	active map[string]*failover
	// doubted is when the network to each node was last in doubt.
	doubted  map[string]time.Time
	beats    map[string]heartbeat
	contacts map[string]*contact
}

// New makes a controller that can be used until ctx ends, and registers its metrics.
func New(
	ctx context.Context, client kube.Client, nodes *informer.Cache[*corev1.Node], options Options,
	registry prometheus.Registerer,
) *Controller {
	return &Controller{
		Options: options, client: client, nodes: nodes,
		events: events.NewRecorder(ctx, client, "hawser-failover"), metrics: newMetrics(registry),
		isStaged: askDriver, dial: connect, queue: workqueue.NewTypedDelayingQueue[string](),
		active: map[string]*failover{}, beats: map[string]heartbeat{},
		// This program may have started because the API server is back, and before the nodes are.
		doubted: map[string]time.Time{everyNode: time.Now()},
	}
}

// Observe follows the nodes until ctx ends. Every replica calls it, so that a new leader knows at once which are lost.
func (c *Controller) Observe(ctx context.Context) {
	defer c.queue.ShutDown()
	var observers sync.WaitGroup
	defer observers.Wait()
	if c.ProbePort != 0 {
		observers.Go(func() { c.probeNodes(ctx) })
	}
	c.pollHeartbeats(ctx)
}

// Run works until ctx ends. Only the leader may call it, once, and beside Observe.
func (c *Controller) Run(ctx context.Context) {
	c.metrics.leading.Set(1)
	defer c.metrics.leading.Set(0)
	var workers sync.WaitGroup
	defer workers.Wait()
	if !cache.WaitForCacheSync(ctx.Done(), c.nodes.HasSynced) {
		return
	}
	var running sync.Map
	c.alone = func(key string, work func(context.Context)) {
		if _, busy := running.LoadOrStore(key, true); !busy {
			workers.Go(func() {
				defer running.Delete(key)
				work(ctx)
			})
		}
	}
	if c.MaxLag > 0 {
		workers.Go(func() { c.resumePromotions(ctx) })
	}
	queue := c.queue
	context.AfterFunc(ctx, queue.ShutDown)
	c.nodes.OnChange(func(node *corev1.Node) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if _, lost := unreachableSince(node); lost || node.Annotations[recordKey] != "" || c.active[node.Name] != nil {
			queue.Add(node.Name)
		}
	})
	// Each step has a goroutine, so that no node waits for another. The queue never hands out one node twice at once.
	for name, shutDown := queue.Get(); !shutDown; name, shutDown = queue.Get() {
		workers.Go(func() {
			defer queue.Done(name)
			if wait := c.reconcile(ctx, name); wait > 0 {
				queue.AddAfter(name, wait)
			}
		})
	}
}

// reconcile takes one step for a node, and returns how long to wait before the next. Zero means that none is needed.
func (c *Controller) reconcile(ctx context.Context, name string) time.Duration {
	c.mu.Lock()
	if c.active[name] == nil {
		c.active[name] = &failover{Controller: c, name: name}
	}
	f := c.active[name]
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, stepLimit)
	defer cancel()
	wait, err := f.step(ctx)
	switch {
	case apierrors.IsConflict(err):
		return eagerly
	case err != nil:
		klog.ErrorS(err, "A step failed, and will be tried again", "node", name)
		return soon
	case wait == 0:
		f.staying = 0
		f.enter(idle)
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.active, name)
	}
	return wait
}
