//go:build cluster

package cluster

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

const withTarget = "snapshots: {enabled: true}\nbackups: {far: {path: /mnt/far, secretName: far-keys}}\n"

const (
	withBucket   = "snapshots: {enabled: true}\nbackups: {far: {endpoint: 'https://a', bucket: abc, secretName: a}}\n"
	withFailover = "failover: {enabled: true}\nstores: {a: {backend: rbd, monitors: [192.0.2.1], secretName: c}}\n"
)

func TestChartGivesTargetsOnlyToServersThatHoldTheData(t *testing.T) {
	objects := render(t, withTarget+"stores: {nas: {backend: nfs, server: a, path: /e}}")
	node, controller := find(objects, "DaemonSet", "hawser-node"), find(objects, "StatefulSet", "hawser-controller")
	for _, c := range []struct {
		in   object
		text string
		want int
	}{
		{node, `"far-keys"`, 1}, {node, "{name: hawser-network-stores}", 1}, {node, "{name: local-at-mnt-far", 1},
		{controller, `"far-keys"`, 1}, {controller, "{name: hawser-local-stores}", 1},
		{controller, "{name: network-at-mnt-far", 1}, {controller, "local-at-mnt-far", 0},
		{controller, "--retry-interval-max=10s", 5}, {controller, "--extra-create-metadata", 4},
		{find(objects, "ConfigMap", "hawser-local-stores"), "/mnt/far", 0},
		{find(objects, "ConfigMap", "hawser-local-stores"), "hawser-peers.kube-system.svc:9826", 1},
		{find(objects, "ConfigMap", "hawser-network-stores"), "hawser-peers.kube-system.svc:9829", 1},
		{find(objects, "ConfigMap", "hawser-local-stores"), "csi.hawser.io/driver", 0}, // migrate wants one config
		{find(objects, "VolumeSnapshotClass", "hawser-local-far"), `backupTo: "far"`, 1},
		{find(objects, "VolumeSnapshotClass", "hawser-network-far"), "driver: csi.hawser.io", 1},
	} {
		if got := strings.Count(c.in.text, c.text); got != c.want {
			t.Errorf("%s %s has %s %d times, want %d", c.in.Kind, c.in.Metadata.Name, c.text, got, c.want)
		}
	}
}

func TestChartLetsSetsMeetAndGroupsBeBackedUp(t *testing.T) {
	objects := render(t, withTarget+withFailover+"groupSnapshots: {enabled: true}\npeers: {listen: ':7000'}")
	for _, c := range []struct {
		in   object
		text string
		want int
	}{
		{find(objects, "ConfigMap", "hawser-network"), "localPort: 7000", 1},
		{find(objects, "VolumeGroupSnapshotClass", "hawser-local-far"), `backupTo: "far"`, 1},
		{find(objects, "VolumeGroupSnapshotClass", "hawser-network-far"), "deletionPolicy: Retain", 1},
		{find(objects, "VolumeGroupSnapshotClass", "hawser-network"), "driver:", 0}, // RBD has no groups of its own
		{find(objects, "StatefulSet", "hawser-controller"), "CSIVolumeGroupSnapshot=true", 2},
	} {
		if got := strings.Count(c.in.text, c.text); got != c.want {
			t.Errorf("%s %s has %s %d times, want %d", c.in.Kind, c.in.Metadata.Name, c.text, got, c.want)
		}
	}
}

func TestChartRestoresFromATargetAndOffersSchedules(t *testing.T) {
	objects := render(t, withTarget+`stores: {local: {storageClass: {parameters: {restoreFrom: far}}}}
backupSchedules: {daily: {target: far, cron: "@daily", offered: true, keep: 1}}`)
	for _, c := range [][3]string{
		{"StorageClass", "hawser-local", "restoreFrom: far"}, {"ConfigMap", "hawser-backups", "offered: true"},
		{"Role", "hawser-controller", "resourceNames: [hawser-namespaces]"}, {"ConfigMap", "hawser-namespaces", "labels:"},
	} {
		if text := find(objects, c[0], c[1]).text; !strings.Contains(text, c[2]) {
			t.Errorf("the %s %s lacks %q:%s", c[0], c[1], c[2], text)
		}
	}
}

