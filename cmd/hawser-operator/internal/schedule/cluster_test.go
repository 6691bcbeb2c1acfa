package schedule

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base32"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

var kinds = map[string]string{
	"nodes": "Node", "namespaces": "Namespace", "pods": "Pod", "persistentvolumeclaims": "PersistentVolumeClaim",
	"persistentvolumes": "PersistentVolume", "volumesnapshots": "VolumeSnapshot",
	"volumesnapshotcontents": "VolumeSnapshotContent", "volumesnapshotclasses": "VolumeSnapshotClass",
}

// cluster is an API server with one namespace, the nodes a and b, and the claim "data" on a.
// It also does what the snapshot-controller and the snapshotter do when something is deleted.
// Its methods name an object as "resource/name", whatever its namespace.
type cluster struct {
	t          *testing.T
	controller *Controller
	registry   *prometheus.Registry
	// born is when the claim was made: half past an hour, two days ago.
	born time.Time
	// minute is the API server's time, from then.
	minute int
	api    *fakeapi.Server
	// frozen is the resource whose cache has stopped.
	frozen string
	// stored has the backups that the target holds, by the names of their contents.
	stored map[string]bool
	// uploading has the ids of those of them that are unfinished.
	uploading map[string]bool
	// inspections counts the times that the target was read.
	inspections int
	// before, if set, runs before each request about a content is answered.
	before func(method, key string)
}

const (
	hourly     = "hourly: {target: far, cron: '0 * * * *', selector: {matchLabels: {backup: 'yes'}}, keep: 2}"
	chartClass = "volumesnapshotclasses/hawser-local-far"
	byHand     = "{metadata: {namespace: ns}, spec: {source: {persistentVolumeClaimName: data}}}"
	deleting   = "{metadata: {deletionTimestamp: '2026-01-01T00:00:00Z'}}"
)

func newCluster(t *testing.T, schedules string) *cluster {
	c := &cluster{t: t, registry: prometheus.NewRegistry(), api: fakeapi.New(t)}
	c.stored, c.uploading = map[string]bool{}, map[string]bool{}
	c.born = time.Now().UTC().Truncate(time.Hour).Add(-48*time.Hour + 30*time.Minute)
	c.api.Now = func() time.Time { return c.born.Add(time.Duration(c.minute) * time.Minute) }
	c.api.After = func(r fakeapi.Request) {
		if r.Verb == "delete" {
			c.remove(r.Resource + "/" + r.Name)
		}
	}
	config := c.api.Config()
	config.Transport = c
	client, err := kube.NewClient(config)
	c.must(err)
	parsed, err := Parse([]byte(schedules))
	c.must(err)
	c.controller = New(t.Context(), client, informer.Nodes(t.Context(), client), informer.Volumes(t.Context(), client),
		Options{Schedules: parsed}, c.registry)
	c.hurt()
	for _, node := range []string{"a", "b"} {
		c.set("nodes/"+node, `{metadata: {labels: {local.csi.hawser.io/node: %s}},
			status: {conditions: [{type: Ready, status: "True"}]}}`, node)
	}
	c.set(chartClass, `{metadata: {labels: {app.kubernetes.io/name: hawser}},
		driver: local.csi.hawser.io, deletionPolicy: Retain, parameters: {backupTo: far}}`)
	c.set("persistentvolumes/pv", `{spec: {csi: {driver: local.csi.hawser.io, volumeHandle: first},
		nodeAffinity: {required: {nodeSelectorTerms:
		[{matchExpressions: [{key: local.csi.hawser.io/node, operator: In, values: [a]}]}]}}}}`)
	c.set("persistentvolumeclaims/data", `{metadata: {namespace: ns, uid: first, creationTimestamp: %q,
		labels: {backup: "yes"}}, spec: {volumeName: pv}}`, c.at(0))
	return c
}

// RoundTrip calls before. That cannot be fakeapi's hook, since it may send requests itself.
func (c *cluster) RoundTrip(r *http.Request) (*http.Response, error) {
	if _, name, found := strings.Cut(r.URL.Path, "/volumesnapshotcontents/"); found && c.before != nil {
		c.before(r.Method, "volumesnapshotcontents/"+strings.TrimSuffix(name, "/status"))
	}
	return c.api.RoundTrip(r)
}

func (c *cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *cluster) at(minute int) string {
	return c.born.Add(time.Duration(minute) * time.Minute).Format(time.RFC3339)
}

// fullKey returns fakeapi's key for an object, or "" if there is no such object.
func (c *cluster) fullKey(key string) string {
	for _, full := range c.api.Keys(path.Dir(key)) {
		if path.Base(full) == path.Base(key) {
			return full
		}
	}
	return ""
}

func (c *cluster) exists(key string) bool { return c.fullKey(key) != "" }

// drop makes an object vanish, with no reaction from any controller.
func (c *cluster) drop(key string) { c.api.Remove(c.fullKey(key)) }

