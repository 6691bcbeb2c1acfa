//go:build cluster && long

package cluster

import (
	"strings"
	"testing"
)

// TestTutorialWorksAsWritten needs a new cluster. It adds one value to the tutorial's: the store keeps no reserve,
// since less than that may be free on the test machine's disk.
func TestTutorialWorksAsWritten(t *testing.T) {
	r, shop := openPage(t, "tutorial.md"), namespace{t, "shop"}
	t.Cleanup(func() {
		if t.Failed() {
			shop.report()
		}
	})
	check(t, loadPostgres())
	awaitBucket(t)
	t.Setenv("S3_ENDPOINT", "http://"+s3Address)
	t.Setenv("S3_BUCKET", "hawser")
	t.Setenv("AWS_ACCESS_KEY_ID", s3Key)
	t.Setenv("AWS_SECRET_ACCESS_KEY", s3Secret)
	follow := func(heading string) string {
		script := strings.Join(r.blocks(heading), "")
		return r.sh(strings.Replace(script, " --wait", " --wait --set stores.local.reserve=0", 1))
	}
	expectRows := func(said, want string) {
		t.Helper()
		if _, rows, _ := strings.Cut(said, " item "); !strings.HasSuffix(strings.Join(strings.Fields(rows), " "), want) {
			t.Fatalf("the table should end with %q, and is:\n%s", want, rows)
		}
	}

	follow("Install Hawser")
	lost := otherNode(snapshotControllersNode(t))
	placeOn(t, lost, func() { follow("Start Postgres") })
	follow("Make a backup")
	expectRows(follow("Drop a table and restore it"), "- rope (1 row)")

	follow("Lose a node")
	expect(t, "the node before the loss", shop.get("pod/db-0", ".spec.nodeName"), lost)
	turnOn := suffer(t, lost, powerLoss)
	expectRows(follow("Recover from the standby"), "- rope anchor (2 rows)")
	expect(t, "the node after the loss", shop.get("pod/db-0", ".spec.nodeName"), otherNode(lost))
	turnOn()

	if said := follow("Clean up"); !strings.Contains(said, "data-db-0") {
		t.Error("the old volumes and the backups should outlive the namespace")
	}
	expectNoDenials(t)
}
