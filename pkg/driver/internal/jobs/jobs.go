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

// Patience is how long a job, or its outcome, is kept with nobody asking. Sidecars retry at least every 5 minutes.
const Patience = 15 * time.Minute

// ErrPending is in the fault.Busy of a job that has not ended.
var ErrPending = errors.New("it goes on in the background")

// Board holds the jobs of one kind.
type Board[T any] struct {
	runner *operation.Runner
	slots  flight.Slots

	mu   sync.Mutex
	jobs map[string]*job[T]
}

// NewBoard makes a Board on which this many jobs can be in their turn at once.
func NewBoard[T any](runner *operation.Runner, atOnce int) *Board[T] {
	return &Board[T]{runner: runner, slots: flight.NewSlots(atOnce, "their turn"), jobs: map[string]*job[T]{}}
}

type job[T any] struct {
	*Progress
	cancel            context.CancelFunc
	unasked           *time.Timer
	done              chan struct{}
	meanwhile, result T
	err               error
}

// Progress is a job's account of itself.
type Progress struct {
	// Store is where the data is, or is going.
	Store string
	// For is the name or id under which its caller asks, and Began when it first did.
	For   string
	Began time.Time
	// Done and Total are bytes. Total is an estimate, or zero.
	Done, Total atomic.Int64

	slots   flight.Slots
	waiting atomic.Bool
}

// InTurn runs the heavy part of a job.
func (p *Progress) InTurn(ctx context.Context, work func() error) error {
	p.waiting.Store(true)
	return p.slots.Do(ctx, func() error {
		p.waiting.Store(false)
		return work()
	})
}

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
	Spec            operation.Spec
	// Meanwhile is the result that goes with ErrPending.
	Meanwhile T
	Work      func(context.Context, *Progress) (T, error)
}

// Start starts the job, unless there is one under its key.
func (b *Board[T]) Start(want Job[T]) { b.join(want) }

// Ask is Start and Await.
func (b *Board[T]) Ask(ctx context.Context, wait time.Duration, want Job[T]) (T, error) {
	return b.await(ctx, want.Key, b.join(want), wait)
}

// Await waits a while for the outcome of the job, if there is one. It gives that once, and forgets the job.
func (b *Board[T]) Await(ctx context.Context, key string, wait time.Duration) (result T, found bool, err error) {
	b.mu.Lock()
	j := b.jobs[key]
	b.mu.Unlock()
	if j == nil {
		return result, false, nil
	}
	j.unasked.Reset(Patience)
	result, err = b.await(ctx, key, j, wait)
	return result, true, err
}

func (b *Board[T]) await(ctx context.Context, key string, j *job[T], wait time.Duration) (T, error) {
	if deadline, ok := operation.CallerDeadline(ctx); ok {
		wait = min(wait, time.Until(deadline)*3/4)
	}
	select {
	case <-j.done:
	case <-ctx.Done():
	case <-time.After(wait):
	}
	select {
	case <-j.done:
		b.forget(key, j)
		return j.result, j.err
	default:
		return j.meanwhile, fault.Busy.Errorf("%v so far; %w", j.Progress, ErrPending)
	}
}

func (b *Board[T]) join(want Job[T]) *job[T] {
	b.mu.Lock()
	defer b.mu.Unlock()
	if j := b.jobs[want.Key]; j != nil {
		j.unasked.Reset(Patience)
		return j
	}
	ctx, cancel := context.WithCancel(context.Background())
	progress := &Progress{Store: want.Store, For: want.For, Began: time.Now(), slots: b.slots}
	j := &job[T]{Progress: progress, cancel: cancel, done: make(chan struct{})}
	j.meanwhile = want.Meanwhile
	j.unasked = time.AfterFunc(Patience, func() {
		cancel()
		<-j.done
		b.forget(want.Key, j)
	})
	b.jobs[want.Key] = j
	want.Spec.Background = true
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
	if j.unasked.Stop(); b.jobs[key] == j {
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