func TestChartRetainsBackupsUnlessItIsToldOtherwise(t *testing.T) {
	objects := render(t, `
snapshots: {enabled: true}
backups: {far: {path: /far, secretName: a}, near: {path: /near, secretName: a, deletionPolicy: Delete}}`)
	for class, want := range map[string]string{"hawser-local-far": "Retain", "hawser-local-near": "Delete"} {
		if text := find(objects, "VolumeSnapshotClass", class).text; !strings.Contains(text, "deletionPolicy: "+want) {
			t.Errorf("want the policy %s in%s", want, text)
		}
		awaited := strings.Contains(find(objects, "Deployment", "hawser-operator").text, "--retaining-class="+class)
		if awaited != (want == "Retain") {
			t.Errorf("the operator waits for %s to say Retain: %t", class, awaited)
		}
	}
}

func TestChartLetsTheSchedulesUseTargetsAndNoMore(t *testing.T) {
	objects := render(t, withTarget+"peers: {secretName: peer-keys}")
	pod := find(objects, "Deployment", "hawser-operator").text
	if !strings.Contains(pod, `"far-keys"`) || !strings.Contains(pod, `mountPath: "/mnt/far", mountPropagation`) ||
		strings.Contains(pod, "peer-keys") ||
		strings.Contains(find(objects, "ClusterRole", "hawser-operator").text, "exec") {
		t.Errorf("with a directory:%s", pod)
	}
	objects = render(t, withBucket)
	pod = find(objects, "Deployment", "hawser-operator").text
	if !strings.Contains(pod, "runAsNonRoot: true") || strings.Contains(pod, "DAC_OVERRIDE") {
		t.Errorf("with a bucket:%s", pod)
	}
}

func TestChartGivesTheBudgetsOfReadBacksToTheOperatorAlone(t *testing.T) {
	objects := render(t, `
snapshots: {enabled: true}
backups: {far: {path: /far, secretName: a, verify: {bytesPerDay: 50Gi}}, near: {path: /near, secretName: a}}`)
	want := fmt.Sprintf("- %q", `--verify={"far":{"bytesPerDay":"50Gi"},"near":{}}`)
	if pod := find(objects, "Deployment", "hawser-operator").text; !strings.Contains(pod, want) {
		t.Errorf("want %s in%s", want, pod)
	}
	if config := find(objects, "ConfigMap", "hawser-local").text; strings.Contains(config, "verify") {
		t.Errorf("a driver would refuse%s", config)
	}
}

func TestChartGivesTheOperatorOnlyWhatItsFeaturesNeed(t *testing.T) {
	for values, want := range map[string]struct{ failover, backups bool }{
		"": {}, withFailover: {true, false}, withTarget: {false, true}, withBucket + withFailover: {true, true},
	} {
		objects := render(t, values)
		text := find(objects, "Deployment", "hawser-operator").text + find(objects, "ClusterRole", "hawser-operator").text
		for word, wanted := range map[string]bool{
			"--failover": want.failover, "nodes/status": want.failover, "requiredDuringScheduling": want.failover,
			"--schedules": want.backups, "volumesnapshots": want.backups, "/readyz": want.backups,
		} {
			if strings.Contains(text, word) != wanted {
				t.Errorf("with %+v, %s should be there: %t", want, word, wanted)
			}
		}
	}
}

func TestChartStartsFailoverAndCertificatesWithoutWhatBackupsNeed(t *testing.T) {
	for _, c := range [][2]string{
		{withTarget + withFailover, "--failover"}, {withBucket + withFailover, "--failover"},
		{withTarget, "--certificates"}, {withBucket, "--certificates"},
	} {
		running := slices.DeleteFunc(render(t, c[0]), func(o object) bool { return !strings.Contains(o.text, "- "+c[1]) })
		if len(running) != 1 {
			t.Fatalf("%d objects run with %s", len(running), c[1])
		}
		pod := running[0].text
		if strings.Contains(pod, "hostPath") || strings.Count(pod, "secretName") != strings.Count(pod, "optional: true") {
			t.Errorf("a missing directory or Secret would stop %s:%s", c[1], pod)
		}
		if !strings.Contains(pod, "serviceAccountName: hawser-operator\n") ||
			strings.Contains(pod, "requiredDuringScheduling") != strings.Contains(pod, "pod-template-hash") {
			t.Errorf("want the operator's account, and a pod that can start beside one of the last version:%s", pod)
		}
	}
}

