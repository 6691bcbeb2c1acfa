// Package informer gives client-go's informers a type, keeps their objects small, and tells when they are out of date.
package informer

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"

	"github.com/hawser-csi/hawser/internal/kube/wellknown"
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
// It may see an object twice.
func Start[T Object, L runtime.Object](ctx context.Context, source Source[L], example T, trim func(T)) *Cache[T] {
	return StartSelected(ctx, source, metav1.ListOptions{}, example, trim)
}

// StartSelected is Start for the objects that match the selectors in selected.
func StartSelected[T Object, L runtime.Object](
	ctx context.Context, source Source[L], selected metav1.ListOptions, example T, trim func(T),
) *Cache[T] {
	shrink := func(item any) {
		if object, ok := item.(T); ok {
			object.SetManagedFields(nil)
			delete(object.GetAnnotations(), corev1.LastAppliedConfigAnnotation)
			if trim != nil {
				trim(object)
			}
		}
	}
	// An informer asks the API server's cache, which may send all objects in one piece, and trims none before it has all.
	// That takes several times the memory of the trimmed objects, so here each page is trimmed as it comes.
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := source.List(ctx, options)
		if err != nil {
			return nil, err
		}
		return page, meta.EachListItem(page, func(item runtime.Object) error { shrink(item); return nil })
	})
	c := &Cache[T]{}
	c.SharedInformer = cache.NewSharedInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
			all, _, err := pages.ListWithAlloc(ctx, selected)
			return all, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector, options.FieldSelector = selected.LabelSelector, selected.FieldSelector
			watcher, err := source.Watch(ctx, options)
			c.failure.Store(&err)
			return watcher, err
		},
	}, example, 0)
	c.failure.Store(new(error))
	_ = c.SetTransform(func(item any) (any, error) { shrink(item); return item, nil }) // fails only once it runs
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

// Volumes starts a cache of PersistentVolumes that have only their phase, their claim's name, their node, and their id
// if that is one of Hawser's.
func Volumes(ctx context.Context, client kubernetes.Interface) *Cache[*corev1.PersistentVolume] {
	return Start(ctx, client.CoreV1().PersistentVolumes(), &corev1.PersistentVolume{}, func(pv *corev1.PersistentVolume) {
		spec := corev1.PersistentVolumeSpec{NodeAffinity: pv.Spec.NodeAffinity}
		if ref := pv.Spec.ClaimRef; ref != nil {
			spec.ClaimRef = &corev1.ObjectReference{Namespace: ref.Namespace, Name: ref.Name}
		}
		if csi := pv.Spec.CSI; csi != nil && wellknown.IsDriver(csi.Driver) {
			spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: csi.Driver, VolumeHandle: csi.VolumeHandle}
		}
		pv.ObjectMeta = metav1.ObjectMeta{Name: pv.Name, ResourceVersion: pv.ResourceVersion}
		pv.Spec, pv.Status = spec, corev1.PersistentVolumeStatus{Phase: pv.Status.Phase}
	})
}

// Get returns the object of a name, or nil. It is for kinds that have no namespace.
func (c *Cache[T]) Get(name string) T {
	item, _, _ := c.GetStore().GetByKey(name)
	object, _ := item.(T)
	return object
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
