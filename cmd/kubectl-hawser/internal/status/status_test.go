package status

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

const (
	driverPod = `{metadata: {labels: {app.kubernetes.io/name: hawser, app.kubernetes.io/component: %s}},
  spec: {nodeName: node%d, containers: [{name: local}, {name: network}]},
  status: {conditions: [{type: ContainersReady, status: "True"}, {type: Ready, status: "%s"}],
    containerStatuses: [{name: local, state: {running: {}}}, {name: network, state: {running: {}}}]}}`
	operatorPod = `{metadata: {labels: {app.kubernetes.io/name: hawser, app.kubernetes.io/component: operator}},
  spec: {containers: [{ports: [{name: failover, containerPort: 1}, {name: backups, containerPort: 2}]}]},
  status: {phase: %s, conditions: [{type: Ready, status: "%s"}]}}`
	pendingClaim = `{metadata: {uid: "%d", annotations: {volume.kubernetes.io/storage-provisioner: csi.hawser.io}},
  status: {phase: Pending}}`
	old = "2020-01-01T00:00:00Z"
)

const nodeCount = 20

// installed is a cluster with both drivers, and two replicas of the controller.
func installed(t testing.TB) *fakeapi.Server {
	s := fakeapi.New(t)
	for _, driver := range []string{wellknown.LocalDriver, wellknown.NetworkDriver} {
		s.Set("csidrivers/"+driver, "{metadata: {annotations: {csi.hawser.io/namespace: ns}}}")
	}
	for i := range nodeCount {
		s.Set(fmt.Sprint("pods/ns/pod", i), driverPod, "node", i, "True")
		s.Set(fmt.Sprint("nodes/node", i), `{status: {conditions: [{type: Ready, status: "True"}]}}`)
	}
	s.Set("pods/ns/first", driverPod, "controller", 5, "True")
	s.Set("pods/ns/second", driverPod, "controller", 6, "True")
	return s
}

// troubled has what test/cluster cannot bring about at will.
func troubled(t *testing.T) *fakeapi.Server {
	s := installed(t)
	s.Set("secrets/ns/"+adminapi.MetricsSecret, "{data: {token: b3Blbg==}}")
	s.Set("pods/ns/pod0", driverPod, "node", 0, "False")
	s.Set("storageclasses/typo", "{provisioner: local.csi.hawser.io, parameters: {layot: image}}")
	s.Set("pods/ns/operator", operatorPod, "Running", "True")
	// These two have been replaced, or are no longer wanted, and need nobody's attention.
	s.Set("pods/ns/evicted", operatorPod, "Failed", "False")
	s.Set("pods/ns/leaving", operatorPod, "Running", "False")
	s.Set("pods/ns/leaving", "{metadata: {deletionTimestamp: %s}}", old)
	s.Set("nodes/node0", "{spec: {taints: [{key: csi.hawser.io/failover}]}}")
	s.Set("persistentvolumes/pv1", `{status: {phase: Bound},
  spec: {claimRef: {namespace: shop, name: db}, csi: {driver: local.csi.hawser.io, volumeHandle: "v1:disk:a"}}}`)
	s.Set("persistentvolumeclaims/shop/db", "{spec: {volumeName: pv1}}")
	for uid, name := range map[int]string{7: "copy", 8: "new"} {
		s.Set("persistentvolumeclaims/shop/"+name, pendingClaim, uid)
		s.Set("events/shop/"+name, `{type: Warning, involvedObject: {kind: PersistentVolumeClaim, uid: "%d"},
  message: the pool is full}`, uid)
	}
	s.Set("persistentvolumeclaims/shop/held",
		"{metadata: {deletionTimestamp: %s, finalizers: [csi.hawser.io/move]}}", old)
	s.Set("volumesnapshots/shop/nightly",
		"{spec: {source: {persistentVolumeClaimName: db}}, status: {error: {message: no such bucket}}}")
	s.Set("volumesnapshotcontents/damaged", `{spec: {volumeSnapshotRef: {namespace: shop, name: old}},
  metadata: {annotations: {csi.hawser.io/damage: a pack is missing}}, status: {snapshotHandle: "b1:far:x"}}`)
	s.Set("volumesnapshotcontents/mixed", `{spec: {volumeSnapshotRef: {namespace: shop, name: last}},
  metadata: {annotations: {csi.hawser.io/mixed: wal was thawed}}}`)
	s.Set("volumesnapshotcontents/empty", "{}")
	s.Set("volumeattachments/stuck", `{metadata: {deletionTimestamp: %s},
  status: {attached: true, detachError: {message: no gateway}},
  spec: {attacher: csi.hawser.io, nodeName: node0, source: {persistentVolumeName: pv1}}}`, old)
	const attaching = "{metadata: {creationTimestamp: %s}, spec: {attacher: %s}}"
	s.Set("volumeattachments/fresh", attaching, time.Now().UTC().Format(time.RFC3339), "csi.hawser.io")
	s.Set("volumeattachments/foreign", attaching, old, "example.com")
	s.Proxy = http.HandlerFunc(serveMetrics)
	return s
}

