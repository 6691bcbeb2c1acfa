package cutover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// ErrTooLate means that a claim may have been let go, so the cutover can only be finished.
var ErrTooLate = errors.New("it is too late to give up, since pods may have written to the new volume")

// Abort leaves the claims on their old volumes. The new volumes are deleted only if all the old ones are usable.
func (u *Unit) Abort(ctx context.Context) error { return u.explain(ctx, u.abort(ctx)) }

func (u *Unit) abort(ctx context.Context) error {
	if u.Copied {
		if possible, err := u.canReopen(ctx); !possible || u.Swapping {
			return cmp.Or(err, ErrTooLate)
		} else if err := u.reopen(ctx); err != nil {
			return err
		}
	}
	if err := steps(ctx, u.beginUndo, u.copier(Copier.Remove)); err != nil {
		return err
	}
	outcome, keep := []string{"The " + string(u.Kind) + " is given up."}, false
	for _, m := range u.Members {
		text, usable, err := u.abortMember(ctx, m)
		if err != nil {
			return err
		}
		outcome, keep = append(outcome, text), keep || !usable
	}
	u.wake(ctx, u.Members)
	for _, m := range only(u.Members, func(m *Member) bool { return !m.Back }) {
		note, err := u.disposeOfDraft(ctx, m, keep)
		if err != nil {
			return err
		} else if note != "" {
			outcome = append(outcome, note)
		}
	}
	if err := steps(ctx, u.hook(u.Cleanup), u.deleteJournal); err != nil {
		return err
	}
	u.endLine()
	fmt.Fprintln(u.Stdout, strings.Join(outcome, " "))
	return nil
}

func (u *Unit) abortMember(ctx context.Context, m *Member) (outcome string, usable bool, err error) {
	old, err := kube.Find(ctx, u.API.Volumes(), m.From.Volume)
	if err != nil {
		return "", false, err
	} else if rebind.Doomed(old) {
		return fmt.Sprintf("The old volume %s has been deleted.", m.From.Volume), false, u.Binding(m).RemoveFinalizer(ctx)
	}
	if outcome, err = u.giveBack(ctx, m); err != nil {
		return "", false, err
	}
	if usable, err = u.oldIsUsable(ctx, m); !usable {
		outcome += " No node that is ready can reach that volume."
	}
	return outcome, usable, err
}

// oldIsUsable reports whether a pod could have the old volume.
func (u *Unit) oldIsUsable(ctx context.Context, m *Member) (bool, error) {
	old, err := kube.Find(ctx, u.API.Volumes(), m.From.Volume)
	if rebind.Doomed(old) {
		return false, err
	}
	nodes, err := kube.All[corev1.Node](ctx, u.API.CoreV1().Nodes())
	return slices.ContainsFunc(nodes, func(node corev1.Node) bool {
		return kube.Readiness(&node).Status == corev1.ConditionTrue && node.Name != u.Lost &&
			fit.Reaches(&node, old) && (m.From.Node == "" || m.From.Node == node.Name)
	}), err
}

// giveBack binds the claim to its old volume, whoever deleted the claim, and says how that ended.
func (u *Unit) giveBack(ctx context.Context, m *Member) (outcome string, err error) {
	claim, err := kube.Find(ctx, u.claims(), m.Name())
	if err != nil {
		return "", err
	}
	outcome = fmt.Sprintf("The claim %s/%s keeps %s.", u.Namespace, m.Name(), m.From.Volume)
	binding, policy := u.Binding(m), rebind.MoveNote.Restore
	switch {
	case m.Locked:
		if err = binding.Retain(ctx, m.From.Volume); err == nil {
			err = binding.BindSaved(ctx)
		}
	case !m.IsSaved(claim) || claim.DeletionTimestamp != nil: // a GitOps controller may have deleted the claim
		outcome += " Whatever deleted the claim may do so again, so the volume has the reclaim policy " +
			"Retain, and this binds the next claim of the name to it: " + u.backTo(m, m.From.Volume)
		policy = rebind.MoveNote.RetainForGood
		if err = binding.EditVolume(ctx, m.From.Volume, rebind.MoveNote.RetainForGood); err == nil {
			err = binding.BindSaved(ctx)
		}
	case slices.ContainsFunc(claim.OwnerReferences, workload.IsPod): // as when a replica is being scaled away
		return fmt.Sprintf("The claim will be deleted with its pod. Its data is kept in %s, and this binds the next "+
			"claim of the name to that: %s", m.From.Volume, u.backTo(m, m.From.Volume)), binding.Retain(ctx, m.From.Volume)
	}
	if isTaken(err) {
		return fmt.Sprintf("Meanwhile %v", u.withWayBack(m, err)), nil
	} else if err != nil {
		return "", err
	}
	return outcome, binding.EditVolume(ctx, m.From.Volume, policy)
}

// disposeOfDraft lets the new volume go as its class says. With keep, it leaves the draft as an ordinary claim.
func (u *Unit) disposeOfDraft(ctx context.Context, m *Member, keep bool) (note string, err error) {
	binding := u.Binding(m)
	draft, err := kube.Find(ctx, u.claims(), binding.Draft)
	if err != nil {
		return "", err
	} else if draft != nil && draft.Status.Phase == corev1.ClaimBound {
		m.To.Volume = draft.Spec.VolumeName
	}
	if m.To.Volume == "" {
		return "", u.removeDrafts(ctx, m)
	}
	if !keep {
		// Only the draft's volume is changed, since a released volume would be deleted at once.
		restorePolicy := func(pv *corev1.PersistentVolume) {
			if pv.Spec.ClaimRef.Name == binding.Draft {
				rebind.MoveNote.Restore(pv)
			}
		}
		if err := kube.IgnoreMissing(binding.EditVolume(ctx, m.To.Volume, restorePolicy)); err != nil {
			return "", err
		}
		return "", u.removeDrafts(ctx, m)
	}
	if err := binding.Retain(ctx, m.To.Volume); err != nil {
		return "", kube.IgnoreMissing(err)
	}
	note = "What had been copied is kept, and may lack later writes. It is in the volume " + m.To.Volume
	if draft == nil {
		return note + ".", nil
	}
	unlabel := func(claim *corev1.PersistentVolumeClaim) { delete(claim.Labels, wellknown.NameLabel) }
	return note + ", of the claim " + draft.Name + ".", binding.EditClaim(ctx, draft.Name, unlabel)
}
