//go:build cluster || pods

package cluster

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// A fault is a way to lose a node: two arguments of scripts/fault.sh.
type fault struct {
	name, begin, end string
	goesOnWriting    bool
}

var (
	powerLoss = fault{name: "loses power", begin: "power-off", end: "power-on"}
	hang      = fault{name: "hangs and wakes", begin: "hang", end: "wake"}
	isolation = fault{name: "loses the API server", begin: "cut-api", end: "join-api", goesOnWriting: true}
	partition = fault{name: "loses the network", begin: "cut-network", end: "join-network"}
)

// strike begins the fault just after a heartbeat of the node, when it takes longest to notice.
func (f fault) strike(t testing.TB, node string) (start time.Time, end func()) {
	t.Helper()
	if f == powerLoss { // kubelet and containerd do not sync all that they need afterwards
		onNode(t, node, "[ ! -d /opt/node ] || sync --file-system / /opt/node")
	}
	awaitHeartbeat(t, node)
	start = time.Now()
	run(t, "", "scripts/fault.sh", node, f.begin)
	return start, sync.OnceFunc(func() { run(t, "", "scripts/fault.sh", node, f.end) })
}

func awaitHeartbeat(t testing.TB, node string) {
	t.Helper()
	leases := namespace{t, "kube-node-lease"}
	before := leases.get("lease/"+node, ".spec.renewTime")
	for deadline := time.Now().Add(patience); leases.get("lease/"+node, ".spec.renewTime") == before; {
		if time.Now().After(deadline) {
			t.Fatal(node, "does not renew its lease")
		}
		time.Sleep(patience / 1000)
	}
}

// keepRecords tells the test of each numbered record once it is synced. It needs no API server for that.
const keepRecords = `{
	touch /data/log
	n=$(wc -l </data/log)
	while n=$((n + 1)); echo $n $POD >>/data/log && sync /data/log; do echo synced $n $POD; sleep 1; done
	echo refused $n $POD
	sleep inf
} | nc %s %s`

// A report is what a pod said of one record.
type report struct {
	outcome string // synced or refused
	record  int
	pod     string // its UID
	at      time.Time
}

// A database is the StatefulSet "db", alone in its namespace, with the claim "data".
type database struct {
	store, namespace string

	mu      sync.Mutex
	reports []report
}

// statefulSet starts one pod with a claim. It is never evicted, so that only Hawser can move it.
func (ns namespace) statefulSet(name, claim, script string) {
	ns.t.Helper()
	ns.apply(`
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: %[1]s}
spec:
  selector: {matchLabels: {app: %[1]s}}
  template:
    metadata: {labels: {app: %[1]s}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      tolerations: [{operator: Exists, effect: NoExecute}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: %[2]s}}]
      containers:
        - name: main
          image: localhost/busybox:dev
          command: [sh, -c, %[3]q]
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}]
          volumeMounts: [{name: data, mountPath: /data}]
`, name, claim, script)
}

func startDatabase(ns namespace, store string) *database {
	ns.t.Helper()
	db := &database{store: store, namespace: ns.name}
	// Keep-alives would end the connection of a node that hangs.
	listener, err := (&net.ListenConfig{KeepAlive: -1}).Listen(ns.t.Context(), "tcp", "10.0.0.254:0")
	check(ns.t, err)
	ns.t.Cleanup(func() { check(ns.t, listener.Close()) })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go db.hear(conn)
		}
	}()
	host, port, err := net.SplitHostPort(listener.Addr().String())
	check(ns.t, err)
	ns.statefulSet("db", "data", fmt.Sprintf(keepRecords, host, port))
	return db
}

func (db *database) hear(conn net.Conn) {
	defer conn.Close()
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		r := report{at: time.Now()}
		if _, err := fmt.Sscan(lines.Text(), &r.outcome, &r.record, &r.pod); err == nil {
			db.mu.Lock()
			db.reports = append(db.reports, r)
			db.mu.Unlock()
		}
	}
}

func (db *database) heard(wanted func(report) bool) []report {
	db.mu.Lock()
	defer db.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(db.reports), func(r report) bool { return !wanted(r) })
}

// await gives the first report that is wanted.
func (db *database) await(t testing.TB, what string, wanted func(report) bool) report {
	t.Helper()
	eventually(t, func() error {
		if len(db.heard(wanted)) == 0 {
			return errors.New(db.store + " has not reported " + what)
		}
		return nil
	})
	return db.heard(wanted)[0]
}

// writer waits until the pod syncs another record, and gives its UID and its node.
func (db *database) writer(t testing.TB) (pod, node string) {
	t.Helper()
	ns, now := namespace{t, db.namespace}, time.Now()
	ns.kubectl("wait", "pod/db-0", "--for=create", timeoutFlag)
	ns.await("pod/db-0", ".status.phase", "Running")
	pod = ns.get("pod/db-0", ".metadata.uid")
	db.await(t, "a new record", func(r report) bool { return r.outcome == "synced" && r.pod == pod && r.at.After(now) })
	return pod, ns.get("pod/db-0", ".spec.nodeName")
}

// expectRecords checks that each record that any pod was told is synced is in its place, under that pod's name.
// A pod numbers on from what it finds, so a write that an old one got in after a new one's first would clash.
func (db *database) expectRecords(t testing.TB) {
	t.Helper()
	db.writer(t)
	synced := db.heard(func(r report) bool { return r.outcome == "synced" })
	log := strings.Split(namespace{t, db.namespace}.sh("db-0", "cat /data/log"), "\n")
	for _, r := range synced {
		if r.record > len(log) || log[r.record-1] != fmt.Sprint(r.record, " ", r.pod) {
			t.Fatalf("%s lost %+v; from there its log is %q", db.store, r, log[min(r.record-1, len(log)):])
		}
	}
	t.Logf("%s holds all %d synced records", db.store, len(synced))
}

