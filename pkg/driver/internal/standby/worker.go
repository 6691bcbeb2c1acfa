package standby

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// The pause after a failed pass doubles within these bounds, and is at least as long as a pass that had begun to send.
const soonestRetry, latestRetry = 50 * time.Millisecond, 5 * time.Second

// worker asks for the passes of one set.
type worker struct {
	stop context.CancelFunc
	done chan struct{}
	// asked takes a channel for the outcome of a pass that is to begin now.
	asked chan chan<- error
}

// suspend keeps workers off these volumes until resume, and returns the workers that it has told to stop.
func (m *Manager) suspend(volumes []string) (stopping []*worker) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, volume := range volumes {
		m.held[volume] = true
		set := m.records[volume].Set
		if w := m.workers[set]; w != nil {
			w.stop()
			delete(m.workers, set)
			stopping = append(stopping, w)
		}
	}
	return stopping
}

// resume starts a worker for each set that lacks one, and has no member that is held or sealed.
func (m *Manager) resume(volumes ...string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, volume := range volumes {
		delete(m.held, volume)
	}
	stopped := map[string]bool{"": true}
	for _, r := range m.records {
		stopped[r.Set] = stopped[r.Set] || r.Sealed || m.held[r.Volume]
	}
	for set, stopped := range stopped {
		if stopped || m.workers[set] != nil || m.life.Err() != nil {
			continue
		}
		ctx, stop := context.WithCancel(m.life)
		w := &worker{stop, make(chan struct{}), make(chan chan<- error)}
		m.workers[set] = w
		m.running.Go(func() {
			defer close(w.done)
			m.work(ctx, set, w.asked)
		})
	}
}

func (m *Manager) work(ctx context.Context, set string, asked <-chan chan<- error) {
	defer m.saveLag(set)
	spec := operation.Spec{
		Name: "ReceiveStandby", Subject: m.members(set)[0].Volume, Limit: operation.LongLimit, Background: true,
	}
	pass := new(receiver)
	for wait, retry := time.Duration(0), soonestRetry; ; {
		members := m.members(set)
		due := time.After(wait)
		if members[0].Every == 0 && commonInstant(members) != "" && !members[0].Diverged {
			due = nil
		}
		var outcome chan<- error
		select {
		case <-ctx.Done():
			return
		case outcome = <-asked:
		case <-due:
		}
		began := time.Now()
		pass = &receiver{Manager: m, set: set, flush: outcome != nil, afterIdle: pass.idle}
		err := m.Runner.Run(ctx, spec, pass.run)
		if ctx.Err() != nil {
			return
		}
		if m.noteProblem(set, err); outcome != nil {
			outcome <- err
		}
		if err == nil {
			wait, retry = time.Until(nextPass(began, members[0].Every, pass.idle)), soonestRetry
		} else {
			wait, retry = max(retry, pass.worked), min(2*retry, latestRetry)
		}
	}
}

// firstTick is the origin of the ticks at which idle sets ask for their passes.
var firstTick = time.Now()

// nextPass is never more than an interval after the last pass began. Waking the two nodes costs several times as much
// as an idle pass, so idle sets ask together, at the last of a few ticks in each interval.
func nextPass(began time.Time, every time.Duration, idle bool) time.Time {
	const ticks = 4
	due := began.Add(every)
	if !idle {
		return due
	}
	return firstTick.Add(due.Sub(firstTick).Truncate(every / ticks))
}

// commonInstant is empty unless all the standbys are whole and hold the same one.
func commonInstant(members []record) string {
	instant := members[0].Holds.Instant
	if slices.ContainsFunc(members, func(r record) bool { return r.Holds.Instant != instant }) {
		return ""
	}
	return instant
}

func (m *Manager) noteProblem(set string, problem error) {
	for i, r := range m.members(set) {
		if i == 0 && problem != nil && (r.problem == nil || fault.Of(r.problem) != fault.Of(problem)) {
			klog.InfoS("A pass of a standby failed, and is tried again", "reason", problem.Error())
		}
		r.problem = problem
		m.remember(r)
	}
}

// recoveredAfter is how long a pass must run before the failure of an earlier one is no longer reported.
const recoveredAfter = 10 * time.Second

// forgetProblem keeps the controller from replacing a standby whose pass is only long. A lack of room may well recur.
func (m *Manager) forgetProblem(set string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for volume, r := range m.records {
		if r.Set == set && !errors.Is(r.problem, errNoRoom) {
			r.problem = nil
			m.records[volume] = r
		}
	}
}

// saveLag keeps what idle passes have shown, which they do not write.
func (m *Manager) saveLag(set string) {
	for _, r := range m.members(set) {
		if r.unsaved {
			_ = m.update(r.Volume, func(*record) {}) // without it the lag is only overstated
		}
	}
}

var errInterrupted = fault.Busy.Errorf("another call is changing the standby")

func (m *Manager) passNow(ctx context.Context, volumes []string) error {
	passed := map[string]bool{}
	for _, volume := range volumes {
		if passed[m.get(volume).Set] {
			continue
		}
		// A pass fails as Busy when its volume has just grown, or is being staged.
		if err := poll.While(ctx, lockWait, fault.Busy, func() error { return m.askWorker(ctx, volume) }); err != nil {
			return err
		}
		passed[m.get(volume).Set] = true
	}
	return nil
}

func (m *Manager) askWorker(ctx context.Context, volume string) error {
	set := m.get(volume).Set
	if set == "" {
		return fault.NotFound.Errorf("the node keeps no standby of %s", volume)
	}
	for _, r := range m.members(set) {
		if r.Sealed {
			return errSealed(r)
		}
	}
	m.mu.Lock()
	w := m.workers[set]
	m.mu.Unlock()
	if w == nil {
		return errInterrupted
	}
	for outcome, asked := make(chan error, 1), w.asked; ; asked = nil {
		select {
		case asked <- outcome:
		case err := <-outcome:
			return err
		case <-w.done:
			return errInterrupted
		case <-ctx.Done():
			return fault.Unavailable.Errorf("the pass has not ended: %w", ctx.Err())
		}
	}
}
