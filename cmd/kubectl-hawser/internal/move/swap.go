package move

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/mover"
)

const (
	// policyKey has the reclaim policy of a volume that a move retains.
	policyKey = "csi.hawser.io/reclaim-policy-before-move"
	retain    = corev1.PersistentVolumeReclaimRetain
)

// checkBinding returns the claim, if it is still the one that the move began with.
func (m *move) checkBinding(ctx context.Context) (*corev1.PersistentVolumeClaim, error) {
	claim, err := m.claims().Find(ctx, m.Claim)
	switch {
	case err != nil:
		return nil, err
	case claim == nil || claim.UID != m.Saved.UID:
		return nil, errors.New("the claim was deleted meanwhile, so the move can only be given up")
	case m.Locked && claim.DeletionTimestamp != nil:
		return claim, nil
	}
	return claim, checkMovable(claim)
}

// lock returns once no pod has the claim, and none can get it.
func (m *move) lock(ctx context.Context) error {
	if err := m.awaitUnused(ctx); err != nil {
		return err
	}
	err := until(ctx, func() (bool, error) {
		claim, err := m.checkBinding(ctx)
		if err != nil || claim.DeletionTimestamp != nil {
			return true, err
		}
		claim.ManagedFields = nil
		m.Saved, m.Locked = claim.DeepCopy(), true
		if err := m.save(ctx); err != nil {
			return false, err
		}
		for _, volume := range []string{m.From.Volume, m.To.Volume} {
			if err := m.editVolume(ctx, volume, retaining); err != nil {
				return false, err
			}
		}
		if !slices.Contains(claim.Finalizers, mover.Finalizer) {
			claim.Finalizers = append(claim.Finalizers, mover.Finalizer)
			if claim, err = m.claims().Update(ctx, claim, metav1.UpdateOptions{}); err != nil {
				return false, err
			}
		}
		m.say("Keeping pods off the claim")
		unchanged := &metav1.Preconditions{UID: &claim.UID, ResourceVersion: &claim.ResourceVersion}
		return true, m.claims().Delete(ctx, m.Claim, metav1.DeleteOptions{Preconditions: unchanged})
	})
	if err != nil {
		return err
	}
	return m.awaitUnused(ctx) // one may have started just before
}

func (m *move) editVolume(ctx context.Context, name string, edit func(*corev1.PersistentVolume)) error {
	return until(ctx, func() (bool, error) {
		pv, err := m.API.Volumes().Read(ctx, name)
		if err != nil {
			return false, err
		}
		before := pv.DeepCopy()
		if edit(pv); !equality.Semantic.DeepEqual(before, pv) {
			_, err = m.API.Volumes().Update(ctx, pv, metav1.UpdateOptions{})
		}
		return true, err
	})
}

func retaining(pv *corev1.PersistentVolume) {
	if !metav1.HasAnnotation(pv.ObjectMeta, policyKey) {
		metav1.SetMetaDataAnnotation(&pv.ObjectMeta, policyKey, string(pv.Spec.PersistentVolumeReclaimPolicy))
	}
	pv.Spec.PersistentVolumeReclaimPolicy = retain
}

// restoring gives a volume back the policy that it had.
func restoring(pv *corev1.PersistentVolume) {
	if policy, retained := pv.Annotations[policyKey]; retained {
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimPolicy(policy)
		delete(pv.Annotations, policyKey)
	}
}

// unlock binds the claim to its old volume again, if it was locked.
func (m *move) unlock(ctx context.Context) error {
	if err := m.removePods(ctx, finalPass); err != nil || !m.Locked {
		return err
	}
	m.say("Giving the claim its old volume back")
	claim, err := m.rebind(ctx, m.Saved.Spec)
	if err != nil {
		return err
	}
	m.Saved, m.Locked = claim, false
	return m.save(ctx)
}

// rebind replaces the locked claim by one with this spec, whose volume then has its own policy again.
// The volume is reserved before the name is free, so whoever makes the claim first gets that volume.
func (m *move) rebind(
	ctx context.Context, spec corev1.PersistentVolumeClaimSpec,
) (claim *corev1.PersistentVolumeClaim, err error) {
	err = until(ctx, func() (bool, error) {
		if claim, err = m.claims().Find(ctx, m.Claim); err != nil {
			return false, err
		}
		if claim != nil && claim.DeletionTimestamp == nil {
			return m.adopt(ctx, claim, spec.VolumeName)
		}
		if err := m.editVolume(ctx, spec.VolumeName, m.reserving); err != nil {
			return false, err
		}
		if claim != nil {
			return false, m.release(ctx, claim)
		}
		_, err := m.claims().Create(ctx, m.dress(&corev1.PersistentVolumeClaim{Spec: spec}), metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			return false, nil
		}
		return false, err
	})
	if err != nil {
		return nil, err
	}
	return claim, m.editVolume(ctx, spec.VolumeName, restoring)
}

// reserving leaves alone a volume that a new claim of the name has just taken.
func (m *move) reserving(pv *corev1.PersistentVolume) {
	if ref := pv.Spec.ClaimRef; ref == nil || ref.Name != m.Claim || ref.UID == m.Saved.UID ||
		pv.Status.Phase == corev1.VolumeReleased {
		pv.Spec.ClaimRef = &corev1.ObjectReference{
			APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: m.Namespace, Name: m.Claim,
		}
		delete(pv.Annotations, "pv.kubernetes.io/bound-by-controller")
	}
}

