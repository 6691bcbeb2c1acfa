//go:build cluster

package cluster

import (
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/yaml"
)

// object has the fields of Kubernetes objects that the tests read.
type object struct {
	text string

	Kind     string
	Metadata struct{ Name, Namespace string }

	Data        map[string]string // of a ConfigMap
	Provisioner string            // of a StorageClass
	Parameters  map[string]string // of any class
	Rules       []rbacv1.PolicyRule
	Subjects    []rbacv1.Subject
	Spec        struct {
		CSI struct {
			Driver, VolumeHandle string
			VolumeAttributes     map[string]string
		}
		Template struct{ Spec corev1.PodSpec }
	}
}

func parseObjects(t *testing.T, text string) []object {
	t.Helper()
	var objects []object
	for _, document := range regexp.MustCompile(`(?m)^---.*$`).Split(text, -1) {
		o := object{text: document}
		check(t, yaml.Unmarshal([]byte(document), &o))
		if o.Kind != "" {
			objects = append(objects, o)
		}
	}
	return objects
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}

func template(values string) (string, error) {
	return try(values, "helm", "template", "--skip-tests", "hawser", chart, "--namespace=kube-system", "--values=-")
}

func render(t *testing.T, values string) []object {
	t.Helper()
	out, err := template(values)
	check(t, err)
	return parseObjects(t, out)
}

// find gives an empty object if there is no such one.
func find(objects []object, kind, name string) object {
	if i := slices.IndexFunc(objects, func(o object) bool { return o.Kind == kind && o.Metadata.Name == name }); i >= 0 {
		return objects[i]
	}
	return object{}
}

func (o object) containers() string {
	var names []string
	for _, container := range o.Spec.Template.Spec.Containers {
		names = append(names, container.Name)
	}
	return strings.Join(names, " ")
}

func TestChartRendersTheManifests(t *testing.T) {
	if run(t, "", "scripts/manifests.sh") != strings.TrimSpace(readFile(t, manifests+"/hawser.yaml")) {
		t.Error("deploy/kubernetes/hawser.yaml differs from the chart; run make manifests")
	}
}

const noSnapshots = "snapshots: {enabled: false}\n"

func TestChartFindsTheSnapshotAPI(t *testing.T) {
	const with, without = "--api-versions=snapshot.storage.k8s.io/v1", "--api-versions=example.com/v1"
	for _, c := range []struct {
		api, values string
		want        bool
	}{
		{with, "", true},
		{without, "", false},
		{with, noSnapshots, false},
		{without, "backups: {far: {path: /a, secretName: a}}", true},
		{without, "backups: {far: null}", false},
	} {
		out := run(t, c.values, "helm", "template", "hawser", chart, "--values=-", c.api)
		for _, part := range []string{"kind: VolumeSnapshotClass", "csi-snapshotter:", "hawser-snapshots-in-use"} {
			if strings.Contains(out, part) != c.want {
				t.Errorf("with %s and the values %q, the presence of %q should be %v", c.api, c.values, part, c.want)
			}
		}
	}
}

func TestChartRunsOnlyWhatItsStoresNeed(t *testing.T) {
	const snapshots = "snapshots: {enabled: true}\n"
	for _, c := range []struct{ name, values, node, controller string }{
		{"defaults", "", "local", "local local-provisioner local-resizer"},
		{"snapshots", snapshots, "local", "local local-provisioner local-resizer local-snapshotter"},
		{"static local", "stores: {local: null}\nstatic: {localPaths: [/mnt]}", "local", "local"},
		{"static NFS", "stores: {local: null}\nstatic: {nfs: true}", "network", "network network-attacher"},
		{
			"a store that neither grows nor snapshots", snapshots + "stores: {local: null, herd: {backend: flocker, endpoint: 'https://a.example', secretName: h}}",
			"network", "network network-attacher network-provisioner",
		},
		{
			"everything", readFile(t, "testdata/every-backend.yaml"), "local network",
			"local network " +
				"local-health-monitor local-provisioner local-resizer local-snapshot-metadata local-snapshotter " +
				"network-attacher network-health-monitor network-provisioner network-resizer " +
				"network-snapshot-metadata network-snapshotter",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			objects := render(t, c.values)
			node := find(objects, "DaemonSet", "hawser-node")
			expect(t, "the node's containers", node.containers(), c.node)
			expect(t, "the controller's containers", find(objects, "StatefulSet", "hawser-controller").containers(), c.controller)
			if !node.Spec.Template.Spec.HostNetwork {
				t.Error("the node pod has a network of its own, and its mounts would hang when it goes")
			}
		})
	}
}

