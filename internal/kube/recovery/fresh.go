package recovery

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// NewClaim is a claim that has no volume to swap, and so is made with its copy as its dataSource.
type NewClaim struct {
	*corev1.PersistentVolumeClaim
	// Import is nil if the dataSource is a plain snapshot's own VolumeSnapshot.
	Import *snapshots.Import
	// Made means that an earlier run has made the claim, which waits for a pod.
	Made    bool
	catalog *Catalog
}

// PlanClaim plans a claim in the namespace to, like the pick's claim in the namespace from. It changes nothing.
func (c *Catalog) PlanClaim(
	ctx context.Context, from, to string, pick Pick, class string, room *fit.Cluster,
) (*NewClaim, error) {
	model, err := c.modelOf(ctx, from, pick)
	if err != nil {
		return nil, err
	} else if class == "" {
		class = ptr.Deref(model.Spec.StorageClassName, "")
	}
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: to, Name: pick.Claim, Labels: model.Labels},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &class, AccessModes: model.Spec.AccessModes, VolumeMode: model.Spec.VolumeMode,
			Resources: model.Spec.Resources,
		},
	}
	if from == to {
		claim.Annotations = map[string]string{wellknown.RestoredAt: Stamp(c.Now)}
	}
	if class == ptr.Deref(model.Spec.StorageClassName, "") {
		claim.Spec.VolumeAttributesClassName = model.Spec.VolumeAttributesClassName
	}
	if size := pick.size(); size.Cmp(*claim.Spec.Resources.Requests.Storage()) > 0 {
		claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: size}
	}
	planned := &NewClaim{PersistentVolumeClaim: claim, catalog: c}
	if claim.Spec.DataSource, planned.Import, err = c.source(ctx, pick, claim, class); err != nil {
		return nil, err
	}
	existing, err := kube.Find(ctx, c.api.Claims(to), claim.Name)
	if err != nil {
		return nil, err
	} else if existing != nil {
		if planned.Made = equality.Semantic.DeepEqual(existing.Spec.DataSource, claim.Spec.DataSource); !planned.Made {
			return nil, fmt.Errorf("the claim %s has no volume, and is in the way; stop its pods, and delete it: "+
				"kubectl -n %s delete pvc %[1]s", claim.Name, to)
		}
	} else if err := c.checkNew(ctx, claim, room); err != nil {
		return nil, fmt.Errorf("the claim %s/%s cannot be made: %w", to, claim.Name, err)
	}
	return planned, nil
}

func (c *Catalog) checkNew(ctx context.Context, claim *corev1.PersistentVolumeClaim, room *fit.Cluster) error {
	if _, err := c.api.Claims(claim.Namespace).Create(ctx, claim, kube.DryRun); err != nil {
		return err
	}
	class, err := kube.Get(ctx, c.api.Classes(), *claim.Spec.StorageClassName)
	if err != nil {
		return err
	}
	return room.TakeRoom([]fit.Volume{{Class: class, Size: claim.Spec.Resources.Requests.Storage().Value()}}, "")
}

// modelOf returns the claim, or else its StatefulSet's template, or else what the copy tells of the claim.
func (c *Catalog) modelOf(ctx context.Context, namespace string, pick Pick) (*corev1.PersistentVolumeClaim, error) {
	model, err := kube.Find(ctx, c.api.Claims(namespace), pick.Claim)
	if model != nil || err != nil {
		return model, err
	}
	replica, err := workload.ReplicaOf(ctx, c.api, namespace, pick.Claim)
	if replica != nil {
		model = replica.Template.DeepCopy()
		for key, value := range ptr.Deref(replica.Set.Spec.Selector, metav1.LabelSelector{}).MatchLabels {
			metav1.SetMetaDataLabel(&model.ObjectMeta, key, value) // as the StatefulSet would
		}
		return model, nil
	}
	model = &corev1.PersistentVolumeClaim{}
	model.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	if pick.Copy.Block {
		model.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	return model, err
}

// Make makes the claim and its import.
func (n *NewClaim) Make(ctx context.Context) (err error) {
	api := n.catalog.api
	if n.Import != nil {
		err = n.Import.Make(ctx, api, n.catalog.contents)
	}
	if err == nil && !n.Made {
		_, err = api.Claims(n.Namespace).Create(ctx, n.PersistentVolumeClaim, metav1.CreateOptions{})
	}
	return err
}
