// Package fakeapi is a Kubernetes API server for tests that must bring about a race or a fault.
//
// It stores objects of any built-in or snapshot kind, and runs no controllers: a test plays those in its hooks.
// Requests reach it through the transport of Config and not through a socket, so it works under testing/synctest.
//
// A key names an object: "nodes/a", or "pods/namespace/name".
package fakeapi

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"path"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/kube"
)

// Object is an object of any kind.
type Object = unstructured.Unstructured

var (
	scheme = runtime.NewScheme()
	// kinds has the kind of each resource.
	kinds = map[string]schema.GroupVersionKind{}
)

func init() {
	groups := runtime.NewSchemeBuilder(corev1.AddToScheme, appsv1.AddToScheme, batchv1.AddToScheme,
		coordinationv1.AddToScheme, policyv1.AddToScheme, storagev1.AddToScheme, snapshotv1.AddToScheme)
	utilruntime.Must(groups.AddToScheme(scheme))
	for kind := range scheme.AllKnownTypes() {
		kinds[resourceOf(kind.Kind)] = kind
	}
}

func resourceOf(kind string) string {
	plural, _ := meta.UnsafeGuessKindToResource(schema.GroupVersionKind{Kind: kind})
	return plural.Resource
}

// Server holds the objects. Set its fields while no request is in flight.
type Server struct {
	// Now is the server's clock, for the Date header and the objects' timestamps.
	Now func() time.Time
	// Before sees each request first, and may change objects. An error of package apierrors becomes the reply, and any
	// other error a failure to connect. Requests take turns, so the hooks never run at the same time,
	// and must not send requests themselves.
	Before func(Request) error
	// After sees each request that has changed an object, before the client has the reply.
	After func(Request)
	// Proxy answers requests for the subresources "proxy", "log" and "eviction".
	Proxy http.Handler

	t testing.TB
	// turn is a lock on which testing/synctest counts a goroutine as blocked.
	turn chan struct{}

	mu sync.Mutex
	// objects are replaced, never changed.
	objects map[string]*Object
	// history has every change. The first has the resourceVersion 1.
	history []change
	// changed is closed and replaced at each change.
	changed chan struct{}
}

// change has no before if it is a creation, and no after if it is a removal.
type change struct {
	key           string
	before, after *Object
}

// New starts a server with these objects, as Add takes them.
func New(t testing.TB, documents ...string) *Server {
	s := &Server{
		Now: time.Now, t: t, turn: make(chan struct{}, 1), objects: map[string]*Object{}, changed: make(chan struct{}),
	}
	s.Add(documents...)
	return s
}

// Config leads a client to the server. It asks for JSON, where client-go would send protobuf.
func (s *Server) Config() *rest.Config {
	return &rest.Config{
		Host: "http://fakeapi.test", Transport: s, QPS: -1,
		ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON},
	}
}

// Client returns a client of the server.
func (s *Server) Client() kube.Client {
	client, err := kube.NewClient(s.Config())
	s.must(err)
	return client
}

func (s *Server) must(err error) {
	if err != nil {
		s.t.Helper()
		s.t.Error("fakeapi:", err)
	}
}

func (s *Server) toJSON(document string) []byte {
	text, err := yaml.YAMLToJSON([]byte(strings.ReplaceAll(document, "\t", " ")))
	s.must(err)
	return text
}

// Add stores objects that are given in YAML, in place of any with the same keys. Each needs a kind but no apiVersion.
func (s *Server) Add(documents ...string) {
	for _, document := range documents {
		var object Object
		s.must(object.UnmarshalJSON(s.toJSON(document)))
		s.Put(&object)
	}
}

// Put stores a copy of a typed or unstructured object, in place of any with the same key.
func (s *Server) Put(given runtime.Object) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(given.DeepCopyObject())
	s.must(err)
	object := &Object{Object: content}
	if object.GetKind() == "" {
		object.SetKind(reflect.TypeOf(given).Elem().Name())
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.store(path.Join(resourceOf(object.GetKind()), object.GetNamespace(), object.GetName()), object)
}

// Set merges YAML into an object, which it creates if need be.
func (s *Server) Set(key, format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	object := s.objects[key]
	if object == nil {
		parts := strings.Split(key, "/")
		object = &Object{}
		object.SetGroupVersionKind(kinds[parts[0]])
		object.SetName(parts[len(parts)-1])
		object.SetNamespace(path.Join(parts[1 : len(parts)-1]...))
	}
	text, err := object.MarshalJSON()
	s.must(err)
	text, err = jsonpatch.MergePatch(text, s.toJSON(fmt.Sprintf(format, args...)))
	s.must(err)
	var merged Object
	s.must(merged.UnmarshalJSON(text))
	s.store(key, &merged)
}

// Remove makes an object vanish, whatever its finalizers.
func (s *Server) Remove(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects[key] != nil {
		s.record(key, nil)
	}
}

// Keys returns the sorted keys below a prefix, such as "pods" or "pods/namespace".
func (s *Server) Keys(prefix string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.keys(prefix)
}

func (s *Server) keys(prefix string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.objects)), func(key string) bool {
		return !strings.HasPrefix(key, prefix+"/")
	})
}

// Version returns an object's resourceVersion, or "" if there is none. For the empty key it counts all changes.
func (s *Server) Version(key string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if key == "" {
		return strconv.Itoa(len(s.history))
	} else if object := s.objects[key]; object != nil {
		return object.GetResourceVersion()
	}
	return ""
}

// Get returns a copy of an object as a T, or nil if there is none.
func Get[T any](s *Server, key string) *T {
	s.mu.Lock()
	object := s.objects[key]
	s.mu.Unlock()
	if object == nil {
		return nil
	}
	text, err := object.MarshalJSON()
	s.must(err)
	typed := new(T)
	s.must(json.Unmarshal(text, typed))
	return typed
}

// List returns copies of the objects that Keys names.
func List[T any](s *Server, prefix string) (all []*T) {
	for _, key := range s.Keys(prefix) {
		if object := Get[T](s, key); object != nil {
			all = append(all, object)
		}
	}
	return all
}

// store takes ownership of an object, and fills in what the API server would. The caller has the mutex.
func (s *Server) store(key string, object *Object) {
	old := s.objects[key]
	object.SetGroupVersionKind(kinds[resourceOf(object.GetKind())])
	if old == nil {
		object.SetGeneration(max(1, object.GetGeneration()))
	} else {
		object.SetResourceVersion(old.GetResourceVersion())
		object.SetGeneration(old.GetGeneration())
		if !reflect.DeepEqual(old.Object["spec"], object.Object["spec"]) {
			object.SetGeneration(old.GetGeneration() + 1)
		}
	}
	if object.GetUID() == "" {
		object.SetUID(types.UID("uid-" + s.nextVersion()))
	}
	if !reflect.DeepEqual(old, object) {
		object.SetResourceVersion(s.nextVersion())
		s.record(key, object)
	}
}

func (s *Server) nextVersion() string { return strconv.Itoa(len(s.history) + 1) }

// record replaces an object, or removes it if after is nil, and wakes the watches.
func (s *Server) record(key string, after *Object) {
	s.history = append(s.history, change{key, s.objects[key], after})
	if after == nil {
		delete(s.objects, key)
	} else {
		s.objects[key] = after
	}
	close(s.changed)
	s.changed = make(chan struct{})
}