func TestChartLetsOnlyTheNetworkControllerReadSecrets(t *testing.T) {
	const ceph = "stores: {ceph: {backend: rbd, monitors: [192.0.2.1], secretName: c}}\n"
	for values, want := range map[string]string{
		"":   "",
		ceph: "ClusterRole /hawser-controller",
		ceph + "controller: {secretNamespaces: [db]}": "Role db/hawser-secrets",
		ceph + "controller: {secretNamespaces: []}":   "",
	} {
		var roles []string
		for _, o := range render(t, values) {
			for _, rule := range o.Rules {
				if slices.Contains(rule.Resources, "secrets") && slices.Contains(rule.Verbs, "get") && rule.ResourceNames == nil {
					roles = append(roles, o.Kind+" "+o.Metadata.Namespace+"/"+o.Metadata.Name)
				}
			}
		}
		expect(t, "the roles that read Secrets with "+values, strings.Join(roles, ", "), want)
	}
}

func TestChartGivesOnlyNodesAKeyServicesSecret(t *testing.T) {
	objects := render(t, readFile(t, "testdata/every-backend.yaml"))
	var holders []string
	for _, o := range objects {
		if strings.Contains(o.text, "vault-token") {
			holders = append(holders, o.Metadata.Name)
		}
	}
	expect(t, "the objects that name the Secret", strings.Join(holders, " "), "hawser-node")
}

func TestChartRefusesMistakesByName(t *testing.T) {
	const ceph = "stores: {ceph: {backend: rbd, monitors: [192.0.2.1], secretName: c}}\n"
	for values, want := range map[string]string{
		"kubeletdir: /k":                                 "kubeletdir",
		"kubeletDir: var/lib/kubelet":                    "/kubeletDir",
		"image: {repository: 'a.example/hawser:1'}":      "/image/repository",
		"cluster: Prod":                                  "/cluster",
		"stores: {local: null}":                          "nothing to serve",
		"stores: {Disk: {backend: local, path: /d}}":     "Disk",
		"stores: {a: {backend: ceph}}":                   "/stores/a/backend",
		"stores: {a: {backend: nfs, path: /e}}":          "server",
		"stores: {local: {pth: /d}}":                     "pth",
		"stores: {local: {storageClass: {fsType: zfs}}}": "/stores/local/storageClass/fsType",
		"failover: {enabled: true}":                      "no network store",
		ceph + "failover: {enabled: true, after: 30}":    "/failover/after",
		noSnapshots + "groupSnapshots: {enabled: true}":  "needs snapshots.enabled",
		"volumeAttributesClasses: {enabled: true}":       "no network store",
		"controller: {replicas: 0}":                      "controller.replicas",
		"sidecars: {capacityPollInterval: 0s}":           "/sidecars/capacityPollInterval",
		ceph + "volumeHealth: {enabled: true}":           "sidecars.healthMonitor",
		ceph + noSnapshots + "changedBlockTracking: {enabled: true, tlsSecretName: a, caCert: '-----BEGIN CERTIFICATE-----'}": "needs snapshots.enabled",
		"stores: {a: {backend: local, path: /a, storageClass: {name: hawser-local}}}":                                         "hawser-local",
	} {
		if _, err := template(values); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", values, err, want)
		}
	}
}

