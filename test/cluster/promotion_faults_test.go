//go:build cluster && long

package cluster

import (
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
