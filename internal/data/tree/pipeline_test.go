package tree

import (
	"context"
	"math"
	"testing"
)

// A pod can make a sparse file of any size. No batch would end after a weight that overflowed.
func TestTheLargestFileEndsItsBatch(t *testing.T) {
	p := newPipeline(t.Context())
	err := p.add(step{weight: math.MaxInt64, work: func(context.Context) error { return nil }})
	if waiting := len(p.next); p.finish(err) != nil || waiting > 0 {
		t.Errorf("%d steps waited, error %v", waiting, p.err())
	}
}
