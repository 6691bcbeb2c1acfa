package failover

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/events"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// failover is the work on one lost or recovering node.
type failover struct {
	*Controller
	name string
	// node and record are read anew at each step.
	node   *corev1.Node
	record record

	// since is when the node became unreachable by the control plane's clock. noticed is by this program's clock.
	since, noticed time.Time
	// early is true while the node has vanished, and Kubernetes has yet to show it as unreachable.
	early bool

	state   state
	entered time.Time
	// chosen is when the node's pods were last examined, and staying is how many of them could not move.
	chosen  time.Time
	staying int
}

// step does what can be done now, and returns how long to wait before the next. Zero means that all is done.
//
// The order matters: a volume whose pod still exists is attached to its node again, which can revive a stale mount.
// So the record and the taint come first, then the pods go, and only then are the volumes released.
func (f *failover) step(ctx context.Context) (wait time.Duration, err error) {
	f.node, err = kube.Get(ctx, f.client.CoreV1().Nodes(), f.name)
	if apierrors.IsNotFound(err) {
		return 0, nil
	} else if err != nil {
		f.doubt(everyNode)
		return 0, err
	}
	if f.record, err = readRecord(f.node); err != nil {
		f.enter(paused)
		f.events.Warn(f.ref(), reasonPaused, "%v", err)
		return seldom, nil
	}
	since, lost := unreachableSince(f.node)
	if !since.Equal(f.since) {
		f.since, f.noticed = since, time.Now()
	}
	f.early = !lost && f.vanished(f.name)
	lost = lost || f.early
	state := idle
	if !lost {
		f.chosen, f.staying = time.Time{}, 0
	} else if wait, state, err = f.begin(ctx); err != nil {
		return 0, err
	}
	if len(f.record.Volumes) == 0 {
		f.enter(state)
		return wait, nil
	}
	pods, err := f.pods(ctx)
	if err != nil {
		return 0, err
	}
	if slices.ContainsFunc(f.record.Volumes, func(v volume) bool { return !v.Detached }) {
		f.enter(detaching)
		return f.release(ctx, pods, lost)
	}
	if lost || kube.Readiness(f.node).Status != corev1.ConditionTrue {
		f.enter(fenced)
		return max(wait, soon), nil
	}
	f.enter(cleaning)
	return soon, f.untaintIfClean(ctx, pods)
}

// begin adds to the record the pods that can move, once the time has come.
func (f *failover) begin(ctx context.Context) (time.Duration, state, error) {
	due, why := f.noticed.Add(f.After), "has been unreachable since "+f.since.UTC().Format(time.RFC3339)
	if f.early {
		due, why = time.Now(), "has stopped renewing its lease, and answers no connection"
	}
	if wait := max(time.Until(due), time.Until(f.chosen.Add(seldom))); wait > 0 {
		return wait, idle, nil
	}
	beats, err := f.readHeartbeats(ctx)
	if err != nil {
		return 0, idle, err
	}
	if !f.mayBegin(beats) {
		return soon, paused, nil
	}
	if f.MaxLag > 0 {
		f.promoteSoon(f.name, beats[f.name].renewed)
	}
	pods, err := f.pods(ctx)
	if err != nil {
		return 0, idle, err
	}
	candidates, err := f.choose(ctx, pods)
	if err != nil {
		return 0, idle, err
	}
	abandoned, err := f.abandoned(ctx, pods, candidates)
	if err != nil {
		return 0, idle, err
	}
	f.addVolumes(abandoned, due)
	moving := 0
	for _, c := range candidates {
		if c.obstacle != "" {
			continue
		}
		moving++
		f.record.Pods = append(f.record.Pods, c.pod.UID)
		f.addVolumes(c.volumes, due)
	}
	if moving > 0 || len(abandoned) > 0 {
		if err := f.save(ctx); err != nil {
			return 0, idle, err
		}
		f.events.Warn(f.ref(), reasonStarted,
			"The node %s. Of its %d pods with claims, %d will move, and %d volumes that no pod uses",
			why, len(candidates), moving, len(abandoned))
	}
	for _, c := range candidates {
		if c.obstacle != "" && !c.promoted {
			f.events.Warn(events.Pod(c.pod), reasonSkipped, "The node %s is unreachable, but the pod stays: %s",
				f.name, c.obstacle)
		}
	}
	f.chosen, f.staying = time.Now(), len(candidates)-moving
	return seldom, idle, nil
}

// addVolumes adds volumes to the record.
func (f *failover) addVolumes(volumes []volume, due time.Time) {
	for _, v := range volumes {
		same := func(noted volume) bool { return noted.Attachment == v.Attachment && noted.String() == v.String() }
		v.Due = due
		if !slices.ContainsFunc(f.record.Volumes, same) {
			f.record.Volumes = append(f.record.Volumes, v)
		}
	}
}