func serveMetrics(w http.ResponseWriter, r *http.Request) {
	if !strings.HasSuffix(r.URL.Path, "/operator:2/proxy/metrics") {
		http.Error(w, "no route to host", http.StatusServiceUnavailable)
	} else if r.Header.Get(adminapi.MetricsTokenHeader) == "open" {
		fmt.Fprintln(w, `hawser_backup_overdue_seconds{schedule="nameless"} 1.8e+04`)
		fmt.Fprintln(w, `hawser_backup_overdue_seconds{claim="db",claim_namespace="shop",schedule="daily"} 1.8e+04`)
		fmt.Fprintln(w, `hawser_backup_overdue_seconds{claim="new",claim_namespace="shop",schedule="daily"} 60`)
		fmt.Fprintln(w, `hawser_backup_unchecked{target="near"} 3`)
	}
}

// answering plays controllers whose nodes each have the store disk. change alters what one replica says.
func answering(t testing.TB, change func(driverpod.Server, []adminapi.Class, *adminapi.Status) error) release.Asker {
	return func(_ context.Context, s driverpod.Server, method adminapi.Method, question, answer any) error {
		if !driverpod.Controller.Has(s.Pod) {
			t.Errorf("%s was asked", s)
		}
		if method == adminapi.CheckTargets {
			return nil
		}
		var stores []adminapi.Store
		if s.Driver == wellknown.LocalDriver {
			stores = []adminapi.Store{{Name: "disk", Backend: "local", Asked: true, Room: new(int64(1 << 30))}}
		}
		status := answer.(*adminapi.Status)
		status.Stores, status.Channel = stores, &adminapi.Channel{}
		for i := range nodeCount {
			status.Channel.Nodes = append(status.Channel.Nodes, adminapi.Node{
				Address: fmt.Sprintf("192.0.2.%d:9826", i), Name: fmt.Sprint("node", i),
				Status: &adminapi.Status{Stores: slices.Clone(stores)},
			})
		}
		return change(s, question.([]adminapi.Class), status)
	}
}

func silence(node *adminapi.Node) { node.Problem, node.Status = "i/o timeout", nil }

func troubles(s driverpod.Server, classes []adminapi.Class, status *adminapi.Status) error {
	nodes := status.Channel.Nodes
	silence(&nodes[0])
	if s.Driver == wellknown.NetworkDriver {
		nodes[4].Status.Problems = []adminapi.Problem{{ID: "v1:nas:b", Reason: "StaleHandle", Message: "stale"}}
		if s.Pod.Name == "second" {
			status.Work = []adminapi.Work{{Name: "Backup", Subject: `volume "v1:nas:b"`, Began: time.Now()}}
		}
		return nil
	}
	silence(&nodes[1])
	for _, node := range nodes[2:] {
		node.Status.Classes = map[string]string{classes[0].Name: "unknown key"}
	}
	nodes[3].Status.Stores[0].Room = new(int64(0))
	nodes[2].Status.Problems = []adminapi.Problem{
		{ID: "v1:disk:a", Reason: "MountBroken", Message: "input/output error"},
	}
	status.Work = []adminapi.Work{{Name: "CreateVolume", Subject: `volume "pvc-7"`, Began: time.Now(), Progress: "40%"}}
	nodes[2].Status.Work = status.Work
	return nil
}

