package cutover

import (
	"context"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube"
)

// killTime is how long kubelet may need, beyond a pod's grace period, to end its containers.
const killTime = 5 * time.Second

// lingering notices a pod that is forced away, whose containers go on writing for up to its grace period.
// Kubelet gives a pod a final phase before it deletes the pod, and only a watch is sure to see whether that happened.
type lingering struct {
	*Unit
	mu sync.Mutex
	// running has the users that the watch has not yet seen end.
	running map[types.UID]bool
	// The containers of this pod may run until this time.
	pod   string
	until time.Time
}

// watchUsers watches until the context ends. It does without a watch that is refused, and on a lost node, whose pods
// cannot be waited for.
func (u *Unit) watchUsers(ctx context.Context) *lingering {
	l := &lingering{Unit: u, running: map[types.UID]bool{}}
	if u.Lost != "" {
		return l
	}
	pods, isUser := u.API.Pods(u.Namespace), u.userTest()
	w, err := pods.Watch(ctx, metav1.ListOptions{})
	go func() {
		for ; err == nil; w, err = pods.Watch(ctx, metav1.ListOptions{}) { // the API server ends a watch after a while
			for event := range w.ResultChan() {
				if pod, ok := event.Object.(*corev1.Pod); ok && isUser(pod) {
					l.note(pod, event.Type == watch.Deleted)
				}
			}
			l.mu.Lock()
			clear(l.running)
			l.mu.Unlock()
			select {
			case <-ctx.Done():
				return
			case <-time.After(kube.PollInterval):
			}
		}
	}()
	return l
}

func (l *lingering) note(pod *corev1.Pod, deleted bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.running, pod.UID)
	grace := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
	switch end := time.Now().Add(time.Duration(grace)*time.Second + killTime); {
	case kube.Finished(pod) || !hasRun(*pod):
	case !deleted:
		l.running[pod.UID] = true
	case end.After(l.until):
		l.pod, l.until = pod.Name, end
	}
}

// await returns once no container of a pod that has gone can be running.
func (l *lingering) await(ctx context.Context) error {
	return kube.Until(ctx, kube.PollInterval/10, func() (bool, error) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if time.Now().Before(l.until) {
			l.Say("Waiting until %s, since the pod %s was forced away and may still write. "+
				"If its containers have ended, interrupt this and run it again", l.until.Format(time.TimeOnly), l.pod)
			return false, nil
		}
		return len(l.running) == 0, nil
	})
}
