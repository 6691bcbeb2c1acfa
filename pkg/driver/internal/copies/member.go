package copies

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/meeting"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
)

const (
	// holdLimit is how long a paused member waits for the others. It leaves time for a cut within node.PauseLimit.
	holdLimit = 8 * time.Second
	// maxReason bounds what a backup records of an error.
	maxReason = 400
)

// waits says how long a member waits for the others to reach each stage, and what they have not done if it gives up.
// Nothing is paused before PodsPaused. A member that is Ready may wait for another's whole first upload.
var waits = map[meeting.Stage]struct {
	limit time.Duration
	what  string
}{
	meeting.Present:    {time.Hour, "reach the target"},
	meeting.Ready:      {operation.LongLimit / 2, "copy its data"},
	meeting.Flushed:    {time.Minute, "write out its cache"},
	meeting.PodsPaused: {holdLimit, "pause its pods"},
	meeting.OthersHeld: {time.Minute, "freeze"},
	meeting.Held:       {holdLimit, "freeze or, if it is a raw block volume, to be captured"},
}

// member is the backends.SetWriters of one volume of a set. It locks the volume's mounts only while it pauses them,
// so that pods can come and go while it waits for the other members.
type member struct {
	lateWriters
	seat meeting.Seat
	// State is the last that was heard, but its Mixed is never cleared.
	meeting.State
	paused, left bool
	// rawElsewhere means that the last flush found a network volume staged as a raw block volume.
	rawElsewhere bool
	// reached is the member's own stage, which it has had since then.
	reached meeting.Stage
	since   time.Time
}

// begin ties the member's waits to a capture, and keeps the volume fit to copy for the rest of that operation.
func (w *member) begin(capture context.Context) error {
	w.ctx = capture
	return poll.While(capture, node.PauseLimit, fault.Busy, func() error {
		return operation.Share(capture, node.ContentsKey(w.u.volumeID))
	})
}

func (w *member) take(step meeting.Step) {
	if w.left {
		return
	}
	mixed := w.Mixed
	w.State, w.left = w.seat(step), step.Leave
	w.Mixed = cmp.Or(mixed, w.Mixed)
}

func (w *member) reason(format string, args ...any) string {
	return fmt.Sprintf("%.*s", maxReason, operation.Redact(w.ctx, fmt.Sprintf(format, args...)))
}

// spoil makes the set mixed. The reason continues a sentence that begins with the volume's id.
func (w *member) spoil(format string, args ...any) {
	reason := w.u.volumeID + " " + w.reason(format, args...)
	w.take(meeting.Step{Trouble: reason})
	w.Mixed = cmp.Or(w.Mixed, reason)
}

// leave gives up the seat, unless that has been done.
func (w *member) leave(err error) {
	step := meeting.Step{Leave: true}
	if err != nil {
		step.Trouble = w.reason("the backup of %s failed: %v", w.u.volumeID, err)
	} else if w.Passed < meeting.Held {
		step.Trouble = w.u.volumeID + " was taken before the others were ready"
	}
	w.take(step)
}

// reach waits a moment, and reports whether all members have reached the stage or the set is mixed.
func (w *member) reach(stage meeting.Stage) bool {
	if w.reached < stage {
		w.reached, w.since = stage, time.Now()
	}
	switch wait := waits[stage]; {
	case w.Mixed != "" || w.Passed >= stage:
	case w.ctx.Err() != nil:
		w.spoil("was given up while it waited for the others")
	case time.Since(w.since) > wait.limit:
		w.spoil("waited over %v for another member to %s", wait.limit, wait.what)
	default:
		w.take(meeting.Step{Reach: stage})
	}
	return w.Mixed != "" || w.Passed >= stage
}

func (w *member) await(stage meeting.Stage) {
	for done := false; !done; {
		done = w.reach(stage)
	}
}