// An outage has the times from a fault until failover was due, and until the new pod's
// first synced write. fencing is from when failover was due until the old attachment had gone.
type outage struct{ detection, fencing, total time.Duration }

// survive puts the node of the databases through a fault, and waits until it takes pods again.
func survive(t testing.TB, f fault, databases ...*database) map[string]outage {
	t.Helper()
	var node string
	old := map[*database]string{}
	for _, db := range databases {
		old[db], node = db.writer(t)
	}
	start, end := f.strike(t, node)
	defer end()

	outages := map[string]outage{}
	for _, db := range databases {
		first := db.await(t, "a new pod's record", func(r report) bool {
			return r.outcome == "synced" && r.pod != old[db] && r.at.After(start)
		})
		o := outage{dueAt(t, node).Sub(start), db.fencingTime(t), first.at.Sub(start)}
		t.Logf("%s: %s %s: noticed after %.1f s, fenced in %.1f s, first write after %.1f s",
			db.store, node, f.name, o.detection.Seconds(), o.fencing.Seconds(), o.total.Seconds())
		outages[db.store] = o
	}
	for _, db := range databases {
		if f.goesOnWriting {
			db.await(t, "a record long after the node was cut off", func(r report) bool {
				return r.outcome == "synced" && r.pod == old[db] && r.at.Sub(start) > outages[db.store].detection/2
			})
			db.await(t, "a refusal", func(r report) bool { return r.outcome == "refused" && r.pod == old[db] })
		}
	}
	end()
	eventually(t, prints(`^$`, "get", "node", node, "--output=jsonpath={.spec.taints}"))
	for _, db := range databases {
		db.expectRecords(t)
	}
	return outages
}

// dueAt reads from a node's record when its failover was due.
func dueAt(t testing.TB, node string) time.Time {
	t.Helper()
	var record struct{ Volumes []struct{ Due time.Time } }
	text := namespace{t, "default"}.get("node/"+node, `.metadata.annotations.csi\.hawser\.io/failover-record`)
	check(t, json.Unmarshal([]byte(text), &record))
	return record.Volumes[0].Due
}

// fencingTime reads the latest event that tells it. The node has one for each claim.
func (db *database) fencingTime(t testing.TB) time.Duration {
	t.Helper()
	told := regexp.MustCompile(`(?s).*claim ` + db.namespace + `/data is free of the node \w+, ([\d.]+) s after`)
	match := told.FindStringSubmatch(kubectl(t, "events", "--namespace=default"))
	if match == nil {
		t.Fatalf("no event says that the claim of %s was freed", db.store)
	}
	seconds, err := strconv.ParseFloat(match[1], 64)
	check(t, err)
	return time.Duration(seconds * float64(time.Second))
}

// remount starts the database anew, so that what it then reads comes from the store and not from a node's cache.
func (db *database) remount(t testing.TB) {
	t.Helper()
	ns := namespace{t, db.namespace}
	db.stop(t)
	ns.kubectl("scale", "statefulset/db", "--replicas=1")
	db.expectRecords(t)
}

func (db *database) stop(t testing.TB) {
	t.Helper()
	ns := namespace{t, db.namespace}
	ns.kubectl("scale", "statefulset/db", "--replicas=0")
	const attachments = `--output=jsonpath={.items[?(@.spec.source.persistentVolumeName=="%s")].metadata.name}`
	volume := ns.get("pvc/data", ".spec.volumeName")
	eventually(t, prints(`^$`, "get", "volumeattachments", fmt.Sprintf(attachments, volume)))
}

// startBystander starts a pod whose claim cannot be fenced. What it returns checks that a fault left the pod alone.
func startBystander(ns namespace, claim string) (expectLeftAlone func(why string)) {
	ns.t.Helper()
	pod := "pod/" + claim + "-0"
	ns.statefulSet(claim, claim, "sleep inf")
	ns.kubectl("wait", pod, "--for=create", timeoutFlag)
	ns.await(pod, ".status.phase", "Running")
	uid := ns.get(pod, ".metadata.uid")
	return func(why string) {
		ns.t.Helper()
		expect(ns.t, pod+"'s UID", ns.get(pod, ".metadata.uid"), uid)
		check(ns.t, prints("FailoverSkipped.*"+why, "events", "--namespace", ns.name, "--for", pod)())
		ns.remove("statefulset/"+claim, "--cascade=foreground")
	}
}

// placeOn runs start while only that one of node1 and node2 takes new pods.
func placeOn(t testing.TB, node string, start func()) {
	t.Helper()
	kubectl(t, "cordon", otherNode(node))
	defer kubectl(t, "uncordon", otherNode(node))
	start()
}

func otherNode(node string) string {
	return map[string]string{"node1": "node2", "node2": "node1"}[node]
}

func unreachableAt(t testing.TB, node string) time.Time {
	t.Helper()
	const condition = `.status.conditions[?(@.type=="Ready")]`
	ns := namespace{t, "default"}
	expect(t, "the node's readiness", ns.get("node/"+node, condition+".status"), "Unknown")
	at, err := time.Parse(time.RFC3339, ns.get("node/"+node, condition+".lastTransitionTime"))
	check(t, err)
	return at
}
