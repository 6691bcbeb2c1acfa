package restore

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

// world is a cluster with Hawser, a backup target, and the StatefulSet db, whose pod db-N is on the node nN.
// A volume that is restored from a backup holds that backup's id, which is b1:nas:CLAIM@AGE.
type world struct {
	*fakecluster.Cluster
	t       *testing.T
	backups []backup.Backup
	// channel is the controller's view of the nodes.
	channel []adminapi.Node
}

func newWorld(t *testing.T, replicas int) *world {
	w := &world{Cluster: fakecluster.New(t, "n0", "n1"), t: t}
	w.StatefulSet("db", replicas, "data", "wal")
	w.Set("csidrivers/local.csi.hawser.io", "metadata: {annotations: {csi.hawser.io/namespace: hawser}}")
	w.Set("pods/hawser/controller", `{metadata: {labels: {app.kubernetes.io/name: hawser,
		app.kubernetes.io/component: controller}}, spec: {nodeName: control, containers: [{name: local}]},
		status: {containerStatuses: [{name: local, state: {running: {}}}]}}`)
	after := w.After
	w.After = func(r fakeapi.Request) {
		after(r)
		if r.Resource != "volumesnapshots" {
			return
		}
		delete(w.Snapshots, r.Name)
		if s := fakeapi.Get[snapshotv1.VolumeSnapshot](w.Server, r.Key()); s != nil {
			key := "volumesnapshotcontents/" + *s.Spec.Source.VolumeSnapshotContentName
			w.Snapshots[r.Name] = *fakeapi.Get[snapshotv1.VolumeSnapshotContent](w.Server, key).Spec.Source.SnapshotHandle
		}
	}
	return w
}

// backUp adds a set of these claims' present volumes.
func (w *world) backUp(age string, claims ...string) {
	ago, err := time.ParseDuration(age)
	if err != nil {
		w.t.Fatal(err)
	}
	at := time.Now().Add(-ago)
	for _, claim := range claims {
		w.backups = append(w.backups, backup.Backup{
			ID: "b1:nas:" + claim + "@" + age, Target: "nas", Namespace: "ns", Claim: claim,
			Volume: "v1:local:" + w.VolumeOf(claim), Created: at, SizeBytes: 1 << 30, Filesystem: "ext4",
			Set: &backup.Set{ID: claims[0] + age, Members: len(claims), Instant: at},
		})
	}
}

func (w *world) backUpPods(age string, pods ...string) {
	for _, pod := range pods {
		w.backUp(age, "data-"+pod, "wal-"+pod)
	}
}

func (w *world) options(abort bool, out io.Writer) Options {
	return Options{
		API: w.Client(), Apply: !abort, Abort: abort, Stdout: out, Stderr: io.Discard,
		Backups: func(context.Context) ([]backup.Backup, error) { return w.backups, nil },
		Ask: func(_ context.Context, _ driverpod.Server, _ adminapi.Method, _, answer any) error {
			if status, ok := answer.(*adminapi.Status); ok {
				status.Channel = &adminapi.Channel{Nodes: w.channel}
			}
			return nil
		},
	}
}

// run returns what a command printed, and then its error.
func (w *world) run(command func(context.Context, Options) error) string {
	ctx, cancel := context.WithTimeout(w.t.Context(), time.Minute)
	defer cancel()
	var out strings.Builder
	if err := command(ctx, w.options(false, &out)); err != nil {
		fmt.Fprintln(&out, "Error:", err)
	}
	w.Settle()
	return out.String()
}

// restore runs with --apply, unless an edit says otherwise.
func (w *world) restore(what string, edits ...func(*Restore)) string {
	return w.run(func(ctx context.Context, o Options) error {
		r := Restore{Options: o, Request: Request{Namespace: "ns", What: what}}
		for _, edit := range edits {
			edit(&r)
		}
		return r.Run(ctx)
	})
}

func (w *world) recover(node string, edits ...func(*Recover)) string {
	return w.run(func(ctx context.Context, o Options) error {
		r := Recover{Options: o, Node: node}
		for _, edit := range edits {
			edit(&r)
		}
		return r.Run(ctx)
	})
}

// expect checks that a command printed each part, and failed only if a part says so.
func (w *world) expect(said string, parts ...string) {
	w.t.Helper()
	for _, part := range parts {
		if !strings.Contains(said, part) {
			w.t.Errorf("want %q in:\n%s", part, said)
		}
	}
	if strings.Contains(said, "Error:") && !strings.Contains(strings.Join(parts, ""), "Error:") {
		w.t.Errorf("the command failed:\n%s", said)
	}
}

// expectPod checks that a pod runs, and that both its claims have their backups of an age, or for "" their first data.
func (w *world) expectPod(pod, age string) {
	w.t.Helper()
	for _, claim := range []string{"data-" + pod, "wal-" + pod} {
		if want := map[bool]string{true: claim, false: "b1:nas:" + claim + "@" + age}[age == ""]; w.DataOf(claim) != want {
			w.t.Errorf("%s holds %q, want %q", claim, w.DataOf(claim), want)
		}
	}
	if w.NodeOf(pod) == "" {
		w.t.Errorf("%s does not run", pod)
	}
}

func (w *world) expectNoImports() {
	w.t.Helper()
	if left := append(w.Keys("volumesnapshots"), w.Keys("volumesnapshotcontents")...); len(left) > 0 {
		w.t.Errorf("these are left: %v", left)
	}
}

// expectRefusal checks that a command fails with a reason, and changes nothing.
func (w *world) expectRefusal(reason string, command func() string) {
	w.t.Helper()
	before := w.Version("")
	if w.expect(command(), "Error:", reason); w.Version("") != before {
		w.t.Errorf("the refusal with %q changed the cluster", reason)
	}
}

func inWorld(t *testing.T, replicas int, test func(*world)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(newWorld(t, replicas)) })
}

// killAtEveryCall also checks that no import is left.
func killAtEveryCall(
	t *testing.T, replicas int, prepare func(*world), run func(context.Context, Options) error, check func(*world, bool),
) {
	t.Parallel()
	var w *world
	fakecluster.KillAtEveryCall(t, fakecluster.Scenario{
		Setup: func(t *testing.T) *fakecluster.Cluster {
			w = newWorld(t, replicas)
			prepare(w)
			return w.Cluster
		},
		Run: func(ctx context.Context, _ *fakecluster.Cluster, abort bool, out io.Writer) error {
			return run(ctx, w.options(abort, out))
		},
		Check: func(_ *testing.T, _ *fakecluster.Cluster, aborted bool) {
			w.expectNoImports()
			check(w, aborted)
		},
	})
}
