package kube

import (
	"context"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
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

// Matching returns the objects for which keep is true. Outside a Planning context it never holds the others all at
// once, since the operator may be reading one large namespace for many pods together.
func Matching[T any, L runtime.Object](ctx context.Context, client lister[L], keep func(*T) bool) (kept []T, _ error) {
	visit := func(item *T) error {
		if keep(item) {
			kept = append(kept, *item)
		}
		return nil
	}
	if ctx.Value(planningKey{}) != nil {
		all, err := All[T](ctx, client)
		for i := range all {
			_ = visit(&all[i])
		}
		return kept, err
	}
	if err := Each(ctx, client, metav1.ListOptions{Limit: PageSize / 2}, visit); err != nil {
		return nil, err
	}
	return kept, nil
}