func TestChartRefusesWhatWouldFailOnlyAtAClaim(t *testing.T) {
	class := func(text string) string { return "stores: {local: {storageClass: " + text + "}}" }
	for _, c := range [][2]string{
		{class("{parameters: {layot: directory}}"), "parameters.layot is not one of"},
		{class("{parameters: {layout: dir}}"), "must be one of image, directory"},
		{class("{parameters: {store: nvmee}}"), "names another store"},
		{class("{parameters: {layout: directory, standbyEvery: 10s}}"), "standbyEvery is for volumes on a block device"},
		{class("{parameters: {standbyEvery: 10}}"), "standbyEvery must be a time"},
		{class("{parameters: {layout: directory, iopsLimit: 100}}"), "iopsLimit is for volumes on a block device"},
		{class("{mountOptions: ['nodev,noatim']}"), "noatim is not a mount option"},
		{class("{fsType: xfs, mountOptions: [commit=5]}"), "commit is not a mount option"},
		{"stores: {a: {backend: nfs, server: a, path: /a, mountOptions: 'hard,bg'}}", "bg is not a mount option"},
		{"stores: {a: {backend: local, path: /var/lib/hawser/local/}}", "a and local share a place"},
		{"stores: {a: {backend: local, path: /var/lib/hawser}}", "a and local share a place"},
		{"stores: {a: &a {backend: local, volumeGroup: v, thinPool: p}, b: *a}", "a and b share a place"},
		{"stores: {a: {backend: local, path: /mnt/a, requireMount: /mnt/b}}", "requireMount is not its path"},
		{"stores: {a: {backend: rbd, monitors: [192.0.2.1]}}", "stores.a has no Secret"},
	} {
		if _, err := template(c[0]); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%s: got %v, want an error with %q", c[0], err, c[1])
		}
		render(t, c[0]+"\nchecks: {values: false}")
	}
	render(t, readFile(t, "../../cmd/kubectl-hawser/internal/migrate/testdata/values.yaml"))
	render(t, `stores: {a: {backend: rbd, monitors: [192.0.2.1], secretName: c,
  storageClass: {parameters: {imageFeatures: "layering, exclusive-lock", mapOptions: queue_depth=64}}}}`)
}

func TestEverythingInTheChartSuitsTheAPIServer(t *testing.T) {
	hawser(t)
	objects := render(t, readFile(t, "testdata/every-backend.yaml"))
	expect(t, "a large number", find(objects, "StorageClass", "hawser-flex").Parameters["iopsLimit"], "1000000")

	for _, want := range [][3]string{
		{"DaemonSet", "hawser-node", "@sha256:0123"}, {"DaemonSet", "hawser-node", "team: storage"},
		{"StorageClass", "hawser-disk", "example.com/tier: gold"}, {"StorageClass", "hawser-disk", "is-default-class"},
		{"StorageClass", "hawser-disk", "allowedTopologies"}, {"PodDisruptionBudget", "hawser-operator", "maxUnavailable"},
		{"PodDisruptionBudget", "hawser-controller", "maxUnavailable"}, {"ConfigMap", "hawser-dashboard", "panels"},
	} {
		if !strings.Contains(find(objects, want[0], want[1]).text, want[2]) {
			t.Errorf("the %s %s lacks %q", want[0], want[1], want[2])
		}
	}
	if !json.Valid([]byte(find(objects, "ConfigMap", "hawser-dashboard").Data["hawser.json"])) {
		t.Error("the dashboard is not JSON")
	}

	withoutCRD := map[string]int{"PodMonitor": 1, "PrometheusRule": 1, "SnapshotMetadataService": 2}
	var known []string
	for _, o := range objects {
		if _, ok := withoutCRD[o.Kind]; ok {
			withoutCRD[o.Kind]--
		} else {
			// Under another name, so that it is judged as new and not as a change to what is installed.
			known = append(known, strings.Replace(o.text, "\n  name: ", "\n  generateName: ", 1))
		}
	}
	run(t, strings.Join(known, "\n---\n"), "kubectl", "create", "--dry-run=server", "--validate=strict", "--filename=-")
	for kind, missing := range withoutCRD {
		if missing != 0 {
			t.Errorf("got %d too few of %s", missing, kind)
		}
	}
}
