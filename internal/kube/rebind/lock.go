package rebind

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// protection is the finalizer with which Kubernetes keeps a claim that a pod uses.
const protection = "kubernetes.io/pvc-protection"

// IdleInterval is the pause in waits that may last hours, for a person or a backup.
const IdleInterval = time.Second

// ErrDeleted means that the claim is no longer the saved one.
var ErrDeleted = errors.New("something else has deleted the claim or its volume")

// IsSaved reports whether a claim is the saved one, and not a later claim of the same name.
func (s *State) IsSaved(claim *corev1.PersistentVolumeClaim) bool {
	return claim != nil && claim.UID == s.Saved.UID
}

// CheckMovable refuses a claim that has no data, or that is about to go.
func CheckMovable(claim *corev1.PersistentVolumeClaim) error {
	switch owner := slices.IndexFunc(claim.OwnerReferences, workload.IsPod); {
	case claim.DeletionTimestamp != nil:
		return errors.New("the claim is being deleted")
	case claim.Status.Phase == corev1.ClaimLost:
		return fmt.Errorf("the claim has lost its volume %s; see kubectl hawser orphans", claim.Spec.VolumeName)
	case claim.Status.Phase != corev1.ClaimBound:
		return errors.New("the claim is not Bound, so it has no data; delete it, " +
			"and make it again with the other class")
	case owner >= 0:
		return fmt.Errorf("the claim is ephemeral, and ends with the pod %.253q", claim.OwnerReferences[owner].Name)
	}
	return nil
}

// CheckFinalizers refuses a claim with a finalizer that would never go by itself.
func CheckFinalizers(claim *corev1.PersistentVolumeClaim) error {
	for _, finalizer := range OtherFinalizers(claim) {
		if transientFinalizers[finalizer] == "" {
			return fmt.Errorf("the claim's finalizer %s would keep it from being replaced; "+
				"have whatever set that finalizer let the claim go", finalizer)
		}
	}
	return nil
}

// transientFinalizers maps each finalizer that is on a claim only during some work to that work.
var transientFinalizers = map[string]string{
	"snapshot.storage.kubernetes.io/pvc-as-source-protection": "a snapshot or backup of the claim",
	"provisioner.storage.kubernetes.io/cloning-protection":    "the cloning of the claim",
}

// OtherFinalizers returns the finalizers of a claim that a rebinding does not remove.
func OtherFinalizers(claim *corev1.PersistentVolumeClaim) []string {
	return slices.DeleteFunc(slices.Clone(claim.Finalizers), func(name string) bool {
		return name == protection || name == mover.Finalizer
	})
}

// CheckBound returns the claim, or fails if the claim is not the saved one or can no longer be moved.
func (c Claim) CheckBound(ctx context.Context) (*corev1.PersistentVolumeClaim, error) {
	claim, err := kube.Find(ctx, c.claims(), c.Name)
	switch {
	case err != nil:
		return nil, err
	case c.IsSaved(claim) && c.Locked && claim.DeletionTimestamp != nil &&
		slices.Contains(claim.Finalizers, mover.Finalizer):
		return claim, nil
	case !c.IsSaved(claim) || claim.DeletionTimestamp != nil:
		return nil, ErrDeleted
	}
	return claim, CheckMovable(claim)
}

