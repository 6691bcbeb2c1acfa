package swap

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/migrate/convert"
)

// volumeStep takes the next step of: set Retain, delete, remove the finalizers, create, wait, restore the policy.
// From the first to the last the policy is Retain, so nothing that happens meanwhile can delete the data.
func (j *job) volumeStep(ctx context.Context) (state, error) {
	from, to := j.saved.Volume.ends(j.direction)
	live, err := j.cluster.api.Volumes().Get(ctx, to.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err) && !j.saved.Underway:
		return waiting, errGone
	case apierrors.IsNotFound(err):
		_, err := j.cluster.api.Volumes().Create(ctx, retained(to), metav1.CreateOptions{})
		return j.did(err, "created its replacement")
	case err != nil:
		return waiting, err
	case !sameSource(live, from) && !sameSource(live, to):
		return waiting, errStranger
	case live.DeletionTimestamp != nil && !swapping(live):
		return waiting, errors.New("someone else is deleting it")
	case sameSource(live, from):
		return j.remove(ctx, live)
	case live.DeletionTimestamp != nil: // a swap the other way had begun to delete it
		return j.release(ctx, live)
	}
	return j.settle(ctx, live)
}

// remove takes one step towards deleting the volume, after the same checks each time,
// since a pod may start at any moment.
func (j *job) remove(ctx context.Context, live *corev1.PersistentVolume) (state, error) {
	if err := j.saved.Volume.rebase(j.direction, convert.CleanVolume(live)); err != nil {
		return waiting, err
	}
	_, to := j.saved.Volume.ends(j.direction)
	kept := to.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	if !swapping(live) && abandoned(live) && !kept {
		return waiting, fmt.Errorf("its claim has gone and its reclaim policy is %s, "+
			"so its data would be deleted at once; set the policy to Retain first",
			to.Spec.PersistentVolumeReclaimPolicy)
	}
	if err := j.cluster.checkUnused(ctx, live); err != nil {
		return waiting, err
	}
	if _, err := j.cluster.api.Volumes().Create(ctx, retained(to), dryRun); acceptable(err) != nil {
		return waiting, acceptable(err)
	}
	if err := j.save(); err != nil {
		return waiting, err
	}
	switch {
	case !swapping(live) || live.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain:
		_, err := j.cluster.api.Volumes().Update(ctx, retained(live), metav1.UpdateOptions{})
		return j.did(err, "set the reclaim policy to Retain")
	case live.DeletionTimestamp == nil:
		return j.did(j.cluster.api.Volumes().Delete(ctx, live.Name, exactly(live)),
			"deleted the object, and kept the data")
	}
	return j.release(ctx, live)
}

// release lets a deleted volume go though it is bound. Done before the deletion, a controller would undo it.
func (j *job) release(ctx context.Context, live *corev1.PersistentVolume) (state, error) {
	if len(live.Finalizers) == 0 {
		return waiting, nil
	}
	live.Finalizers = nil
	_, err := j.cluster.api.Volumes().Update(ctx, live, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		return advanced, nil
	}
	return j.did(err, "removed its finalizers")
}

// settle waits until the volume and its claim have found each other again, and then restores the reclaim policy.
func (j *job) settle(ctx context.Context, live *corev1.PersistentVolume) (state, error) {
	if !swapping(live) {
		return done, nil
	}
	if settled, err := j.settled(ctx, live); err != nil || !settled {
		return waiting, err
	}
	policy := corev1.PersistentVolumeReclaimPolicy(live.Annotations[convert.PolicyAnnotation])
	if abandoned(live) && policy != corev1.PersistentVolumeReclaimRetain {
		j.say("its claim was deleted meanwhile, so the data is kept; set the reclaim policy to %s if it should go",
			policy)
		policy = corev1.PersistentVolumeReclaimRetain
	}
	live.Spec.PersistentVolumeReclaimPolicy = policy
	delete(live.Annotations, convert.PolicyAnnotation)
	_, err := j.cluster.api.Volumes().Update(ctx, live, metav1.UpdateOptions{})
	return j.did(err, fmt.Sprintf("is %s, with the reclaim policy %s", live.Status.Phase, policy))
}

func (j *job) settled(ctx context.Context, live *corev1.PersistentVolume) (bool, error) {
	ref := live.Spec.ClaimRef
	if live.Status.Phase == "" || live.Status.Phase == corev1.VolumePending {
		return false, nil
	}
	if live.Status.Phase != corev1.VolumeBound || ref == nil {
		return true, nil
	}
	claim, err := j.cluster.api.Claims(ref.Namespace).Read(ctx, ref.Name)
	if err != nil && !apierrors.IsNotFound(err) {
		return false, err
	}
	if err != nil || claim.UID != ref.UID || claim.Status.Phase != corev1.ClaimBound {
		j.say("waiting for the claim %s/%s to be Bound", ref.Namespace, ref.Name)
		return false, nil
	}
	return true, nil
}

// retained returns a copy with the policy Retain, and its own policy in an annotation.
func retained(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	policy := convert.CleanVolume(pv).Spec.PersistentVolumeReclaimPolicy
	pv = pv.DeepCopy()
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, convert.PolicyAnnotation, string(policy))
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	return pv
}

func swapping(pv *corev1.PersistentVolume) bool {
	return metav1.HasAnnotation(pv.ObjectMeta, convert.PolicyAnnotation)
}

func abandoned(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed
}

func sameSource(a, b *corev1.PersistentVolume) bool {
	return equality.Semantic.DeepEqual(a.Spec.PersistentVolumeSource, b.Spec.PersistentVolumeSource)
}
