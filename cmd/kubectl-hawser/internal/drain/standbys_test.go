package drain

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/move"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

// replica has db-0 on n1, with standbys of the given claims on n3. Without those, a drain would choose n2.
func replica(t *testing.T, claims ...string) (*fakecluster.Cluster, *fakecluster.Standbys) {
	c := fakecluster.New(t, "n1", "n2", "n3")
	c.StatefulSet("db", 1, "data", "wal")
	c.Writes = true
	return c, c.AddStandbys("n3", claims...)
}

// drainWith returns what a drain printed, and how many pods it started to copy volumes.
func drainWith(
	t *testing.T, c *fakecluster.Cluster, standbys *fakecluster.Standbys,
) (out string, movers int, err error) {
	c.Before = func(r fakeapi.Request) error {
		if r.Verb == "create" && r.Resource == "pods" && r.Subresource == "" && !r.DryRun {
			movers++
		}
		return nil
	}
	out, err = run(t, c, func(cmd *Command) { cmd.Ask = standbys.Ask })
	for claim, written := range c.Written {
		if got := c.DataOf(claim); got != written {
			t.Errorf("%s holds %q, want %q", claim, got, written)
		}
	}
	return out, movers, err
}

func TestADrainThroughStandbysThatIsKilledKeepsEveryWrite(t *testing.T) {
	t.Parallel()
	var standbys *fakecluster.Standbys
	fakecluster.KillAtEveryCall(t, fakecluster.Scenario{
		Setup: func(t *testing.T) (c *fakecluster.Cluster) {
			c, standbys = replica(t)
			return c
		},
		Run: func(ctx context.Context, c *fakecluster.Cluster, abort bool, out io.Writer) error {
			cmd := command(c, out)
			cmd.Ask, cmd.Apply, cmd.Abort = standbys.Ask, !abort, abort
			return cmd.Run(ctx)
		},
		Check: func(t *testing.T, c *fakecluster.Cluster, _ bool) {
			if imports := c.Keys("volumesnapshotcontents"); len(standbys.Copies)+len(imports) > 0 {
				t.Errorf("%d standbys and the imports %v are left", len(standbys.Copies), imports)
			}
		},
	})
}

func TestWhereAndHowADrainMovesVolumesThatCanHaveStandbys(t *testing.T) {
	t.Parallel()
	both := []string{"data-db-0", "wal-db-0"}
	for name, test := range map[string]struct {
		standbys []string
		change   func(*fakecluster.Cluster, *fakecluster.Standbys)
		node     string
		copied   bool
	}{
		"to their standbys, which need no more room": {both, func(c *fakecluster.Cluster, _ *fakecluster.Standbys) {
			c.Set("csistoragecapacities/hawser/n3", "{capacity: 0}")
		}, "n3", false},
		"not to standbys where the pod cannot run": {both, func(c *fakecluster.Cluster, _ *fakecluster.Standbys) {
			c.Set("nodes/n3", "{spec: {unschedulable: true}}")
		}, "n2", false},
		"to new standbys where there is room": {nil, func(c *fakecluster.Cluster, _ *fakecluster.Standbys) {
			c.Set("csistoragecapacities/hawser/n2", "{capacity: 1Gi}")
		}, "n3", false},
		"not through standbys that were sealed before": {both, func(_ *fakecluster.Cluster, s *fakecluster.Standbys) {
			for _, standby := range s.Copies {
				standby.Sealed = true
			}
		}, "n3", false},
		"by pods if the node keeps no standby": {nil, func(_ *fakecluster.Cluster, s *fakecluster.Standbys) {
			s.Refuse[adminapi.KeepStandbys] = errors.New("no")
		}, "n2", true},
		"by pods if they are directories": {nil, func(c *fakecluster.Cluster, _ *fakecluster.Standbys) {
			c.Set("storageclasses/local", "{parameters: {Layout: Directory}}")
		}, "n2", true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c, standbys := replica(t, test.standbys...)
				test.change(c, standbys)
				out, movers, err := drainWith(t, c, standbys)
				if err != nil || c.NodeOf("db-0") != test.node || movers > 0 != test.copied || standbys.Sealed() > 0 {
					t.Errorf("the pod is on %q after %d pods copied: %v\n%s", c.NodeOf("db-0"), movers, err, out)
				}
			})
		})
	}
}

func TestALastPassThatFailsGivesThePodItsOldVolumes(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c, standbys := replica(t)
		standbys.Refuse[adminapi.SealStandbys] = errors.New("the node is away")
		if out, _, err := drainWith(t, c, standbys); err == nil || c.NodeOf("db-0") != "n1" {
			t.Fatalf("the pod is on %q: %v\n%s", c.NodeOf("db-0"), err, out)
		}
		abort := move.Command{API: c.Client(), Namespace: "ns", Claims: []string{"data-db-0"}, Abort: true}
		if err := abort.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "drain n1 --abort") {
			t.Errorf("move, which cannot release standbys, gave the drain up: %v", err)
		}
		clear(standbys.Refuse)
		if out, _, err := drainWith(t, c, standbys); err != nil || c.NodeOf("db-0") != "n2" {
			t.Errorf("the pod is on %q: %v\n%s", c.NodeOf("db-0"), err, out)
		}
	})
}
