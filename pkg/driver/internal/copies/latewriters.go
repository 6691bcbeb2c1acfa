package copies

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// lockWait is how long a pause waits for a call that has the volume, rather than waste all that has been copied.
const lockWait = 5 * time.Minute

// lateWriters are the backends.Writers of a backup whose cut may be hours away. They lock the volume only while
// they pause it, so that it can be staged, unstaged and grown meanwhile.
type lateWriters struct {
	*Manager
	ctx context.Context
	u   upload
	// withPods is set by Pods.Include.
	withPods bool
}

// withWriters runs work in an operation of its own, whose locks on the volume's mounts end with it.
func (w *lateWriters) withWriters(work func(backends.Writers) error) (err error) {
	spec := operation.Spec{Name: "PauseForBackup", Limit: operation.LongLimit, Background: true}
	_ = poll.While(w.ctx, lockWait, fault.Busy, func() (lockErr error) { // err has the last result
		err = w.Runner.Run(w.ctx, spec, func(ctx context.Context) error {
			writers, err := w.Writers.LockForCopy(ctx, w.u.Store.Store, rand.Text(), w.u.Volume.Handle)
			if lockErr = err; err != nil {
				return err
			}
			backends.PodsOf(writers).Include(w.withPods)
			return work(writers)
		})
		return lockErr
	})
	return err
}

func (w *lateWriters) Pause(work func() error) error {
	return w.withWriters(func(writers backends.Writers) error { return writers.Pause(work) })
}

func (w *lateWriters) Raw() (raw bool) {
	_ = w.withWriters(func(writers backends.Writers) error { // Pause reports a failure
		raw = writers.Raw()
		return nil
	})
	return raw
}

func (w *lateWriters) Pods() backends.Pods { return latePods{w} }

type latePods struct{ writers *lateWriters }

func (p latePods) Include(pods bool) { p.writers.withPods = pods }

func (p latePods) Flush() error {
	return p.writers.withWriters(func(writers backends.Writers) error { return backends.PodsOf(writers).Flush() })
}