// expect checks that each problem is on the screen, and no other.
func expect(t *testing.T, s *fakeapi.Server, ask release.Asker, problems ...string) (Report, string) {
	t.Helper()
	report, err := Gather(t.Context(), s.Client(), ask)
	var screen strings.Builder
	if err := errors.Join(err, report.Print(&screen)); err != nil {
		t.Fatal(err)
	}
	for _, pattern := range problems {
		if !regexp.MustCompile(pattern).MatchString(screen.String()) {
			t.Errorf("nothing is like %q", pattern)
		}
	}
	if len(report.Problems) != len(problems) || t.Failed() {
		t.Fatalf("%d problems:\n%s", len(report.Problems), &screen)
	}
	return report, screen.String()
}

func TestEachTroubleIsNamedByItsClaimOnOneScreen(t *testing.T) {
	problems := []string{
		"pod pod0 on node0: PodNotReady", "port 9826: NodeUnreachable: .* on node1: i/o timeout",
		"node node0: FailedOver", "class typo: ClassInvalid: unknown key", "v1:nas:b on node4: StaleHandle",
		"claim shop/db on node2: MountBroken: input/output error\n  cure: .*dmesg",
		"claim shop/db on node0: DetachStuck: .*no gateway", "claim shop/new: ClaimPending: the pool is full",
		"store disk on node3: StoreFull: .*reserve.*\n  cure: .*lower",
		"a claim, .*hawser-metrics: BackupLate: .*nameless",
		"claim shop/held: Moving", "claim shop/db: BackupLate: .*daily was due 5 hours ago",
		"claim shop/db: SnapshotFailing: nightly: no such bucket", "target near: BackupsUnchecked: 3 backups",
		"backup shop/last: BackupSetMixed: .*wal was thawed\n.*oneInstant",
		"backup shop/old: BackupDamaged: a pack is missing\n.*backup verify b1:far:x",
	}
	report, screen := expect(t, troubled(t), answering(t, troubles), problems...)
	for _, pattern := range []string{
		"CreateVolume +claim shop/copy +node2 .*40%", `Backup +volume "v1:nas:b" +node6`,
		"disk +local +13 more +13.0Gi",
	} {
		if !regexp.MustCompile(pattern).MatchString(screen) {
			t.Errorf("nothing is like %q", pattern)
		}
	}
	if len(report.Work) != 2 || len(report.Stores) != 18 || t.Failed() {
		t.Errorf("%d pieces of work and %d stores:\n%s", len(report.Work), len(report.Stores), screen)
	}
}

func TestOneReplicaThatAnswersIsEnough(t *testing.T) {
	ask := answering(t, func(s driverpod.Server, _ []adminapi.Class, _ *adminapi.Status) error {
		if s.Pod.Name == "first" {
			return errors.New("it hangs")
		}
		return nil
	})
	report, _ := expect(t, installed(t), ask, "pod first on node5: NoAnswer: it hangs")
	if len(report.Stores) != nodeCount {
		t.Errorf("%d stores", len(report.Stores))
	}
}

func TestAControllerThatDoesNotRunIsOneProblem(t *testing.T) {
	s := installed(t)
	s.Set("pods/ns/first", driverPod, "controller", 5, "False")
	s.Set("pods/ns/second", driverPod, "controller", 6, "False")
	expect(t, s, nil, "hawser-controller: ControllerDown: .*its node may be lost")
}

func TestAStoreIsOnNoNodeOnlyIfEveryNodeSaysSo(t *testing.T) {
	for want, silent := range map[string]int{"store disk: StoreOnNoNode": 0, "NodeUnreachable": 1} {
		ask := answering(t, func(s driverpod.Server, _ []adminapi.Class, status *adminapi.Status) error {
			for i, node := range status.Channel.Nodes {
				if s.Driver == wellknown.LocalDriver {
					node.Status.Stores[0] = adminapi.Store{Name: "disk", Excluded: true}
				}
				if i < silent {
					silence(&status.Channel.Nodes[i])
				}
			}
			return nil
		})
		expect(t, installed(t), ask, want)
	}
}
