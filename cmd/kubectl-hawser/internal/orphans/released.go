package orphans

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// volumePrefix starts the id of a Released volume that Hawser did not make.
const volumePrefix = "pv/"

// leftByMove recognises the PersistentVolume that a move keeps as the way back.
func leftByMove(pv *corev1.PersistentVolume) bool {
	return rebind.MoveNote.IsOn(pv) && pv.Status.Phase == corev1.VolumeReleased &&
		rebind.Retained(pv) && pv.Spec.ClaimRef != nil
}

// provisionedID returns the id of a volume that Hawser made for this PersistentVolume, or "".
func provisionedID(pv *corev1.PersistentVolume) string {
	if csi := pv.Spec.CSI; csi != nil && wellknown.IsDriver(csi.Driver) && handleOf(csi.VolumeHandle) != "" &&
		pv.Annotations[wellknown.ProvisionedBy] != "" {
		return csi.VolumeHandle
	}
	return ""
}

// addReleased ties the volumes that moves have left to their orphans, and adds the volumes that have no orphan.
func (r *references) addReleased(orphans []Orphan, only string) []Orphan {
	for _, pv := range r.released {
		id := cmp.Or(provisionedID(pv), volumePrefix+pv.Name)
		i := slices.IndexFunc(orphans, func(o Orphan) bool {
			return o.released == nil && handleOf(o.ID) == handleOf(id)
		})
		if i < 0 && only != "" && only != id {
			continue
		} else if i < 0 {
			i = len(orphans)
			orphans = append(orphans, Orphan{Item: adminapi.Item{
				ID: id, Size: pv.Spec.Capacity.Storage().Value(), Created: pv.CreationTimestamp.Time,
				Kept: "no store of Hawser's lists it as unused",
			}})
		}
		o := &orphans[i]
		o.Released, o.released, o.Claim = pv.Name, pv, claimOf(pv)
		if why := r.now.whyLast(pv); why != "" {
			o.Kept = cmp.Or(o.Kept, why+"; if you are sure, first delete the PersistentVolume "+pv.Name)
		}
	}
	return orphans
}

// wayBack says how to bind a Released volume to its claim again.
func (o Orphan) wayBack() string {
	namespace, claim, _ := strings.Cut(o.Claim, "/")
	return fmt.Sprintf("A move left %s as the Released volume %s. To go back: "+
		"kubectl hawser move -n %s %s --back-to %[2]s --apply", o.ID, o.Released, namespace, claim)
}
