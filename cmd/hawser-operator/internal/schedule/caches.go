package schedule

import (
	"context"
	"errors"
	"maps"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// caches are what a pass works from. Each may lag behind the others, so whatever makes or deletes a backup first
// confirms its reason with a live read.
type caches struct {
	nodes      *informer.Cache[*corev1.Node]
	volumes    *informer.Cache[*corev1.PersistentVolume]
	namespaces *informer.Cache[*corev1.Namespace]
	claims     *informer.Cache[*corev1.PersistentVolumeClaim]
	classes    *informer.Cache[*snapshots.Class]
	snapshots  *informer.Cache[*snapshotv1.VolumeSnapshot]
	contents   *informer.Cache[*snapshotv1.VolumeSnapshotContent]
}

func startCaches(
	ctx context.Context, client kube.Client, nodes *informer.Cache[*corev1.Node],
	volumes *informer.Cache[*corev1.PersistentVolume],
) caches {
	api := client.Snapshots
	return caches{
		nodes: nodes, volumes: volumes,
		namespaces: informer.Start(ctx, client.CoreV1().Namespaces(), &corev1.Namespace{}, nil),
		claims:     informer.Start(ctx, client.Claims(""), &corev1.PersistentVolumeClaim{}, trimClaim),
		classes:    informer.Start(ctx, api.VolumeSnapshotClasses(), &snapshots.Class{}, nil),
		snapshots:  informer.Start(ctx, api.VolumeSnapshots(""), &snapshotv1.VolumeSnapshot{}, trimSnapshot),
		contents:   informer.Start(ctx, api.VolumeSnapshotContents(), &snapshotv1.VolumeSnapshotContent{}, trimContent),
	}
}

func trimClaim(c *corev1.PersistentVolumeClaim) {
	maps.DeleteFunc(c.Annotations, func(key, _ string) bool {
		return key != choiceKey && key != mover.FormerUIDs && key != wellknown.RestoredAt
	})
	if len(c.Annotations) == 0 {
		c.Annotations = nil
	}
	c.Spec = corev1.PersistentVolumeClaimSpec{
		VolumeName: c.Spec.VolumeName, DataSource: c.Spec.DataSource, AccessModes: c.Spec.AccessModes,
	}
	c.Status = corev1.PersistentVolumeClaimStatus{Phase: c.Status.Phase}
}

func trimSnapshot(s *snapshotv1.VolumeSnapshot) {
	s.TypeMeta, s.Annotations, s.Finalizers = metav1.TypeMeta{}, nil, nil
	if s.Status != nil {
		s.Status.CreationTime, s.Status.RestoreSize = nil, nil
	}
}

func trimContent(c *snapshotv1.VolumeSnapshotContent) {
	ref := c.Spec.VolumeSnapshotRef
	c.TypeMeta, c.Finalizers = metav1.TypeMeta{}, nil
	c.Spec.VolumeSnapshotRef = corev1.ObjectReference{Namespace: ref.Namespace, Name: ref.Name, UID: ref.UID}
}

func (c caches) err() error {
	return errors.Join(c.nodes.Err(), c.namespaces.Err(), c.claims.Err(), c.classes.Err(),
		c.snapshots.Err(), c.contents.Err())
}

// read makes a view from the caches. It fails while one of them is not following the API server.
func (c *Controller) read(ctx context.Context) (*view, error) {
	now, err := c.client.Now(ctx)
	if err := errors.Join(err, c.cached.err()); err != nil {
		return nil, err
	}
	v := &view{Controller: c, now: now, readAt: time.Now()}
	for _, class := range c.cached.classes.List() {
		v.classes = append(v.classes, *class)
	}
	v.join(c.cached.contents.List(), c.cached.snapshots.List(), c.cached.claims.List())
	v.readChoices()
	v.nodes = indexNodes(c.cached.nodes.List())
	return v, nil
}
