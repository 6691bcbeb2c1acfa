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
	chosen, skipped, err := filter.chooseToImport(all)
	if err != nil {
		return errors.Join(unread, err)
	}
	c.printSkipped(skipped)
	refused := checkNoneLeftOut(skipped, chosen)
	for _, b := range filter.superseded(all, chosen) {
		fmt.Fprintf(c.Out, "If a claim was made again empty, its earlier volume has backups too. For %s/%s, import %s, "+
			"of %s.\n", b.Origin(), b.Claim, b.ID, b.Created.UTC().Format(time.RFC3339))
	}
	if len(chosen) == 0 {
		return cmp.Or(errors.Join(refused, unread),
			errors.New("no backup matches; kubectl hawser backup list shows what there is"))
	}
	var failures []error
	table := tabwriter.NewWriter(c.Out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAMESPACE\tVOLUMESNAPSHOT\tCLAIM\tCREATED\tSIZE\tFORM\tSET\tSTATE")
	for _, b := range chosen {
		ref := corev1.ObjectReference{Namespace: cmp.Or(namespace, b.Origin()), Name: importName(b, into.driver)}
		if err := into.add(ctx, b, ref); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", b.ID, err))
			continue
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", ref.Namespace, ref.Name, cmp.Or(b.Claim, "-"),
			b.Created.UTC().Format(time.RFC3339), sizeOf(b), formOf(b), setOf(b), stateOf(b))
	}
	if len(failures) > 0 {
		err = fmt.Errorf("%d of %d were not imported; the first is %w", len(failures), len(chosen), failures[0])
	}
	return errors.Join(table.Flush(), err, refused, unread)
}

// checkNoneLeftOut fails if nothing was chosen for a claim that has an undamaged backup.
func checkNoneLeftOut(skipped []backup.Skipped, chosen List) error {
	var without []string
	served := chosen.bySource()
	for _, b := range skipped {
		if b.Damage == "" && served[b.Source()] == nil {
			without = append(without, claimOf(b.Backup))
		}
	}
	if len(without) == 0 {
		return nil
	}
	slices.Sort(without)
	return fmt.Errorf("nothing was imported for %s, for want of a whole set of one instant; if the others went "+
		"on without a claim, --claim with its name imports their last common set; --mixed imports backups of "+
		"different instants, from which an application may not start", strings.Join(slices.Compact(without), ", "))
}

// importName differs from the name of the VolumeSnapshot that made the backup, whose deletion may delete it.
func importName(b backup.Backup, driver string) string {
	name, sum := cmp.Or(b.PlainName(), b.Claim, "backup"), sha256.Sum256([]byte(driver+b.ID))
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
	named := metav1.ObjectMeta{Namespace: ref.Namespace, Name: ref.Name}
	return snapshots.Import{ObjectMeta: named, Driver: i.driver, Of: b}.Make(ctx, i.API, i.contents)
}
