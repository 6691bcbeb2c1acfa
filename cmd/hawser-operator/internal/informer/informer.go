// Package informer gives client-go's informers a type, keeps their objects small, and tells when they are out of date.
package informer

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
)

// Object is a pointer to an API type.
type Object interface {
	runtime.Object
	metav1.Object
}

// Source is a typed client, whose lists have the type L.
type Source[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Cache has objects of one kind. It may lag behind the API server, and its objects must not be changed.
type Cache[T Object] struct {
	cache.SharedInformer
	// failure is that of the last attempt to watch, or nil if the attempt succeeded.
	failure atomic.Pointer[error]
}

// Start fills a cache until ctx ends. trim, unless it is nil, removes from each object what no reader needs.
func Start[T Object, L runtime.Object](ctx context.Context, source Source[L], example T, trim func(T)) *Cache[T] {
	return StartSelected(ctx, source, metav1.ListOptions{}, example, trim)
}

// StartSelected is Start for the objects that match the selectors in selected.
func StartSelected[T Object, L runtime.Object](
	ctx context.Context, source Source[L], selected metav1.ListOptions, example T, trim func(T),
) *Cache[T] {
	narrow := func(options metav1.ListOptions) metav1.ListOptions {
		options.LabelSelector, options.FieldSelector = selected.LabelSelector, selected.FieldSelector
		return options
	}
	c := &Cache[T]{}
	c.SharedInformer = cache.NewSharedInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return source.List(ctx, narrow(options))
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			watcher, err := source.Watch(ctx, narrow(options))
			c.failure.Store(&err)
			return watcher, err
		},
	}, example, 0)
	c.failure.Store(new(error))
	_ = c.SetTransform(func(item any) (any, error) { // fails only once the informer runs
		if object, ok := item.(T); ok {
			object.SetManagedFields(nil)
			delete(object.GetAnnotations(), corev1.LastAppliedConfigAnnotation)
			if trim != nil {
				trim(object)
			}
		}
		return item, nil
	})
	go c.RunWithContext(ctx)
	return c
}

// Nodes starts a cache of nodes that have only their metadata, their conditions and their addresses.
func Nodes(ctx context.Context, client kubernetes.Interface) *Cache[*corev1.Node] {
	return Start(ctx, client.CoreV1().Nodes(), &corev1.Node{}, func(node *corev1.Node) {
		node.Spec = corev1.NodeSpec{}
		node.Status = corev1.NodeStatus{Conditions: node.Status.Conditions, Addresses: node.Status.Addresses}
	})
}

// Err says why the cache is not following the API server, if that is known.
func (c *Cache[T]) Err() error {
	err := *c.failure.Load()
	if err == nil && !c.HasSynced() {
		err = errors.New("the first list has not arrived yet")
	}
	if err != nil {
		return fmt.Errorf("watching each %T: %w", *new(T), err)
	}
	return nil
}

// List returns the objects as they all were at one instant, in no order.
func (c *Cache[T]) List() (objects []T) {
	for _, item := range c.GetStore().List() {
		if object, ok := item.(T); ok {
			objects = append(objects, object)
		}
	}
	return objects
}

// OnChange calls changed with each object, and again whenever one is added or updated.
func (c *Cache[T]) OnChange(changed func(T)) {
	handle := func(item any) {
		if object, ok := item.(T); ok {
			changed(object)
		}
	}
	_, _ = c.AddEventHandler(cache.ResourceEventHandlerFuncs{ // fails only once the informer has stopped
		AddFunc: handle, UpdateFunc: func(_, item any) { handle(item) },
	})
}

// Signal sends on a buffered channel, unless it is full, whenever an object is added, updated or deleted.
func (c *Cache[T]) Signal(changed chan<- struct{}) {
	send := func(any) {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	_, _ = c.AddEventHandler(cache.ResourceEventHandlerFuncs{ // fails only once the informer has stopped
		AddFunc: send, UpdateFunc: func(_, item any) { send(item) }, DeleteFunc: send,
	})
}
