// Package snapshots is the Kubernetes side of backups. It protects and deletes VolumeSnapshotContents, and records
// damage on them.
package snapshots

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube"
)

// Policy says whether deleting a content deletes its snapshot.
type Policy = snapshotv1.DeletionPolicy

// The deletion policies.
const (
	Delete = snapshotv1.VolumeSnapshotContentDelete
	Retain = snapshotv1.VolumeSnapshotContentRetain
)

// Snapshot is a VolumeSnapshot. Its methods read the optional fields, and give the zero value for one that is unset.
type Snapshot struct{ snapshotv1.VolumeSnapshot }

// ClassName returns the name of the snapshot's class.
func (s Snapshot) ClassName() string { return orZero(s.Spec.VolumeSnapshotClassName) }

// SourceClaim returns the name of the claim that the snapshot is of.
func (s Snapshot) SourceClaim() string { return orZero(s.Spec.Source.PersistentVolumeClaimName) }

// Ready reports whether a claim can be restored from the snapshot.
func (s Snapshot) Ready() bool { return orZero(orZero(s.Status).ReadyToUse) }

// Failure returns the message of the snapshot's last error.
func (s Snapshot) Failure() string { return orZero(orZero(orZero(s.Status).Error).Message) }

// Content is a VolumeSnapshotContent. Its methods read the optional fields as Snapshot's do.
type Content struct {
	snapshotv1.VolumeSnapshotContent
}

// ClassName returns the name of the content's class.
func (c Content) ClassName() string { return orZero(c.Spec.VolumeSnapshotClassName) }

// SourceVolume returns the id of the volume that a dynamic content is of.
func (c Content) SourceVolume() string { return orZero(c.Spec.Source.VolumeHandle) }

// Ready reports whether the content's snapshot is finished.
func (c Content) Ready() bool { return orZero(orZero(c.Status).ReadyToUse) }

// Failure returns the message of the content's last error.
func (c Content) Failure() string { return orZero(orZero(orZero(c.Status).Error).Message) }

// StatusID returns the snapshot id that the snapshotter has written in the content's status.
func (c Content) StatusID() string { return orZero(orZero(c.Status).SnapshotHandle) }

// ID returns the id of the content's snapshot, if the content has one yet.
func (c Content) ID() string { return cmp.Or(c.StatusID(), orZero(c.Spec.Source.SnapshotHandle)) }

func orZero[T any](field *T) (zero T) { return ptr.Deref(field, zero) }

// Reference names the content in an event.
func (c Content) Reference() corev1.ObjectReference {
	return corev1.ObjectReference{
		APIVersion: snapshotv1.SchemeGroupVersion.String(), Kind: "VolumeSnapshotContent", Name: c.Name, UID: c.UID,
	}
}

// Target returns the backup target that has, or will have, the content's backup. It is "" for a plain snapshot.
func (c Content) Target(classes []Class) string {
	i := slices.IndexFunc(classes, func(class Class) bool { return class.Name == c.ClassName() })
	if i >= 0 && c.ID() == "" {
		return ClassTarget(classes[i])
	}
	return TargetOf(c.ID())
}

// Class is a VolumeSnapshotClass.
type Class = snapshotv1.VolumeSnapshotClass

// ClassTarget returns the backup target of a class, or "" if the class makes plain snapshots.
func ClassTarget(class Class) string {
	for key, value := range class.Parameters {
		if strings.EqualFold(strings.TrimSpace(key), "backupTo") {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// TargetOf returns the target in a backup's id, or "" for any other text.
func TargetOf(id string) string {
	target, _, _ := csiid.Backup.Parse(id)
	return target
}

// ListClasses returns every VolumeSnapshotClass.
func ListClasses(ctx context.Context, client kube.Client) ([]Class, error) {
	return kube.All[Class](ctx, client.Snapshots.VolumeSnapshotClasses())
}

// ListContents returns every VolumeSnapshotContent.
func ListContents(ctx context.Context, client kube.Client) ([]Content, error) {
	return SelectContents(ctx, client, metav1.ListOptions{})
}

// ListImports returns the contents that StaticContent has described.
func ListImports(ctx context.Context, client kube.Client) ([]Content, error) {
	return SelectContents(ctx, client, metav1.ListOptions{LabelSelector: ImportedLabel})
}

// SelectContents returns the contents that the options select, without their managedFields.
// If any page fails, it returns no contents.
func SelectContents(ctx context.Context, client kube.Client, selected metav1.ListOptions) (all []Content, _ error) {
	contents := client.Snapshots.VolumeSnapshotContents()
	err := kube.Each(ctx, contents, selected, func(c *snapshotv1.VolumeSnapshotContent) error {
		c.ManagedFields = nil
		all = append(all, Content{*c})
		return nil
	})
	if err != nil {
		return nil, err
	}
	return all, nil
}

// GetSnapshot reads a VolumeSnapshot.
func GetSnapshot(ctx context.Context, client kube.Client, namespace, name string) (Snapshot, error) {
	s, err := kube.Get(ctx, client.Snapshots.VolumeSnapshots(namespace), name)
	return Snapshot{orZero(s)}, err
}

// FindSnapshots returns those of these VolumeSnapshots that exist, in no order.
func FindSnapshots(ctx context.Context, client kube.Client, names map[types.NamespacedName]bool) ([]Snapshot, error) {
	const few, atOnce = 500, 16
	var found []Snapshot
	if len(names) > few { // one list of them all is then faster
		all := client.Snapshots.VolumeSnapshots("")
		err := kube.Each(ctx, all, metav1.ListOptions{}, func(s *snapshotv1.VolumeSnapshot) error {
			if names[types.NamespacedName{Namespace: s.Namespace, Name: s.Name}] {
				found = append(found, Snapshot{*s})
			}
			return nil
		})
		return found, err
	}
	found = make([]Snapshot, len(names))
	var reading errgroup.Group
	reading.SetLimit(atOnce)
	for i, name := range slices.Collect(maps.Keys(names)) {
		reading.Go(func() (err error) {
			found[i], err = GetSnapshot(ctx, client, name.Namespace, name.Name)
			return kube.IgnoreMissing(err)
		})
	}
	err := reading.Wait()
	return slices.DeleteFunc(found, func(s Snapshot) bool { return s.Name == "" }), err
}

// GetContent reads a VolumeSnapshotContent.
func GetContent(ctx context.Context, client kube.Client, name string) (Content, error) {
	c, err := kube.Get(ctx, client.Snapshots.VolumeSnapshotContents(), name)
	return Content{orZero(c)}, err
}
