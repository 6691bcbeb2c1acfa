package backups

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

type importer struct {
	API    kube.Client
	driver string
	// contents were read before the targets, so a backup that was listed and is being deleted has one here.
	contents []snapshots.Content
}

// Import makes a VolumeSnapshot of each backup, from which claims of a StorageClass can be restored.
// The VolumeSnapshots go in namespace, or else in each backup's own namespace.
func (c Client) Import(ctx context.Context, filter Filter, className, namespace string) error {
	class, err := kube.Get(ctx, c.API.Classes(), className)
	if err != nil {
		return fmt.Errorf("--for-class: %w", err)
	} else if !wellknown.IsDriver(class.Provisioner) {
		return fmt.Errorf("the class %s is of %s; only Hawser's classes can restore backups",
			className, class.Provisioner)
	}
	into := importer{API: c.API, driver: class.Provisioner}
	if into.contents, err = snapshots.ListContents(ctx, c.API); err != nil {
		return err
	}
	all, unread := c.List(ctx, class.Provisioner, Filter{Target: filter.Target})
	chosen, err := filter.choose(all)
	if err != nil {
		return errors.Join(unread, err)
	}
	for _, b := range filter.passedOver(all, chosen) {
		fmt.Fprintf(c.Out, "Skipping %s of %s/%s, which is damaged: %s\n", b.ID, namespaceOf(b), b.Claim, b.Damage)
	}
	for _, b := range filter.superseded(all, chosen) {
		fmt.Fprintf(c.Out, "%s/%s had another volume before. If the claim was made again empty, import %s, of %s.\n",
			namespaceOf(b), b.Claim, b.ID, b.Created.UTC().Format(time.RFC3339))
	}
	if len(chosen) == 0 {
		return cmp.Or(unread, errors.New("no backup matches; kubectl hawser backup list shows what there is"))
	}
	var failures []error
	table := tabwriter.NewWriter(c.Out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAMESPACE\tVOLUMESNAPSHOT\tCLAIM\tCREATED\tSIZE\tFORM")
	for _, b := range chosen {
		ref := corev1.ObjectReference{Namespace: cmp.Or(namespace, namespaceOf(b)), Name: importName(b, into.driver)}
		if err := into.add(ctx, b, ref); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", b.ID, err))
			continue
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", ref.Namespace, ref.Name, cmp.Or(b.Claim, "-"),
			b.Created.UTC().Format(time.RFC3339), sizeOf(b), formOf(b))
	}
	if len(failures) > 0 {
		err = fmt.Errorf("%d of %d were not imported; the first is %w", len(failures), len(chosen), failures[0])
	}
	return errors.Join(table.Flush(), err, unread)
}

// passedOver returns the damaged backups that are newer than what Latest chose for their claims.
func (f Filter) passedOver(all, chosen List) List {
	if !f.Latest {
		return nil
	}
	f.Latest = false
	matching, _ := f.choose(all) // the same filter has already succeeded
	return slices.DeleteFunc(matching, func(b backup.Backup) bool {
		return slices.ContainsFunc(chosen, func(latest backup.Backup) bool {
			return sourceOf(latest) == sourceOf(b) && !latest.Created.Before(b.Created)
		})
	})
}

// superseded returns the last undamaged backup of each claim's earlier volume, unless a move replaced that volume.
// A GitOps controller recreates a lost claim empty, and the schedule then backs up the empty volume.
func (f Filter) superseded(all, chosen List) List {
	if !f.Latest {
		return nil
	}
	f.IDs = nil
	earlier, _ := f.choose(slices.DeleteFunc(all.namedFor(f.Claim), func(b backup.Backup) bool {
		return !slices.ContainsFunc(chosen, func(latest backup.Backup) bool {
			return latest.Volume != b.Volume && latest.Draft == "" && sourceOf(latest) == sourceOf(b)
		})
	}))
	return earlier
}

// importName differs from the name of the VolumeSnapshot that made the backup, whose deletion may delete it.
func importName(b backup.Backup, driver string) string {
	name, sum := cmp.Or(b.SnapshotName, b.Claim, "backup"), sha256.Sum256([]byte(driver+b.ID))
	return fmt.Sprintf("%s-import-%x", strings.TrimRight(name[:min(len(name), 200)], ".-"), sum[:4])
}

func (i importer) add(ctx context.Context, b backup.Backup, ref corev1.ObjectReference) error {
	if b.Damage != "" {
		return fmt.Errorf("the backup is damaged, and cannot be restored: %s", b.Damage)
	} else if ref.Namespace == "" {
		return errors.New("the backup does not say which namespace it came from; give --to-namespace")
	}
	if found, err := kube.Find(ctx, i.API.CoreV1().Namespaces(), ref.Namespace); found == nil {
		return cmp.Or(err, fmt.Errorf("there is no namespace %s; create it, or give --to-namespace", ref.Namespace))
	}
	if old, err := snapshots.GetSnapshot(ctx, i.API, ref.Namespace, ref.Name); err == nil {
		return i.checkSame(ctx, old, b)
	} else if kube.IgnoreMissing(err) != nil {
		return err
	}
	// An earlier import's content outlives its VolumeSnapshot and cannot be bound again, so each has a new name.
	content := staticContent("hawser-import-", i.driver, b.ID, ref)
	// A store that keeps no format leaves the mode open. The driver then checks a claim against the data.
	if b.Block {
		content.Spec.SourceVolumeMode = new(corev1.PersistentVolumeBlock)
	} else if b.Files || b.Filesystem != "" {
		content.Spec.SourceVolumeMode = new(corev1.PersistentVolumeFilesystem)
	}
	content, err := i.API.Snapshots.VolumeSnapshotContents().Create(ctx, content, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{
		Name: ref.Name, Labels: map[string]string{snapshots.ImportedLabel: "true"},
	}}
	snapshot.Spec.Source.VolumeSnapshotContentName = &content.Name
	for _, original := range i.contents {
		if err == nil && original.Dynamic() && original.ID() == b.ID {
			err = snapshots.NoteImport(ctx, i.API, original.Name, content.Name)
		}
	}
	if err == nil {
		_, err = i.API.Snapshots.VolumeSnapshots(ref.Namespace).Create(ctx, snapshot, metav1.CreateOptions{})
	}
	if err != nil {
		made := snapshots.Content{VolumeSnapshotContent: *content}
		return errors.Join(err, snapshots.Dispose(ctx, i.API, made, snapshots.Retain))
	}
	return nil
}

// staticContent returns a content that refers to an existing backup, and whose deletion keeps the backup.
func staticContent(prefix, driver, id string, ref corev1.ObjectReference) *snapshotv1.VolumeSnapshotContent {
	return &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{GenerateName: prefix, Labels: map[string]string{snapshots.ImportedLabel: "true"}},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: driver, DeletionPolicy: snapshots.Retain, VolumeSnapshotRef: ref,
			Source: snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: &id},
		},
	}
}

func (i importer) checkSame(ctx context.Context, old snapshots.Snapshot, b backup.Backup) error {
	if name := old.Spec.Source.VolumeSnapshotContentName; old.DeletionTimestamp == nil && name != nil {
		content, err := snapshots.GetContent(ctx, i.API, *name)
		if kube.IgnoreMissing(err) != nil || content.ID() == b.ID && content.DeletionTimestamp == nil {
			return err
		}
	}
	return fmt.Errorf("the VolumeSnapshot %s/%s is in the way; delete it, and import again", old.Namespace, old.Name)
}
