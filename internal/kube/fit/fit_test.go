package fit

import (
	"cmp"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/hawser-csi/hawser/test/fakeapi"
)

// cluster has the nodes a to d, with more room on each than on the one before. The pod db-0 is to leave a.
func cluster(t *testing.T) *fakeapi.Server {
	s := fakeapi.New(t)
	s.Set("namespaces/ns", "{}")
	s.Set("namespaces/other", "{metadata: {labels: {team: x}}}")
	s.Set("storageclasses/local", "{}")
	for i, name := range []string{"a", "b", "c", "d"} {
		s.Set("nodes/"+name, `{metadata: {labels: {host: %s, zone: z%d}}, status: {allocatable: {pods: 9, cpu: 2},
			conditions: [{type: Ready, status: "True"}]}}`, name, i/2)
		s.Set("csistoragecapacities/h/"+name,
			"{storageClassName: local, capacity: %d, nodeTopology: {matchLabels: {host: %s}}}",
			10+i, name)
	}
	s.Set("pods/ns/db-0", "{metadata: {labels: {app: db}}, spec: {nodeName: a}}")
	return s
}

func place(t *testing.T, s *fakeapi.Server, c *Cluster, pod string, sizes ...int64) string {
	r := Request{Pods: []corev1.Pod{*fakeapi.Get[corev1.Pod](s, "pods/ns/"+pod)}, Avoid: []string{"a"}}
	r.Pods[0].Spec.NodeName = ""
	for _, size := range sizes {
		r.New = append(r.New, Volume{fakeapi.Get[storagev1.StorageClass](s, "storageclasses/local"), size})
	}
	node, err := c.Place(t.Context(), r)
	return cmp.Or(node, fmt.Sprint(err))
}

func read(t *testing.T, s *fakeapi.Server) *Cluster {
	c, err := Read(t.Context(), s.Client())
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestANodeSuitsThePod(t *testing.T) {
	const (
		pod      = "pods/ns/db-0"
		selector = "labelSelector: {matchLabels: {app: db}}"
		required = "requiredDuringSchedulingIgnoredDuringExecution"
		spread   = "{spec: {topologySpreadConstraints: [{topologyKey: zone, maxSkew: 1, " + selector +
			", whenUnsatisfiable: %s}]}}"
		cpu     = "containers: [{resources: {requests: {cpu: 1500m}}}]"
		port    = "containers: [{ports: [{hostPort: 80}]}]"
		taint   = "{spec: {taints: [{key: k, effect: NoSchedule}]}}"
		replica = "{metadata: {labels: {app: db}}, spec: {nodeName: %s}}"
		owner   = "metadata: {ownerReferences: [{uid: set, controller: true}]}"
	)
	affinity := func(kind, key, more string) string {
		return fmt.Sprintf("affinity: {%s: {%s: [{topologyKey: %s, %s, %s}]}}", kind, required, key, selector, more)
	}
	apart := "{spec: {" + affinity("podAntiAffinity", "zone", "") + "}}"
	type objects map[string]string
	for name, c := range map[string]struct {
		want    string
		changes objects
	}{
		"the most room": {"d", nil},
		"not ready":     {"c", objects{"nodes/d": "{status: {conditions: []}}"}},
		"cordoned":      {"c", objects{"nodes/d": "{spec: {unschedulable: true}}"}},
		"a taint":       {"c", objects{"nodes/d": taint}},
		"a toleration":  {"d", objects{"nodes/d": taint, pod: "{spec: {tolerations: [{key: k, operator: Exists}]}}"}},
		"a selector":    {"b", objects{pod: "{spec: {nodeSelector: {zone: z0}}}"}},
		"requests": {"c", objects{pod: "{spec: {" + cpu + "}}",
			"pods/other/p": "{spec: {nodeName: d, " + cpu + "}}"}},
		"a host port": {"c", objects{pod: "{spec: {" + port + "}}",
			"pods/other/p": "{spec: {nodeName: d, " + port + "}}"}},
		"a sibling": {"c", objects{pod: "{" + owner + "}", "pods/ns/p": "{" + owner + ", spec: {nodeName: d}}"}},
		"no driver": {"c", objects{"csistoragecapacities/h/d": "{nodeTopology: null}"}},
		"the class's topology": {"b", objects{
			"storageclasses/local": "{allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [z0]}]}]}"}},
		"anti-affinity, but not to itself": {"b", objects{pod: apart, "pods/ns/p": fmt.Sprintf(replica, "c")}},
		"a namesake in another namespace":  {"d", objects{pod: apart, "pods/other/p": fmt.Sprintf(replica, "c")}},
		"another pod's anti-affinity": {"c", objects{
			"pods/other/p": "{spec: {nodeName: d, " + affinity("podAntiAffinity", "host", "namespaceSelector: {}") + "}}"}},
		"affinity": {"b", objects{"pods/other/p": fmt.Sprintf(replica, "b"),
			pod: "{spec: {" + affinity("podAffinity", "host", "namespaceSelector: {matchLabels: {team: x}}") + "}}"}},
		"affinity to itself alone": {"d", objects{pod: "{spec: {" + affinity("podAffinity", "host", "") + "}}"}},
		"spread": {"b", objects{pod: fmt.Sprintf(spread, "DoNotSchedule"),
			"pods/ns/p": fmt.Sprintf(replica, "c")}},
		"soft spread": {"d", objects{pod: fmt.Sprintf(spread, "ScheduleAnyway"),
			"pods/ns/p": fmt.Sprintf(replica, "c")}},
	} {
		s := cluster(t)
		for key, text := range c.changes {
			s.Set(key, "%s", text)
		}
		if got := place(t, s, read(t, s), "db-0", 1); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestChoicesAddUp(t *testing.T) {
	s := cluster(t)
	c := read(t, s)
	for _, want := range []string{"d", "c", "d: the class local has room for"} {
		if got := place(t, s, c, "db-0", 6, 6); got != want && (len(want) == 1 || !strings.Contains(got, want)) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
