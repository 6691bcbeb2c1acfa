//go:build cluster

package cluster

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// prepareTargets makes what the backup targets in testdata/values.yaml need, and the disk of the store "tiny".
// The nodes share the state directory.
func prepareTargets() error {
	_, err := try(`{apiVersion: v1, kind: Secret, metadata: {name: targets}, stringData: {passphrase: a long one}}`,
		"kubectl", "apply", "--namespace=kube-system", "--filename=-")
	for _, node := range []string{"node1", "node2"} {
		_, failure := try("", "scripts/on.sh", node, "sh", "-ec", `
			for target in nas old; do mkdir -p "$0/$target"; ln -sfn "$0/$target" /var/lib/$target; done
			disk() { mountpoint -q /var/lib/$1 || mount --mkdir -t tmpfs -o size=$2 $1 /var/lib/$1; }
			disk small 1m; disk tiny 200m`, stateFile("targets"))
		err = errors.Join(err, failure)
	}
	return err
}

func (ns namespace) snapshot(name, claim, class string) {
	ns.t.Helper()
	ns.apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: %s},
  spec: {volumeSnapshotClassName: %s, source: {persistentVolumeClaimName: %s}}}`, name, class, claim)
}

func fromSnapshot(name string) string {
	return "{apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: " + name + "}"
}

func fromClaim(name string) string { return "{kind: PersistentVolumeClaim, name: " + name + "}" }

func (ns namespace) kubectlHawser(args ...string) string {
	ns.t.Helper()
	return kubectl(ns.t, slices.Concat([]string{"hawser"}, args, []string{"--namespace", ns.name})...)
}

// stored gives the VolumeSnapshots whose backups the targets hold, the oldest first.
func stored(ns namespace, flags ...string) (names []string) {
	ns.t.Helper()
	var list []backup.Backup
	text := ns.kubectlHawser(append([]string{"backup", "list", "--output=json"}, flags...)...)
	check(ns.t, json.Unmarshal([]byte(text), &list))
	for _, b := range list {
		names = append(names, b.SnapshotName)
	}
	return names
}

// cleanUpBackups removes the contents that would outlive the test.
func (ns namespace) cleanUpBackups() {
	ns.t.Cleanup(func() {
		ns.kubectl("label", "pvc", "--all", "backup-")
		ns.remove("volumesnapshots", "--all")
		for _, name := range ns.contents() {
			ns.kubectl("delete", name, "--ignore-not-found", "--wait=false")
		}
	})
}

// withData starts a test whose pod "app" has the claim "data".
func withData(t *testing.T) namespace {
	t.Helper()
	ns := hawser(t)
	ns.cleanUpBackups()
	ns.claim(claim{name: "data", class: "hawser-dirs"})
	ns.start(pod{name: "app", claim: "data"})
	ns.sh("app", "echo first >/data/file")
	return ns
}

// contents gives those that name a VolumeSnapshot of the namespace, as volumesnapshotcontent/NAME.
func (ns namespace) contents() []string {
	ns.t.Helper()
	return strings.Fields(ns.kubectl("get", "volumesnapshotcontents", fmt.Sprintf("--output=jsonpath="+
		"{range .items[?(@.spec.volumeSnapshotRef.namespace==%q)]}volumesnapshotcontent/{.metadata.name} {end}",
		ns.name)))
}

// awaitBackup waits until a VolumeSnapshot is ready, and gives its content and its id.
func (ns namespace) awaitBackup(name string) (content, id string) {
	ns.t.Helper()
	ns.await("volumesnapshot/"+name, ".status.readyToUse", "true")
	content = "volumesnapshotcontent/" + ns.get("volumesnapshot/"+name, ".status.boundVolumeSnapshotContentName")
	return content, ns.get(content, ".status.snapshotHandle")
}

func (ns namespace) backUp(name string) (content, id string) {
	ns.t.Helper()
	ns.snapshot(name, "data", "hawser-local-nas")
	return ns.awaitBackup(name)
}

func (ns namespace) awaitGone(object string) {
	ns.t.Helper()
	ns.kubectl("wait", "--for=delete", object, timeoutFlag)
}

// importBackup gives the name of the one VolumeSnapshot that the arguments import.
func (ns namespace) importBackup(args ...string) string {
	ns.t.Helper()
	command := []string{"backup", "import", "--for-class=hawser-dirs", "--target=nas"}
	said := ns.kubectlHawser(append(command, args...)...)
	names := regexp.MustCompile(`\S+-import-\w+`).FindAllString(said, -1)
	if len(names) != 1 {
		ns.t.Fatalf("want one import:\n%s", said)
	}
	return names[0]
}

func (ns namespace) expectRestore(snapshot, want string) {
	ns.t.Helper()
	ns.claim(claim{name: "restored", class: "hawser-dirs", source: fromSnapshot(snapshot)})
	ns.start(pod{name: "reader", claim: "restored"})
	expect(ns.t, "the restored file", ns.sh("reader", "cat /data/file"), want)
}

// asScheduled makes a VolumeSnapshot for each year, just as the schedules of release 0.2.0 did, and gives their names.
// It keeps clear of the passes, which come as each minute begins, so that one pass sees them all.
func (ns namespace) asScheduled(schedule, target string, years ...int) (names []string) {
	ns.t.Helper()
	var manifest string
	for _, year := range years {
		name := fmt.Sprintf("data-%s-%d0229-0000", schedule, year)
		names, manifest = append(names, name), manifest+fmt.Sprintf(`
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata:
  name: %s
  labels: {csi.hawser.io/schedule: %s, csi.hawser.io/claim-uid: %q}
  annotations: {csi.hawser.io/scheduled-at: "%d-02-29T00:00:00Z"}
