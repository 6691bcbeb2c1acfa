package snapshots

import (
	"context"
	"errors"
	"fmt"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
)

// Import is a VolumeSnapshot of a backup, or of any other snapshot that has an id. Deleting it deletes no data.
type Import struct {
	// ObjectMeta is the VolumeSnapshot's. Its content gets the annotations too.
	metav1.ObjectMeta
	Driver string
	Of     backup.Backup
}

// Make makes the VolumeSnapshot and its content, unless an earlier call has. The caller read contents before it listed
// the backup, so a backup that is being deleted has its content among them.
func (i Import) Make(ctx context.Context, client kube.Client, contents []Content) error {
	if old, err := GetSnapshot(ctx, client, i.Namespace, i.Name); err == nil {
		return i.checkSame(ctx, client, old)
	} else if kube.IgnoreMissing(err) != nil {
		return err
	}
	// An earlier import's content outlives its VolumeSnapshot and cannot be bound again, so each has a new name.
	ref := corev1.ObjectReference{Namespace: i.Namespace, Name: i.Name}
	content := StaticContent("hawser-import-", i.Driver, i.Of.ID, ref)
	content.Annotations = i.Annotations
	// A store that keeps no format leaves the mode open. The driver then checks a claim against the data.
	if i.Of.Block {
		content.Spec.SourceVolumeMode = new(corev1.PersistentVolumeBlock)
	} else if i.Of.Files || i.Of.Filesystem != "" {
		content.Spec.SourceVolumeMode = new(corev1.PersistentVolumeFilesystem)
	}
	content, err := client.Snapshots.VolumeSnapshotContents().Create(ctx, content, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: *i.DeepCopy()}
	metav1.SetMetaDataLabel(&snapshot.ObjectMeta, ImportedLabel, "true")
	snapshot.Spec.Source.VolumeSnapshotContentName = &content.Name
	for _, original := range contents {
		if err == nil && original.Dynamic() && original.ID() == i.Of.ID && TargetOf(i.Of.ID) != "" {
			err = NoteImport(ctx, client, original.Name, content.Name)
		}
	}
	if err == nil {
		_, err = client.Snapshots.VolumeSnapshots(i.Namespace).Create(ctx, snapshot, metav1.CreateOptions{})
	}
	if err != nil {
		return errors.Join(err, Dispose(ctx, client, Content{*content}, Retain))
	}
	return nil
}

// StaticContent returns a content that refers to an existing snapshot, and whose deletion keeps that snapshot.
func StaticContent(prefix, driver, id string, ref corev1.ObjectReference) *snapshotv1.VolumeSnapshotContent {
	return &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{GenerateName: prefix, Labels: map[string]string{ImportedLabel: "true"}},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: driver, DeletionPolicy: Retain, VolumeSnapshotRef: ref,
			Source: snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: &id},
		},
	}
}

func (i Import) checkSame(ctx context.Context, client kube.Client, old Snapshot) error {
	if name := old.Spec.Source.VolumeSnapshotContentName; old.DeletionTimestamp == nil && name != nil {
		content, err := GetContent(ctx, client, *name)
		if kube.IgnoreMissing(err) != nil || content.ID() == i.Of.ID && content.DeletionTimestamp == nil {
			return err
		}
	}
	return fmt.Errorf("the VolumeSnapshot %s/%s is in the way; delete it, and try again", old.Namespace, old.Name)
}
