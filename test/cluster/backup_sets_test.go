//go:build cluster

package cluster

import (
	"regexp"
	"strings"
	"testing"
)

// twoClaimPod takes its name, its script, and the claims that it has at /data and /wal.
const twoClaimPod = `
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/busybox:dev
      command: [sh, -ec, %q]
      volumeMounts: [{name: data, mountPath: /data}, {name: wal, mountPath: /wal}]
  volumes:
    - {name: data, persistentVolumeClaim: {claimName: %s}}
    - {name: wal, persistentVolumeClaim: {claimName: %s}}
`

// scheduleTakesOneInstant has a pod append to the claims wal and data in turn. At any instant, wal is at most one ahead.
func scheduleTakesOneInstant(ns namespace, wal claim) {
	ns.cleanUpBackups()
	ns.claim(claim{name: "data"})
	ns.claim(wal)
	ns.apply(twoClaimPod, "app", "while :; do echo >>/wal/file; echo >>/data/file; usleep 2000; done", "data", "wal")
	ns.await("pod/app", ".status.phase", "Running")
	ns.kubectl("label", "pvc", "--all", "backup=often")
	eventually(ns.t, prints(`data-\S+set-of-2\S+=true .*wal-\S+set-of-2\S+=true`, "get", "volumesnapshots",
		"--namespace", ns.name, "--output=jsonpath={range .items[*]}{.metadata.name}={.status.readyToUse} {end}"))
	ns.kubectl("label", "pvc", "--all", "backup-")
	ns.remove("pod/app")

	said := ns.kubectlHawser("backup", "import", "--for-class=hawser-local", "--target=nas", "--claim=data", "--latest")
	imports := regexp.MustCompile(`\S+-import-\w+`).FindAllString(said, -1)
	if len(imports) != 2 {
		ns.t.Fatalf("want an import of each claim:\n%s", said)
	}
	ns.claim(claim{name: "new-data", source: fromSnapshot(imports[0])})
	ns.claim(claim{name: "new-wal", size: wal.size, source: fromSnapshot(imports[1])})
	ns.apply(twoClaimPod, "reader", "sleep inf", "new-data", "new-wal")
	ns.await("pod/reader", ".status.phase", "Running")
	lead := ns.sh("reader", `test -s /data/file; echo $(($(wc -l </wal/file) - $(wc -l </data/file)))`)
	if lead != "0" && lead != "1" {
		ns.t.Errorf("wal is %s writes ahead of data", lead)
	}
	_, err := try("", "kubectl", "hawser", "backup", "delete", "--namespace", ns.name, imports[0])
	if err == nil || !strings.Contains(err.Error(), "name them all, or give --break-set") {
		ns.t.Errorf("deleting one member gave %v", err)
	}
}

func TestBackupsOfAPodsClaimsAreOneInstant(t *testing.T) {
	scheduleTakesOneInstant(hawser(t), claim{name: "wal"})
	expectNoDenials(t)
}

// The array has one address, so this test runs alone.
func TestASetSpansBothDrivers(t *testing.T) {
	check(t, installFully())
	startFlex(t)
	ns := newNamespace(t)
	scheduleTakesOneInstant(ns, claim{name: "wal", class: "hawser-flex", size: "8Gi"})
	volume := ns.volume("wal")
	ns.remove("volumesnapshots", "--all")
	ns.remove("pvc/wal")
	ns.awaitGone(volume) // while the array runs
}

func TestAGroupsBackupsAreOneInstantAndOutliveIt(t *testing.T) {
	ns := hawser(t)
	ns.cleanUpBackups()
	ns.restoreGroup("hawser-local-nas")
	content := ns.get("volumegroupsnapshot/db", ".status.boundVolumeGroupSnapshotContentName")
	ns.remove("volumegroupsnapshot/db")
	ns.remove("volumegroupsnapshotcontent/" + content)
	said := ns.kubectlHawser("backup", "import", "--for-class=hawser-local", "--target=nas", "--claim=table", "--latest")
	if imports := regexp.MustCompile(`\S+-import-\w+`).FindAllString(said, -1); len(imports) != 2 {
		t.Errorf("want an import of each claim:\n%s", said)
	}
	expectNoDenials(t)
}
