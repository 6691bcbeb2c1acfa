//go:build cluster && long

package cluster

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"
)

// installFromGit installs the values of docs/tasks/rebuild.md, with a schedule that is frequent and that tenants choose.
// It returns the namespace of the application, and the flag that gives the values.
func installFromGit(t *testing.T) (r reader, shop namespace, values string) {
	r, shop = openPage(t, "tasks/rebuild.md"), namespace{t, "shop"}
	t.Cleanup(func() {
		if t.Failed() {
			shop.report()
			t.Log(driverLogs(40))
		}
	})
	awaitBucket(t)
	text := strings.NewReplacer("https://s3.example", "http://"+s3Address, "prefix: prod", "prefix: rebuilt",
		"0 3 * * *", "* * * * *", "selector: {}", "offered: true").Replace(r.blocks("Set it up")[0])
	check(t, os.WriteFile(r.dir+"/values.yaml", []byte(text), 0o600))
	system(t).kubectl("create", "secret", "generic", "offsite", "--from-literal=passphrase=kept in a safe",
		"--from-literal=AWS_ACCESS_KEY_ID="+s3Key, "--from-literal=AWS_SECRET_ACCESS_KEY="+s3Secret)
	values = "--values=" + r.dir + "/values.yaml"
	check(t, install(values))
	kubectl(t, "create", "namespace", shop.name)
	return r, shop, values
}

func (ns namespace) awaitEvent(reason, pattern string) {
	ns.t.Helper()
	ask := []string{"get", "events", "--namespace", ns.name, "--field-selector=reason=" + reason,
		`--output=jsonpath={range .items[*]}{.involvedObject.name}: {.message}{"\n"}{end}`}
	eventually(ns.t, prints(pattern, ask...))
	ns.t.Log(kubectl(ns.t, ask...))
}

func TestOldClusterBacksUpPostgresOnTwoClaims(t *testing.T) {
	r, shop, _ := installFromGit(t)
	shop.claim(claim{name: "data-db-0", node: "node1", size: "320Mi"}) // it is larger than its manifest, as if it had grown
	shop.awaitEvent("ProvisioningFailed", "kubectl hawser backup confirm offsite")
	r.sh(r.blocks("Set it up")[1])
	db := startPostgresSet(shop, 1)
	shop.awaitEvent("StartedEmpty", "wal-db-0: .*has no backup of it")

	row := db.awaitWrites(0)
	kubectl(t, "annotate", "namespace", shop.name, "csi.hawser.io/backup-schedule=nightly,weekly")
	eventually(t, prints(`data-\S+set-of-2\S+=true .*wal-\S+set-of-2\S+=true`, "get", "volumesnapshots",
		"--namespace", shop.name, "--output=jsonpath={range .items[*]}{.metadata.name}={.status.readyToUse} {end}"))
	shop.awaitEvent("BackupScheduleUnknown", "names weekly.*on offer are: nightly")
	listed := shop.kubectlHawser("backup", "list", "--output=json")
	if uid := kubectl(t, "get", "namespace", shop.name, "--output=jsonpath={.metadata.uid}"); !strings.Contains(listed, uid) {
		t.Errorf("the backups do not record their namespace: %s", listed)
	}
	db.awaitWrites(0)
	check(t, os.WriteFile(offsite("row"), fmt.Append(nil, row.number, " ", row.tag), 0o600))
	expectNoDenials(t)
}

func TestNewClusterGetsPostgresBackFromItsManifests(t *testing.T) {
	row := ledgerRow{at: time.Unix(0, 0)}
	_, err := fmt.Sscan(readFile(t, offsite("row")), &row.number, &row.tag)
	check(t, err)
	r, shop, values := installFromGit(t)
	check(t, loadPostgres())
	began := time.Now()
	db := startPostgresSet(shop, 1)
	t.Logf("Postgres commits %v after its manifest was applied", db.acknowledged(0)[0].at.Sub(began))
	db.mu.Lock()
	db.heard["db-0"] = append([]ledgerRow{row}, db.heard["db-0"]...)
	db.mu.Unlock()
	db.expectRows(0, began)
	shop.awaitEvent("Restored", "(?s)(one instant of data-db-0 and wal-db-0.*){2}")
	expect(t, "the claim's request and size",
		shop.get("pvc/data-db-0", ".spec.resources.requests.storage")+" "+shop.get("pvc/data-db-0", ".status.capacity.storage"),
		"256Mi 320Mi")

	t.Log("The next namespace of this name needs an administrator, even after an upgrade.")
	kubectl(t, "delete", "namespace", shop.name, timeoutFlag)
	check(t, install(values))
	kubectl(t, "create", "namespace", shop.name)
	shop.claim(claim{name: "wal-db-0", node: "node1"})
	shop.awaitEvent("ProvisioningFailed", "an earlier namespace named shop")
	r.sh(r.blocks("A namespace that is made again")[0])
	shop.awaitEvent("Restored", "wal-db-0: ")
	expectNoDenials(t)
}
