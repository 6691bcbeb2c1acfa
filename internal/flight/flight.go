// Package flight keeps calls that can block in the kernel from piling up threads.
package flight

import (
	"context"
	"sync"
)

// Group runs at most one call at a time for each key. The zero value is ready.
type Group[T any] struct {
	mu    sync.Mutex
	calls map[string]*call[T]
}

type call[T any] struct {
	done   chan struct{}
	result T
}

// Do starts work, or joins the call that is running for key, and waits for its result or the end of ctx.
func (g *Group[T]) Do(ctx context.Context, key string, work func() T) (result T, err error) {
	c := g.join(key, work)
	select {
	case <-c.done:
		return c.result, nil
	case <-ctx.Done():
		return result, ctx.Err()
	}
}

func (g *Group[T]) join(key string, work func() T) *call[T] {
	g.mu.Lock()
	defer g.mu.Unlock()
	if running := g.calls[key]; running != nil {
		return running
	}
	if g.calls == nil {
		g.calls = map[string]*call[T]{}
	}
	c := &call[T]{done: make(chan struct{})}
	g.calls[key] = c
	go func() {
		defer close(c.done)
		c.result = work()
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.calls[key] == c {
			delete(g.calls, key)
		}
	}()
	return c
}

// Running reports whether a call for key has yet to return.
func (g *Group[T]) Running(key string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.calls[key] != nil
}

// Forget lets the next call for key start afresh, for when the key has come to mean something else.
func (g *Group[T]) Forget(key string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.calls, key)
}
