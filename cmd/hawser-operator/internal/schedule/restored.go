package schedule

import (
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// A restore gives up writes that the claim's newest backups still hold, and that a rebuilt cluster would get back.
// So each schedule makes an extra backup after a restore. That backup shares the number of the one before it and pushes
// out none, since a person who looks for the right instant may restore many times. For the same reason a tenant gains
// nothing by writing the annotation.

// afterRestore is time for the pod's other claims to be annotated, and for the pod to start.
const afterRestore = time.Minute

// owes reports whether the claim was restored by this time, and the schedule has started no backup of it since.
func (v *view) owes(c *claim, s Schedule, by time.Time) bool {
	text := c.Annotations[wellknown.RestoredAt]
	if text == "" {
		return false
	}
	at, err := time.Parse(time.RFC3339, text)
	// A claim that is made again from a saved manifest has the annotation too. It may be empty, and an early backup
	// would hide the earlier claim's from a rebuild.
	if err != nil || at.Before(c.CreationTimestamp.Time) && c.Spec.DataSource == nil {
		return false
	}
	return !at.After(by) && !slices.ContainsFunc(c.history(), func(b *backup) bool {
		return b.Labels[scheduleLabel] == s.name && b.target == s.target && !v.future(b.started()) &&
			!b.CreationTimestamp.Time.Before(at)
	})
}
