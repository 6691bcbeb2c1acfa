package recovery

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// restoringKey is on an import that exists only to fill a new volume for the claim which it names.
const restoringKey = "csi.hawser.io/restoring"

// Job swaps claims' volumes for restored ones.
type Job struct {
	*cutover.Unit
	catalog *Catalog
	imports []snapshots.Import
}

// Plan has the engine plan a request whose targets are the picks. The claims are in the request's namespace, which
// need not be the picks' own. class is empty to keep each volume's class. Plan changes nothing.
//
// The engine's Cleanup must be that of this package.
func (c *Catalog) Plan(
	ctx context.Context, engine *cutover.Engine, request cutover.Request, picks []Pick, class string,
) (_ *Job, err error) {
	job := &Job{catalog: c}
	for _, pick := range picks {
		claim, err := kube.Get(ctx, c.api.Claims(request.Namespace), pick.Claim)
		if err != nil {
			return nil, err
		}
		target, old := cutover.Target{Claim: pick.Claim, Class: class, Empty: pick.Point == nil}, c.volumeOf(claim)
		switch {
		case old == nil || pick.Point == nil: // the engine refuses a claim that has no volume
		case pick.Point.Kind == Standby:
			target = standbyTarget(pick, claim, old)
		default:
			source, imported, err := c.source(ctx, pick, claim, cmp.Or(class, old.Spec.StorageClassName))
			if err != nil {
				return nil, err
			} else if imported != nil {
				imported.Annotations = map[string]string{restoringKey: pick.Claim}
				job.imports = append(job.imports, *imported)
			}
			target.Source, target.Node = source, pick.Point.Node
			if pick.Copy.SizeBytes > old.Spec.Capacity.Storage().Value() {
				target.Size = pick.size()
			}
		}
		request.Targets = append(request.Targets, target)
	}
	job.Unit, err = engine.Plan(ctx, request)
	if err != nil && copyStandbys(request.Targets) {
		job.Unit, err = engine.Plan(ctx, request)
	}
	return job, err
}

func (p Pick) size() resource.Quantity {
	return *resource.NewQuantity(p.Copy.SizeBytes, resource.BinarySI)
}

// source returns the dataSource that fills a volume of a class for a claim, and the import that it needs, if any.
func (c *Catalog) source(
	ctx context.Context, pick Pick, claim *corev1.PersistentVolumeClaim, className string,
) (*corev1.TypedLocalObjectReference, *snapshots.Import, error) {
	class, err := kube.Find(ctx, c.api.Classes(), cmp.Or(className, "-"))
	if class == nil {
		return nil, nil, cmp.Or(err, fmt.Errorf("there is no class %.64q for %s; give restore a --to-class "+
			"from kubectl get storageclass", className, pick.Claim))
	} else if err := checkFit(pick, class, claim.Spec.VolumeMode); err != nil {
		return nil, nil, err
	}
	source := &corev1.TypedLocalObjectReference{
		APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: pick.Copy.SnapshotName,
	}
	// Kubernetes keeps a plain snapshot only while a claim waits for its own VolumeSnapshot, and not for an import.
	if pick.Point.Kind == Snapshot && pick.Copy.SnapshotNamespace == claim.Namespace {
		return source, nil, nil
	}
	imported := &snapshots.Import{Driver: class.Provisioner, Of: pick.Copy}
	sum := sha256.Sum256([]byte(class.Provisioner + pick.Copy.ID))
	source.Name = snapshots.Name(pick.Claim,
		fmt.Sprintf("-restore-%s-%x", pick.Point.Time.UTC().Format("20060102-150405"), sum[:4]))
	imported.Namespace, imported.Name = claim.Namespace, source.Name
	return source, imported, nil
}

// Run does the job. The imports come before the journal, which then needs no id of a backup. A tenant can write the
// journal, and could otherwise have an administrator's next run import another tenant's backup. The operator cannot
// read the journal, and tells by the imports that it must not promote the claims.
func (j *Job) Run(ctx context.Context) error {
	promoted, err := PromotedOf(ctx, j.Unit)
	if err := cmp.Or(err, j.CheckAlone(ctx)); err != nil {
		return err
	} else if err := promoted.Import(ctx, j.Unit); err != nil {
		return err
	}
	for _, imported := range j.imports {
		if err := imported.Make(ctx, j.catalog.api, j.catalog.contents); err != nil {
			return fmt.Errorf("no claim was changed, since %s could not be imported: %w", imported.Of.ID, err)
		}
	}
	return j.Unit.Run(ctx)
}

// Cleanup returns an engine's Cleanup, which removes the unit's imports and notes what its new volumes lack.
// Every command that swaps volumes needs it, or that note would be lost with the old volume.
func Cleanup(api kube.Client) func(context.Context, *cutover.Unit) error {
	return func(ctx context.Context, unit *cutover.Unit) error {
		for _, m := range unit.Members {
			if !unit.Copied {
				break
			} else if err := noteHistory(ctx, unit, m); err != nil {
				return err
			}
		}
		if !slices.ContainsFunc(unit.Members, func(m *cutover.Member) bool { return m.Source != nil }) {
			return nil // a move needs no snapshot CRDs
		}
		return RemoveImports(ctx, api, unit.Namespace, unit.Claims())
	}
}

// importsFor returns what unfinished Jobs have imported for these claims.
func importsFor(ctx context.Context, api kube.Client, namespace string, claims []string) ([]snapshots.Content, error) {
	contents, err := snapshots.ListImports(ctx, api)
	return slices.DeleteFunc(contents, func(content snapshots.Content) bool {
		return content.Dynamic() || content.Spec.VolumeSnapshotRef.Namespace != namespace ||
			!slices.Contains(claims, content.Annotations[restoringKey])
	}), err
}

// ImportFor names a VolumeSnapshot that an unfinished restore of any of these claims has imported, if there is one.
func ImportFor(ctx context.Context, api kube.Client, namespace string, claims []string) (string, error) {
	contents, err := importsFor(ctx, api, namespace, claims)
	if len(contents) == 0 {
		return "", err
	}
	return contents[0].Spec.VolumeSnapshotRef.Name, err
}

// RemoveImports deletes what any Job has imported for these claims, so that schedules can prune those backups again.
func RemoveImports(ctx context.Context, api kube.Client, namespace string, claims []string) error {
	contents, err := importsFor(ctx, api, namespace, claims)
	for _, content := range contents {
		if err := snapshots.Dispose(ctx, api, content, snapshots.Retain); err != nil {
			return err
		}
	}
	return err
}
