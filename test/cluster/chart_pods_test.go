//go:build cluster

package cluster

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/pkg/driver/config"
)

const (
	withShares        = "stores: {nas: {backend: nfs, server: nas.example, path: /e}}\n"
	withChangedBlocks = "snapshots: {enabled: true}\n" +
		"changedBlockTracking: {enabled: true, tlsSecretName: a, caCert: '-----BEGIN CERTIFICATE-----'}\n"
)

func mountedSecrets(workload object) string {
	return strings.Join(slices.Sorted(maps.Keys(mountedKeys(workload))), " ")
}

// mounting names the containers that mount a volume.
func mounting(pod corev1.PodSpec, volume string) string {
	var names []string
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		if slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume }) {
			names = append(names, container.Name)
		}
	}
	return strings.Join(names, " ")
}

func TestChartRendersTheSameBytesEveryTime(t *testing.T) {
	everything := readFile(t, "testdata/every-backend.yaml") + `
backups: {a: {path: /a, secretName: a}, b: {path: /b, secretName: b}, c: {path: /c, secretName: c}}
backupSchedules: {a: &a {target: a, cron: "@daily", selector: {}, keep: 1}, b: *a, c: *a}`
	for _, values := range []string{"", everything} {
		first, err := template(values)
		check(t, err)
		if again, err := template(values); err != nil || again != first {
			t.Errorf("a second rendering differs (%v) with the values %s", err, values)
		}
	}

	// Other values may reach other lines. Helm gives the keys and the values of a map in a random order.
	changing := regexp.MustCompile(`\{\{-? [^/}][^}]*\b(rand[A-Z]\w*|gen[A-Z]\w*|now|ago|uuidv4|shuffle|htpasswd|bcrypt)\b`)
	files, err := filepath.Glob(chart + "/templates/*.*")
	check(t, err)
	for _, file := range files {
		if found := changing.FindString(readFile(t, file)); found != "" {
			t.Errorf("%s has %s", file, found)
		}
	}
}

func TestChartGivesNodesNoRolesAndATokenOnlyForVault(t *testing.T) {
	const ceph = "stores: {ceph: {backend: rbd, monitors: [192.0.2.1], secretName: c}}\n"
	vault := func(keys string) string {
		return "keyServices: {v: {vault: {address: 'https://vault.example', key: k" + keys + "}}"
	}
	for values, want := range map[string]string{
		"":                                 "",
		ceph + vault("}, secretName: a"):   "",
		vault(", role: r, tokenFile: /t}"): "",
		withShares + vault(", role: r}"):   "local", // an NFS volume cannot be encrypted
		ceph + vault(", role: r}"):         "local network",
	} {
		objects := render(t, values)
		pod := find(objects, "DaemonSet", "hawser-node").Spec.Template.Spec
		if automatic := pod.AutomountServiceAccountToken; automatic == nil || *automatic {
			t.Error("every container of a node gets a token")
		}
		expect(t, "the containers with a token, with "+values, mounting(pod, "token"), want)
		for _, o := range objects {
			for _, subject := range o.Subjects {
				if subject.Name == pod.ServiceAccountName {
					t.Errorf("the %s %s is for the nodes", o.Kind, o.Metadata.Name)
				}
			}
		}
	}
}

func TestChartGivesEachSideItsOwnCertificate(t *testing.T) {
	for _, c := range []struct {
		peers, node, controller string
		operatorMakesThem       bool
	}{
		{"{}", "hawser-node-tls", "hawser-controller-tls", true},
		{"{secretName: a, controllerSecretName: b}", "a", "b", false},
		{"{secretName: a}", "a", "hawser-controller-tls", false},
	} {
		objects := render(t, withShares+"peers: "+c.peers)
		node, controller := find(objects, "DaemonSet", "hawser-node"), find(objects, "StatefulSet", "hawser-controller")
		expect(t, "the nodes' Secrets", mountedSecrets(node), c.node)
		expect(t, "the controller's Secrets", mountedSecrets(controller), c.controller)
		for _, workload := range []object{node, controller} {
			expect(t, "who reads the certificate", mounting(workload.Spec.Template.Spec, "certificate"), "local network")
			if !strings.Contains(workload.text, "optional: true") {
				t.Errorf("%s does not start before it has its certificate", workload.Metadata.Name)
			}
		}
		flagged := strings.Contains(find(objects, "Deployment", "hawser-operator").text, "--certificates")
		allowed := strings.Contains(find(objects, "Role", "hawser-operator").text, "secrets")
		if flagged != c.operatorMakesThem || allowed != c.operatorMakesThem {
			t.Errorf("with %s the operator makes Secrets: %t, and may: %t", c.peers, flagged, allowed)
		}
		// Kubernetes fills in the metrics' token.
		if slices.ContainsFunc(objects, func(o object) bool { return o.Kind == "Secret" && o.Metadata.Name != "hawser-metrics" }) {
			t.Error("the chart renders a Secret")
		}
	}
}

func TestChartGivesEachDriverItsPortAtTheNodesAddresses(t *testing.T) {
	objects := render(t, withShares+`peers:
  listen: ":1"
  networkListen: ":2"
  addresses: [a.example, "192.0.2.1:3, 2001:db8::1", "[2001:db8::2]:3", "[2001:db8::3]"]`)
	for name, want := range map[string]string{
		"hawser-local":   "a.example:1,192.0.2.1:3,[2001:db8::1]:1,[2001:db8::2]:3,[2001:db8::3]:1",
		"hawser-network": "a.example:2,192.0.2.1:2,[2001:db8::1]:2,[2001:db8::2]:2,[2001:db8::3]:2",
	} {
		parsed, err := config.Parse([]byte(find(objects, "ConfigMap", name).Data["config.yaml"]))
		check(t, err)
		expect(t, "the addresses in "+name, parsed.Peers["addresses"], want)
	}
	expect(t, "a needless Service", find(objects, "Service", "hawser-peers").text, "")
}

