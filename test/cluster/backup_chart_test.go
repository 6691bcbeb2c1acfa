//go:build cluster

package cluster

import (
	"strings"
	"testing"
)

const withTarget = "snapshots: {enabled: true}\nbackups: {far: {path: /mnt/far, secretName: far-keys}}\n"

func TestChartGivesPeersAndTargetsOnlyToServersThatCopy(t *testing.T) {
	objects := render(t, withTarget+"peers: {secretName: peer-keys}\nstores: {nas: {backend: nfs, server: a, path: /e}}")
	node, controller := find(objects, "DaemonSet", "hawser-node"), find(objects, "StatefulSet", "hawser-controller")
	for _, c := range []struct {
		in   object
		text string
		want int
	}{
		{node, `"peer-keys"`, 1}, {node, `"far-keys"`, 1}, {node, "{name: hawser-network-stores}", 1},
		{controller, `"peer-keys"`, 0}, {controller, `"far-keys"`, 1}, {controller, "{name: hawser-local-stores}", 1},
		{node, "--retry-interval-max=10s", 2}, {node, "--extra-create-metadata", 2},
		{controller, "--retry-interval-max=10s", 2}, {controller, "--extra-create-metadata", 2},
		{find(objects, "ConfigMap", "hawser-local"), "hawser-peers.kube-system.svc:9826", 1},
		{find(objects, "ConfigMap", "hawser-network"), "peers", 0},
		{find(objects, "ConfigMap", "hawser-local-stores"), "secretDir", 0},
		{find(objects, "ConfigMap", "hawser-local-stores"), "csi.hawser.io/driver", 0}, // migrate wants one config
		{find(objects, "VolumeSnapshotClass", "hawser-local-far"), `backupTo: "far"`, 1},
		{find(objects, "VolumeSnapshotClass", "hawser-network-far"), "driver: csi.hawser.io", 1},
		{find(objects, "Secret", "hawser-peer-certificates"), "tls.key", 0},
	} {
		if got := strings.Count(c.in.text, c.text); got != c.want {
			t.Errorf("%s %s has %s %d times, want %d", c.in.Kind, c.in.Metadata.Name, c.text, got, c.want)
		}
	}
}

func TestChartAddsNothingForPeersAndBackupsUntilTheyAreSet(t *testing.T) {
	without, err := template("snapshots: {enabled: true}")
	check(t, err)
	off, err := template("snapshots: {enabled: true}\npeers: {enabled: false, secretName: a}\nbackups: {far: null}")
	check(t, err)
	expect(t, "the chart with both turned off", off, without)
	for _, word := range []string{"peer", "backup", "retry-interval"} {
		if strings.Contains(without, word) {
			t.Errorf("the defaults have %q", word)
		}
	}
}

func TestChartRefusesMistakesInPeersAndBackups(t *testing.T) {
	schedule := func(keys string) string { return withTarget + "backupSchedules: {daily: {" + keys + "}}" }
	const static = "stores: {local: null}\nstatic: {nfs: true}\n"
	for values, want := range map[string]string{
		"peers: true":                     "/peers",
		"peers: {listen: ':65536'}":       "/peers/listen",
		"peers: {listen: ':9820'}":        "node.ports",
		static + "peers: {enabled: true}": "stores has none",
		static + withTarget:               "no store in stores makes snapshots",

		"backups: {far: {path: /a, secretName: a}}":            "needs snapshots.enabled",
		"backups: {far: {path: /a}}":                           "secretName",
		"backups: {far: {path: /a, bucket: b, secretName: a}}": "bucket",
		"backups: {far: {bucket: b, secretName: a}}":           "endpoint",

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
