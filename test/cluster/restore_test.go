//go:build cluster && long

package cluster

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"
)

// withOneTarget starts a test that has the cluster to itself, on the chart's defaults and the target nas.
func withOneTarget(t testing.TB) namespace {
	t.Helper()
	ns := newNamespace(t)
	check(t, ensureInstalled(defaultsWithTarget))
	return ns
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndex(text, "\n")+1:]
}

func TestADroppedTableComesBack(t *testing.T) {
	ns := withOneTarget(t)
	db, m := startPostgresSet(ns, 2), newPlugin(t, "restore", "-n", ns.name)
	ns.kubectl("label", "pvc", "--all", "backup=nightly")
	m.refuses("there is no backup of data-db-0 and wal-db-0", "statefulset/db", "--apply")
	backedUp := db.backUp()
	mistake := time.Now()
	db.sql(0, "drop table pgbench_accounts")
	time.Sleep(time.Second) // --at goes by seconds
	db.backUp()
	m.refuses("restore statefulset/db for all replicas", "data-db-0", "--apply")

	old, at := ns.volume("data-db-0"), "--at="+mistake.Format(time.DateTime)
	t.Log(m.run("statefulset/db", at))
	expect(t, "the volume after a plan", ns.volume("data-db-0"), old)
	said := m.run("statefulset/db", at, "--apply")
	t.Log(said)
	db.awaitReady()
	for replica := range 2 {
		db.expectRows(replica, backedUp)
		t.Logf("db-%d was down for %v", replica, db.longestPause(replica, mistake))
	}
	expect(t, "the accounts", db.sql(0, "select count(*) from pgbench_accounts"), "100000")
	expect(t, "the labels", ns.get("pvc", ".items[*].metadata.labels.backup"), "nightly nightly nightly nightly")
	expect(t, "the old volume", ns.get(old, ".status.phase"), "Released")
	expect(t, "the imports", ns.kubectl("get", "volumesnapshots", "--selector=csi.hawser.io/imported", "-oname"), "")
	expectNoMove(ns)

	t.Log("The backups from before the restore are still the claims' own, and restore in another namespace too.")
	drill := newNamespace(t)
	t.Log(m.run("pod/db-0", at, "--to-namespace", drill.name, "--apply"))
	startPostgresSet(drill, 1)
	expect(t, "the accounts in the drill", drill.sh("db-0", "psql -Atc 'select count(*) from pgbench_accounts'"), "100000")
	drill.kubectl("delete", "statefulset/db", "--wait=false")

	t.Log("The last line's way back drops the table again.")
	wayBack := regexp.MustCompile(`kubectl hawser (move .*? --apply)`).FindStringSubmatch(lastLine(said))
	if wayBack == nil {
		t.Fatal("the last line has no way back")
	}
	t.Log(newPlugin(t).run(strings.Fields(wayBack[1])...))
	db.awaitReady()
	expect(t, "the volume", ns.volume("data-db-0"), old)
	expect(t, "the table", db.sql(0, "select to_regclass('pgbench_accounts') is null"), "t")
	expectNoDenials(t)
}

func TestAGroupSnapshotIsRestoredInPlace(t *testing.T) {
	ns := hawser(t)
	db := startPostgresSet(ns, 1)
	taken := time.Now()
	ns.snapshotAll("hawser-local")
	db.sql(0, "drop table pgbench_accounts")
	t.Log(newPlugin(t, "restore", "-n", ns.name).run("data-db-0", "--apply"))
	db.awaitReady()
	db.expectRows(0, taken)
}

func TestALostNodeIsRecovered(t *testing.T) {
	ns, lost := withOneTarget(t), otherNode(snapshotControllersNode(t))
	var db *postgres
	placeOn(t, lost, func() {
		db = startPostgresSet(ns, 1)
		ns.claim(claim{name: "cache"})
		ns.statefulSet("cache", "cache", "sleep inf")
		ns.await("pod/cache-0", ".status.phase", "Running")
	})
	backedUp, m := db.backUp(), newPlugin(t, "recover", lost)
	ns.sh("cache-0", "echo only here >/data/file; sync")
	var ids []string
	for _, name := range []string{"data-db-0", "wal-db-0", "cache"} {
		ids = append(ids, ns.get(ns.volume(name), ".spec.csi.volumeHandle"))
	}
	oldCache := strings.TrimPrefix(ns.volume("cache"), "pv/")
	m.refuses("is alive", "--apply")

	comeBack := suffer(t, lost, powerLoss)
	eventually(t, func() error { // until Kubernetes has noticed, and a controller runs
		if plan, _ := m.command().CombinedOutput(); !strings.Contains(string(plan), "AGE") {
			return fmt.Errorf("the plan is:\n%s", plan)
		}
		return nil
	})
	said, err := m.command("--apply").CombinedOutput()
	t.Logf("%s", said)
	if err == nil || !strings.Contains(lastLine(string(said)), ns.name+"/cache") {
		t.Errorf("recover ended with %v, and its last line should name the claim that has no backup", err)
	}
	db.awaitReady()
	db.expectRows(0, backedUp)
	expect(t, "the node", db.node(0), otherNode(lost))

	t.Log("With the Node deleted, the claim that has no backup is made empty.")
	kubectl(t, "delete", "node", lost)
	t.Log(m.run("--empty", ns.name+"/cache", "--apply"))
	ns.kubectl("wait", "--for=create", "pod/cache-0", timeoutFlag)
	ns.await("pod/cache-0", ".status.phase", "Running")
	expect(t, "the files", ns.sh("cache-0", "ls /data | grep -v lost+found || true"), "")

	t.Log("The node returns with its volumes intact.")
	comeBack()
	eventually(t, func() error {
		listed := listedOrphans(newPlugin(t, "orphans"))
		for _, id := range ids {
			if _, found := listed[id]; !found {
				return fmt.Errorf("%s is not among the orphans %v", id, listed)
			}
		}
		return nil
	})
	t.Log(newPlugin(t, "move", "-n", ns.name).run("cache", "--back-to", oldCache, "--evict", "--apply"))
	eventually(t, prints("^only here$", "exec", "--namespace", ns.name, "cache-0", "--", "cat", "/data/file"))
	db.expectRows(0, backedUp)
}
