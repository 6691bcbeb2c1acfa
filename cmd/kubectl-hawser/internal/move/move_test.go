package move

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

func toN2(c *fakecluster.Cluster, out io.Writer, claims ...string) Command {
	return Command{
		API: c.Client(), Namespace: "ns", Claims: claims, Target: Target{Node: "n2"}, Pods: Pods{Image: "i"},
		Apply: true, Stdout: out, Stderr: out,
	}
}

// downgrade rewrites a journal as an earlier version had it: with its one claim at the top, and at first with no fence.
func downgrade(c *fakecluster.Cluster, version int) error {
	for _, secret := range fakeapi.List[corev1.Secret](c.Server, "secrets") {
		var now struct {
			ID      string
			Asked   any
			Copied  bool
			Members []map[string]any
		}
		if err := json.Unmarshal(secret.Data["journal.json"], &now); err != nil || now.Members == nil {
			return err
		}
		old := map[string]any{"version": version, "id": now.ID, "asked": now.Asked, "copied": now.Copied}
		maps.Copy(old, now.Members[0])
		if version == 1 {
			delete(old, "fenced")
		}
		secret.Data["journal.json"], _ = json.Marshal(old)
		c.Put(secret)
	}
	return nil
}

func TestAMoveWithAnEarlierJournalIsFinishedOrGivenUp(t *testing.T) {
	for _, version := range []int{1, 2} {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			t.Parallel()
			fakecluster.KillAtEveryCall(t, fakecluster.Scenario{
				Setup: func(t *testing.T) *fakecluster.Cluster {
					c := fakecluster.New(t, "n1", "n2")
					c.StatefulSet("db", 1, "data")
					c.Set("statefulsets/ns/db", "{spec: {replicas: 0}}")
					c.Remove("pods/ns/db-0")
					c.Writes = true
					c.Settle()
					return c
				},
				Run: func(ctx context.Context, c *fakecluster.Cluster, abort bool, out io.Writer) error {
					if err := downgrade(c, version); err != nil {
						return err
					}
					command := toN2(c, out, "data-db-0")
					command.Abort = abort
					return command.Run(ctx)
				},
			})
		})
	}
}

func TestClaimsThatMoveTogetherGoBackTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := fakecluster.New(t, "n1", "n2")
		c.StatefulSet("db", 1, "data", "wal")
		old := c.VolumeOf("data-db-0")
		var out strings.Builder
		run := func(target Target, refusal string, claims ...string) {
			t.Helper()
			command := toN2(c, &out, claims...)
			command.Target, command.Evict = target, true
			err := command.Run(t.Context())
			if (err == nil) != (refusal == "") || !strings.Contains(fmt.Sprint(err), refusal) {
				t.Fatalf("got %v, want %q\n%s", err, refusal, &out)
			}
			c.Settle()
		}
		run(Target{Node: "n2"}, "cannot reach the volume "+c.VolumeOf("wal-db-0")+" of the claim wal-db-0", "data-db-0")
		run(Target{Node: "n2"}, "", "data-db-0", "wal-db-0")
		if c.NodeOf("db-0") != "n2" {
			t.Fatal(&out)
		}

		back := regexp.MustCompile(`To go back: kubectl hawser move -n ns (.+) --back-to (\S+) --evict --apply .*\n$`).
			FindStringSubmatch(out.String())
		if back == nil {
			t.Fatal(&out)
		}
		run(Target{BackTo: old}, "--back-to "+back[2], "data-db-0")
		run(Target{BackTo: back[2]}, "", strings.Fields(back[1])...)
		if c.NodeOf("db-0") != "n1" || c.VolumeOf("data-db-0") != old || c.DataOf("wal-db-0") != "wal-db-0" {
			t.Fatal(&out)
		}
	})
}

func writer(t *testing.T) *fakecluster.Cluster {
	c := fakecluster.New(t, "n1", "n2")
	c.StatefulSet("db", 1, "data")
	c.Writes = true
	return c
}

func expectEveryWrite(t *testing.T, c *fakecluster.Cluster, err error) {
	t.Helper()
	c.Linger = 0
	if c.Settle(); err != nil || c.DataOf("data-db-0") != c.Written["data-db-0"] {
		t.Errorf("the claim holds %q, and its pod wrote %q: %v", c.DataOf("data-db-0"), c.Written["data-db-0"], err)
	}
}

func TestThePodsOfAMoveWhoseJournalWasDeletedServeNoOtherMove(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := writer(t)
		ctx, kill := context.WithCancel(t.Context())
		defer kill()
		c.Before = func(fakeapi.Request) error {
			if c.NodeOf("data-db-0-move-final-to") != "" {
				kill()
			}
			return ctx.Err()
		}
		command := toN2(c, io.Discard, "data-db-0")
		command.Evict, command.Checksum = true, true
		if err := command.Run(ctx); !strings.Contains(fmt.Sprint(err), "--evict --checksum --image i --apply") {
			t.Error("it would go on with other flags:", err)
		}
		c.Before = nil
		c.Remove(c.Keys("secrets")[0])
		expectEveryWrite(t, c, command.Run(t.Context()))
	})
}

func TestAPodThatIsForcedAwayMayStillWrite(t *testing.T) {
	for _, evict := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			c := writer(t)
			c.Linger = 25 * time.Second
			var out strings.Builder
			c.Before = func(fakeapi.Request) error {
				if text := out.String(); strings.Contains(text, "Stopping") || strings.Contains(text, "Waiting until") {
					c.Before = nil
					c.Set("statefulsets/ns/db", "{spec: {replicas: 0}}")
					c.Remove("pods/ns/db-0")
					c.Settle()
				}
				return nil
			}
			command := toN2(c, &out, "data-db-0")
			command.Evict = evict
			expectEveryWrite(t, c, command.Run(t.Context()))
		})
	}
}

func TestNoAdviceErasesAClaimThatWasDeletedUnderAReplica(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := fakecluster.New(t, "n1", "n2")
		c.StatefulSet("db", 2, "data")
		if err := c.Client().Claims("ns").Delete(t.Context(), "data-db-1", metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		command := toN2(c, io.Discard, "data-db-0")
		command.Apply = false
		if err := command.Run(t.Context()); !strings.Contains(fmt.Sprint(err), "data-db-1, which is deleted") {
			t.Error("the plan gave", err)
		}
	})
}
