package failover

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/events"
)

const (
	reasonPaused   = "FailoverPaused"
	reasonStarted  = "FailoverStarted"
	reasonSkipped  = "FailoverSkipped"
	reasonMoved    = "FailoverDeleted"
	reasonBlocked  = "FailoverBlocked"
	reasonDetached = "FailoverDetached"
	reasonStale    = "FailoverAwaitsCleanup"
	reasonEnded    = "FailoverEnded"

	reasonPromoting = "FailoverPromoting"
	reasonPromoted  = "FailoverPromoted"
)

func (f *failover) ref() *corev1.ObjectReference { return nodeRef(f.name) }

// reportVolume records an event on the node, and on the pods that wait for the volume elsewhere.
func (f *failover) reportVolume(ctx context.Context, v volume, eventType, reason, format string, args ...any) {
	f.events.Record(f.ref(), eventType, reason, format, args...)
	pods, err := f.client.Pods(v.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "status.phase=Pending"})
	if err != nil {
		klog.ErrorS(err, "Could not find the pods that wait for a claim", "claim", v)
		return
	}
	for i := range pods.Items {
		if pod := &pods.Items[i]; v.usedBy(pod) {
			f.events.Record(events.Pod(pod), eventType, reason, format, args...)
		}
	}
}
