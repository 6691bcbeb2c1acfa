package cutover

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	volumehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
)

// makeDrafts makes the early drafts or the late ones, and waits for those that need no pod to get their volumes.
func (u *Unit) makeDrafts(late bool) func(context.Context) error {
	return func(ctx context.Context) error {
		members := only(u.Members, func(m *Member) bool { return !m.Back && m.Late == late })
		if err := Each(ctx, members, u.ensureDraft); err != nil {
			return err
		}
		return Each(ctx, only(members, func(m *Member) bool { return !m.isCopy() || m.DraftNode != "" }), u.awaitDraft)
	}
}

// ensureDraft makes the draft, or makes it again. If the new volume has gone too, the filling starts afresh.
func (u *Unit) ensureDraft(ctx context.Context, m *Member) error {
	draft, err := kube.Find(ctx, u.claims(), u.DraftName(m))
	if err != nil || draft != nil && draft.DeletionTimestamp == nil && draft.Status.Phase != corev1.ClaimLost {
		return err
	}
	if m.isCopy() { // any pods that exist are filling another volume
		if err := steps(ctx, u.undoIfArmed, u.copier(Copier.Remove)); err != nil {
			return err
		}
	}
	if err := u.removeDrafts(ctx, m); err != nil {
		return err
	}
	kept, err := u.keepsVolume(ctx, m)
	if kept {
		err = u.Binding(m).Reserve(ctx, m.To.Volume, u.DraftName(m))
	}
	if err != nil {
		return err
	}
	if _, err := u.claims().Create(ctx, u.draftClaim(m), metav1.CreateOptions{}); err != nil || !kept {
		return err
	}
	return u.awaitDraft(ctx, m) // deleting a draft that is not bound would not free its volume
}

// undoIfArmed comes before the Copier's pods are removed, since no new pod could read a claim that is held.
func (u *Unit) undoIfArmed(ctx context.Context) error {
	if u.Undoing || !slices.ContainsFunc(u.Members, isLocked) {
		return nil
	}
	return u.unlock(ctx)
}

// keepsVolume reports whether the member has a new volume. It forgets one that is being deleted.
func (u *Unit) keepsVolume(ctx context.Context, m *Member) (bool, error) {
	if m.To.Volume == "" {
		return false, nil
	}
	volume, err := kube.Find(ctx, u.API.Volumes(), m.To.Volume)
	if err != nil || !rebind.Doomed(volume) {
		return err == nil, err
	}
	m.To.Volume, m.Warm = "", false
	return false, u.Save(ctx)
}

func (u *Unit) draftClaim(m *Member) *corev1.PersistentVolumeClaim {
	draft := &corev1.PersistentVolumeClaim{ObjectMeta: u.Metadata(u.DraftName(m))}
	draft.Spec = corev1.PersistentVolumeClaimSpec{
		AccessModes: m.Saved.Spec.AccessModes, VolumeMode: m.Saved.Spec.VolumeMode,
		StorageClassName: &m.To.Class, VolumeName: m.To.Volume, VolumeAttributesClassName: m.To.Attributes,
		Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: m.To.Size}},
	}
	if m.To.Volume == "" {
		draft.Spec.DataSource = m.Source
	}
	m.selectNode(draft)
	return draft
}

func (m *Member) selectNode(draft *corev1.PersistentVolumeClaim) {
	if m.DraftNode != "" {
		metav1.SetMetaDataAnnotation(&draft.ObjectMeta, volumehelpers.AnnSelectedNode, m.DraftNode)
	}
}

func (u *Unit) awaitDraft(ctx context.Context, m *Member) error {
	return kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		draft, err := kube.Get(ctx, u.claims(), u.DraftName(m))
		if err != nil || draft.Status.Phase == corev1.ClaimBound {
			return true, err
		}
		u.reportDraft(ctx, m, draft)
		if draft.Annotations[volumehelpers.AnnSelectedNode] == m.DraftNode || m.DraftNode == "" {
			return false, nil
		}
		// A provisioner that finds no room removes the annotation, and waits for a scheduler to choose again.
		return false, u.Binding(m).EditClaim(ctx, draft.Name, m.selectNode)
	})
}

func (u *Unit) reportDraft(ctx context.Context, m *Member, draft *corev1.PersistentVolumeClaim) {
	if u.Progress != nil {
		if progress := u.Progress(ctx, draft); progress != "" {
			u.Say("Filling the new volume of %s: %s", m.Name(), progress)
			return
		}
	}
	// The provisioner's first try nearly always comes before a new import is ready, and its warning reads as a failure.
	obstacle := u.API.Obstacle(ctx, draft)
	if m.Source != nil && (strings.HasSuffix(obstacle, m.Source.Name+" not bound") ||
		strings.HasSuffix(obstacle, m.Source.Name+" is not Ready")) {
		u.Say("Waiting for the VolumeSnapshot %s and the provisioner", m.Source.Name)
	} else {
		u.Say("Making the new volume of %s%s", m.Name(), obstacle)
	}
}

// noteDraft records the name of the draft's volume, if it has one.
func (u *Unit) noteDraft(ctx context.Context, m *Member) error {
	if m.Back {
		return nil
	}
	draft, err := kube.Find(ctx, u.claims(), u.DraftName(m))
	if draft != nil && draft.Status.Phase == corev1.ClaimBound {
		m.To.Volume = draft.Spec.VolumeName
	}
	return err
}

func (u *Unit) removeDrafts(ctx context.Context, members ...*Member) error {
	return kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		gone := true
		for _, m := range members {
			draft, err := kube.Find(ctx, u.claims(), u.DraftName(m))
			if draft != nil {
				gone = false
				if held := rebind.OtherFinalizers(draft); len(held) > 0 {
					u.Say("Waiting for the finalizer %s of the claim %s", held[0], draft.Name)
				}
				if draft.DeletionTimestamp == nil {
					err = kube.IgnoreMissing(u.claims().Delete(ctx, draft.Name, metav1.DeleteOptions{}))
				}
			}
			if err != nil {
				return false, fmt.Errorf("the claim %s: %w", u.DraftName(m), err)
			}
		}
		return gone, nil
	})
}
