//go:build cluster

package cluster

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

// awaitProblem waits until status has a problem of the namespace's or the installation's like the pattern, and
// returns that problem with its cure.
func awaitProblem(ns namespace, pattern string) (found string) {
	ns.t.Helper()
	eventually(ns.t, func() error {
		all := strings.Join(problems(ns), "\n")
		if found = regexp.MustCompile(pattern + ".*").FindString(all); found == "" {
			return fmt.Errorf("nothing is like %q in:\n%s", pattern, all)
		}
		return nil
	})
	ns.t.Log(found)
	return found
}

// follow runs each of a cure's commands that matches the pattern, exactly as it is printed.
func follow(t *testing.T, cure, pattern string) {
	t.Helper()
	commands := regexp.MustCompile(pattern).FindAllString(cure, -1)
	if len(commands) == 0 {
		t.Fatalf("nothing is like %q in %s", pattern, cure)
	}
	for _, command := range commands {
		t.Log(run(t, "", "sh", "-ec", command))
	}
}

const deletedByMistake = `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: main, image: "localhost/busybox:dev", command: [sleep, inf], volumeMounts: [{name: data, mountPath: /data}]}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {storageClassName: hawser-local, accessModes: [ReadWriteOnce], resources: {requests: {storage: 64Mi}}}
`

// TestStatusTellsWhatIsWrongAndItsCuresWork runs alone, since it spoils the targets' Secret.
func TestStatusTellsWhatIsWrongAndItsCuresWork(t *testing.T) {
	ns := newNamespace(t)
	check(t, installFully())
	ns.apply(deletedByMistake)
	ns.claim(claim{name: "logs", class: "hawser-xfs", size: "320Mi"})
	ns.start(pod{name: "logger", claim: "logs", node: "node1"})
	ns.kubectl("rollout", "status", "statefulset/db", timeoutFlag)
	ns.sh("db-0", "echo kept >/data/file; sync /data/file")
	volume := ns.volume("data-db-0")
	ns.kubectl("delete", "pvc/data-db-0", "--wait=false")
	ns.kubectl("label", "pvc/data-db-0", "backup=often")
	deleted := awaitProblem(ns, "data-db-0 ClaimDeleted")

	t.Log("A volume fills up, grows by its cure, and is then asked to grow beyond its disk.")
	ns.sh("logger", "cat /dev/zero >/data/log || true")
	follow(t, awaitProblem(ns, "logs VolumeFull"), `kubectl patch pvc .*?'.*?'`)
	ns.kubectl("annotate", "pod/logger", "synced=now") // or kubelet would grow it only at its next sync
	ns.await("pvc/logs", ".status.capacity.storage", "481Mi")
	ns.kubectl("patch", "pvc/logs", `--patch={"spec":{"resources":{"requests":{"storage":"900Ti"}}}}`)
	awaitProblem(ns, "logs GrowthFailed")
	expect(t, "the size that the PersistentVolume shows", ns.get(ns.volume("logs"), ".spec.capacity.storage"), "481Mi")

	t.Log("The deleted claim's backups go on, and its neighbour has none.")
	ns.kubectlHawser("backup", "now", "data-db-0", "--target=nas")
	eventually(t, prints("true", "get", "volumesnapshots", "--namespace", ns.name,
		"--selector=csi.hawser.io/schedule=often", "--output=jsonpath={.items[*].status.readyToUse}"))
	follow(t, awaitProblem(ns, "logs NoBackup"), `kubectl annotate pvc .*?=false`)

	t.Log("The cure gives the database its volume back.")
	follow(t, deleted, `kubectl patch pv .*?'.*?'|kubectl -n \S+ delete pod db-0`)
	eventually(t, prints("^kept", "exec", "--namespace", ns.name, "db-0", "--", "cat", "/data/file"))
	expect(t, "the volume", ns.volume("data-db-0"), volume)
	if left := fmt.Sprint(problems(ns)); regexp.MustCompile("ClaimDeleted|NoBackup|VolumeFull").MatchString(left) {
		t.Error("status still reports", left)
	}
	ns.kubectl("patch", volume, `--patch={"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`)

	spoilTheTargets(ns)
	expectNoDenials(t)
}

func spoilTheTargets(ns namespace) {
	t := ns.t.(*testing.T)
	refresh := func(why string) { // has kubelet bring the Secret at once
		system(t).kubectl("annotate", "--overwrite", "pods", "--selector=app.kubernetes.io/name=hawser", "secret="+why)
	}
	t.Cleanup(func() {
		check(t, prepareTargets())
		refresh("mended")
		eventually(t, func() error {
			if out, _ := try("", statusCommand[0], statusCommand[1:]...); strings.Contains(out, "TargetUnreachable") {
				return fmt.Errorf("status still says:\n%s", out)
			}
			return nil
		})
	})
	system(t).kubectl("patch", "secret/targets", `--patch={"stringData":{"passphrase":"a wrong one"}}`)
	refresh("wrong")
	eventually(t, says(statusCommand, "target nas: TargetUnreachable: on node1, node2: .*passphrase"))
	eventually(t, says(helmTest, "FAIL .*node1: target nas: .*passphrase"))
	check(t, says(append(append([]string{"kubectl"}, nodePod(t, "node1")...), "hawser", "check", "--store=local",
		"--config=/etc/hawser/config/config.yaml"), "target nas\n  FAIL .*passphrase")())
	system(t).remove("secret/targets")
	awaitProblem(ns, "secret targets SecretMissing")
}
