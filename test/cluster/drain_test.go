//go:build cluster

package cluster

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"
)

const oneAtATime = `
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: db}
spec: {maxUnavailable: %d, selector: {matchLabels: {app: db}}}
`

// drainable is a namespace for a test that drains a node, and so cannot run beside others.
func drainable(t testing.TB) namespace {
	ns := newNamespace(t)
	check(t, installFully())
	t.Cleanup(func() { kubectl(t, "uncordon", "node1", "node2") })
	return ns
}

// outage is a replica's longest pause since a time.
func (db *postgres) outage(replica int, since time.Time) (from, to time.Time) {
	rows := db.acknowledged(replica)
	for i := 1; i < len(rows); i++ {
		if rows[i].at.After(since) && rows[i].at.Sub(rows[i-1].at) > to.Sub(from) {
			from, to = rows[i-1].at, rows[i].at
		}
	}
	return from, to
}

// timedRun is plugin.run, with the time of each line in the test's log.
func timedRun(m plugin, args ...string) string {
	m.t.Helper()
	r, began := startMove(m, args...), time.Now()
	for r.progress.Scan() {
		m.t.Logf("%5.1f %s", time.Since(began).Seconds(), r.progress.Text())
	}
	out := r.finish()
	m.t.Log(out)
	return out
}

func TestDrainingPostgresKeepsEveryRowAndTwoReplicas(t *testing.T) {
	ns := drainable(t)
	db := startPostgresSet(ns, 3)
	on := map[string][]int{}
	for replica := range db.replicas {
		on[db.node(replica)] = append(on[db.node(replica)], replica)
	}
	node := map[bool]string{true: "node1", false: "node2"}[len(on["node1"]) > 1]
	drain := newPlugin(t, "drain", node)

	ns.apply(oneAtATime, 0)
	ns.await("pdb/db", ".status.currentHealthy", "3")
	drain.refuses("--override-budget", "--apply")
	expect(t, "the cordon after a refusal", ns.get("node/"+node, ".spec.unschedulable"), "")
	ns.apply(oneAtATime, 1)
	ns.await("pdb/db", ".status.disruptionsAllowed", "1")

	began := time.Now()
	out := timedRun(drain)
	ended := time.Now()
	db.awaitReady()
	for replica := range db.replicas {
		expect(t, "the node", db.node(replica), otherNode(node))
		db.expectRows(replica, ended)
		expectNoGap(db, replica)
	}
	var back time.Time
	for _, replica := range on[node] {
		from, to := db.outage(replica, began)
		t.Logf("%s was down for %.1f s, from %.1f", db.pod(replica), to.Sub(from).Seconds(), from.Sub(began).Seconds())
		if from.Before(back) {
			t.Errorf("%s stopped before the replica before it was back", db.pod(replica))
		}
		back = to
	}
	expectNoMove(ns)

	command := regexp.MustCompile(`kubectl hawser move .*? --apply`).FindString(out)
	kubectl(t, "uncordon", node)
	t.Log(run(t, "", "sh", "-c", command))
	db.awaitReady()
	expect(t, "the node after going back", db.node(on[node][0]), node)
	db.expectRows(on[node][0], began)
}

// expectNoGap checks that no acknowledged row was lost, since the next pod would then have used its number again.
func expectNoGap(db *postgres, replica int) {
	rows := db.acknowledged(replica)
	for i := 1; i < len(rows); i++ {
		if rows[i].number <= rows[i-1].number {
			db.ns.t.Fatalf("%s acknowledged the row %d after %d", db.pod(replica), rows[i].number, rows[i-1].number)
		}
	}
}

// writerOf is a Deployment that appends a line to a claim as it starts, and another as it stops.
// Its claim is a directory, which has no standby, so pods copy it.
const writerOf = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: %[1]s}
spec:
  selector: {matchLabels: {app: %[1]s}}
  template:
    metadata: {labels: {app: %[1]s}}
    spec:
      containers:
        - name: main
          image: localhost/busybox:dev
          command: [sh, -c, "trap 'echo stop >>/data/file; exit' TERM; echo start >>/data/file; sleep inf & wait"]
          readinessProbe: {exec: {command: [grep, start, /data/file]}, periodSeconds: 1, timeoutSeconds: 10}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: %[1]s}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: %[1]s}
