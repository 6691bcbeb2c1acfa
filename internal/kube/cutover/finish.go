package cutover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// finish binds the claims to the new volumes, and says what is left to do.
func (u *Unit) finish(ctx context.Context) error {
	removeDrafts := func(ctx context.Context) error { return u.removeDrafts(ctx, u.Members...) }
	// Every volume is reserved before any claim is let go, so whoever makes a claim again gets the new volume.
	reserve := func(ctx context.Context, m *Member) error { return u.Binding(m).Reserve(ctx, m.To.Volume, m.Name()) }
	err := steps(ctx, u.copier(Copier.Remove), removeDrafts, u.commit, u.forAll(u.noteFormerClaims), u.forAll(reserve))
	if err != nil {
		return err
	}
	var bound []*corev1.PersistentVolumeClaim
	for _, m := range u.Members {
		claim, err := u.bind(ctx, m)
		if isTaken(err) {
			return errors.Join(u.withWayBack(m, err), u.drop(ctx, m))
		} else if err != nil {
			return err
		}
		bound = append(bound, claim)
	}
	u.wake(ctx, u.Members)

	var report strings.Builder
	var kept []*corev1.PersistentVolume
	for i, m := range u.Members {
		old, err := u.settle(ctx, m, bound[i], &report)
		if err != nil {
			return err
		} else if old != nil {
			kept = append(kept, old)
		}
	}
	if err := u.Cleanup.call(ctx, u); err != nil {
		return err
	} else if err := u.deleteJournal(context.WithoutCancel(ctx)); err != nil { // nothing is left to resume
		return err
	}
	u.endLine()
	fmt.Fprintln(u.Stdout, report.String()+DataIsOn(u.newVolumes())+u.tellKept(kept))
	return nil
}

// noteFormerClaims records on the new volume which claims it goes on from, so that schedules prune their backups in
// their turn. An empty volume goes on from none, and an earlier volume only from those that went on from it.
func (u *Unit) noteFormerClaims(ctx context.Context, m *Member) error {
	old, err := kube.Find(ctx, u.API.Volumes(), m.From.Volume)
	if old == nil || old.Spec.ClaimRef == nil || m.Empty {
		return err
	}
	former := strings.Split(old.Annotations[mover.FormerUIDs]+","+string(old.Spec.ClaimRef.UID), ",")
	return u.Binding(m).EditVolume(ctx, m.To.Volume, func(pv *corev1.PersistentVolume) {
		if was := string(pv.Spec.ClaimRef.UID); !m.Back || was != "" && slices.Contains(former, was) {
			all := slices.Sorted(slices.Values(append(strings.Split(pv.Annotations[mover.FormerUIDs], ","), former...)))
			text := strings.TrimPrefix(strings.Join(slices.Compact(all), ","), ",")
			metav1.SetMetaDataAnnotation(&pv.ObjectMeta, mover.FormerUIDs, text)
		}
	})
}

// commit ends the time in which the unit can be given up.
func (u *Unit) commit(ctx context.Context) error {
	u.Swapping = true
	return steps(ctx, u.Save, u.forAll(u.markOld))
}

// markOld records the unit where no tenant can delete it. It retains the volume once more, since something may have put
// its policy back.
func (u *Unit) markOld(ctx context.Context, m *Member) error {
	return kube.IgnoreMissing(u.Binding(m).EditVolume(ctx, m.From.Volume, func(pv *corev1.PersistentVolume) {
		if !rebind.Doomed(pv) {
			rebind.MoveNote.Retain(pv)
		}
		if !metav1.HasAnnotation(pv.ObjectMeta, markKey) { // the unit may have lost members since
			u.mark().put(pv)
		}
	}))
}

func (u *Unit) bind(ctx context.Context, m *Member) (*corev1.PersistentVolumeClaim, error) {
	if u.ShortDrafts { // the draft had no attributes class
		old, oldErr := kube.Find(ctx, u.API.Volumes(), m.From.Volume)
		volume, err := kube.Get(ctx, u.API.Volumes(), m.To.Volume)
		if err = cmp.Or(err, oldErr); err != nil {
			return nil, err
		} else if driverOf(volume) == driverOf(old) {
			m.To.Attributes = m.Saved.Spec.VolumeAttributesClassName
		}
	}
	return u.Binding(m).Bind(ctx, m.newSpec())
}

