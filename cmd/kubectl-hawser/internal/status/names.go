package status

import (
	"cmp"
	"regexp"

	corev1 "k8s.io/api/core/v1"
)

// names says which claim a volume belongs to, since users know their claims and not the ids.
type names struct {
	// byID is by a volume's id, and byVolume by the name that its PersistentVolume has or will have.
	byID, byVolume map[string]string
}

func newNames(volumes []corev1.PersistentVolume, claims []corev1.PersistentVolumeClaim) names {
	n := names{map[string]string{}, map[string]string{}}
	for _, claim := range claims {
		n.byVolume["pvc-"+string(claim.UID)] = nameOfClaim(claim.Namespace, claim.Name)
	}
	for _, pv := range volumes {
		n.byVolume[pv.Name] = nameOfVolume(&pv)
		if csi := pv.Spec.CSI; csi != nil {
			n.byID[csi.VolumeHandle] = cmp.Or(n.byID[csi.VolumeHandle], nameOfVolume(&pv))
		}
	}
	return n
}

var (
	quoted = regexp.MustCompile(`"([^"]*)"`)
	// provisioned matches the name that the provisioner makes of a claim's UID.
	provisioned = regexp.MustCompile(`pvc-[0-9a-f]+(-[0-9a-f]+){0,4}`)
)

// nameOf names the claim that a text is about. The text has a volume's id, or the name of a volume being made.
func (n names) nameOf(text string) string {
	name := n.byID[text]
	for _, id := range quoted.FindAllStringSubmatch(text, -1) {
		name = cmp.Or(name, n.byID[id[1]])
	}
	return cmp.Or(name, n.byVolume[provisioned.FindString(text)], text, "a volume")
}

func nameOfClaim(namespace, name string) string { return "claim " + namespace + "/" + name }

func nameOfRef(pv *corev1.PersistentVolume) string {
	return nameOfClaim(pv.Spec.ClaimRef.Namespace, pv.Spec.ClaimRef.Name)
}

func nameOfVolume(pv *corev1.PersistentVolume) string {
	// A volume that is reserved while a deleted claim's pod still has it is Available.
	phase := pv.Status.Phase
	if pv.Spec.ClaimRef != nil && (phase == corev1.VolumeBound || phase == corev1.VolumeAvailable) {
		return nameOfRef(pv)
	}
	return "volume " + pv.Name
}
