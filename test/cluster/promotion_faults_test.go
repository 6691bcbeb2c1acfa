//go:build cluster && long

package cluster

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"
)

// These tests run alone, since they take nodes away.

func TestPostgresOutlivesItsNode(t *testing.T) {
	db := startGuarded(t, "")
	db.losePodsNode(hang)
	db.awaitStandbys()
	db.drain() // to the node that has no leader
	db.losePodsNode(partition)
	db.losePodsNode(powerLoss)
	expectNoDenials(t)
}

func TestPostgresOutlivesItsStandbysNode(t *testing.T) {
	db := startGuarded(t, "")
	pod, node := db.ns.get("pod/db-0", ".metadata.uid"), otherNode(db.node(0))
	for _, f := range []fault{hang, partition, powerLoss} {
		db.awaitStandbys()
		start, end := f.strike(t, node)
		time.Sleep(15 * time.Second) // longer than a node takes to count as lost
		db.awaitWrites(0)
		end()
		t.Logf("the standby's node %s: the longest pause between commits was %v", f.name, db.longestPause(0, start))
	}
	db.awaitStandbys()
	expect(t, "the pod", db.ns.get("pod/db-0", ".metadata.uid"), pod)
	db.losePodsNode(hang)
}

func TestRecoverStartsPostgresFromItsStandbys(t *testing.T) {
	db := startGuarded(t, "")
	db.ns.kubectl("annotate", "pvc", "--all", "csi.hawser.io/promote-standby-")
	db.awaitStandbys()
	lost, old := db.node(0), db.ns.volume("data-db-0")
	m := newPlugin(t, "recover", lost)
	m.refuses("is alive", "--apply")

	start, end := hang.strike(t, lost)
	defer end()
	eventually(t, func() error { // until Kubernetes has noticed
		if plan, _ := m.command().CombinedOutput(); !strings.Contains(string(plan), "AGE") {
			return fmt.Errorf("the plan is:\n%s", plan)
		}
		return nil
	})
	applied := time.Now()
	said, err := m.command("--apply").CombinedOutput()
	t.Logf("%s", said)
	check(t, err)
	told := regexp.MustCompile(`acknowledged after (\S+), and whatever ` + lost).FindSubmatch(said)
	if told == nil {
		t.Fatal("recover does not say what it gives up")
	}
	instant, err := time.Parse(time.RFC3339, string(told[1]))
	check(t, err)
	t.Logf("first commit %.1f s after the command began; the lag was %.0f s at the fault",
		db.awaitWrites(0).at.Sub(applied).Seconds(), start.Sub(instant).Seconds())
	db.expectRows(0, instant)
	expect(t, "the pod's node", db.node(0), otherNode(lost))

	recovered := time.Now()
	end()
	db.awaitStandbys()
	expect(t, "the old volume", db.ns.get(old, ".spec.persistentVolumeReclaimPolicy"), "Retain")
	db.expectRows(0, recovered)
}
