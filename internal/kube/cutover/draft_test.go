package cutover_test

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/cutover"
)

func TestAWaitForASnapshotDoesNotReadAsAFailure(t *testing.T) {
	t.Parallel()
	for warning, passes := range map[string]bool{"not bound": true, "is not Ready": true, "is being deleted": false} {
		synctest.Test(t, func(t *testing.T) {
			c, out := database(t, 1), new(strings.Builder)
			e := engine(c, out)
			e.Progress = func(_ context.Context, draft *corev1.PersistentVolumeClaim) string {
				event := corev1.Event{Type: corev1.EventTypeWarning, InvolvedObject: corev1.ObjectReference{UID: draft.UID}}
				event.Namespace, event.Name = "ns", "warning"
				event.Message = "error getting handle for DataSource Type VolumeSnapshot: snapshot data-db-0 " + warning
				c.Put(&event)
				return ""
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			err := run(ctx, e, cutover.Target{}, false, "data-db-0")
			if text := out.String(); strings.Contains(text, "error") == passes ||
				strings.Contains(text, "Waiting for the VolumeSnapshot data-db-0") != passes {
				t.Errorf("while the snapshot %s: %v\n%s", warning, err, text)
			}
		})
	}
}