func TestChartAddsNothingForBackupsUntilTheyAreSet(t *testing.T) {
	without, err := template("snapshots: {enabled: true}")
	check(t, err)
	off, err := template("snapshots: {enabled: true}\nbackups: {far: null}")
	check(t, err)
	expect(t, "the chart with a target turned off", off, without)
	if strings.Contains(without, "backup") {
		t.Error("the defaults have something for backups")
	}
}

func TestChartRefusesMistakesInPeersAndBackups(t *testing.T) {
	schedule := func(keys string) string { return withTarget + "backupSchedules: {daily: {" + keys + "}}" }
	const static = "stores: {local: null}\nstatic: {nfs: true}\n"
	for values, want := range map[string]string{
		"peers: true":                  "/peers",
		"peers: {listen: ':65536'}":    "/peers/listen",
		"peers: {networkListen: 9829}": "/peers/networkListen",
		static + withTarget:            "no store in stores makes snapshots",

		"peers: {controllerSecretName: a}":                "needs peers.secretName",
		"peers: {secretName: a, controllerSecretName: a}": "any node could act as the controller",
		"peers: {secretName: hawser-controller-tls}":      "any node could act as the controller",

		noSnapshots + "backups: {far: {path: /a, secretName: a}}": "needs snapshots.enabled",
		"backups: {far: {path: /a}}":                              "secretName",
		"backups: {far: {path: /a, bucket: b, secretName: a}}":    "bucket",
		"backups: {far: {bucket: b, secretName: a}}":              "endpoint",

		withTarget + "stores: {local: {storageClass: {parameters: {restoreFrom: near}}}}":             "restoreFrom is near, which",
		withTarget + "backupSchedules: {none: {target: far, cron: '@daily', offered: true, keep: 1}}": "cannot be offered",

		schedule("target: near, cron: '@daily', selector: {}, keep: 1"):      "near, which backups does not have",
		schedule("target: far, cron: '0 3 * *', selector: {}, keep: 1"):      "/backupSchedules/daily/cron",
		schedule("target: far, cron: '@daily', selector: {}, keep: 0"):       "/backupSchedules/daily/keep",
		schedule("target: far, cron: '@daily', keep: 1"):                     "selector",
		schedule("target: far, cron: '@daily', selector: {app: a}, keep: 1"): "app",
	} {
		if _, err := template(values); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", values, err, want)
		}
	}
}

func TestChartTakesOnlyTimesThatTheSchedulesCanKeep(t *testing.T) {
	values := func(cron, zone string) string {
		return fmt.Sprintf("{target: far, cron: %q, timeZone: %q, selector: {}, keep: 1}", cron, zone)
	}
	good := withTarget + "backupSchedules:\n"
	for i, c := range [][2]string{
		{"0 3 * * 7", "Europe/Berlin"}, {"*/15 08-18 ? JAN-mar mon-fri", "Etc/UTC"}, {"@weekly", ""},
		{" 59 23 29 2 * ", "Europe/London"}, {"0 0 31 2 sat-sun", "UTC"}, {"5/10 0,12 31 2,3 *", "Asia/Kathmandu"},
	} {
		good += fmt.Sprintf("  s%d: %s\n", i, values(c[0], c[1]))
	}
	render(t, good)
	for c, want := range map[[2]string]string{
		{"0 25 * * *"}: "hour 25", {"60 * * * *"}: "minute 60", {"0 0 0 * *"}: "day 0", {"0 0 * 1,13 *"}: "month 13",
		{"0 0 * * 8"}: "weekday 8", {"0 0 * * monday"}: "weekday monday", {"0 5-2 * * *"}: "hour 5-2",
		{"*/0 * * * *"}: "minute */0", {"0 0 30,31 feb *"}: "no such day", {"0 0 31 4,6 *"}: "no such day",
		{"@daily", "Europe/Berln"}: "timeZone is Europe/Berln",
	} {
		_, err := template(withTarget + "backupSchedules: {daily: " + values(c[0], c[1]) + "}")
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", c, err, want)
		}
	}
}
