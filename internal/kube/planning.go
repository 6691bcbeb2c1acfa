package kube

import (
	"context"
	"slices"
	"sync"
)

type planningKey struct{}

// Planning returns a context in which All reads each list only once. A plan for a node's twenty pods would otherwise
// list their namespaces hundreds of times. Whatever acts on the plan must use another context, and check again.
func Planning(ctx context.Context) context.Context {
	if ctx.Value(planningKey{}) != nil {
		return ctx
	}
	return context.WithValue(ctx, planningKey{}, &sync.Map{})
}

// listKey is unlike that of any other kind of object.
type listKey[T any] struct{ scope string }

// Recall returns what read gives, or in a Planning context what it gave before for the same type and scope.
// The caller may change the slice, but nothing that its objects point to.
func Recall[T any](ctx context.Context, scope string, read func() ([]T, error)) ([]T, error) {
	lists, planning := ctx.Value(planningKey{}).(*sync.Map)
	if !planning {
		return read()
	}
	known, _ := lists.Load(listKey[T]{scope})
	items, found := known.([]T)
	if !found {
		var err error
		if items, err = read(); err != nil {
			return nil, err
		}
		lists.Store(listKey[T]{scope}, items)
	}
	return slices.Clone(items), nil
}
