package schedule

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/snapshots"
)

var kinds = map[string]string{
	"nodes": "Node", "pods": "Pod", "persistentvolumeclaims": "PersistentVolumeClaim",
	"persistentvolumes": "PersistentVolume", "volumesnapshots": "VolumeSnapshot",
	"volumesnapshotcontents": "VolumeSnapshotContent", "volumesnapshotclasses": "VolumeSnapshotClass",
}

// cluster is an API server with one namespace, the nodes a and b, and the claim "data" on a.
type cluster struct {
	t          *testing.T
	controller *Controller
	registry   *prometheus.Registry
	// born is when the claim was made: half past an hour, two days ago.
	born time.Time
	// objects has JSON by "resource/name".
	objects map[string][]byte
}

const hourly = "hourly: {target: far, cron: '0 * * * *', selector: {matchLabels: {backup: 'yes'}}, keep: 2}"

func newCluster(t *testing.T, schedules string) *cluster {
	c := &cluster{t: t, registry: prometheus.NewRegistry(), objects: map[string][]byte{}}
	c.born = time.Now().UTC().Truncate(time.Hour).Add(-48*time.Hour + 30*time.Minute)
	server := httptest.NewServer(c)
	t.Cleanup(server.Close)
	api, err := kube.Connect(&rest.Config{Host: server.URL})
	c.must(err)
	parsed, err := Parse([]byte(schedules))
	c.must(err)
	c.controller = New(api, Options{Schedules: parsed, HandOverAfter: 10 * time.Minute}, c.registry)
	for _, node := range []string{"a", "b"} {
		c.set("nodes/"+node, `{metadata: {labels: {local.csi.hawser.io/node: %s}},
			status: {conditions: [{type: Ready, status: "True"}]}}`, node)
		c.set("pods/"+node, `{spec: {nodeName: %s},
			status: {containerStatuses: [{name: local-snapshotter, ready: true}]}}`, node)
	}
	c.set("volumesnapshotclasses/far", `{metadata: {labels: {app.kubernetes.io/name: hawser}},
		driver: local.csi.hawser.io, deletionPolicy: Delete, parameters: {backupTo: far}}`)
	c.set("persistentvolumes/pv", `{spec: {csi: {driver: local.csi.hawser.io}, nodeAffinity: {required: {nodeSelectorTerms:
		[{matchExpressions: [{key: local.csi.hawser.io/node, operator: In, values: [a]}]}]}}}}`)
	c.set("persistentvolumeclaims/data", `{metadata: {namespace: ns, uid: first, creationTimestamp: %q,
		labels: {backup: "yes"}}, spec: {volumeName: pv}}`, c.at(0))
	return c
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

// set merges YAML into an object, which it makes if need be.
func (c *cluster) set(key, format string, args ...any) {
	c.t.Helper()
	resource, name, _ := strings.Cut(key, "/")
	if c.objects[key] == nil {
		const blank = `{"apiVersion": "v1", "kind": %q, "metadata": {"name": %q, "uid": %[2]q}}`
		c.objects[key] = fmt.Appendf(nil, blank, kinds[resource], name)
	}
	patch, err := yaml.YAMLToJSON([]byte(strings.ReplaceAll(fmt.Sprintf(format, args...), "\t", " ")))
	c.must(err)
	c.objects[key], err = jsonpatch.MergePatch(c.objects[key], patch)
	c.must(err)
}

func (c *cluster) names(resource string) (names []string) {
	for _, key := range slices.Sorted(maps.Keys(c.objects)) {
		if name, found := strings.CutPrefix(key, resource+"/"); found {
			names = append(names, name)
		}
	}
	return names
}

func (c *cluster) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	parts := strings.Split(r.URL.Path, "/")
	parts = parts[slices.IndexFunc(parts, func(part string) bool { return kinds[part] != "" }):]
	key := strings.Join(parts, "/")
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", "application/json")
	switch {
	case r.Method == http.MethodPost:
		var s snapshots.Snapshot
		_ = json.Unmarshal(body, &s)
		key += "/" + s.Name
		c.set(key, "%s", body)
	case r.Method == http.MethodPatch:
		c.set(key, "%s", body)
	case r.Method == http.MethodDelete:
		delete(c.objects, key)
	case len(parts) == 1:
		var items []string
		for _, name := range c.names(key) {
			items = append(items, string(c.objects[key+"/"+name]))
		}
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "%sList", "items": [%s]}`, kinds[key], strings.Join(items, ","))
	}
	_, _ = w.Write(c.objects[key])
}

func (c *cluster) try(minute int) error {
	return c.controller.pass(c.t.Context(), c.born.Add(time.Duration(minute)*time.Minute))
}

// pass makes one at each of these minutes of the claim's life. New snapshots get contents on the node a.
func (c *cluster) pass(ready bool, minutes ...int) {
	c.t.Helper()
	for _, minute := range minutes {
		c.must(c.try(minute))
		for _, name := range c.names("volumesnapshots") {
			if c.objects["volumesnapshotcontents/"+name] == nil {
				c.bind(name, minute, ready)
			}
		}
	}
}

func (c *cluster) bind(name string, minute int, ready bool) {
	c.set("volumesnapshots/"+name, `{metadata: {creationTimestamp: %q},
		status: {boundVolumeSnapshotContentName: %s, readyToUse: %t, creationTime: %[1]q}}`, c.at(minute), name, ready)
	c.set("volumesnapshotcontents/"+name, `{metadata: {labels: {%s: a}},
		spec: {driver: local.csi.hawser.io, volumeSnapshotClassName: far, volumeSnapshotRef: {uid: %s}},
		status: {snapshotHandle: "b1:far:x", readyToUse: %t}}`, snapshots.ManagedBy, name, ready)
}

func (c *cluster) name(minute int) string {
	return snapshotName("data", "hourly", c.born.Add(time.Duration(minute)*time.Minute))
}

// expect checks that the snapshots are those that were started at these minutes.
func (c *cluster) expect(minutes ...int) {
	c.t.Helper()
	var want []string
	for _, minute := range minutes {
		want = append(want, c.name(minute))
	}
	if got := c.names("volumesnapshots"); !slices.Equal(got, want) {
		c.t.Fatalf("the snapshots are %v, want %v", got, want)
	}
}

func (c *cluster) content(name string) (content snapshots.Content) {
	c.must(json.Unmarshal(c.objects["volumesnapshotcontents/"+name], &content))
	return content
}

func (c *cluster) unready(node string, since time.Duration) {
	c.set("nodes/"+node, "{status: {conditions: [{type: Ready, status: Unknown, lastTransitionTime: %q}]}}",
		time.Now().Add(-since).UTC().Format(time.RFC3339))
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
