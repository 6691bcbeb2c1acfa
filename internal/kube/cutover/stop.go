package cutover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// ErrBudget means that a PodDisruptionBudget does not allow the pods to stop now.
var ErrBudget = errors.New("a PodDisruptionBudget does not allow it; give --override-budget to go on anyway")

// Users returns the pods that have a node and any of the claims, but not the Copier's.
func (u *Unit) Users(ctx context.Context) ([]corev1.Pod, error) {
	pods, err := kube.All[corev1.Pod](ctx, u.API.Pods(u.Namespace))
	isUser := u.userTest()
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !isUser(&pod) }), err
}

// userTest returns a function that does not read the journal, so another goroutine can call it.
func (u *Unit) userTest() func(*corev1.Pod) bool {
	var claims []rebind.Claim
	for _, m := range u.Members {
		claims = append(claims, u.Binding(m))
	}
	return func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(claims, func(claim rebind.Claim) bool { return claim.IsUser(pod) })
	}
}

// hasRun reports whether a pod may have written to its volumes.
func hasRun(pod corev1.Pod) bool {
	started := func(c corev1.ContainerStatus) bool { return c.State.Waiting == nil || c.RestartCount > 0 }
	return pod.Status.Phase != corev1.PodPending ||
		slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), started)
}

// fence returns once every claim is held, no pod has one, and none can get one.
func (u *Unit) fence(ctx context.Context) error {
	if !slices.ContainsFunc(u.Members, isOpen) {
		return nil
	}
	ctx, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	containers := u.watchUsers(ctx)
	hold := func(ctx context.Context, m *Member) error { return u.Binding(m).Hold(ctx) }
	// A pod may have started just before the hold, so the users are listed after it.
	vacate := u.forAll(func(ctx context.Context, m *Member) error { return u.Binding(m).AwaitUnused(ctx) })
	if u.Evict {
		vacate = u.evict
	}
	if len(u.Copies()) > 0 { // arming takes a while, so what it waited for is checked again after it
		if err := steps(ctx, u.awaitStoppable, u.copier(Copier.Arm)); err != nil {
			return err
		}
	}
	if err := steps(ctx, u.awaitStoppable, u.forAll(u.retainOld), u.forAll(hold), vacate, containers.await); err != nil {
		return err
	}
	for _, m := range u.Members {
		m.Fenced = true
	}
	return u.Save(ctx)
}

// StopPods is for a Copier that cannot read a claim while its pod runs. It holds no claim, so the Copier must keep
// a replacement off.
func (u *Unit) StopPods(ctx context.Context) error {
	if err := u.awaitStoppable(ctx); err != nil || !u.Evict {
		return err
	}
	return u.evict(ctx)
}

// awaitStoppable waits until the pods may be evicted, or until a person has stopped them.
func (u *Unit) awaitStoppable(ctx context.Context) error {
	free := u.forAll(func(ctx context.Context, m *Member) error { return u.Binding(m).AwaitFree(ctx) })
	if !u.Evict {
		idle := func(ctx context.Context, m *Member) error { return u.Binding(m).AwaitIdle(ctx) }
		return steps(ctx, free, u.hook(u.BeforeStop), u.forAll(idle))
	}
	return kube.Until(ctx, rebind.IdleInterval, func() (bool, error) {
		err := steps(ctx, free, u.hook(u.BeforeStop), u.checkEviction)
		if errors.Is(err, ErrBudget) {
			u.Say("Waiting, since %v", err)
			return false, nil
		}
		return true, err
	})
}

// checkEviction refuses pods that nothing would replace or that would lose data, and tries the eviction as a dry run.
func (u *Unit) checkEviction(ctx context.Context) error {
	users, err := u.Users(ctx)
	if err != nil {
		return err
	} else if risk, err := workload.Erases(ctx, u.API, users, false); risk != "" || err != nil {
		return cmp.Or(err, errors.New(risk))
	}
	users = slices.DeleteFunc(users, func(pod corev1.Pod) bool {
		return kube.Finished(&pod) || pod.DeletionTimestamp != nil
	})
	if err := u.checkEmptyDirs(users); err != nil {
		return err
	}
	for i := range users {
		pod := &users[i]
		if err := workload.CheckReplaced(ctx, u.API, pod); err != nil {
			return err
		} else if err := u.remove(ctx, pod, metav1.DryRunAll); err != nil {
			return err
		}
	}
	users = slices.DeleteFunc(users, func(pod corev1.Pod) bool {
		return pod.Spec.NodeName == u.Lost || !workload.IsReady(&pod)
	})
	if len(users) < 2 || u.OverrideBudget {
		return nil
	}
	return u.checkBudgets(ctx, users)
}