// drop takes out of the unit a claim that something has made again with another volume. The other claims stay as they
// are, so that no pod starts before a person has seen to this one.
func (u *Unit) drop(ctx context.Context, m *Member) error {
	if len(u.Members) == 1 {
		return steps(ctx, u.hook(u.Cleanup), u.deleteJournal)
	}
	u.Members = only(u.Members, func(other *Member) bool { return other != m })
	return u.Save(ctx)
}

// withWayBack adds the cure to an error which says that a claim was made again on another volume.
func (u *Unit) withWayBack(m *Member, err error) error {
	if taken, ok := errors.AsType[*rebind.TakenError](err); ok {
		return fmt.Errorf("%w. To bind the claim to that, and keep the other: %s", err, u.backTo(m, taken.Volume))
	}
	return err
}

// backTo returns the command that binds one claim to a volume which a cutover left.
func (u *Unit) backTo(m *Member, volume string) string {
	return mark{Claims: []string{m.Name()}, Volumes: []string{volume}}.wayBack(u.Namespace)
}

func (u *Unit) mark() mark {
	back := slices.ContainsFunc(u.Members, func(m *Member) bool { return m.Back })
	return mark{markVersion, u.Kind, u.Claims(), u.oldVolumes(), u.Evict, back}
}

// settle gives a swapped claim's new volume its reclaim policy, and returns the old one if it exists.
func (u *Unit) settle(
	ctx context.Context, m *Member, claim *corev1.PersistentVolumeClaim, report *strings.Builder,
) (*corev1.PersistentVolume, error) {
	old, err := kube.Find(ctx, u.API.Volumes(), m.From.Volume)
	if err != nil {
		return nil, err
	}
	// RetainForGood leaves the note on the volume, which --back-to requires.
	differs, policy := m.differsFromManifest(claim), rebind.MoveNote.RetainForGood
	if !differs && old != nil && rebind.MoveNote.Policy(old) == corev1.PersistentVolumeReclaimDelete {
		policy = rebind.MoveNote.Restore
	}
	var volume *corev1.PersistentVolume
	err = u.Binding(m).EditVolume(ctx, m.To.Volume, func(pv *corev1.PersistentVolume) {
		volume = pv
		policy(pv)
		delete(pv.Annotations, markKey)
	})
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(report, "The claim %s/%s is bound to %s.\n", u.Namespace, m.Name(), m.To.Volume)
	if err := u.tellObstacles(ctx, m, volume, report); err != nil {
		fmt.Fprintln(report, "Whether its pods can reach that volume is not known:", err)
	}
	if class := claim.Spec.StorageClassName; class == nil || *class != m.To.Class {
		fmt.Fprintln(report, "Its owner made it first, so it names the class in that one's template.")
	}
	if differs {
		fmt.Fprintf(report, "It now differs from the manifest that made it, so change that before a tool replaces "+
			"the claim. Its volume has the reclaim policy Retain, and after such a replacement this binds it again: "+
			"%s\n", u.backTo(m, m.To.Volume))
	}
	return old, nil
}

// tellKept ends the last line.
func (u *Unit) tellKept(kept []*corev1.PersistentVolume) string {
	var deletions []string
	for _, pv := range kept {
		deletions = append(deletions, HowToDelete(pv))
	}
	when := map[Kind]string{
		Drain: ", once " + u.Node + " is uncordoned", Recover: ", if " + u.Node + " returns",
		Promote: ", if " + u.Node + " returns",
	}[u.Kind]
	switch back := u.mark().wayBack(u.Namespace); {
	case len(kept) == 0:
		return ""
	case len(kept) < len(u.Members):
		return " Some of the old volumes have been deleted. To delete the others: " + strings.Join(deletions, "; ")
	case len(kept) == 1:
		return fmt.Sprintf(" The old volume is kept. To go back%s: %s   To delete it: %s", when, back, deletions[0])
	default:
		return fmt.Sprintf(" The old volumes are kept. To go back%s: %s   To delete them: %s",
			when, back, strings.Join(deletions, "; "))
	}
}