// release deletes the recorded pods, and then has Kubernetes detach their volumes.
func (f *failover) release(ctx context.Context, pods []corev1.Pod, lost bool) (time.Duration, error) {
	doomed := slices.DeleteFunc(slices.Clone(pods), func(pod corev1.Pod) bool {
		grace := pod.DeletionGracePeriodSeconds
		return !slices.Contains(f.record.Pods, pod.UID) || grace != nil && *grace == 0 && !kube.AwaitedByJob(&pod)
	})
	if !lost && len(doomed) > 0 && len(doomed) == len(f.record.Pods) {
		f.record = record{}
		return eagerly, f.finish(ctx, "The node came back before any pod had moved")
	}
	for i := range doomed {
		if err := f.client.ForceDelete(ctx, &doomed[i]); apierrors.IsNotFound(err) {
			continue
		} else if err != nil {
			f.events.Warn(events.Pod(&doomed[i]), reasonBlocked, "The pod could not be deleted: %v", err)
			return 0, err
		}
		f.metrics.moved.Inc()
		f.events.Warn(events.Pod(&doomed[i]), reasonMoved,
			"Deleted, since the node %s is unreachable. Its replacement starts once that node is cut off", f.name)
	}
	if len(doomed) > 0 {
		return time.Nanosecond, nil // look again, since a finalizer may keep a pod
	}
	if lost { // on a node that is back, kubelet maintains volumesInUse
		if err := f.clearInUse(ctx, pods); err != nil {
			return 0, err
		}
	}
	return f.awaitDetach(ctx, pods, lost)
}

// inUsePrefix goes before a volume's id in a node's volumesInUse.
const inUsePrefix = "kubernetes.io/csi/" + wellknown.NetworkDriver + "^"

// clearInUse lets Kubernetes detach at once, and not after the six minutes that it gives a node to unmount.
func (f *failover) clearInUse(ctx context.Context, pods []corev1.Pod) error {
	free := map[corev1.UniqueVolumeName]bool{}
	for _, v := range f.record.Volumes {
		free[corev1.UniqueVolumeName(inUsePrefix+v.ID)] = !v.Detached && userOf(v, pods) == nil
	}
	inUse := f.node.Status.VolumesInUse
	left := slices.DeleteFunc(slices.Clone(inUse), func(name corev1.UniqueVolumeName) bool { return free[name] })
	if len(left) == len(inUse) {
		return nil
	}
	return f.patchNode(ctx, kube.Fields{
		"metadata": kube.Fields{"resourceVersion": f.node.ResourceVersion},
		"status":   kube.Fields{"volumesInUse": left},
	}, "status")
}

func userOf(v volume, pods []corev1.Pod) *corev1.Pod {
	for i := range pods {
		if v.usedBy(&pods[i]) {
			return &pods[i]
		}
	}
	return nil
}

// patience is how long a detach is watched closely, and how long a pod may linger before an event says so.
const patience = 20 * time.Second

// awaitDetach notes each volume whose VolumeAttachment has gone. Only the attacher removes one, after the fence.
func (f *failover) awaitDetach(ctx context.Context, pods []corev1.Pod, lost bool) (time.Duration, error) {
	var kept, detached []volume
	wait := soon
	for _, v := range f.record.Volumes {
		if v.Detached {
			kept = append(kept, v)
			continue
		}
		attachment, err := f.attachment(ctx, v.ID)
		switch user := userOf(v, pods); {
		case apierrors.IsNotFound(err), err == nil && attachment.UID != v.Attachment:
			v.Detached = true
			detached = append(detached, v)
		case err != nil:
			return 0, err
		case attachment.Status.DetachError != nil:
			f.reportVolume(ctx, v, corev1.EventTypeWarning, reasonBlocked, "The node %s is not cut off from the claim %s: %s",
				f.name, v, attachment.Status.DetachError.Message)
		case user != nil && !lost && attachment.DeletionTimestamp == nil && user.DeletionTimestamp == nil:
			continue // the node was never fenced, and a pod there needs the volume again
		case time.Since(v.Due) < patience:
			wait = eagerly
		case user != nil:
			f.reportVolume(ctx, v, corev1.EventTypeWarning, reasonBlocked,
				"The claim %s stays on the node %s while the pod %s, which has the finalizers %q, uses it there",
				v, f.name, user.Name, user.Finalizers)
		default:
			f.reportVolume(ctx, v, corev1.EventTypeWarning, reasonBlocked,
				"The claim %s has not left the node %s yet; if that lasts, check the hawser-controller pods", v, f.name)
		}
		kept = append(kept, v)
	}
	if len(detached) == 0 && len(kept) == len(f.record.Volumes) {
		return wait, nil
	}
	f.record.Volumes = kept
	if err := f.save(ctx); err != nil {
		return 0, err
	}
	for _, v := range detached {
		took := time.Since(v.Due)
		f.metrics.duration.Observe(took.Seconds())
		f.reportVolume(ctx, v, corev1.EventTypeNormal, reasonDetached,
			"The claim %s is free of the node %s, %.1f s after failover was due", v, f.name, took.Seconds())
	}
	return eagerly, nil
}