func TestChartLetsTheWatchdogSeeWhatTheDriversFreeze(t *testing.T) {
	objects := render(t, readFile(t, "testdata/every-backend.yaml"))
	pod := find(objects, "DaemonSet", "hawser-node").Spec.Template.Spec
	watchdog, mounts := pod.InitContainers[0], map[string]bool{}
	expect(t, "the restart policy", string(*watchdog.RestartPolicy), "Always")
	for _, mount := range watchdog.VolumeMounts {
		mounts[mount.MountPath] = mount.MountPropagation != nil
	}
	for _, driver := range pod.Containers {
		for _, arg := range driver.Args {
			flag, dir, _ := strings.Cut(arg, "=")
			if flag == "--state-dir" && !slices.Contains(watchdog.Command, dir) {
				t.Errorf("the watchdog does not watch %s", dir)
			}
			if (flag == "--state-dir" || flag == "--kubelet-dir") && !mounts[dir] {
				t.Errorf("the watchdog does not see new mounts in %s", dir)
			}
		}
	}
}

func TestChartOffersGroupsAndChangedBlocksForEachDriverThatCan(t *testing.T) {
	const ceph = "stores: {ceph: {backend: rbd, monitors: [192.0.2.1], secretName: c}}\n"
	objects := render(t, withChangedBlocks+ceph+"groupSnapshots: {enabled: true}")
	controller, service := find(objects, "StatefulSet", "hawser-controller"), find(objects, "Service", "hawser-snapshot-metadata")
	for _, c := range []struct {
		in   object
		text string
		want int
	}{
		{controller, "CSIVolumeGroupSnapshot=true", 1}, {controller, "--port=9824", 1}, {controller, "--port=9830", 1},
		{find(objects, "VolumeGroupSnapshotClass", "hawser-local"), "driver: local.csi.hawser.io", 1},
		{find(objects, "VolumeGroupSnapshotClass", "hawser-network"), "driver", 0},
		{service, "port: 6443, targetPort: 9824", 1}, {service, "port: 6444, targetPort: 9830", 1},
		{find(objects, "SnapshotMetadataService", "csi.hawser.io"), "hawser-snapshot-metadata.kube-system.svc:6443", 1},
		{find(objects, "SnapshotMetadataService", "local.csi.hawser.io"), "hawser-snapshot-metadata.kube-system.svc:6444", 1},
	} {
		if got := strings.Count(c.in.text, c.text); got != c.want {
			t.Errorf("%s %s has %s %d times, want %d", c.in.Kind, c.in.Metadata.Name, c.text, got, c.want)
		}
	}
}

// tolerance gives the seconds for which a pod bears a taint, going by the first toleration that matches.
func tolerance(workload object, key string, effect corev1.TaintEffect) string {
	for _, toleration := range workload.Spec.Template.Spec.Tolerations {
		if (toleration.Key == "" || toleration.Key == key) && (toleration.Effect == "" || toleration.Effect == effect) {
			if toleration.TolerationSeconds == nil {
				return "always"
			}
			return fmt.Sprint(*toleration.TolerationSeconds)
		}
	}
	return "never"
}

func TestChartKeepsTheOperatorOffALostNodeWhateverItTolerates(t *testing.T) {
	for _, values := range []string{"", "controller: {tolerations: [{operator: Exists}]}", "controller: {tolerations: null}"} {
		operator := find(render(t, values), "Deployment", "hawser-operator")
		expect(t, "the stay with "+values, tolerance(operator, corev1.TaintNodeUnreachable, corev1.TaintEffectNoExecute), "5")
	}
}

// With --reuse-values, the last release's values take the place of the chart's own.
func TestChartTakesTheValuesOfTheLastRelease(t *testing.T) {
	reusing := t.TempDir()
	check(t, os.CopyFS(reusing, os.DirFS(chart)))
	check(t, os.WriteFile(reusing+"/values.yaml", []byte(readFile(t, "testdata/values-0.2.0.yaml")), 0o600))
	for _, values := range []string{"", withShares + "peers: {enabled: true}", withTarget + withFailover + "peers: {enabled: false}"} {
		objects := parseObjects(t,
			run(t, values, "helm", "template", "--skip-tests", "hawser", reusing, "--namespace=kube-system", "--values=-"))
		fresh := render(t, values)
		for kind, name := range map[string]string{"StatefulSet": "hawser-controller", "Deployment": "hawser-operator"} {
			workload := find(objects, kind, name)
			expect(t, "the arguments of "+name, arguments(workload), arguments(find(fresh, kind, name)))
			expect(t, name+" on a lone control plane",
				tolerance(workload, "node-role.kubernetes.io/control-plane", corev1.TaintEffectNoSchedule), "always")
		}
		expect(t, "the local config", find(objects, "ConfigMap", "hawser-local").Data["config.yaml"],
			find(fresh, "ConfigMap", "hawser-local").Data["config.yaml"])
	}
}

func arguments(workload object) string {
	var all []string
	for _, container := range workload.Spec.Template.Spec.Containers {
		all = append(all, container.Args...)
	}
	return strings.Join(all, " ")
}
