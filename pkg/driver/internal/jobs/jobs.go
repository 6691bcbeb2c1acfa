// Package jobs runs work that takes longer than its caller can wait. Each retry of the call asks after the same job.
package jobs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// IdleLimit is how long a job, or its outcome, is kept with nobody asking. Sidecars retry at least every 5 minutes.
const IdleLimit = 15 * time.Minute

// ErrPending is in the fault.Busy of a job that has not ended.
var ErrPending = errors.New("it goes on in the background")

// Board holds the jobs of one kind.
type Board[T any] struct {
	runner *operation.Runner
	atOnce int

	mu     sync.Mutex
	jobs   map[string]*job[T]
	queues map[string]flight.Slots
}

// NewBoard makes a Board on which this many jobs of each queue can be in their turn at once.
func NewBoard[T any](runner *operation.Runner, atOnce int) *Board[T] {
	return &Board[T]{runner: runner, atOnce: atOnce, jobs: map[string]*job[T]{}, queues: map[string]flight.Slots{}}
}

type job[T any] struct {
	*Progress
	cancel          context.CancelFunc
	idle            *time.Timer
	done, published chan struct{}
	interim, result T
	err             error
}

// Progress is what a running job reports.
type Progress struct {
	// Store is where the data is, or is going.
	Store string
	// For is the name or id under which the caller asks, and Began is when the job started.
	For   string
	Began time.Time
	// Done and Total are bytes. Total is an estimate, or zero.
	Done, Total atomic.Int64

	slots   flight.Slots
	waiting atomic.Bool
}

// InTurn runs the heavy part of a job, once fewer than the Board's limit of its queue are doing so.
func InTurn[T any](ctx context.Context, p *Progress, work func() (T, error)) (result T, err error) {
	p.waiting.Store(true)
	err = p.slots.Do(ctx, func() (err error) {
		p.waiting.Store(false)
		result, err = work()
		return err
	})
	return result, err
}

// Queue returns the turns of the job's queue, for work that shares a turn among jobs.
func (p *Progress) Queue() flight.Slots { return p.slots }

// Waiting reports whether the job is waiting for its turn.
func (p *Progress) Waiting() bool { return p.waiting.Load() }

func (p *Progress) String() string {
	switch done, total := p.Done.Load()>>20, p.Total.Load()>>20; {
	case p.waiting.Load():
		return "the copy is waiting for others to end"
	case total > done:
		return fmt.Sprintf("copied %d of about %d MiB", done, total)
	default:
		return fmt.Sprintf("copied %d MiB", done)
	}
}

// Job is work to start, unless it is running already.
type Job[T any] struct {
	Key, Store, For string
	// Queue names the jobs that take turns, so that jobs which are stuck on one server hold up no others.
	Queue string
	Spec  operation.Spec
	Work  func(context.Context, *Progress) (T, error)
}

// Publish sets the result that goes with a running job's ErrPending, and gives it at once to whoever is asking.
func (b *Board[T]) Publish(key string, interim T) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if j := b.jobs[key]; j != nil {
		j.interim = interim
		select {
		case j.published <- struct{}{}:
		default:
		}
	}
}

// Ask starts the job, unless there is one under its key, and waits a while for its outcome.
// The outcome is returned once, and the job is then forgotten.
func (b *Board[T]) Ask(ctx context.Context, wait time.Duration, want Job[T]) (T, error) {
	j := b.join(want)
	if deadline, ok := operation.CallerDeadline(ctx); ok {
		wait = min(wait, time.Until(deadline)*3/4)
	}
	select {
	case <-j.done:
	case <-j.published:
	case <-ctx.Done():
	case <-time.After(wait):
	}
	select {
	case <-j.done:
		b.forget(want.Key, j)
		return j.result, j.err
	default:
		b.mu.Lock()
		defer b.mu.Unlock()
		return j.interim, fault.Busy.Errorf("%v so far; %w", j.Progress, ErrPending)
	}
}

func (b *Board[T]) join(want Job[T]) *job[T] {
	b.mu.Lock()
	defer b.mu.Unlock()
	if j := b.jobs[want.Key]; j != nil {
		j.idle.Reset(IdleLimit)
		return j
	}
	ctx, cancel := context.WithCancel(context.Background())
	if _, ok := b.queues[want.Queue]; !ok {
		b.queues[want.Queue] = flight.NewSlots(b.atOnce, "their turn")
	}
	progress := &Progress{Store: want.Store, For: want.For, Began: time.Now(), slots: b.queues[want.Queue]}
	j := &job[T]{Progress: progress, cancel: cancel, done: make(chan struct{}), published: make(chan struct{}, 1)}
	j.idle = time.AfterFunc(IdleLimit, func() {
		cancel()
		<-j.done
		b.forget(want.Key, j)
	})
	b.jobs[want.Key] = j
	want.Spec.Background, want.Spec.Observed = true, true
	go func() {
		defer close(j.done)
		defer cancel()
		j.err = b.runner.Run(ctx, want.Spec, func(ctx context.Context) (err error) {
			j.result, err = want.Work(ctx, j.Progress)
			return err
		})
	}()
	return j
}

func (b *Board[T]) forget(key string, j *job[T]) {
	b.mu.Lock()
	defer b.mu.Unlock()
	j.idle.Stop()
	if b.jobs[key] == j {
		delete(b.jobs, key)
	}
}

// Cancel ends the job, if there is one, and waits until it has undone its work.
func (b *Board[T]) Cancel(ctx context.Context, key string) error {
	b.mu.Lock()
	j := b.jobs[key]
	b.mu.Unlock()
	if j == nil {
		return nil
	}
	j.cancel()
	select {
	case <-j.done:
		b.forget(key, j)
		return nil
	case <-ctx.Done():
		return fault.Busy.Errorf("its copy has not stopped yet")
	}
}

// Stop cancels every job, and does not wait.
func (b *Board[T]) Stop() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, j := range b.jobs {
		j.cancel()
	}
}

// Running returns the progress of the jobs that have not ended, by key.
func (b *Board[T]) Running() map[string]*Progress {
	b.mu.Lock()
	defer b.mu.Unlock()
	running := map[string]*Progress{}
	for key, j := range b.jobs {
		select {
		case <-j.done:
		default:
			running[key] = j.Progress
		}
	}
	return running
}
