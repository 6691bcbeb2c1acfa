package status

import (
	"cmp"
	"context"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// objects are what Kubernetes knows. Each kind is listed once, however large the cluster is.
type objects struct {
	classes     []storagev1.StorageClass
	volumes     []corev1.PersistentVolume
	claims      []corev1.PersistentVolumeClaim
	nodes       []*corev1.Node
	attachments []storagev1.VolumeAttachment
	// A cluster without the snapshot CRDs has neither of these. unfinished has the snapshots with no ready content.
	unfinished []snapshots.Snapshot
	contents   []snapshots.Content

	homes kube.NodeIndex
	// bound has the claims of Hawser's volumes, and volumeOf the volume of every bound claim, by nameOfClaim.
	bound    []boundClaim
	volumeOf map[string]*corev1.PersistentVolume
	// warnings has the latest about each claim, if any claim waits for something.
	warnings map[types.UID]*corev1.Event
}

type boundClaim struct {
	*corev1.PersistentVolumeClaim
	volume *corev1.PersistentVolume
}

// cached lets the API server answer from memory, which takes it a fraction of the time. The answer may be a moment old,
// which is why no command that changes anything reads so.
var cached = metav1.ListOptions{ResourceVersion: "0"}

// read lists the objects, and meanwhile asks the servers and the operator.
func (s *collector) read(ctx context.Context, ask release.Asker) error {
	api := s.api
	group, listing := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		if s.classes, err = kube.All[storagev1.StorageClass](listing, api.Classes()); err == nil {
			s.askControllers(listing, ask)
		}
		return err
	})
	group.Go(func() error { s.scrapeOperators(listing); return nil })
	group.Go(func() (err error) {
		s.volumes, err = kube.List[corev1.PersistentVolume](listing, api.Volumes(), cached)
		return err
	})
	group.Go(func() (err error) {
		s.claims, err = kube.List[corev1.PersistentVolumeClaim](listing, api.Claims(""), cached)
		return err
	})
	group.Go(func() error {
		nodes, err := kube.List[corev1.Node](listing, api.CoreV1().Nodes(), cached)
		s.nodes = kube.Pointers(nodes)
		return err
	})
	group.Go(func() (err error) {
		s.attachments, err = kube.List[storagev1.VolumeAttachment](listing, api.StorageV1().VolumeAttachments(), cached)
		return err
	})
	var made []metav1.PartialObjectMetadata
	group.Go(func() (err error) {
		resource := snapshotv1.SchemeGroupVersion.WithResource("volumesnapshots")
		made, err = kube.List[metav1.PartialObjectMetadata](listing, api.Metadata.Resource(resource), cached)
		return kube.IgnoreMissing(err)
	})
	group.Go(func() (err error) {
		s.contents, err = snapshots.SelectContents(listing, api, cached)
		return kube.IgnoreMissing(err)
	})
	if err := group.Wait(); err != nil {
		return err
	}
	s.join()
	return cmp.Or(s.readUnfinished(ctx, made), s.readWarnings(ctx))
}

// readUnfinished reads in full only the VolumeSnapshots that may be failing.
func (s *collector) readUnfinished(ctx context.Context, made []metav1.PartialObjectMetadata) (err error) {
	ready, names := map[types.UID]bool{}, map[types.NamespacedName]bool{}
	for _, content := range s.contents {
		if content.Ready() {
			ready[content.Spec.VolumeSnapshotRef.UID] = true
		}
	}
	for _, snapshot := range made {
		if !ready[snapshot.UID] {
			names[types.NamespacedName{Namespace: snapshot.Namespace, Name: snapshot.Name}] = true
		}
	}
	s.unfinished, err = snapshots.FindSnapshots(ctx, s.api, names)
	slices.SortFunc(s.unfinished, func(a, b snapshots.Snapshot) int { return cmp.Compare(a.Name, b.Name) })
	return err
}

func (o *objects) join() {
	o.homes, o.volumeOf = kube.IndexNodes(o.nodes), map[string]*corev1.PersistentVolume{}
	byName := map[string]*corev1.PersistentVolume{}
	for i, pv := range o.volumes {
		byName[pv.Name] = &o.volumes[i]
	}
	for i, claim := range o.claims {
		// A tenant can name any volume in a claim, so the volume must name the claim too.
		pv := byName[claim.Spec.VolumeName]
		if pv == nil || pv.Spec.ClaimRef == nil || nameOfRef(pv) != nameOfClaim(claim.Namespace, claim.Name) {
			continue
		}
		if uid := pv.Spec.ClaimRef.UID; uid != "" && uid != claim.UID { // an earlier claim of the name had it
			continue
		}
		o.volumeOf[nameOfRef(pv)] = pv
		if isOurs(pv) {
			o.bound = append(o.bound, boundClaim{&o.claims[i], pv})
		}
	}
}

func isOurs(pv *corev1.PersistentVolume) bool {
	return pv != nil && pv.Spec.CSI != nil && wellknown.IsDriver(pv.Spec.CSI.Driver)
}

func (s *collector) readWarnings(ctx context.Context) error {
	s.warnings = map[types.UID]*corev1.Event{}
	if !slices.ContainsFunc(s.claims, isPending) && !slices.ContainsFunc(s.bound, boundClaim.growing) {
		return nil
	}
	when := func(e *corev1.Event) int64 { return max(e.CreationTimestamp.Unix(), e.LastTimestamp.Unix()) }
	selected := metav1.ListOptions{FieldSelector: "type=Warning,involvedObject.kind=PersistentVolumeClaim"}
	return kube.Each(ctx, s.api.CoreV1().Events(""), selected, func(e *corev1.Event) error {
		if last := s.warnings[e.InvolvedObject.UID]; last == nil || when(e) >= when(last) {
			s.warnings[e.InvolvedObject.UID] = e
		}
		return nil
	})
}