// Hold keeps new pods off the claim by deleting it, while Hawser's finalizer holds it Terminating so that its name
// stays taken. A pod that has the claim already goes on running. The caller must have retained the volume first.
func (c Claim) Hold(ctx context.Context) error {
	err := kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		claim, err := c.CheckBound(ctx)
		if err != nil || claim.DeletionTimestamp != nil {
			return true, err
		} else if c.reportBusy(claim) {
			return false, nil
		}
		claim.ManagedFields = nil
		c.Saved, c.Locked = claim.DeepCopy(), true
		if err := c.Save(ctx); err != nil {
			return false, err
		}
		if !slices.Contains(claim.Finalizers, mover.Finalizer) {
			claim.Finalizers = append(claim.Finalizers, mover.Finalizer)
			if claim, err = c.claims().Update(ctx, claim, metav1.UpdateOptions{}); err != nil {
				return false, err
			}
		}
		c.Report("Keeping pods off the claim %s", c.Name)
		return true, c.claims().Delete(ctx, c.Name, kube.IfUnchanged(claim))
	})
	if err != nil {
		return err
	}
	// The scheduler now refuses the claim. But a pod may name its own node, and kubelet mounts a deleted claim
	// for as long as the claim has the protection finalizer.
	return c.EditClaim(ctx, c.Name, func(claim *corev1.PersistentVolumeClaim) {
		claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(name string) bool {
			return name == protection || c.Abandon && transientFinalizers[name] != ""
		})
	})
}

// IsUser reports whether a pod has the claim and a node, and is not one of OwnPods. A finished pod counts, since it
// keeps the claim from going. A pod without a node does not count, since it cannot start once the claim is held.
func (c Claim) IsUser(pod *corev1.Pod) bool {
	return pod.Spec.NodeName != "" && !slices.Contains(c.OwnPods, pod.Name) && slices.Contains(kube.ClaimsOf(pod), c.Name)
}

// Users returns the pods for which IsUser holds.
func (c Claim) Users(ctx context.Context) ([]corev1.Pod, error) {
	pods, err := workload.Users(ctx, c.Client, c.Namespace, c.Name)
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !c.IsUser(&pod) }), err
}

// reportBusy reports whether a finalizer would block the claim's deletion, and says so.
func (c Claim) reportBusy(claim *corev1.PersistentVolumeClaim) bool {
	for _, name := range OtherFinalizers(claim) {
		if work := transientFinalizers[name]; work == "" || !c.Abandon {
			c.Report("Waiting for %s to end; the claim's pods can run until then",
				cmp.Or(work, "whatever set the finalizer "+name))
			return true
		}
	}
	return false
}

// AwaitFree waits until the claim could be deleted.
func (c Claim) AwaitFree(ctx context.Context) error {
	return kube.Until(ctx, IdleInterval, func() (bool, error) {
		claim, err := c.CheckBound(ctx)
		return err == nil && !c.reportBusy(claim), err
	})
}

// AwaitUnused waits until no pod has the claim.
func (c Claim) AwaitUnused(ctx context.Context) error {
	var users []corev1.Pod
	return kube.Until(ctx, IdleInterval, func() (_ bool, err error) {
		users, err = c.reportUsers(ctx, users)
		return len(users) == 0, err
	})
}

// AwaitIdle waits until no pod has the claim and the claim could be deleted. While a finalizer would block the
// deletion, AwaitIdle asks for no pod to be stopped.
func (c Claim) AwaitIdle(ctx context.Context) error {
	var users []corev1.Pod
	return kube.Until(ctx, IdleInterval, func() (bool, error) {
		claim, err := c.CheckBound(ctx)
		if err != nil || c.reportBusy(claim) {
			return false, err
		}
		users, err = c.reportUsers(ctx, users)
		return len(users) == 0, err
	})
}

// reportUsers returns the claim's users, and reports how to stop them. To spare the API server, it lists the pods again
// only when the first of the users that it last returned has gone.
func (c Claim) reportUsers(ctx context.Context, users []corev1.Pod) (_ []corev1.Pod, err error) {
	var first *corev1.Pod
	if len(users) > 0 {
		if first, err = kube.Find(ctx, c.Client.Pods(c.Namespace), users[0].Name); err != nil {
			return nil, err
		}
	}
	if first != nil && first.UID == users[0].UID {
		users[0] = *first
	} else if users, err = c.Users(ctx); err != nil || len(users) == 0 {
		return nil, err
	}
	advice, err := workload.HowToStop(ctx, c.Client, users)
	if err == nil {
		c.Report("Waiting until no pod has the claim: %s", advice.Text)
	}
	return users, err
}