// refusal is the error of a group's member once the group is mixed. Other sets go on.
func (w *member) refusal() error {
	if w.Mixed == "" || !w.u.set.whole {
		return nil
	}
	return notOneInstant(w.Mixed)
}

func notOneInstant(why string) error {
	return fault.Precondition.Errorf("the group cannot be backed up as one instant: %s", why)
}

// cut says what is proven of a capture that has succeeded, and that its store dates at this time.
func (w *member) cut(created time.Time) jobs.Cut {
	if !w.paused {
		w.spoil("was taken without a pause")
	}
	cut := jobs.Cut{Namespace: w.u.set.namespace, Created: created, Mixed: w.Mixed}
	if w.Mixed == "" {
		cut.Instant = w.Instant
	}
	return cut
}

// checkRaw makes a raw volume the set's one member that is not paused, or else makes the set mixed.
func (w *member) checkRaw(raw bool) {
	if !raw {
		return
	}
	if w.take(meeting.Step{Unpaused: true}); w.Unpaused != w.u.volumeID {
		w.spoil("is a raw block volume in use, which cannot be frozen, and so is %s", w.Unpaused)
	}
}

func (w *member) CutNow() bool { return w.reach(meeting.Ready) }

func (w *member) Flush() error {
	return w.withWriters(func(writers backends.Writers) error {
		if !volumes.Freezes(writers) && !writers.Raw() {
			return nil
		} else if !w.u.Store.NodeLocal() { // the cut reports any other trouble
			w.rawElsewhere = errors.Is(backends.Flush(volumes.Strict(writers)), node.RawBlock)
			return nil
		}
		return backends.Flush(writers)
	})
}

func (w *member) Pause(work func() error) error {
	if w.paused {
		w.spoil("had to be paused a second time")
	}
	w.paused = true
	if w.await(meeting.Ready); w.Mixed == "" {
		if err := w.Flush(); err != nil {
			return err
		}
	}
	w.await(meeting.Flushed)
	return w.withWriters(func(writers backends.Writers) error {
		raw := w.rawElsewhere || writers.Raw()
		if w.checkRaw(raw); raw && w.Mixed == "" {
			return cmp.Or(w.cutUnpaused(writers, work), w.refusal())
		} else if volumes.Freezes(writers) {
			w.await(meeting.PodsPaused)
		}
		if w.Mixed == "" {
			if began, err := w.pauseTogether(writers, work); began {
				return cmp.Or(err, w.refusal())
			}
		}
		if err := w.refusal(); err != nil {
			return err
		}
		return writers.Pause(work)
	})
}

// cutUnpaused runs work while all other members are held. A store captures a raw volume at one instant or fails.
func (w *member) cutUnpaused(writers backends.Writers, work func() error) error {
	err := writers.Pause(func() error {
		w.await(meeting.OthersHeld)
		if err := work(); err != nil {
			return err
		}
		w.await(meeting.Held)
		return nil
	})
	if err != nil { // the store's own error has not been cleared of secrets yet
		w.spoil("is a raw block volume in use, and could not be captured while the others were paused")
	}
	return err
}

// pauseTogether reports whether work began. If it did not, the set is mixed.
func (w *member) pauseTogether(writers backends.Writers, work func() error) (began bool, err error) {
	var workErr error
	err = volumes.Strict(writers).Pause(func() error {
		began = true
		w.await(meeting.Held)
		workErr = work()
		return workErr
	})
	switch {
	case workErr != nil: // the store's own error has not been cleared of secrets yet
		w.spoil("could not be captured during the pause")
	case err != nil:
		w.spoil("could not be held still: %v", err)
		if s := w.u.Store; !s.NodeLocal() && s.Traits.ShareType == "" { // its snapshot is one instant without a pause
			err = nil
		}
	case !volumes.Freezes(writers):
		err = w.withWriters(func(now backends.Writers) error {
			if volumes.Freezes(now) || now.Raw() {
				w.spoil("was mounted during the pause")
			}
			return nil
		})
	}
	return began, err
}
