package status

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// hadOurVolume is for a claim whose PersistentVolume has gone. A claim that a move made again names no provisioner.
func (s *collector) hadOurVolume(claim *corev1.PersistentVolumeClaim) bool {
	return madeByHawser(claim) || slices.ContainsFunc(s.classes, func(class storagev1.StorageClass) bool {
		return class.Name == ptr.Deref(claim.Spec.StorageClassName, "") && wellknown.IsDriver(class.Provisioner)
	})
}

// checkDeletedVolumes reports each live claim whose PersistentVolume is Terminating. Kubernetes shows both as Bound.
func (s *collector) checkDeletedVolumes() {
	for _, c := range s.bound {
		if c.volume.DeletionTimestamp == nil || c.DeletionTimestamp != nil {
			continue
		}
		cure := "when its pods can stop, scale their workload to 0, save the claim's manifest, and: kubectl delete pvc " +
			c.args() + "; " + howToReplaceVolume(c.volume)
		fate := "goes with the claim"
		if !rebind.Retained(c.volume) {
			cure, fate = "keep the data now: "+fmt.Sprintf(retainPatch, c.volume.Name, "")+"; "+cure, fate+", AND ITS DATA TOO"
		}
		s.add(c.about(), "VolumeDeleted", cure, "its PersistentVolume %s was deleted %s ago, and %s; "+
			"until then it cannot be moved, restored or attached to another node",
			c.volume.Name, age(c.volume.DeletionTimestamp.Time), fate)
	}
}

// retainPatch takes a PersistentVolume's name, and any further fields of its spec.
const retainPatch = `kubectl patch pv %s -p '{"spec":{"persistentVolumeReclaimPolicy":"Retain"%s}}'`

// howToReplaceVolume ends the cure for a retained PersistentVolume that is Terminating.
func howToReplaceVolume(pv *corev1.PersistentVolume) string {
	again := "its manifest"
	if id := cutover.ProvisionedID(pv); id != "" {
		again = "what kubectl hawser orphans --adopt " + id + " prints"
	}
	return "once the PersistentVolume has gone, apply " + again + ", make the claim again on that volume, and scale back"
}