// set merges YAML into an object, which it makes if need be. The YAML may change the object's name or namespace.
func (c *cluster) set(key, format string, args ...any) {
	c.t.Helper()
	old := c.fullKey(key)
	if c.copy(key, format, args...) != old && old != "" {
		c.api.Remove(old)
	}
}

// copy stores an object with YAML merged into it, and returns fakeapi's key for the result.
func (c *cluster) copy(key, format string, args ...any) string {
	c.t.Helper()
	resource, name := path.Split(key)
	text := fmt.Appendf(nil, `{"kind": %q, "metadata": {"name": %q, "uid": %[2]q}}`, kinds[path.Clean(resource)], name)
	if c.exists(key) {
		text = read[json.RawMessage](c, key)
	}
	patch, err := yaml.YAMLToJSON([]byte(strings.ReplaceAll(fmt.Sprintf(format, args...), "\t", " ")))
	c.must(err)
	text, err = jsonpatch.MergePatch(text, patch)
	c.must(err)
	var object fakeapi.Object
	c.must(object.UnmarshalJSON(text))
	c.api.Put(&object)
	return path.Join(resource, object.GetNamespace(), object.GetName())
}

func read[T any](c *cluster, key string) (found T) {
	if object := fakeapi.Get[T](c.api, c.fullKey(key)); object != nil {
		return *object
	}
	return found
}

func (c *cluster) names(resource string) (names []string) {
	for _, key := range c.api.Keys(resource) {
		names = append(names, path.Base(key))
	}
	slices.Sort(names)
	return names
}

// remove deletes a VolumeSnapshot or its content, which have the same name.
func (c *cluster) remove(key string) {
	resource, name, _ := strings.Cut(key, "/")
	const beingDeleted = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
	content := c.content(name)
	switch {
	case resource == "volumesnapshots" && len(read[snapshots.Snapshot](c, key).Finalizers) > 0:
		c.set(key, deleting)
	case resource == "volumesnapshots":
		c.drop(key)
		if content.Name != "" {
			c.set("volumesnapshotcontents/"+name, "{metadata: {annotations: {%s: 'yes'}}}", beingDeleted)
		}
		if content.Spec.DeletionPolicy == snapshots.Delete {
			c.remove("volumesnapshotcontents/" + name)
		}
	case content.Name == "":
	case content.Annotations[beingDeleted] == "" || content.Unanswered():
		c.set(key, deleting)
	default:
		c.drop(key)
		if content.Spec.DeletionPolicy == snapshots.Delete {
			delete(c.stored, name)
		}
	}
}

func (c *cluster) await(what string, done func() bool) {
	c.t.Helper()
	condition := func(context.Context) (bool, error) { return done(), nil }
	if wait.PollUntilContextTimeout(c.t.Context(), time.Millisecond, time.Minute, true, condition) != nil {
		c.t.Fatal("gave up waiting for", what)
	}
}

// catchUp waits until the controller's caches, unless frozen, have what the API server has.
func (c *cluster) catchUp() {
	cached := c.controller.cached
	for resource, watcher := range map[string]cache.SharedInformer{
		"nodes": cached.nodes, "persistentvolumeclaims": cached.claims, "volumesnapshotclasses": cached.classes,
		"volumesnapshots": cached.snapshots, "volumesnapshotcontents": cached.contents, "namespaces": cached.namespaces,
		"persistentvolumes": cached.volumes,
	} {
		live := fakeapi.List[fakeapi.Object](c.api, resource)
		stale := func(object *fakeapi.Object) bool {
			item, _, _ := watcher.GetStore().Get(object)
			known, ok := item.(informer.Object)
			return !ok || known.GetResourceVersion() != object.GetResourceVersion()
		}
		c.await(resource, func() bool {
			return resource == c.frozen ||
				watcher.HasSynced() && len(watcher.GetStore().List()) == len(live) && !slices.ContainsFunc(live, stale)
		})
	}
}

// freeze has the controller's cache of a resource stay as it is now, as when a watch stalls.
func (c *cluster) freeze(resource string) {
	ctx, stop := context.WithCancel(c.t.Context())
	defer stop()
	client, cached := c.controller.client, &c.controller.cached
	stalling := startCaches(ctx, client, informer.Nodes(ctx, client), cached.volumes)
	switch resource {
	case "nodes":
		cached.nodes = stalling.nodes
	case "persistentvolumeclaims":
		cached.claims = stalling.claims
	case "volumesnapshots":
		cached.snapshots = stalling.snapshots
	case "volumesnapshotcontents":
		cached.contents = stalling.contents
	}
	c.catchUp()
	c.frozen = resource
}

func (c *cluster) try(minute int) error {
	c.catchUp()
	c.minute = minute
	v, err := c.controller.pass(c.t.Context())
	if v == nil {
		return err
	}
	return errors.Join(err, v.prune(c.t.Context()))
}

// pass makes one at each of these minutes of the claim's life, and a second once new snapshots have contents.
func (c *cluster) pass(ready bool, minutes ...int) {
	c.t.Helper()
	for _, minute := range minutes {
		c.must(c.try(minute))
		for _, name := range c.names("volumesnapshots") {
			if !c.exists("volumesnapshotcontents/" + name) {
				c.bind(name, minute, ready)
			}
		}
		c.must(c.try(minute))
	}
}

