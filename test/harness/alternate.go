package harness

import (
	"context"
	bin "encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
)

// An Alternation writes a growing number to each of some volumes in turn, as a database does to its log and its data.
type Alternation struct {
	written atomic.Uint64
	running context.Context
	// Stop ends the writer, and fails the test if it has met an error. The end of the test calls it too.
	Stop func()
}

// Alternate returns once every target has a number.
func Alternate(t testing.TB, targets ...*Target) *Alternation {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	writer, ctx := errgroup.WithContext(ctx)
	a := &Alternation{running: ctx, Stop: sync.OnceFunc(func() { stop(); Must(t, writer.Wait()) })}
	writer.Go(func() error {
		for ; ctx.Err() == nil; a.written.Add(1) {
			record := bin.BigEndian.AppendUint64(nil, a.written.Load()+1)
			for _, target := range targets {
				if err := target.Node.Machine.WriteAt(target.DataPath(), 0, record); err != nil {
					return err
				}
			}
		}
		return nil
	})
	t.Cleanup(a.Stop)
	a.Advance(t)
	return a
}

// Advance waits until the writer has gone on, and returns a number that every volume has reached.
func (a *Alternation) Advance(t testing.TB) uint64 {
	t.Helper()
	seen := a.written.Load()
	Eventually(t, func() error {
		if a.written.Load() <= seen+1 && a.running.Err() == nil {
			return errors.New("the writer is stalled")
		}
		return nil
	})
	return a.written.Load()
}

// WantOneInstant fails the test unless copies of an Alternation's volumes, in its order, show one instant at which
// each had reached the least number.
func WantOneInstant(t testing.TB, least uint64, copies ...*Target) {
	t.Helper()
	numbers := make([]uint64, len(copies))
	for i, target := range copies {
		record, err := target.Node.Machine.ReadAt(target.DataPath(), 0, 8)
		Must(t, err)
		numbers[i] = bin.BigEndian.Uint64(record)
	}
	for i, n := range numbers {
		if n < least || n+1 < numbers[0] || i > 0 && n > numbers[i-1] {
			t.Errorf("the copies have the numbers %v, which are not one instant at or after %d", numbers, least)
			return
		}
	}
}
