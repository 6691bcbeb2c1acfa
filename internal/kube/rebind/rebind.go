// Package rebind binds the name of a PersistentVolumeClaim to another volume, without losing either volume's data.
//
// A bound claim cannot change its volume, so the claim is deleted and made again. The caller retains both volumes with
// Retain, keeps pods off the claim with Hold, makes the claim again with Bind, and then restores a reclaim policy with
// EditVolume. Each step is chosen from State and from what the cluster shows, so any step can be run again.
package rebind

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// State is the progress of a rebinding. The caller stores it, so the JSON names are fixed.
type State struct {
	// Saved is the claim as it is bound to its old volume. For a moment it is the only copy of the claim.
	Saved *corev1.PersistentVolumeClaim `json:"claim"`
	// Locked means that Hold has decided to delete the claim. It is saved before the deletion.
	Locked bool `json:"locked"`
	// Fenced is set once no pod has the old volume and no kubelet would mount it. No storage is fenced.
	Fenced bool `json:"fenced"`
}

// Claim is a claim that is being bound to another volume.
type Claim struct {
	*State
	Client          kube.Client
	Namespace, Name string
	// Draft names a temporary claim in the same namespace, through which the caller makes and fills the new volume.
	Draft string
	// OwnPods names the caller's pods, which may go on using the claim.
	OwnPods []string
	// Abandon gives up any snapshot or clone of the claim, which would never end on a node that is lost.
	Abandon bool
	// Save stores State durably.
	Save func(context.Context) error
	// Report is told what is happening or being waited for. It may be told the same thing many times.
	Report func(format string, args ...any)
}

func (c Claim) claims() coreclient.PersistentVolumeClaimInterface {
	return c.Client.Claims(c.Namespace)
}

// TakenError means that another claim of the name was bound to the volume Other. The data is still in Volume.
type TakenError struct{ Other, Volume string }

func (e *TakenError) Error() string {
	return fmt.Sprintf("something has made the claim again with another volume, %s. The data is kept in %s",
		e.Other, e.Volume)
}

// BindSaved makes the claim again on its old volume, which ends the lock.
func (c Claim) BindSaved(ctx context.Context) error {
	c.Report("Giving the claim %s its old volume back", c.Name)
	claim, err := c.Bind(ctx, c.Saved.Spec)
	if err != nil {
		return err
	}
	c.Saved, c.Locked, c.Fenced = claim, false, false
	return c.Save(ctx)
}

// Bind replaces the deleted claim by one with this spec.
// The volume is reserved before the name is free, so whoever makes the claim first gets that volume.
func (c Claim) Bind(
	ctx context.Context, spec corev1.PersistentVolumeClaimSpec,
) (claim *corev1.PersistentVolumeClaim, err error) {
	if err := c.dropFormerOwners(ctx); err != nil {
		return nil, err
	}
	err = kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		if err := c.Reserve(ctx, spec.VolumeName, c.Name); err != nil {
			return false, err
		}
		claim, err = kube.Find(ctx, c.claims(), c.Name)
		switch {
		case err != nil:
			return false, err
		case claim != nil && claim.DeletionTimestamp == nil:
			return c.bindNew(ctx, claim, spec.VolumeName)
		case claim != nil:
			return false, c.release(ctx, claim, spec.VolumeName)
		}
		replacement := c.withSavedMetadata(&corev1.PersistentVolumeClaim{Spec: spec})
		_, err := c.claims().Create(ctx, replacement, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			return false, nil
		}
		return false, err
	})
	return claim, err
}

// dropFormerOwners keeps the garbage collector from deleting the claim that is made again. It drops owners that
// are pods, which a StatefulSet sets as it scales down, and StatefulSets that have gone. If something other than Hold
// deleted the claim, any owner may be the cause, so it drops them all.
func (c Claim) dropFormerOwners(ctx context.Context) error {
	sets, err := workload.StatefulSets(ctx, c.Client, c.Namespace)
	if err != nil {
		return err
	}
	c.Saved.OwnerReferences = slices.DeleteFunc(c.Saved.OwnerReferences, func(owner metav1.OwnerReference) bool {
		exists := slices.ContainsFunc(sets, func(set appsv1.StatefulSet) bool { return set.UID == owner.UID })
		isSet := owner.APIVersion == "apps/v1" && owner.Kind == "StatefulSet"
		return !c.Locked || workload.IsPod(owner) || isSet && !exists
	})
	return nil
}

