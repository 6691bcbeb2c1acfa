package cutover

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// AbortUnrecorded ends a cutover whose journal has been deleted, since its finalizer would hold the claims for ever.
// The claims get their old volumes back, unless another claim of their unit has been swapped. They then follow that one.
func (e *Engine) AbortUnrecorded(ctx context.Context, namespace string, names ...string) error {
	u := e.newUnit(newJournal(Move, namespace))
	claims, claimsErr := kube.All[corev1.PersistentVolumeClaim](ctx, u.claims())
	volumes, err := kube.All[corev1.PersistentVolume](ctx, e.API.Volumes())
	if err = cmp.Or(claimsErr, err); err != nil {
		return err
	}
	for _, claim := range claims {
		id := claim.Name[strings.LastIndex(claim.Name, "-")+1:]
		isDraft := func(name string) bool { return claim.Name == mover.DraftName(name, id) }
		if slices.Contains(names, claim.Name) && slices.Contains(claim.Finalizers, mover.Finalizer) {
			held := rebind.State{Saved: &claim, Locked: true}
			u.Members = append(u.Members, &Member{State: held, From: End{Volume: claim.Spec.VolumeName}})
		} else if claim.Labels[wellknown.NameLabel] == mover.Name && slices.ContainsFunc(names, isDraft) {
			u.ID = id
		}
	}
	if len(u.Members) == 0 {
		bound, err := e.Bound(ctx, namespace, names...)
		return cmp.Or(err, fmt.Errorf("no move of %s in the namespace %s is under way. %s",
			strings.Join(names, ", "), namespace, bound))
	} else if err := u.check(ctx); err != nil {
		return err
	}
	unreserve := u.forAll(func(ctx context.Context, m *Member) error { return u.unreserve(ctx, m, volumes) })
	if u.adoptSwap(claims, volumes) {
		u.Say("The swap is finished instead, since a claim that was held with these has its new volume already")
		err = u.Run(ctx)
	} else {
		err = steps(ctx, unreserve, u.Abort)
	}
	if !apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
		return err
	} else if err := unreserve(ctx); err != nil { // or a later namespace of this name would get the data
		return err
	}
	fmt.Fprintln(u.Stdout, "The namespace is being deleted, so its claims go.", DataIsOn(u.oldVolumes()))
	return Each(ctx, u.Members, func(ctx context.Context, m *Member) error {
		if err := u.Binding(m).Retain(ctx, m.From.Volume); err != nil {
			return err
		}
		return u.Binding(m).RemoveFinalizer(ctx)
	})
}

// reservedFor returns the new volume that a cutover has reserved for a member's claim, or nil.
func (u *Unit) reservedFor(m *Member, volumes []corev1.PersistentVolume) *corev1.PersistentVolume {
	for i, pv := range volumes {
		if ref := pv.Spec.ClaimRef; ref != nil && ref.Namespace == u.Namespace && ref.Name == m.Name() && ref.UID == "" &&
			pv.Name != m.From.Volume && rebind.MoveNote.IsOn(&pv) {
			return &volumes[i]
		}
	}
	return nil
}

// adoptSwap reports whether the marks on the old volumes name a claim that has been let go.
// If so, it makes this a unit that has only its swap left.
func (u *Unit) adoptSwap(claims []corev1.PersistentVolumeClaim, volumes []corev1.PersistentVolume) (begun bool) {
	for _, pv := range volumes {
		if !slices.Contains(u.oldVolumes(), pv.Name) {
			continue
		}
		for _, old := range markOf(&pv).Volumes {
			begun = begun || !slices.ContainsFunc(claims, func(claim corev1.PersistentVolumeClaim) bool {
				return claim.Spec.VolumeName == old
			})
		}
	}
	if !begun || slices.ContainsFunc(u.Members, func(m *Member) bool { return u.reservedFor(m, volumes) == nil }) {
		return false
	}
	for _, m := range u.Members { // Back, since nothing may be copied to these volumes again
		m.To, m.Back, m.Fenced = endOf(u.reservedFor(m, volumes)), true, true
	}
	u.Copied, u.Swapping = true, true
	return true
}

// unreserve makes a reserved volume a released one, which no claim gets unasked, and which orphans lists.
func (u *Unit) unreserve(ctx context.Context, m *Member, volumes []corev1.PersistentVolume) error {
	reserved := u.reservedFor(m, volumes)
	if reserved == nil {
		return nil
	}
	u.Say("The new volume %s is kept; see kubectl hawser orphans", reserved.Name)
	return u.Binding(m).EditVolume(ctx, reserved.Name, func(pv *corev1.PersistentVolume) {
		pv.Spec.ClaimRef.UID = cmp.Or(pv.Spec.ClaimRef.UID, pv.UID) // any that no claim has
	})
}
