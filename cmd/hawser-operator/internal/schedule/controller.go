package schedule

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/events"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

const (
	// passLimit keeps a dead connection from stopping the passes. The next one does what this one did not reach.
	passLimit = 5 * time.Minute
	// followUpAfter is time for the snapshot-controller to act on a VolumeSnapshot that a pass made or deleted.
	followUpAfter = 5 * time.Second
	// retryAfter is the wait after the cluster could not be read, or backups could not be protected.
	retryAfter = 2 * time.Second
)

// Options describe a controller.
type Options struct {
	Schedules []Schedule
	// RetainingClasses names the VolumeSnapshotClasses to which the chart gives the policy Retain.
	RetainingClasses []string
	Inspect          Inspector
}

// Controller runs the schedules.
type Controller struct {
	Options
	client  kube.Client
	cached  caches
	metrics *metrics
	events  events.Recorder
	// protected says that Protect has succeeded.
	protected atomic.Bool
	// checked is by the backups' ids. Only prune uses it.
	checked map[string]outcome
}

// New makes a controller that can be used until ctx ends, and registers its metrics.
func New(
	ctx context.Context, client kube.Client, nodes *informer.Cache[*corev1.Node],
	volumes *informer.Cache[*corev1.PersistentVolume], options Options, registry prometheus.Registerer,
) *Controller {
	return &Controller{
		Options: options, client: client, cached: startCaches(ctx, client, nodes, volumes), metrics: newMetrics(registry),
		events: events.NewRecorder(ctx, client, "hawser-backups"), checked: map[string]outcome{},
	}
}

// Run makes a pass now and at the start of each minute, until ctx ends. Only the leader may call it.
// Pruning waits for the targets, so it runs beside the passes, each time on the view of the latest pass.
func (c *Controller) Run(ctx context.Context) {
	report := func(err error) {
		if err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Some work failed, and will be tried again")
		}
	}
	c.metrics.last.Store(&moments{pass: time.Now()})
	var pruning sync.Mutex
	for followUp := false; ctx.Err() == nil; {
		v, err := c.pass(ctx)
		report(err)
		if v == nil {
			poll.Sleep(ctx, retryAfter)
			continue
		}
		wait := time.Until(v.readAt.Add(v.now.Truncate(time.Minute).Add(time.Minute).Sub(v.now)))
		followUp = v.acted && !followUp
		if followUp {
			wait = min(followUpAfter, wait)
		}
		if pruning.TryLock() {
			go func() {
				defer pruning.Unlock()
				report(v.prune(ctx))
			}()
		}
		poll.Sleep(ctx, wait)
	}
}

// StandBy withdraws the metrics, since another replica serves them. A replica that sees no leader keeps reporting
// that no pass has been made.
func (c *Controller) StandBy() { c.metrics.last.Store(nil) }

// Protect makes the backups that exist outlive their namespaces, and tries until it has succeeded or ctx ends.
// It deletes nothing, so every replica may call it.
func (c *Controller) Protect(ctx context.Context) {
	for ; ctx.Err() == nil; poll.Sleep(ctx, retryAfter) {
		err := c.protectAll(ctx)
		if err == nil {
			c.protected.Store(true)
			return
		}
		klog.InfoS("Not ready, since not all backups are protected yet", "cause", err)
	}
}

func (c *Controller) protectAll(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, passLimit)
	defer cancel()
	v, err := c.read(ctx)
	if err != nil {
		return err
	}
	// Helm updates the classes after the Deployment. Until then, their backups seem to need no protection.
	for _, class := range v.classes {
		if class.DeletionPolicy != snapshots.Retain && slices.Contains(c.RetainingClasses, class.Name) {
			err = errors.Join(err, fmt.Errorf("the VolumeSnapshotClass %s does not say Retain yet; "+
				"let the upgrade finish, or set the target's deletionPolicy in the chart", class.Name))
		}
	}
	for _, b := range v.backups {
		err = errors.Join(err, kube.IgnoreMissing(v.protect(ctx, b)))
	}
	return err
}

// ServeReadiness fails until Protect has succeeded, so that `helm upgrade --wait` returns only when backups are safe.
func (c *Controller) ServeReadiness(w http.ResponseWriter, _ *http.Request) {
	if !c.protected.Load() {
		http.Error(w, "not all backups are protected yet; see the log", http.StatusServiceUnavailable)
	}
}

// pass does all but prune. It returns no view if it could not read the cluster.
func (c *Controller) pass(ctx context.Context) (*view, error) {
	ctx, cancel := context.WithTimeout(ctx, passLimit)
	defer cancel()
	v, err := c.read(ctx)
	if err != nil {
		return nil, err
	}
	var failures []error
	for _, b := range v.backups {
		failures = append(failures, v.reconcileBackup(ctx, b))
	}
	for _, claim := range v.claims {
		failures = append(failures, v.reconcileClaim(ctx, claim))
	}
	for _, s := range v.Schedules {
		failures = append(failures, v.runSchedule(ctx, s))
	}
	failures = append(failures, v.reportMixed(ctx))
	c.metrics.show(v)
	v.reportDamage()
	return v, errors.Join(failures...)
}
