// Package recovery chooses what to restore claims from, and has package cutover fill and swap their volumes.
//
// It trusts the targets, PersistentVolumes and VolumeSnapshotContents. It never goes by the labels or the status of a
// VolumeSnapshot, which a namespace's users can write.
package recovery

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// Kind is what a Point's members are, in the words of a plan.
type Kind string

// The kinds of Point.
const (
	Backup   Kind = "backup"
	Snapshot Kind = "snapshot"
)

// Point is copies of one or more volumes that hold the same instant.
type Point struct {
	Kind Kind
	Time time.Time
	// Driver is the only one that can restore the members, and Node the only place. Both are empty for backups.
	Driver, Node string
	// Members of any kind have at least ID, Volume and SizeBytes.
	Members []backup.Backup
	// unread means that only the cluster tells of this backup, since its target could not be read.
	unread bool
	// doubt ends a sentence for the plan of any claim that has a copy here.
	doubt string
	// instants has each standby's, by volume. Those of a set differ until its first pass together.
	instants map[string]string
}

// Catalog is all that claims can be restored from.
type Catalog struct {
	// Points are in any order. A caller may add and remove some.
	Points []Point
	// Now is by the API server's clock.
	Now time.Time
	// Unread says why some backups may be missing from Points.
	Unread error

	api      kube.Client
	nodes    kube.NodeIndex
	volumes  map[string]*corev1.PersistentVolume
	contents []snapshots.Content
	// asked has, by a copy's id, when its content was made. That is by the API server's clock, and not by a node's.
	asked map[string]time.Time
	// cluster is as in backup.Provenance. It is empty if no backup was listed.
	cluster string
}

// Lister reads the backup targets. If it cannot read a part of them, it returns the rest with the error.
type Lister func(context.Context) ([]backup.Backup, error)

// Read finds the cluster's plain snapshots, and the backups that list gives. list may be nil.
func Read(ctx context.Context, api kube.Client, list Lister) (_ *Catalog, err error) {
	c := &Catalog{api: api, asked: map[string]time.Time{}}
	group, reading := errgroup.WithContext(ctx)
	group.Go(func() error { return c.readBackups(reading, list) })
	group.Go(func() error {
		volumes, volumesErr := kube.All[corev1.PersistentVolume](reading, api.Volumes())
		nodes, err := kube.All[corev1.Node](reading, api.CoreV1().Nodes())
		c.volumes, c.nodes = byName(volumes), kube.IndexNodes(kube.Pointers(nodes))
		return cmp.Or(volumesErr, err)
	})
	if err := group.Wait(); err != nil {
		return nil, err
	} else if err := c.addSnapshots(ctx); err != nil {
		return nil, err
	}
	c.Now, err = api.Now(ctx)
	return c, err
}

// ReadNode returns a catalog with no Points, which serves only for the standbys of one node's volumes.
// It reads far less than Read, which holds all of a cluster's volumes and backups in memory.
func ReadNode(ctx context.Context, api kube.Client, node string) (*Catalog, error) {
	volumes, volumesErr := cutover.LocalVolumes(ctx, api, node)
	now, err := api.Now(ctx)
	return &Catalog{Now: now, api: api, volumes: byName(volumes)}, cmp.Or(volumesErr, err)
}

func byName(volumes []corev1.PersistentVolume) map[string]*corev1.PersistentVolume {
	named := make(map[string]*corev1.PersistentVolume, len(volumes))
	for _, pv := range kube.Pointers(volumes) {
		named[pv.Name] = pv
	}
	return named
}

// readBackups reads the contents before the targets, so that a backup which is being deleted has its content here.
func (c *Catalog) readBackups(ctx context.Context, list Lister) (err error) {
	if c.contents, err = snapshots.ListContents(ctx, c.api); err != nil {
		return fmt.Errorf("a restore needs the snapshot CRDs and controller: %w", err)
	}
	for _, content := range c.contents {
		if content.Dynamic() {
			c.asked[content.ID()] = content.CreationTimestamp.Time
		}
	}
	if list == nil {
		return nil
	}
	if system, err := kube.Find(ctx, c.api.CoreV1().Namespaces(), metav1.NamespaceSystem); err != nil {
		return err
	} else if system != nil {
		c.cluster = string(system.UID)
	}
	var listed []backup.Backup
	listed, c.Unread = list(ctx)
	c.addBackups(listed)
	return nil
}

// instant is the same for the copies that make up one Point.
type instant struct {
	target, set string
	at          int64
}

