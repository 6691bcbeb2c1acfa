package tree

import (
	"context"
	"io"
	"sync/atomic"

	"github.com/hawser-csi/hawser/internal/base/flight"
)

// A weight is roughly what a step costs, in bytes of data. Steps go to workers in batches, because one small file
// takes little longer than waking a thread does.
const (
	stepWeight  = 2 << 10
	batchWeight = 256 << 10
	// releaseWeight bounds the descriptors that wait to be closed.
	releaseWeight = batchWeight / 8
	// width is enough batches at once to keep a disk or an NFS server busy.
	width = 16
	// smallFile is the most data that a step holds in memory.
	smallFile = batchWeight
)

// step is one thing to do to a tree. Each of its parts is optional.
type step struct {
	weight int64
	// work runs beside the work of other steps.
	work func(context.Context) error
	// then runs on the pipeline's own goroutine, once this step's work and all earlier steps have succeeded.
	// It must not add steps.
	then func() error
	// release is closed after that, even if something has failed.
	release io.Closer
}

// pipeline is how every operation on a tree works concurrently, with a bound on its threads, memory and descriptors.
// One goroutine adds the steps, and must end with finish. The first failure stops all other work.
type pipeline struct {
	ctx     context.Context
	cancel  context.CancelFunc
	failure atomic.Pointer[error]
	// next is the batch that is being filled.
	next    []step
	weight  int64
	running []batch
	// endGarbage is set once there has been a worker.
	endGarbage func()
}

type batch struct {
	steps []step
	done  chan struct{}
}

func newPipeline(ctx context.Context) *pipeline {
	p := &pipeline{}
	p.ctx, p.cancel = context.WithCancel(ctx)
	return p
}

// add returns the failure of any earlier step.
func (p *pipeline) add(s step) error {
	if s.work == nil && len(p.next)+len(p.running) == 0 {
		p.conclude([]step{s})
		return p.err()
	}
	p.next = append(p.next, s)
	if p.weight += stepWeight + min(s.weight, batchWeight); p.weight < batchWeight {
		return p.err()
	}
	if p.endGarbage == nil {
		p.endGarbage = allowGarbage()
	}
	started := batch{p.take(), make(chan struct{})}
	go func() {
		defer close(started.done)
		p.run(started.steps)
	}()
	p.running, p.next = append(p.running, started), make([]step, 0, len(started.steps))
	for len(p.running) > width || len(p.running) > 0 && p.running[0].isDone() {
		p.concludeOldest()
	}
	return p.err()
}

// drain waits for every step. It runs the last batch itself, so a small tree needs no other goroutine.
func (p *pipeline) drain() error {
	last := p.take()
	p.run(last)
	for len(p.running) > 0 {
		p.concludeOldest()
	}
	p.conclude(last)
	return p.err()
}

// finish ends the pipeline. If it is given a failure, it drops the steps that have not run.
func (p *pipeline) finish(failure error) error {
	defer p.cancel()
	if p.endGarbage != nil {
		defer p.endGarbage()
		p.endGarbage = nil
	}
	p.fail(failure)
	return p.drain()
}

func (p *pipeline) take() (steps []step) {
	steps, p.next, p.weight = p.next, nil, 0
	return steps
}

func (p *pipeline) run(steps []step) {
	p.fail(flight.Guard(func() error {
		for _, s := range steps {
			if s.work == nil {
				continue
			}
			if err := p.ctx.Err(); err != nil {
				return err
			}
			if err := s.work(p.ctx); err != nil {
				return err
			}
		}
		return nil
	}))
}

func (b batch) isDone() bool {
	select {
	case <-b.done:
		return true
	default:
		return false
	}
}

func (p *pipeline) concludeOldest() {
	oldest := p.running[0]
	p.running[0], p.running = batch{}, p.running[1:]
	<-oldest.done
	p.conclude(oldest.steps)
}

func (p *pipeline) conclude(steps []step) {
	for _, s := range steps {
		if s.then != nil && p.err() == nil {
			p.fail(flight.Guard(s.then))
		}
		if s.release != nil {
			s.release.Close()
		}
	}
}

func (p *pipeline) fail(err error) {
	if err != nil {
		p.failure.CompareAndSwap(nil, new(err))
		p.cancel()
	}
}

func (p *pipeline) err() error {
	if failure := p.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}
