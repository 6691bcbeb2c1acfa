package backups

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// withTarget returns a release whose one node has the target offsite.
func withTarget(t *testing.T) release.Release {
	installed := release.Release{Drivers: []string{wellknown.LocalDriver}, Pods: make([]corev1.Pod, 1)}
	if err := yaml.Unmarshal([]byte(`{metadata: {labels: {app.kubernetes.io/component: node}},
  spec: {containers: [{name: local, volumeMounts: [{mountPath: `+secretsDir+`offsite}]}]},
  status: {containerStatuses: [{name: local, state: {running: {}}}]}}`), &installed.Pods[0]); err != nil {
		t.Fatal(err)
	}
	return installed
}

// listAfterMoves lists backups, each given as its recorded claim and its snapshot's name, the oldest first.
// The cluster has one claim.
func listAfterMoves(t *testing.T, liveClaim string, filter Filter, made ...[2]string) (shown string) {
	server := fakeapi.New(t)
	if liveClaim != "" {
		server.Set("persistentvolumeclaims/shop/"+liveClaim, "{}")
	}
	all := make(List, len(made))
	for i, names := range made {
		all[i].ID, all[i].Created = fmt.Sprint(i), time.Unix(int64(i), 0)
		all[i].Namespace, all[i].Claim, all[i].SnapshotName = "shop", names[0], names[1]
	}
	exec := func(_ context.Context, _ driverpod.Server, _ io.Reader, out io.Writer, _ ...string) error {
		return json.NewEncoder(out).Encode(all)
	}
	chosen, err := Client{API: server.Client(), Exec: exec, Installed: withTarget(t)}.List(t.Context(), "", filter)
	if err != nil {
		t.Fatal(err)
	}
	for _, b := range chosen {
		shown += b.ID + " " + b.Claim + ";"
	}
	return shown
}

func TestABackupOfAMovedClaimHasThatClaimsName(t *testing.T) {
	const long = "prometheus-k8s-db-prometheus-k8s-0"
	const draft, lookalike = "data-move-k3xq7a", "data-move-target"
	longDraft := mover.ShortName(long) + "-move-k3xq7a" // as release 0.2.0 named it
	latest := Filter{Claim: "data", Latest: true}
	for name, c := range map[string]struct {
		live   string
		filter Filter
		made   [][2]string
		want   string
	}{
		"scheduled": {"", latest, [][2]string{{"data", "data-nightly-1"}, {draft, "data-nightly-2"}}, "1 data;"},
		"by hand":   {"", latest, [][2]string{{"data", "one"}, {draft, "two"}}, "1 data;"},
		"a half-filled draft": {
			"", latest, [][2]string{{"data", "one"}, {draft, draft + "-nightly-1"}}, "0 data;",
		},
		"after a half-filled draft": {
			"", Filter{Claim: "data"},
			[][2]string{{draft, draft + "-nightly-1"}, {draft, "data-nightly-2"}, {draft, "three"}}, "1 data;2 data;",
		},
		"long, scheduled":  {"", Filter{}, [][2]string{{longDraft, long + "-nightly-1"}}, "0 " + long + ";"},
		"long, asked for":  {"", Filter{Claim: long}, [][2]string{{longDraft, "one"}}, "0 " + long + ";"},
		"long, still here": {long, Filter{}, [][2]string{{longDraft, "one"}}, "0 " + long + ";"},
		"long, backed up before": {
			"", Filter{Latest: true}, [][2]string{{long, "one"}, {longDraft, "two"}}, "1 " + long + ";",
		},
		"a lookalike, still here": {lookalike, latest, [][2]string{{"data", "one"}, {lookalike, "data-2"}}, "0 data;"},
		"a lookalike, scheduled": {
			"", latest, [][2]string{{"data", "one"}, {lookalike, lookalike + "-nightly-1"}, {lookalike, "x"}},
			"0 data;",
		},
	} {
		if got := listAfterMoves(t, c.live, c.filter, c.made...); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