func withoutLock(finalizers []string) []string {
	return slices.DeleteFunc(slices.Clone(finalizers), func(name string) bool { return name == mover.Finalizer })
}

// release lets the locked claim go.
func (m *move) release(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if slices.Contains(claim.Finalizers, mover.Finalizer) {
		claim.Finalizers = withoutLock(claim.Finalizers)
		_, err := m.claims().Update(ctx, claim, metav1.UpdateOptions{})
		return kube.IgnoreMissing(err)
	}
	users, err := m.users(ctx)
	if len(users) > 0 {
		m.say("The claim cannot be made again while a pod has it: %s", howToStop(users))
	} else if len(claim.Finalizers) > 1 {
		m.say("Waiting for the finalizers of the old claim: %s", strings.Join(claim.Finalizers, ", "))
	}
	return err
}

// dress gives a claim the saved one's name, labels and owners, and those annotations that are not about its binding.
func (m *move) dress(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	claim.Name, claim.Namespace, claim.Finalizers = m.Claim, m.Namespace, withoutLock(claim.Finalizers)
	for key, value := range m.Saved.Labels {
		metav1.SetMetaDataLabel(&claim.ObjectMeta, key, value)
	}
	for key, value := range m.Saved.Annotations {
		if domain, _, _ := strings.Cut(key, "/"); !slices.Contains(bindingDomains, domain) {
			metav1.SetMetaDataAnnotation(&claim.ObjectMeta, key, value)
		}
	}
	if len(claim.OwnerReferences) == 0 {
		claim.OwnerReferences = m.Saved.OwnerReferences
	}
	return claim
}

var bindingDomains = []string{
	"pv.kubernetes.io", "volume.kubernetes.io", "volume.beta.kubernetes.io", "volume.alpha.kubernetes.io",
}

// adopt waits for a claim of the name to be bound. A StatefulSet may have made it, from its template.
func (m *move) adopt(ctx context.Context, claim *corev1.PersistentVolumeClaim, volume string) (bool, error) {
	if name := claim.Spec.VolumeName; name != "" && name != volume {
		return false, fmt.Errorf("something made the claim again with the volume %s, since its size or access modes "+
			"do not suit %s; stop its pods, and delete that claim", name, volume)
	}
	if dressed := m.dress(claim.DeepCopy()); !equality.Semantic.DeepEqual(dressed, claim) {
		_, err := m.claims().Update(ctx, dressed, metav1.UpdateOptions{})
		return false, err
	}
	if claim.Status.Phase != corev1.ClaimBound {
		m.say("Waiting for the claim to be bound to %s%s", volume, m.obstacle(ctx, claim))
	}
	return claim.Status.Phase == corev1.ClaimBound, nil
}

func (m *move) removeDraft(ctx context.Context) error {
	return until(ctx, func() (bool, error) {
		err := m.claims().Delete(ctx, m.draftName(), metav1.DeleteOptions{})
		return apierrors.IsNotFound(err), kube.IgnoreMissing(err)
	})
}

func (m *move) finish(ctx context.Context) error {
	if err := m.removePods(ctx, finalPass); err != nil {
		return err
	}
	if err := m.removeDraft(ctx); err != nil {
		return err
	}
	claim, err := m.rebind(ctx, m.specFor(m.To))
	if err != nil {
		return err
	}
	old, err := m.API.Volumes().Find(ctx, m.From.Volume)
	if err != nil {
		return err
	}
	if err := m.forget(ctx); err != nil {
		return err
	}
	m.endLine()
	fmt.Fprintf(m.Stdout, "The claim %s/%s is bound to %s, and its pods can start.\n",
		m.Namespace, m.Claim, m.To.Volume)
	if class := claim.Spec.StorageClassName; class == nil || *class != m.To.Class {
		fmt.Fprintln(m.Stdout, "Its owner made it first, so it names the class in that one's template.")
	}
	if old == nil {
		return nil
	}
	remove := "kubectl delete pv " + old.Name + ", and then its data by hand"
	if old.Annotations["pv.kubernetes.io/provisioned-by"] != "" {
		remove = "kubectl patch pv " + old.Name + ` -p '{"spec":{"persistentVolumeReclaimPolicy":"Delete"}}'`
	}
	fmt.Fprintf(m.Stdout, "The old volume is kept. To go back: %s --back-to %s --apply   To delete it: %s\n",
		m.command(), old.Name, remove)
	return nil
}

// abort leaves the claim on its old volume, and lets the new one go as its class says.
func (m *move) abort(ctx context.Context) error {
	if m.Copied {
		return errors.New("it is too late to give up, since pods may have written to the new volume")
	}
	if err := m.removePods(ctx, firstPass); err != nil {
		return err
	}
	if err := m.unlock(ctx); err != nil {
		return err
	}
	if m.To.Volume != "" && m.Asked.BackTo == "" {
		if err := kube.IgnoreMissing(m.editVolume(ctx, m.To.Volume, restoring)); err != nil {
			return err
		}
	}
	if err := m.removeDraft(ctx); err != nil {
		return err
	}
	if err := m.forget(ctx); err != nil {
		return err
	}
	fmt.Fprintf(m.Stdout, "The move is given up. The claim %s/%s keeps %s.\n", m.Namespace, m.Claim, m.From.Volume)
	return nil
}
