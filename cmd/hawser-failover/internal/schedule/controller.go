package schedule

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/snapshots"
)

// passLimit keeps a connection that has died from stopping the passes. The next one does what this one did not reach.
const passLimit = 5 * time.Minute

// Options describe a controller.
type Options struct {
	Schedules []Schedule
	// Namespace is that of the driver's pods.
	Namespace string
	// HandOverAfter is how long a node may be unready before it counts as lost.
	HandOverAfter time.Duration
}

// Controller keeps the schedules.
type Controller struct {
	Options
	api     kube.API
	metrics *metrics
}

// New makes a controller, and registers its metrics.
func New(api kube.API, options Options, registry prometheus.Registerer) *Controller {
	return &Controller{Options: options, api: api, metrics: newMetrics(registry)}
}

// Run makes a pass now and at the start of each minute, until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	for ctx.Err() == nil {
		now := time.Now()
		if err := c.pass(ctx, now); err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Some of this pass failed, and will be tried again in a minute")
		}
		select {
		case <-time.After(time.Until(now.Truncate(time.Minute).Add(time.Minute))):
		case <-ctx.Done():
		}
	}
}

// view is the cluster as one pass read it.
type view struct {
	*Controller
	now      time.Time
	nodes    snapshots.Nodes
	classes  []snapshots.Class
	contents map[string]snapshots.Content
	claims   []*claim
}

// claim has the backups that were made of it, and not of an earlier claim of its name.
type claim struct {
	*corev1.PersistentVolumeClaim
	backups []backup
}

// backup is a VolumeSnapshot that is not being deleted. Its content is empty until it has one.
type backup struct {
	snapshots.Snapshot
	content snapshots.Content
	target  string
}

func (c *Controller) pass(ctx context.Context, now time.Time) error {
	ctx, cancel := context.WithTimeout(ctx, passLimit)
	defer cancel()
	v := &view{Controller: c, now: now, contents: map[string]snapshots.Content{}}
	if err := v.read(ctx); err != nil {
		return err
	}
	c.metrics.show(v)
	failures := []error{v.handOver(ctx)}
	for _, claim := range v.claims {
		failures = append(failures, v.tend(ctx, claim))
	}
	return errors.Join(failures...)
}

func (v *view) read(ctx context.Context) (err error) {
	if v.classes, err = snapshots.Classes(v.api).All(ctx); err != nil {
		return err
	}
	made, err := snapshots.In(v.api, "").All(ctx)
	if err != nil {
		return err
	}
	contents, err := snapshots.Contents(v.api).All(ctx)
	if err != nil {
		return err
	}
	for _, content := range contents {
		v.contents[content.Name] = content
	}
	// After the contents, so that a node which has just joined and made one does not seem gone.
	if v.nodes, err = snapshots.ReadNodes(ctx, v.api, v.Namespace); err != nil {
		return err
	}
	ofClaim := map[[2]string][]snapshots.Snapshot{}
	for _, s := range made {
		key := [2]string{s.Namespace, s.Spec.Source.Claim}
		ofClaim[key] = append(ofClaim[key], s)
	}
	return v.api.Claims("").Each(ctx, metav1.ListOptions{}, func(found *corev1.PersistentVolumeClaim) error {
		found.ManagedFields = nil
		v.claims = append(v.claims, &claim{found, v.backupsOf(found, ofClaim[[2]string{found.Namespace, found.Name}])})
		return nil
	})
}

func (v *view) backupsOf(claim *corev1.PersistentVolumeClaim, made []snapshots.Snapshot) (backups []backup) {
	for _, s := range made {
		b := backup{Snapshot: s}
		// A namespace's user can write a snapshot's status, but not a content.
		if content := v.contents[s.Status.Content]; content.Spec.Snapshot.UID == s.UID {
			b.content = content
		}
		b.target = b.content.Target(v.classes)
		uid, scheduled := s.Labels[claimLabel]
		ours := uid == string(claim.UID) ||
			!scheduled && b.target != "" && !s.CreationTimestamp.Before(&claim.CreationTimestamp)
		if ours && s.DeletionTimestamp == nil {
			backups = append(backups, b)
		}
	}
	return backups
}

func (v *view) handOver(ctx context.Context) error {
	var failures []error
	for _, content := range v.contents {
		node := content.Labels[snapshots.ManagedBy]
		if !content.Portable(v.classes) || !v.nodes.Lost(node, v.HandOverAfter) {
			continue
		}
		heir, err := v.nodes.Heir(content.Name)
		if err != nil {
			return err
		}
		if err := snapshots.HandOver(ctx, v.api, content, heir); err != nil {
			failures = append(failures, err)
			continue
		}
		klog.InfoS("Handed a backup over", "content", content.Name, "from", node, "to", heir)
	}
	return errors.Join(failures...)
}
