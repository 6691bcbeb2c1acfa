package orphans

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// leftByMove recognises the PersistentVolume that a move or a restore keeps as the way back.
func leftByMove(pv *corev1.PersistentVolume) bool {
	_, left := cutover.LeftOf(pv)
	return left
}

// addReleased ties the volumes that moves have left to their orphans, and adds the volumes that have no orphan.
func (r *references) addReleased(orphans []Orphan, only string) []Orphan {
	for _, pv := range r.released {
		id := cmp.Or(cutover.ProvisionedID(pv), cutover.ForeignPrefix+pv.Name)
		i := slices.IndexFunc(orphans, func(o Orphan) bool {
			return o.released == nil && handleOf(o.ID) == handleOf(id)
		})
		if i < 0 && only != "" && only != id {
			continue
		} else if i < 0 {
			i = len(orphans)
			orphans = append(orphans, Orphan{Item: adminapi.Item{
				ID: id, Size: pv.Spec.Capacity.Storage().Value(), Created: pv.CreationTimestamp.Time,
			}})
			if cutover.ProvisionedID(pv) != "" {
				orphans[i].Kept = "no store of Hawser's lists it as unused"
			}
		}
		o := &orphans[i]
		o.Released, o.released, o.Claim = pv.Name, pv, claimOf(pv)
		if why := r.now.whyLast(pv); why != "" {
			o.Kept = cmp.Or(o.Kept, why+"; if you are sure, first delete the PersistentVolume "+pv.Name)
		}
	}
	return orphans
}

// deleteForeign hands an old volume that Hawser did not make to the provisioner that did, if there is one.
// It fails if the volume has changed since the search, as when a move has gone back to it.
func (f Finder) deleteForeign(ctx context.Context, pv *corev1.PersistentVolume) error {
	if pv.Annotations[wellknown.ProvisionedBy] == "" {
		return f.API.Volumes().Delete(ctx, pv.Name, kube.IfUnchanged(pv))
	}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	_, err := f.API.Volumes().Update(ctx, pv, metav1.UpdateOptions{})
	return err
}

// wayBack says how to bind a Released volume to its claim again, with the volumes that were left at the same instant.
func (o Orphan) wayBack() string {
	left, _ := cutover.LeftOf(o.released)
	return fmt.Sprintf("A %s left %s as the Released volume %s. To go back: %s", left.By, o.ID, o.Released, left.WayBack)
}