// release lets the deleted claim go, once the next claim of its name is sure to get the volume.
func (c Claim) release(ctx context.Context, claim *corev1.PersistentVolumeClaim, volume string) error {
	if slices.Contains(claim.Finalizers, mover.Finalizer) {
		pv, volumeErr := kube.Get(ctx, c.Client.Volumes(), volume)
		replica, err := workload.ReplicaOf(ctx, c.Client, c.Namespace, c.Name)
		if err = cmp.Or(err, volumeErr); err != nil {
			return err
		} else if replica != nil && replica.Running() &&
			!replica.Takes(*pv.Spec.Capacity.Storage(), pv.Spec.VolumeAttributesClassName) {
			c.Report("Waiting, since the StatefulSet's template does not suit %s and would make an empty claim: %s",
				volume, replica.HowToStop())
			return nil
		}
		if volume == c.Saved.Spec.VolumeName { // a pod that has the volume now can keep it
			if err := c.EditClaim(ctx, c.Name, without(protection)); err != nil {
				return err
			}
		}
		return c.RemoveFinalizer(ctx)
	}
	if slices.Contains(claim.Finalizers, protection) {
		return c.AwaitUnused(ctx)
	} else if len(claim.Finalizers) > 0 {
		c.Report("Waiting for the finalizers of the old claim: %s", strings.Join(claim.Finalizers, ", "))
	}
	return nil
}

// withSavedMetadata gives a claim the saved claim's name, labels and owners, and the annotations that are not about
// the old binding.
func (c Claim) withSavedMetadata(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	claim.Name, claim.Namespace = c.Name, c.Namespace
	without(mover.Finalizer)(claim)
	for key, value := range c.Saved.Labels {
		metav1.SetMetaDataLabel(&claim.ObjectMeta, key, value)
	}
	for key, value := range c.Saved.Annotations {
		if domain, _, _ := strings.Cut(key, "/"); !slices.Contains(bindingDomains, domain) || key == BoundByController {
			metav1.SetMetaDataAnnotation(&claim.ObjectMeta, key, value)
		}
	}
	if !c.IsSaved(claim) {
		former := strings.TrimPrefix(c.Saved.Annotations[mover.FormerUIDs]+","+string(c.Saved.UID), ",")
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, mover.FormerUIDs, former)
	}
	if len(claim.OwnerReferences) == 0 {
		claim.OwnerReferences = c.Saved.OwnerReferences
	}
	return claim
}

var bindingDomains = []string{
	"pv.kubernetes.io", "volume.kubernetes.io", "volume.beta.kubernetes.io", "volume.alpha.kubernetes.io",
}

// bindNew binds a new claim of the name to the volume. A StatefulSet may have made that claim from its template.
func (c Claim) bindNew(ctx context.Context, claim *corev1.PersistentVolumeClaim, volume string) (bool, error) {
	if name := claim.Spec.VolumeName; name != "" && name != volume {
		return false, &TakenError{Other: name, Volume: volume}
	}
	wanted := c.withSavedMetadata(claim.DeepCopy())
	wanted.Spec.VolumeName = volume // or else the scheduler may have an empty volume made for it
	delete(wanted.Annotations, workload.WakeKey)
	if equality.Semantic.DeepEqual(wanted, claim) {
		if claim.Status.Phase == corev1.ClaimBound {
			return true, nil
		}
		c.Report("Waiting for the claim to be bound to %s%s", volume, c.Client.Obstacle(ctx, claim))
		// After a conflict, the volume controller waits 15 seconds unless the claim changes.
		metav1.SetMetaDataAnnotation(&wanted.ObjectMeta, workload.WakeKey, "true")
	}
	_, err := c.claims().Update(ctx, wanted, metav1.UpdateOptions{})
	return false, err
}

// EditClaim edits a claim in the same namespace, unless that claim has gone.
func (c Claim) EditClaim(ctx context.Context, name string, edit func(*corev1.PersistentVolumeClaim)) error {
	return kube.IgnoreMissing(kube.Edit(ctx, c.claims(), name, func(claim *corev1.PersistentVolumeClaim) error {
		edit(claim)
		return nil
	}))
}

// RemoveFinalizer lets a locked claim go.
func (c Claim) RemoveFinalizer(ctx context.Context) error {
	return c.EditClaim(ctx, c.Name, without(mover.Finalizer))
}

func without(finalizer string) func(*corev1.PersistentVolumeClaim) {
	return func(claim *corev1.PersistentVolumeClaim) {
		claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(name string) bool { return name == finalizer })
	}
}