spec: {volumeSnapshotClassName: hawser-local-%s, source: {persistentVolumeClaimName: data}}`,
			name, schedule, ns.get("pvc/data", ".metadata.uid"), year, target)
	}
	for second := time.Now().Second(); second < 10 || second > 45; second = time.Now().Second() {
		time.Sleep(time.Second)
	}
	ns.apply("%s", manifest)
	return names
}

func TestBackupsOutliveTheirNamespace(t *testing.T) {
	ns := withData(t)
	ns.backUp("earlier")
	ns.sh("app", "echo last >/data/file")
	ns.backUp("later")
	volume := ns.volume("data")
	ns.remove("namespace/" + ns.name)
	ns.awaitGone(volume)

	kubectl(t, "create", "namespace", ns.name)
	ns.kubectl("wait", "--for=create", "serviceaccount/default", timeoutFlag)
	ns.expectRestore(ns.importBackup("--latest"), "last")
	expect(t, "the backups", fmt.Sprint(stored(ns, "--target=nas")), "[earlier later]")
}

func TestBackupsArePrunedWhateverATenantForges(t *testing.T) {
	ns := withData(t)
	ns.kubectl("label", "pvc/data", "backup=often")
	names := []string{"get", "volumesnapshots", "--namespace", ns.name, "--output=jsonpath={.items[*].metadata.name}"}
	eventually(t, prints("data-often", names...))
	first := strings.Fields(kubectl(t, names...))[0]
	content, _ := ns.awaitBackup(first)
	forged := ns.asScheduled("often", "nas", 2096, 2104)

	ns.awaitGone(content)
	ns.kubectl("label", "pvc/data", "backup-")
	left := stored(ns, "--target=nas")
	scheduled := slices.DeleteFunc(slices.Clone(left), func(name string) bool { return slices.Contains(forged, name) })
	if len(scheduled) == 0 || slices.Contains(scheduled, first) || len(left) != len(scheduled)+len(forged) {
		t.Errorf("the target has %v; want a scheduled backup after %s, and %v, which it does not count",
			left, first, forged)
	}
	expectNoDenials(t)
}

func TestBackupsOfTheLastReleaseAreProtectedAndPruned(t *testing.T) {
	ns := withData(t)
	setPolicy := func(policy string) {
		ns.kubectl("patch", "volumesnapshotclass/hawser-local-old", "--type=merge", "--patch=deletionPolicy: "+policy)
	}
	setPolicy("Delete")
	names := ns.asScheduled("rare", "old", 2016, 2020, 2024)
	contents, created := map[string]string{}, map[string]string{}
	for _, name := range names {
		content, _ := ns.awaitBackup(name)
		expect(t, "the policy before the upgrade", ns.get(content, ".spec.deletionPolicy"), "Delete")
		contents[name], created[name] = content, ns.get(content, ".metadata.creationTimestamp")
	}
	// A backup's age is that of its content, and the snapshot-controller makes the contents in any order.
	slices.SortStableFunc(names, func(a, b string) int { return strings.Compare(created[a], created[b]) })
	setPolicy("Retain")
	ns.kubectl("label", "pvc/data", "backup=rare")

	ns.awaitGone(contents[names[0]])
	ns.await(contents[names[1]], ".spec.deletionPolicy", "Retain")
	ns.await(contents[names[2]], ".spec.deletionPolicy", "Retain")
	ns.remove("volumesnapshots", "--all")
	left := slices.Sorted(slices.Values(stored(ns, "--target=old")))
	expect(t, "the backups", fmt.Sprint(left), fmt.Sprint(slices.Sorted(slices.Values(names[1:]))))
}

func TestBackupsThatAreUnfinishedAreCleared(t *testing.T) {
	ns := withData(t)
	file, node := rand.Text(), ns.get("pod/app", ".spec.nodeName")
	ns.sh("app", "head -c 4000000 /dev/urandom >/data/"+file)
	copies := func() string { return onNode(t, node, "find /var/lib/hawser/dirs -name "+file+" 2>/dev/null | wc -l") }
	ns.snapshot("stuck", "data", "hawser-local-small")
	eventually(t, prints("is full", "get", "volumesnapshot/stuck", "--namespace", ns.name, "--output=yaml"))
	content := ns.contents()[0]
	ns.remove("volumesnapshot/stuck")
	ns.awaitGone(content)
	expect(t, "the copies of a file on the node", copies(), "1")
}

func TestBackupsAreDeletedByName(t *testing.T) {
	ns := withData(t)
	m := newPlugin(t, "backup", "--namespace", ns.name)
	_, imported := ns.backUp("imported")
	content, bare := ns.backUp("bare")
	ns.backUp("named")
	ns.backUp("spared")
	ns.remove("volumesnapshot/bare", content)
	user := ns.importBackup(imported)
	m.refuses("imported as the VolumeSnapshot "+ns.name+"/"+user, "delete", "imported")

	m.run("delete", "named", bare, user)
	m.refuses("there is no such backup", "delete", bare)
	expect(t, "the backups", fmt.Sprint(stored(ns, "--target=nas")), "[spared]")
	expect(t, "the snapshots", ns.get("volumesnapshots", ".items[*].metadata.name"), "spared")
	expect(t, "the number of contents", fmt.Sprint(len(ns.contents())), "1")
}

func TestBackupsThatAreDamagedAreReportedAndPassedOver(t *testing.T) {
	ns := withData(t)
	m := newPlugin(t, "backup", "--namespace", ns.name)
	_, id := ns.backUp("whole")
	parsed, _ := backup.ParseID(id)
	packs := func() []string {
		found, err := filepath.Glob(stateFile("targets/nas/volumes/" + parsed.Repository + "/p*"))
		check(t, err)
		return found
	}
	earlier := packs()
	ns.sh("app", "echo last >/data/file")
	content, hurt := ns.backUp("hurt")
	for _, pack := range packs() {
		if !slices.Contains(earlier, pack) {
			check(t, os.Remove(pack))
		}
	}

	m.refuses("damaged", "verify", "hurt")
	check(t, prints(`hurt +b1:\S+ +\S+ +damaged: `, "hawser", "backup", "list", "--target=nas", "--namespace", ns.name)())
	if said, _ := try("", "kubectl", "hawser", "status"); !strings.Contains(said, ns.name+"/hurt: BackupDamaged") {
		t.Errorf("status says:\n%s", said)
	}
	ns.expectRestore(ns.importBackup("--latest"), "first")
	ns.remove("volumesnapshot/hurt", content)
	m.run("delete", hurt)
	expect(t, "the backups", fmt.Sprint(stored(ns, "--target=nas")), "[whole]")
}