spec: {storageClassName: hawser-dirs, accessModes: [%[2]s], resources: {requests: {storage: 64Mi}}}
`

func TestDrainingDeploymentsAndAnUnusedClaim(t *testing.T) {
	ns := drainable(t)
	kubectl(t, "cordon", "node2")
	writers := map[string]string{"plain": "ReadWriteOnce", "only": "ReadWriteOncePod"}
	for name, mode := range writers {
		ns.apply(writerOf, name, mode)
	}
	filled(ns)
	for name := range writers {
		ns.await("deployment/"+name, ".status.readyReplicas", "1")
	}
	kubectl(t, "uncordon", "node2")
	drain := newPlugin(t, "drain", "node1")
	drain.refuses("nothing would replace the pod app", "--apply")
	ns.remove("pod/app")

	lines := strings.Split(strings.TrimSpace(timedRun(drain)), "\n")
	for _, name := range []string{"plain", "only", "old"} {
		volume := ns.volume(name)
		expect(t, "the node of "+name, ns.get(volume, volumeNode), "node2")
		if last := lines[len(lines)-1]; !strings.Contains(last, strings.TrimPrefix(volume, "pv/")) {
			t.Errorf("the last line does not name %s: %s", volume, last)
		}
	}
	for name := range writers {
		file := ns.kubectl("exec", "deployment/"+name, "--", "cat", "/data/file")
		expect(t, fmt.Sprint("the file of ", name), file, "start\nstop\nstart")
	}
	expect(t, "the unused claim's file", fileIn(ns, "old"), "first")
	expectNoMove(ns)
}

// BenchmarkDrain measures how much longer Postgres acknowledges nothing in a drain than in a restart of its pod.
// Its ballast is five files. They are at rest, or else the pod changes a block of each every second.
func BenchmarkDrain(b *testing.B) {
	for _, c := range []struct {
		name, class string
		mebibytes   int
		changing    bool
	}{
		{"image-100MiB", "hawser-local", 100, true}, {"directory-100MiB", "hawser-dirs", 100, true},
		{"image-5GiB", "hawser-local", 5 << 10, true}, {"directory-5GiB", "hawser-dirs", 5 << 10, true},
		{"directory-5GiB-at-rest", "hawser-dirs", 5 << 10, false},
	} {
		b.Run(c.name, func(b *testing.B) {
			ns := drainable(b)
			size := fmt.Sprint(c.mebibytes+c.mebibytes/8+256, "Mi")
			db := (&postgres{ns: ns, replicas: 1, class: c.class, size: size}).start()
			ns.sh("db-0", fmt.Sprintf(`cd /data; dd if=/dev/urandom of=b1 bs=1M count=%d
				for i in 2 3 4 5; do cp b1 b$i; done; sync -f .`, c.mebibytes/5))
			pause := func(during func()) float64 {
				began := db.awaitWrites(0).at
				during()
				db.awaitReady()
				return db.longestPause(0, began).Seconds()
			}
			restart := pause(func() { ns.remove("pod/db-0") })
			if c.changing {
				ns.sh("db-0", `while sleep 1; do for file in /data/b?; do
					dd if=/dev/urandom of=$file bs=4k count=1 seek=$((RANDOM % 4096)) conv=notrunc; done; done >/dev/null 2>&1 &`)
			}
			began := time.Now()
			var out string
			drain := pause(func() { out = kubectl(b, "hawser", "drain", db.node(0), "--apply") })
			b.ReportMetric(time.Since(began).Seconds(), "command-s")
			expectNoGap(db, 0)
			b.ReportMetric(restart, "restart-s")
			b.ReportMetric(drain, "down-s")
			b.ReportMetric(drain-restart, "beyond-restart-s")
			b.ReportMetric(0, "ns/op")
			run(b, "", "sh", "-c", regexp.MustCompile(`To delete them: (.*)`).FindStringSubmatch(out)[1])
		})
	}
}
