package backends

import (
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// PodPauseLimit bounds the time for which a pod is paused.
const PodPauseLimit = 10 * time.Second

// ErrNoPods means that no pod is known to write to the volumes, so that there is nothing to pause.
var ErrNoPods = fault.Precondition.Errorf("no pod is known to write to the volume")

// ErrWritesPending means that the pods can be paused, but that a write of theirs may still be under way.
var ErrWritesPending = fault.Unavailable.Errorf("a task of a pod did not leave its system call")

// Pods are the pods that write to directories and raw block volumes, which have no filesystem of their own to freeze.
type Pods interface {
	// Flush returns once the writes that the pods had begun have reached the store. In a node-local store it pauses
	// them for a moment, and in any other it has their nodes write out what they cache.
	// Any error but ErrWritesPending says why the pods cannot be paused.
	Flush() error
	// Include says whether Writers.Pause is to pause the pods too, for at most PodPauseLimit. Such a Pause fails unless
	// the pods stayed paused for all of the work. Asynchronous I/O that they had begun may still land meanwhile.
	Include(pods bool)
}

// PodsOf returns the pods among the writers. Writers that know of pods have the method Pods.
func PodsOf(w Writers) Pods {
	if known, ok := w.(interface{ Pods() Pods }); ok {
		return known.Pods()
	}
	return noPods{}
}

type noPods struct{}

func (noPods) Flush() error { return ErrNoPods }
func (noPods) Include(bool) {}
