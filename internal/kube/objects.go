package kube

import (
	"context"
	"encoding/json"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/pager"
)

// Each of these is one method of client-go's typed clients.
type (
	lister[L runtime.Object] interface {
		List(context.Context, metav1.ListOptions) (L, error)
	}
	getter[T any] interface {
		Get(context.Context, string, metav1.GetOptions) (*T, error)
	}
	patcher[T any] interface {
		Patch(context.Context, string, types.PatchType, []byte, metav1.PatchOptions, ...string) (*T, error)
	}
	deleter interface {
		Delete(context.Context, string, metav1.DeleteOptions) error
	}
)

// PageSize is how many objects a list asks for at a time. Small pages save memory, but where the API server reads
// them from etcd, they make a long list several times slower. A program may change it before its first request.
var PageSize int64 = 500

// Each visits the objects that the options select, a page at a time.
func Each[T any, L runtime.Object](
	ctx context.Context, client lister[L], selected metav1.ListOptions, visit func(*T) error,
) error {
	page := func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) { return client.List(ctx, o) }
	pages := pager.New(page)
	pages.PageSize, pages.PageBufferSize = PageSize, 1 // the default buffer holds ten pages in memory
	return pages.EachListItem(ctx, selected, func(item runtime.Object) error {
		typed, ok := any(item).(*T)
		if !ok {
			return fmt.Errorf("the API server listed a %T in place of a %T", item, typed)
		}
		return visit(typed)
	})
}

// List returns the objects that the options select. If any page fails, it returns no objects.
func List[T any, L runtime.Object](ctx context.Context, client lister[L], selected metav1.ListOptions) ([]T, error) {
	var items []T
	err := Each(ctx, client, selected, func(item *T) error {
		items = append(items, *item)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return items, nil
}

// All returns every object. In a Planning context it may return an earlier list.
func All[T any, L runtime.Object](ctx context.Context, client lister[L]) ([]T, error) {
	read := func() ([]T, error) { return List[T](ctx, client, metav1.ListOptions{}) }
	if scoped, ok := client.(interface{ GetNamespace() string }); ok {
		return Recall(ctx, scoped.GetNamespace(), read)
	}
	return read()
}

// Pointers returns the address of each object.
func Pointers[T any](objects []T) []*T {
	pointers := make([]*T, len(objects))
	for i := range objects {
		pointers[i] = &objects[i]
	}
	return pointers
}

// Get returns the object of a name.
func Get[T any](ctx context.Context, client getter[T], name string) (*T, error) {
	return client.Get(ctx, name, metav1.GetOptions{})
}

// Find returns the object of a name, or nil if there is no such object.
func Find[T any](ctx context.Context, client getter[T], name string) (*T, error) {
	found, err := Get(ctx, client, name)
	if err != nil {
		return nil, IgnoreMissing(err)
	}
	return found, nil
}

// Fields is a JSON merge patch, or a part of one.
type Fields map[string]any

// MergePatch merges fields into an object, or into its subresource, and returns the result.
func MergePatch[T any](
	ctx context.Context, client patcher[T], name string, fields Fields, subresource ...string,
) (*T, error) {
	patch, err := json.Marshal(fields)
	if err != nil {
		return nil, err
	}
	return client.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}, subresource...)
}

// DryRun has the API server check a creation, and store nothing.
var DryRun = metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}

// IfUnchanged makes a deletion fail if the object has changed, or has been replaced, since it was read.
func IfUnchanged(read metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{Preconditions: &metav1.Preconditions{
		UID: new(read.GetUID()), ResourceVersion: new(read.GetResourceVersion()),
	}}
}

// Remove deletes an object, unless it is already gone. It never deletes a later object of the same name.
// If object has a resource version, Remove fails when the object has changed since that version.
func Remove(ctx context.Context, client deleter, object metav1.ObjectMeta) error {
	options := metav1.NewPreconditionDeleteOptions(string(object.UID))
	if object.ResourceVersion != "" {
		options.Preconditions.ResourceVersion = &object.ResourceVersion
	}
	return IgnoreMissing(client.Delete(ctx, object.Name, *options))
}

// IgnoreMissing returns err unless it says that an object does not exist.
func IgnoreMissing(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