// bind gives a snapshot a content.
func (c *cluster) bind(name string, minute int, ready bool) {
	made := read[snapshots.Snapshot](c, "volumesnapshots/"+name)
	class := cmp.Or(made.ClassName(), "hawser-local-far")
	volume := read[corev1.PersistentVolumeClaim](c, "persistentvolumeclaims/"+made.SourceClaim()).Spec.VolumeName
	c.set("volumesnapshots/"+name, `{metadata: {creationTimestamp: %q},
		status: {boundVolumeSnapshotContentName: %s, readyToUse: %t, creationTime: %[1]q}}`, c.at(minute), name, ready)
	c.set("volumesnapshotcontents/"+name, `{metadata: {creationTimestamp: %q,
		finalizers: [snapshotter]}, spec: {driver: local.csi.hawser.io, volumeSnapshotClassName: %s, deletionPolicy: %s,
			source: {volumeHandle: %s}, volumeSnapshotRef: {namespace: ns, name: %s, uid: %q}},
		status: {snapshotHandle: %q, readyToUse: %t}}`, c.at(minute), class,
		read[snapshots.Class](c, "volumesnapshotclasses/"+class).DeletionPolicy,
		read[corev1.PersistentVolume](c, "persistentvolumes/"+cmp.Or(volume, "pv")).Spec.CSI.VolumeHandle, name,
		made.UID, idOf(name), ready)
	c.stored[name], c.uploading[idOf(name)] = true, !ready
}

// idOf returns the id of the backup of a VolumeSnapshot.
func idOf(name string) string {
	sum := sha256.Sum256([]byte(name))
	digest := strings.ToLower(base32.StdEncoding.EncodeToString(sum[:15]))
	return "b1:far:local." + strings.Repeat("a", 24) + "." + digest
}

// labelled makes a VolumeSnapshot with all that the schedule hourly writes on its own, and has since release 0.2.0.
func (c *cluster) labelled(name string, minute int) {
	c.set("volumesnapshots/"+name, `{metadata: {namespace: ns, creationTimestamp: %q,
		labels: {csi.hawser.io/schedule: hourly, csi.hawser.io/claim-uid: first},
		annotations: {csi.hawser.io/scheduled-at: %[1]q}},
		spec: {volumeSnapshotClassName: hawser-local-far, source: {persistentVolumeClaimName: data}}}`, c.at(minute))
}

// replaceClaim deletes the claim, and makes an empty one of the same name.
func (c *cluster) replaceClaim(minute int) {
	c.set("persistentvolumeclaims/data", "{metadata: {uid: second, creationTimestamp: %q}}", c.at(minute))
	c.set("persistentvolumes/pv", "{spec: {csi: {volumeHandle: second}}}")
}

func (c *cluster) name(minute int) string {
	return snapshotName("data", "hourly", c.born.Add(time.Duration(minute)*time.Minute), "")
}

// expect checks that the target holds the backups that were started at these minutes, and no other.
func (c *cluster) expect(minutes ...int) {
	c.t.Helper()
	c.compare("backups", slices.Sorted(maps.Keys(c.stored)), minutes)
}

func (c *cluster) expectSnapshots(minutes ...int) {
	c.t.Helper()
	c.compare("VolumeSnapshots", c.names("volumesnapshots"), minutes)
}

func (c *cluster) compare(what string, got []string, minutes []int) {
	c.t.Helper()
	var want []string
	for _, minute := range minutes {
		want = append(want, c.name(minute))
	}
	if !slices.Equal(got, want) {
		c.t.Fatalf("the %s are %v, want %v", what, got, want)
	}
}

func (c *cluster) content(name string) snapshots.Content {
	return read[snapshots.Content](c, "volumesnapshotcontents/"+name)
}

// expectEvent checks that one event has had this reason, and that its message has this text.
func (c *cluster) expectEvent(reason, text string) {
	c.t.Helper()
	var messages []string
	c.await("an event "+reason, func() bool {
		for _, event := range fakeapi.List[corev1.Event](c.api, "events") {
			if event.Reason == reason {
				messages = append(messages, event.Message)
			}
		}
		return len(messages) > 0
	})
	if len(messages) != 1 || !strings.Contains(messages[0], text) {
		c.t.Errorf("the events %s say %q, want one with %q", reason, messages, text)
	}
}

// unready makes the node a unready.
func (c *cluster) unready(since time.Duration) {
	c.set("nodes/a", "{status: {conditions: [{type: Ready, status: Unknown, lastTransitionTime: %q}]}}",
		c.api.Now().Add(-since).UTC().Format(time.RFC3339))
}

// gauge returns the one series of a metric, or -1 if it has none.
func (c *cluster) gauge(name string) float64 {
	families, err := c.registry.Gather()
	c.must(err)
	for _, family := range families {
		if family.GetName() == name {
			return family.GetMetric()[0].GetGauge().GetValue()
		}
	}
	return -1
}
