package convert

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// sharing says how far several nodes can use a volume at once.
type sharing int

const (
	oneNode sharing = iota
	// device means many readers, and many writers only of a raw block volume.
	device
	manyWriters
)

const (
	rwo  = corev1.ReadWriteOnce
	rox  = corev1.ReadOnlyMany
	rwx  = corev1.ReadWriteMany
	rwop = corev1.ReadWriteOncePod
)

// fitAccessModes changes the access modes only where CSI would refuse or misread them.
// In-tree they served mainly to match claims, so volumes often list more than they can do.
func (v *volume) fitAccessModes(src source) {
	listed := v.pv.Spec.AccessModes
	modes, reason := listed, ""
	switch has := func(mode corev1.PersistentVolumeAccessMode) bool { return slices.Contains(listed, mode) }; {
	case src.sharing == oneNode && (has(rox) || has(rwx)):
		modes, reason = []corev1.PersistentVolumeAccessMode{rwo}, "the volume is on one node at a time"
	case src.sharing == device && has(rwx) && !isRaw(v.pv):
		modes, reason = v.soleMode(src), "several nodes writing one filesystem would ruin it"
	case has(rox) && has(rwo) && !has(rwx):
		modes, reason = v.soleMode(src), "Kubernetes attaches no CSI volume that has both"
	case has(rwx) && listed[0] == rox:
		isReaders := func(mode corev1.PersistentVolumeAccessMode) bool { return mode == rox }
		modes = append(slices.DeleteFunc(slices.Clone(listed), isReaders), rox)
		reason = "kubelet mounts a CSI volume by its first mode"
	case has(rox) && len(listed) == 1 && !src.readOnly:
		v.notef("it is ReadOnlyMany, and Hawser lets no pod write to such a volume")
	}
	if reason != "" {
		v.pv.Spec.AccessModes = modes
		v.notef("access modes %v become %v, since %s", listed, modes, reason)
	}
	if v.plugin == "nfs" && slices.Equal(modes, []corev1.PersistentVolumeAccessMode{rwo}) {
		v.notef("it is ReadWriteOnce, and Kubernetes lets only one node at a time use such a CSI volume")
	}
}

// soleMode picks between one writer and many readers, by how the volume is used.
func (v *volume) soleMode(src source) []corev1.PersistentVolumeAccessMode {
	readers := []corev1.PersistentVolumeAccessMode{rox}
	claim := v.plan.claims[v.claimName()]
	if src.readOnly || claim != nil && slices.Equal(claim.Spec.AccessModes, readers) {
		return readers
	}
	return []corev1.PersistentVolumeAccessMode{rwo}
}