// tellObstacles names what keeps the claim's pods from every node that reaches its new volume.
func (u *Unit) tellObstacles(
	ctx context.Context, m *Member, volume *corev1.PersistentVolume, report *strings.Builder,
) error {
	if u.Evict { // the plan has checked this
		return nil
	}
	pods, podsErr := workload.PodsOf(ctx, u.API, u.Namespace, m.Name())
	nodes, err := kube.All[corev1.Node](ctx, u.API.CoreV1().Nodes())
	nodes = slices.DeleteFunc(nodes, func(node corev1.Node) bool { return !fit.Reaches(&node, volume) })
	if err = cmp.Or(err, podsErr); err != nil || len(nodes) == 0 {
		return err
	}
	pods = append(pods, corev1.Pod{Spec: m.Like})
	if slices.ContainsFunc(pods, func(pod corev1.Pod) bool {
		return !slices.ContainsFunc(nodes, func(node corev1.Node) bool {
			return labels.SelectorFromSet(pod.Spec.NodeSelector).Matches(labels.Set(node.Labels))
		})
	}) {
		fmt.Fprintf(report, "Its pods cannot start until their nodeSelector allows %s.\n", nodes[0].Name)
	}
	others, err := u.otherVolumes(ctx, pods)
	for _, other := range others {
		if !slices.ContainsFunc(nodes, func(node corev1.Node) bool { return fit.Reaches(&node, other) }) {
			fmt.Fprintf(report, "Its pods cannot start until their claim %s has moved too: "+
				"kubectl hawser move -n %s %[1]s --to-node %[3]s --apply\n",
				other.Spec.ClaimRef.Name, u.Namespace, nodes[0].Name)
		}
	}
	return err
}

// otherVolumes returns the volumes of the pods' bound claims that are not in the unit, and outlive the pods.
func (u *Unit) otherVolumes(ctx context.Context, pods []corev1.Pod) (volumes []*corev1.PersistentVolume, _ error) {
	seen := u.Claims()
	for _, pod := range pods {
		for _, v := range pod.Spec.Volumes {
			if v.PersistentVolumeClaim == nil || slices.Contains(seen, v.PersistentVolumeClaim.ClaimName) {
				continue
			}
			seen = append(seen, v.PersistentVolumeClaim.ClaimName)
			var volume *corev1.PersistentVolume
			claim, err := kube.Find(ctx, u.claims(), v.PersistentVolumeClaim.ClaimName)
			if claim != nil && claim.Status.Phase == corev1.ClaimBound {
				volume, err = kube.Find(ctx, u.API.Volumes(), claim.Spec.VolumeName)
			}
			if err != nil {
				return nil, err
			} else if volume != nil && volume.Spec.ClaimRef != nil {
				volumes = append(volumes, volume)
			}
		}
	}
	return volumes, nil
}

// newSpec changes no more of the claim than it must, so that the claim's manifest still applies if it can.
func (m *Member) newSpec() corev1.PersistentVolumeClaimSpec {
	spec := *m.Saved.Spec.DeepCopy()
	spec.StorageClassName, spec.VolumeName, spec.VolumeAttributesClassName = &m.To.Class, m.To.Volume, m.To.Attributes
	if m.Resize || spec.Resources.Requests.Storage().Cmp(m.To.Size) > 0 {
		spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: m.To.Size}
	}
	return spec
}

// differsFromManifest reports whether applying what made the old claim would fail on the new one.
// A tool such as Flux with force then deletes the claim, and makes it again.
func (m *Member) differsFromManifest(claim *corev1.PersistentVolumeClaim) bool {
	made := m.Saved.Spec
	if metav1.HasAnnotation(m.Saved.ObjectMeta, rebind.BoundByController) { // so the manifest names no volume
		made.VolumeName = claim.Spec.VolumeName
	}
	return !equality.Semantic.DeepEqual(made, claim.Spec)
}