// checkBudgets judges pods together, since a dry run judges each as if it were the only one.
func (u *Unit) checkBudgets(ctx context.Context, pods []corev1.Pod) error {
	budgets, err := kube.All[policyv1.PodDisruptionBudget](ctx, u.API.PolicyV1().PodDisruptionBudgets(u.Namespace))
	for _, budget := range budgets {
		selector, err := metav1.LabelSelectorAsSelector(budget.Spec.Selector)
		if err != nil {
			continue // as the API server does
		}
		var covered []string
		for _, pod := range pods {
			if selector.Matches(labels.Set(pod.Labels)) {
				covered = append(covered, pod.Name)
			}
		}
		if allowed := int(budget.Status.DisruptionsAllowed); len(covered) > allowed {
			return fmt.Errorf("the pods %s must stop together, and %s lets %d stop: %w",
				strings.Join(covered, ", "), budget.Name, allowed, ErrBudget)
		}
	}
	return err
}

// remove stops one pod, and never a later pod of the same name.
func (u *Unit) remove(ctx context.Context, pod *corev1.Pod, dryRun ...string) (err error) {
	options := metav1.DeleteOptions{DryRun: dryRun, Preconditions: &metav1.Preconditions{UID: &pod.UID}}
	if grace := pod.Spec.TerminationGracePeriodSeconds; grace != nil && *grace == 0 {
		options.GracePeriodSeconds = new(int64(1)) // or the pod would go at once, while its containers still write
	}
	switch pods := u.API.Pods(u.Namespace); {
	case pod.Spec.NodeName == u.Lost && len(dryRun) == 0:
		err = u.API.ForceDelete(ctx, pod)
	case pod.DeletionTimestamp != nil:
	case u.OverrideBudget || pod.Spec.NodeName == u.Lost:
		err = pods.Delete(ctx, pod.Name, options)
	default:
		name := metav1.ObjectMeta{Namespace: u.Namespace, Name: pod.Name}
		err = pods.EvictV1(ctx, &policyv1.Eviction{ObjectMeta: name, DeleteOptions: &options})
	}
	if apierrors.IsTooManyRequests(err) {
		return fmt.Errorf("the pod %s must stop, and %w", pod.Name, ErrBudget)
	} else if apierrors.IsConflict(err) { // the pod has been replaced
		return nil
	}
	return kube.IgnoreMissing(err)
}

// evict stops the pods that have the claims now, and waits until they have gone. It leaves their replacements alone,
// which cannot mount a claim that is held.
func (u *Unit) evict(ctx context.Context) error {
	users, err := u.Users(ctx)
	if err != nil {
		return err
	}
	return kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		var left []corev1.Pod
		var names []string
		var refusal error
		for _, user := range users {
			pod, err := kube.Find(ctx, u.API.Pods(u.Namespace), user.Name)
			if pod != nil && pod.UID == user.UID {
				left, names = append(left, user), append(names, user.Name)
				err = u.remove(ctx, pod)
			}
			if errors.Is(err, ErrBudget) {
				refusal = err
			} else if err != nil {
				return false, err
			}
		}
		if users = left; refusal != nil {
			u.Say("Waiting, since %v", refusal)
		} else if len(left) > 0 {
			u.Say("Stopping %s", strings.Join(names, ", "))
		}
		return len(left) == 0, nil
	})
}

// wake has the StatefulSets of some claims make their pods now. Nothing depends on it, so it ignores errors.
func (u *Unit) wake(ctx context.Context, members []*Member) {
	if u.Evict {
		workload.Wake(ctx, u.API, u.Namespace, collect(members, (*Member).Name))
	}
}