// join adds a copy to the Point of its instant, which is dated by its earliest member.
func (c *Catalog) join(indexes map[instant]int, key instant, like Point, member backup.Backup) {
	i, found := indexes[key]
	if !found {
		i, like.Time = len(c.Points), member.Created
		indexes[key], c.Points = i, append(c.Points, like)
	}
	point := &c.Points[i]
	point.Members = append(point.Members, member)
	if member.Created.Before(point.Time) {
		point.Time = member.Created
	}
}

// addBackups joins the members of a set only by the instant that the driver has proven for each. Anyone in a namespace
// can give a later backup the set's name.
func (c *Catalog) addBackups(listed []backup.Backup) {
	known := map[string]snapshots.Content{}
	for _, content := range c.contents {
		if content.Dynamic() && content.Ready() && snapshots.TargetOf(content.ID()) != "" {
			known[content.ID()] = content
		}
	}
	indexes := map[instant]int{}
	for _, b := range listed {
		content := known[b.ID]
		delete(known, b.ID)
		if content.DeletionTimestamp != nil && content.Spec.DeletionPolicy == snapshots.Delete {
			continue
		}
		key := instant{set: b.ID}
		if b.Set != nil && !b.Set.Instant.IsZero() {
			key = instant{b.Target, b.Set.ID, b.Set.Instant.UnixNano()}
		}
		c.join(indexes, key, Point{Kind: Backup}, b)
	}
	for _, content := range known {
		if c.Unread != nil && content.DeletionTimestamp == nil {
			c.join(indexes, instant{set: content.ID()}, Point{Kind: Backup, unread: true}, copyIn(content))
		}
	}
}

// addSnapshots adds the plain snapshots that still have their VolumeSnapshots, and whose nodes are not lost.
func (c *Catalog) addSnapshots(ctx context.Context) error {
	plain, named := map[types.NamespacedName]bool{}, map[string]snapshots.Snapshot{}
	for _, content := range c.contents {
		if ref := content.Spec.VolumeSnapshotRef; content.Dynamic() && content.Ready() && snapshots.TargetOf(content.ID()) == "" {
			plain[types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name}] = true
		}
	}
	made, err := snapshots.FindSnapshots(ctx, c.api, plain)
	if err != nil {
		return err
	}
	for _, s := range made {
		named[s.Namespace+"/"+s.Name] = s
	}
	away := map[string]bool{}
	for _, pv := range c.volumes {
		away[handleOf(pv)] = away[handleOf(pv)] || c.nodes.HomeOf(pv).Lost()
	}
	indexes := map[instant]int{}
	for _, content := range c.contents {
		if !content.Dynamic() || !content.Ready() || content.DeletionTimestamp != nil {
			continue
		}
		member := copyIn(content)
		s := named[member.SnapshotNamespace+"/"+member.SnapshotName]
		if member.Target != "" || away[member.Volume] || !content.BoundTo(s) || s.DeletionTimestamp != nil {
			continue
		}
		member.Claim = s.SourceClaim()
		key := instant{set: cmp.Or(ptr.Deref(content.Status.VolumeGroupSnapshotHandle, ""), member.ID)}
		c.join(indexes, key, Point{Kind: Snapshot, Driver: content.Spec.Driver}, member)
	}
	return nil
}

// copyIn describes the snapshot of a ready content.
func copyIn(content snapshots.Content) backup.Backup {
	ref, created := content.Spec.VolumeSnapshotRef, content.CreationTimestamp.Time
	if at := ptr.Deref(content.Status.CreationTime, 0); at != 0 {
		created = time.Unix(0, at)
	}
	return backup.Backup{
		ID: content.ID(), Target: snapshots.TargetOf(content.ID()), Volume: content.SourceVolume(),
		SnapshotNamespace: ref.Namespace, SnapshotName: ref.Name,
		Created: created, SizeBytes: ptr.Deref(content.Status.RestoreSize, 0),
	}
}

func handleOf(pv *corev1.PersistentVolume) string {
	if pv == nil || pv.Spec.CSI == nil {
		return ""
	}
	return pv.Spec.CSI.VolumeHandle
}

// volumeOf returns nil for a claim that is nil or has no volume.
func (c *Catalog) volumeOf(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolume {
	if claim == nil {
		return nil
	}
	// A claim can name any volume, so the volume must name the claim too.
	if pv := c.volumes[claim.Spec.VolumeName]; pv != nil && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID {
		return pv
	}
	return nil
}

// HomeOf returns the node that has a claim's volume, if that is a local one.
func (c *Catalog) HomeOf(claim *corev1.PersistentVolumeClaim) kube.Home {
	if pv := c.volumeOf(claim); pv != nil {
		return c.nodes.HomeOf(pv)
	}
	return kube.Home{}
}
