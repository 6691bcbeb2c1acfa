//go:build cluster

package cluster

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

// redundantSnapshotController is how the snapshot-controller's own manifests run it. A promotion needs one that lives.
const redundantSnapshotController = `
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: snapshot-controller}}}
      containers: [{name: controller, args: [--feature-gates=CSIVolumeGroupSnapshot=true, --leader-election]}]`

// guarded is a Postgres whose two claims have standbys, and ask for their promotion.
type guarded struct{ *postgres }

func startGuarded(t testing.TB, size string) guarded {
	t.Helper()
	ns := newNamespace(t)
	check(t, installFully())
	system(t).kubectl("patch", "deployment/snapshot-controller", "--patch", redundantSnapshotController)
	ns.apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: guarded},
  provisioner: local.csi.hawser.io, parameters: {store: local, standbyEvery: 10s},
  volumeBindingMode: WaitForFirstConsumer}`)
	db := guarded{(&postgres{ns: ns, replicas: 1, class: "guarded", size: size}).start()}
	ns.kubectl("annotate", "pvc", "--all", "csi.hawser.io/promote-standby=true")
	system(t).kubectl("rollout", "status", "deployment/snapshot-controller", timeoutFlag)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(try("", "kubectl", "logs", "--namespace=kube-system", "--prefix", "--ignore-errors", "--tail=60",
				"--selector=app.kubernetes.io/component=operator-failover"))
		}
		// The volumes that promotions have left would stay for the tests that follow.
		for _, volume := range strings.Fields(kubectl(t, "get", "pv",
			`--output=jsonpath={.items[?(@.spec.storageClassName=="guarded")].metadata.name}`)) {
			kubectl(t, "patch", "pv", volume, "--patch", `{"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`)
		}
		kubectl(t, "delete", "storageclass/guarded")
	})
	return db
}

// awaitStandbys waits until both claims have standbys of one instant, which is after the call.
func (db guarded) awaitStandbys() {
	t, since := db.ns.t, time.Now()
	t.Helper()
	var volumes []string
	for _, claim := range []string{"data-db-0", "wal-db-0"} {
		volumes = append(volumes, db.ns.get(db.ns.volume(claim), ".spec.csi.volumeHandle"))
	}
	eventually(t, func() error {
		text, err := try("{}", "kubectl", "exec", "--namespace=kube-system", "--stdin", "statefulset/hawser-controller",
			"--container=local", "--", "hawser", "ask", "unix:///csi/csi.sock", string(adminapi.ListStandbys))
		if err != nil {
			return err
		}
		var all adminapi.Standbys
		check(t, json.Unmarshal([]byte(text), &all))
		data, _ := all.Of(volumes[0])
		wal, _ := all.Of(volumes[1])
		if !data.Instant.After(since) || !wal.Instant.After(since) || data.InstantID != wal.InstantID {
			return fmt.Errorf("the standbys are not up to date: %s", text)
		}
		return nil
	})
}

// losePodsNode returns the time from a fault of the pod's node to the first commit of the new pod.
func (db guarded) losePodsNode(f fault) time.Duration {
	t := db.ns.t
	t.Helper()
	awaitWatchfulOperators(t)
	db.awaitStandbys()
	node, pod, volume := db.node(0), db.ns.get("pod/db-0", ".metadata.uid"), db.ns.volume("data-db-0")
	leads := leadingNode(t, provisionerLease) == node || leadingNode(t, "lease/hawser-failover") == node
	start, end := f.strike(t, node)
	defer end()
	time.Sleep(3 * time.Second) // for the old pod's last reports
	took := db.awaitWrites(0).at.Sub(start)
	expect(t, "the pod's node", db.node(0), otherNode(node))

	told := regexp.MustCompile(`FailoverPromoting.* lag of ([\d.]+) s.* acknowledged after (\S+), and whatever ` + node)
	events := told.FindAllStringSubmatch(db.ns.kubectl("events"), -1)
	if events == nil {
		t.Fatal("no event says what the promotion gave up")
	}
	last := events[len(events)-1]
	instant, err := time.Parse(time.RFC3339, last[2])
	check(t, err)
	db.expectRows(0, instant)
	t.Logf("%s (leading: %t) %s: first commit after %.1f s; the lag was %s s at the seal, and %.0f s at the fault",
		node, leads, f.name, took.Seconds(), last[1], start.Sub(instant).Seconds())

	promoted := time.Now()
	end()
	eventually(t, func() error {
		if mounts := onNode(t, node, "grep "+pod+" /proc/mounts || :"); mounts != "" {
			return fmt.Errorf("the old pod has not been stopped: %s", mounts)
		}
		return nil
	})
	expect(t, "the old volume", db.ns.get(volume, ".spec.persistentVolumeReclaimPolicy"), "Retain")
	db.expectRows(0, promoted)
	return took
}

const provisionerLease = "lease/local-csi-hawser-io"

// drain moves the database through standbys, and returns for how long it did not commit.
func (db guarded) drain() time.Duration {
	t := db.ns.t
	t.Helper()
	check(t, awaitDriver())
	node, start := db.node(0), time.Now()
	if out := kubectl(t, "hawser", "drain", node, "--apply"); !strings.Contains(out, "from the standbys") {
		t.Errorf("the drain used no standby:\n%s", out)
	}
	kubectl(t, "uncordon", node)
	db.awaitReady()
	db.expectRows(0, time.Now())
	pause := db.longestPause(0, start)
	t.Logf("a drain of %s stopped the commits for %.1f s", node, pause.Seconds())
	return pause
}

// BenchmarkFailoverToAStandby loses the node of a database that has 5 GiB of data. The survivor has every leader
// afterwards, so a drain comes before the loss of a node that has none.
func BenchmarkFailoverToAStandby(b *testing.B) {
	db := startGuarded(b, "6Gi")
	db.ns.sh("db-0", `head -c 16777216 /dev/urandom >/tmp/noise
		for i in $(seq 320); do cat /tmp/noise; done >/data/ballast; sync /data/ballast`)
	if leadingNode(b, provisionerLease) != db.node(0) {
		db.awaitStandbys()
		db.drain()
	}
	b.ReportMetric(db.losePodsNode(hang).Seconds(), "leader-hangs-total-s")
	db.awaitStandbys()
	b.ReportMetric(db.drain().Seconds(), "drain-pause-s")
	b.ReportMetric(db.losePodsNode(hang).Seconds(), "follower-hangs-total-s")
	b.ReportMetric(0, "ns/op")
}
