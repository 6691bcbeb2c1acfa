package drain

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/move"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

// database has db-0 and db-2 on n1, and db-1 on n2.
func database(t *testing.T) *fakecluster.Cluster {
	c := fakecluster.New(t, "n1", "n2")
	c.StatefulSet("db", 3, "data", "wal")
	c.Writes = true
	return c
}

func command(c *fakecluster.Cluster, out io.Writer) Command {
	return Command{API: c.Client(), Node: "n1", Pods: move.Pods{Image: "i"}, Apply: true, Stdout: out, Stderr: out}
}

func run(t *testing.T, c *fakecluster.Cluster, change func(*Command)) (string, error) {
	var out strings.Builder
	cmd := command(c, &out)
	if change != nil {
		change(&cmd)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	err := cmd.Run(ctx)
	c.Settle()
	return out.String(), err
}

func cordoned(c *fakecluster.Cluster) bool {
	return fakeapi.Get[corev1.Node](c.Server, "nodes/n1").Spec.Unschedulable
}

func expectNodes(t *testing.T, c *fakecluster.Cluster, want string) {
	t.Helper()
	if got := c.NodeOf("db-0") + " " + c.NodeOf("db-1") + " " + c.NodeOf("db-2"); got != want {
		t.Errorf("the replicas run on %q, want %q", got, want)
	}
	for claim, written := range c.Written {
		if got := c.DataOf(claim); got != written {
			t.Errorf("%s holds %q, want %q", claim, got, written)
		}
	}
}

func TestADrainThatIsKilledKeepsEveryWriteAndAllButOneReplica(t *testing.T) {
	t.Parallel()
	fakecluster.KillAtEveryCall(t, fakecluster.Scenario{
		Setup: database,
		Run: func(ctx context.Context, c *fakecluster.Cluster, abort bool, out io.Writer) error {
			cmd := command(c, out)
			cmd.Apply, cmd.Abort = !abort, abort
			return cmd.Run(ctx)
		},
		Check: func(t *testing.T, c *fakecluster.Cluster, aborted bool) {
			if c.MostDown > 1 || c.NodeOf("db-0") == "" || c.NodeOf("db-2") == "" || aborted && cordoned(c) {
				t.Errorf("%d replicas were down; db-0 is on %q, and db-2 on %q; cordoned: %t",
					c.MostDown, c.NodeOf("db-0"), c.NodeOf("db-2"), cordoned(c))
			} else if !aborted {
				expectNodes(t, c, "n2 n2 n2")
			}
		},
	})
}

func TestADrainRefusesUpFront(t *testing.T) {
	t.Parallel()
	spec := func(text string) func(*fakecluster.Cluster) {
		return func(c *fakecluster.Cluster) { c.Set("pods/ns/db-2", "{spec: %s}", text) }
	}
	for want, change := range map[string]func(*fakecluster.Cluster){
		"room for 1.0Gi on it, and 2.0Gi is needed": func(c *fakecluster.Cluster) {
			c.Set("csistoragecapacities/hawser/n2", "{capacity: 3Gi}")
		},
		"--override-budget": func(c *fakecluster.Cluster) { c.Budget("db", 0) },
		"nothing would replace the pod db-2": func(c *fakecluster.Cluster) {
			c.Set("pods/ns/db-2", "{metadata: {ownerReferences: null}}")
		},
		"kubectl hawser recover n1": func(c *fakecluster.Cluster) { c.Lose("n1") },
		"n2: it is cordoned":        func(c *fakecluster.Cluster) { c.Set("nodes/n2", "{spec: {unschedulable: true}}") },
		"raise requests.storage": func(c *fakecluster.Cluster) {
			c.Set("resourcequotas/ns/q", "{status: {hard: {requests.storage: 7Gi}, used: {requests.storage: 6Gi}}}")
		},
		"nodeSelector": spec("{nodeSelector: {disk: fast}}"),
	} {
		synctest.Test(t, func(t *testing.T) {
			c := database(t)
			change(c)
			c.Settle()
			before := c.Version("")
			if out, err := run(t, c, nil); err == nil || !strings.Contains(err.Error(), want) || c.Version("") != before {
				t.Errorf("got %v, want a refusal with %q and no change\n%s", err, want, out)
			}
		})
	}
}

func TestAPlanChangesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t)
		before := c.Version("")
		out, err := run(t, c, func(cmd *Command) { cmd.Apply = false })
		if err != nil || c.Version("") != before || !strings.Contains(out, "evict the pod db-2") {
			t.Fatal(out, err)
		}
	})
}

