package orphans

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
)

// Left is a volume that a move or a restore has kept as the way back.
type Left struct {
	Volume  string       `json:"persistentVolume"`
	Claim   string       `json:"claim"`
	Size    int64        `json:"sizeBytes"`
	Since   time.Time    `json:"since"`
	By      cutover.Kind `json:"by"`
	WayBack string       `json:"wayBack"`
	// Copied is false if the volume has data that the claim's new volume never got.
	Copied bool `json:"copied"`
	// Kept says why the volume may be the last copy. Only if it is empty does Delete say how to delete the volume.
	Kept   string `json:"kept,omitempty"`
	Delete string `json:"delete,omitempty"`
}

// FindLeft returns the volumes that have been left, the oldest first.
func FindLeft(volumes []corev1.PersistentVolume, claims []corev1.PersistentVolumeClaim, homes kube.NodeIndex) []Left {
	now := newBindings(homes)
	for i := range claims {
		now.noteClaim(&claims[i])
	}
	for i := range volumes {
		now.volumes[volumes[i].Name] = &volumes[i]
	}
	all := []Left{}
	for _, pv := range now.volumes {
		mark, marked := cutover.LeftOf(pv)
		if !marked {
			continue
		}
		left := Left{
			Volume: pv.Name, Claim: claimOf(pv), Size: pv.Spec.Capacity.Storage().Value(),
			Since: mark.At, By: mark.By, WayBack: mark.WayBack, Copied: mark.Copied, Kept: now.whyLast(pv),
		}
		if home := homes.HomeOf(pv); left.Kept == "" && home.Lost() {
			left.Kept = "its node " + home.Name + " is lost; if that comes back, kubectl hawser orphans lists it"
		} else if left.Kept == "" {
			left.Delete = cutover.HowToDelete(pv)
		}
		all = append(all, left)
	}
	slices.SortFunc(all, func(a, b Left) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Volume, b.Volume)) })
	return all
}

func claimOf(pv *corev1.PersistentVolume) string {
	return pv.Spec.ClaimRef.Namespace + "/" + pv.Spec.ClaimRef.Name
}

// bindings say where each claim's data is now.
type bindings struct {
	// claims are bound, and are neither being moved nor deleted.
	claims  map[string]*corev1.PersistentVolumeClaim
	volumes map[string]*corev1.PersistentVolume
	homes   kube.NodeIndex
}

func newBindings(homes kube.NodeIndex) bindings {
	return bindings{map[string]*corev1.PersistentVolumeClaim{}, map[string]*corev1.PersistentVolume{}, homes}
}

func (b bindings) noteClaim(claim *corev1.PersistentVolumeClaim) {
	if claim.Status.Phase == corev1.ClaimBound && claim.DeletionTimestamp == nil &&
		!slices.Contains(claim.Finalizers, mover.Finalizer) {
		b.claims[claim.Namespace+"/"+claim.Name] = claim
	}
}

// whyLast says why a volume that was left may have the last copy of its claim's data, or returns "".
func (b bindings) whyLast(left *corev1.PersistentVolume) string {
	claim := b.claims[claimOf(left)]
	if claim == nil || claim.Spec.VolumeName == left.Name || b.volumes[claim.Spec.VolumeName] == nil {
		return "its claim is being moved or is gone, so this may be the last copy"
	}
	// The volume that took its place was made before it was released, and any later one has the claim's history.
	current, former := b.volumes[claim.Spec.VolumeName], strings.Split(claim.Annotations[mover.FormerUIDs], ",")
	mark, _ := cutover.LeftOf(left)
	// Times have only seconds, but a volume that is named after the claim itself was never a draft's.
	if current.Name == "pvc-"+string(claim.UID) ||
		current.CreationTimestamp.After(mark.At) && !slices.Contains(former, string(left.Spec.ClaimRef.UID)) {
		return "its claim has been made anew since, so this may be the last copy"
	} else if current.DeletionTimestamp != nil {
		return "its claim's PersistentVolume is being deleted, so this may be the last copy"
	} else if home := b.homes.HomeOf(current); home.Lost() {
		return "its claim's volume is on the lost node " + home.Name + ", so this may be the last copy"
	}
	return ""
}
