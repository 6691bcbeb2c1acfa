package cutover

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

const markKey, markVersion = "csi.hawser.io/left", 1

// ForeignPrefix starts the id that `orphans` gives to an old volume which Hawser did not make.
const ForeignPrefix = "pv/"

// mark is an annotation on each old volume. It names all the volumes that were left at the same instant.
type mark struct {
	Version int      `json:"version"`
	By      Kind     `json:"by"`
	Claims  []string `json:"claims"`
	Volumes []string `json:"volumes"`
	Evict   bool     `json:"evict,omitempty"`
	Back    bool     `json:"back,omitempty"`
}

func (k mark) put(pv *corev1.PersistentVolume) {
	text, _ := json.Marshal(k) // strings and numbers cannot fail
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, markKey, string(text))
}

// markOf takes a volume with no mark for one that a move left by itself. The volume must have a claimRef.
func markOf(pv *corev1.PersistentVolume) (k mark) {
	if statefile.Decode([]byte(pv.Annotations[markKey]), markVersion, &k) != nil || !slices.Contains(k.Volumes, pv.Name) {
		return mark{By: Move, Claims: []string{pv.Spec.ClaimRef.Name}, Volumes: []string{pv.Name}}
	}
	return k
}

func (k mark) wayBack(namespace string) string {
	command := fmt.Sprintf("kubectl hawser move -n %s %s --back-to %s",
		namespace, strings.Join(k.Claims, " "), strings.Join(k.Volumes, ","))
	if k.Evict {
		command += " --evict"
	}
	return command + " --apply"
}

// Left describes an old volume that a cutover has kept.
type Left struct {
	By Kind
	At time.Time
	// WayBack is the command that binds its claim to it again, with the claims that were swapped at the same time.
	WayBack string
	// Copied is true if the volume that took its place was given all of its data.
	Copied bool
}

// LeftOf recognises a Released volume that a cutover keeps as the way back.
func LeftOf(pv *corev1.PersistentVolume) (Left, bool) {
	if !rebind.MoveNote.IsOn(pv) || pv.Status.Phase != corev1.VolumeReleased || !rebind.Retained(pv) ||
		pv.Spec.ClaimRef == nil {
		return Left{}, false
	}
	k, at := markOf(pv), cmp.Or(pv.Status.LastPhaseTransitionTime, &pv.CreationTimestamp)
	copied := (k.By == Move || k.By == Drain) && !k.Back
	return Left{k.By, at.Time, k.wayBack(pv.Spec.ClaimRef.Namespace), copied}, true
}

// ProvisionedID returns the id of a volume that Hawser made for this PersistentVolume, or "".
func ProvisionedID(pv *corev1.PersistentVolume) string {
	csi := pv.Spec.CSI
	if csi == nil || !wellknown.IsDriver(csi.Driver) || pv.Annotations[wellknown.ProvisionedBy] == "" {
		return ""
	} else if _, _, inStore := csiid.Volume.Parse(csi.VolumeHandle); !inStore {
		return ""
	}
	return csi.VolumeHandle
}

// HowToDelete returns the command for a volume that was left. It may be run much later, or after going back, so it is
// one that looks again whether the volume is in use or the last copy.
func HowToDelete(pv *corev1.PersistentVolume) string {
	const command = "kubectl hawser orphans --delete "
	switch id := ProvisionedID(pv); {
	case id == "":
		return command + ForeignPrefix + pv.Name
	case pv.Spec.CSI.Driver == wellknown.LocalDriver:
		return command + id
	default:
		return command + id + " --unknown-owner"
	}
}

// EarlierVolume returns a volume that a cutover of this claim left, and refuses any other.
func (e *Engine) EarlierVolume(ctx context.Context, namespace, claim, volume string) (*corev1.PersistentVolume, error) {
	earlier, err := kube.Get(ctx, e.API.Volumes(), volume)
	if err != nil {
		return nil, err
	}
	switch ref := earlier.Spec.ClaimRef; {
	case ref == nil || ref.Namespace != namespace || ref.Name != claim || rebind.MoveNote.Policy(earlier) == "":
		return nil, fmt.Errorf("%s is not a volume that a move of the claim %s left", volume, claim)
	case earlier.DeletionTimestamp != nil || !rebind.Retained(earlier):
		return nil, fmt.Errorf("%s is being deleted", volume)
	}
	return earlier, rebind.Claim{Client: e.API, Namespace: namespace, Name: claim}.CheckOwns(ctx, earlier)
}

// checkAllReturn refuses to go back to some volumes of an instant without the others, while those are still kept.
func (u *Unit) checkAllReturn(ctx context.Context, earlier *corev1.PersistentVolume) error {
	k := markOf(earlier)
	for _, name := range k.Volumes {
		if slices.Contains(u.newVolumes(), name) {
			continue
		}
		other, err := kube.Find(ctx, u.API.Volumes(), name)
		if err != nil {
			return err
		} else if other == nil {
			continue
		}
		if _, kept := LeftOf(other); kept && slices.Contains(markOf(other).Volumes, earlier.Name) {
			return fmt.Errorf("%s was left together with %s, and a pod must not start on one without the other; use: %s",
				earlier.Name, name, k.wayBack(u.Namespace))
		}
	}
	return nil
}

// BindPending binds a claim that has no volume yet to the earlier volume that this copy of it names.
func (e *Engine) BindPending(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	m := &Member{State: rebind.State{Saved: claim}}
	_, err := e.newUnit(newJournal(Move, claim.Namespace)).Binding(m).Bind(ctx, claim.Spec)
	return err
}