func TestADrainPassesABudgetOnlyWithItsFlag(t *testing.T) {
	t.Parallel()
	for allowed, override := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			c := database(t)
			c.Budget("db", allowed)
			if out, err := run(t, c, func(cmd *Command) { cmd.OverrideBudget = override }); err != nil || c.MostDown != 1 {
				t.Fatal(out, err, c.MostDown)
			}
			expectNodes(t, c, "n2 n2 n2")
		})
	}
}

func TestADrainStopsNoPodWhileAnotherReplicaIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t)
		c.Set("statefulsets/ns/db", "{spec: {replicas: 4, template: {spec: {nodeSelector: {no: where}}}}}")
		if out, err := run(t, c, nil); err == nil || !strings.Contains(out, "to have 4 pods ready; it has 3") {
			t.Fatal(out, err)
		}
		expectNodes(t, c, "n1 n2 n1")
	})
}

func TestADrainMovesUnusedAndExclusiveClaims(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t)
		c.Set("persistentvolumeclaims/ns/wal-db-0", "{spec: {accessModes: [ReadWriteOncePod]}}")
		c.Set("statefulsets/ns/db", "{spec: {replicas: 2}}")
		c.Remove("pods/ns/db-2")
		if out, err := run(t, c, nil); err != nil {
			t.Fatal(out, err)
		}
		c.Set("statefulsets/ns/db", "{spec: {replicas: 3}}")
		c.Settle()
		expectNodes(t, c, "n2 n2 n2")
	})
}

func TestAPodStartsAgainWhereItWasIfItsFinalPassFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t)
		c.FailFinal = 1
		if out, err := run(t, c, nil); !errors.Is(err, cutover.ErrPassFailed) {
			t.Fatal(out, err)
		}
		expectNodes(t, c, "n1 n2 n1")
		if out, err := run(t, c, nil); err != nil {
			t.Fatal(out, err)
		}
		expectNodes(t, c, "n2 n2 n2")
	})
}

func TestGivingUpLeavesAPersonsCordon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t)
		c.Set("nodes/n1", "{spec: {unschedulable: true}}")
		if out, err := run(t, c, func(cmd *Command) { cmd.Abort = true }); err != nil || !cordoned(c) {
			t.Fatal(out, err)
		}
	})
}

func TestClaimsThatNoPodUsesStayTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := fakecluster.New(t, "n1", "n2", "n3")
		c.StatefulSet("db", 1, "data", "wal")
		c.Remove("statefulsets/ns/db")
		c.Remove("pods/ns/db-0")
		if out, err := run(t, c, nil); err != nil {
			t.Fatal(out, err)
		}
		if c.StatefulSet("db", 1, "data", "wal"); c.NodeOf("db-0") != "n2" {
			t.Errorf("a pod with both claims is on %q", c.NodeOf("db-0"))
		}
	})
}

func TestADrainFollowsNoJournalThatWouldEmptyAClaim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t)
		forged, err := (&cutover.Engine{API: c.Client(), Evict: true}).Plan(t.Context(), cutover.Request{
			Kind: cutover.Drain, Namespace: "ns", Node: "n1",
			Targets: []cutover.Target{{Claim: "data-db-0", Empty: true}, {Claim: "wal-db-0", Empty: true}},
		})
		if err != nil || forged.Begin(t.Context()) != nil {
			t.Fatal(err)
		}
		if out, err := run(t, c, nil); err == nil || !strings.Contains(err.Error(), "data-db-0 --abort") {
			t.Error(out, err)
		}
		expectNodes(t, c, "n1 n2 n1")
	})
}
