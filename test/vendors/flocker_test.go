package vendors

import (
	"fmt"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sim/flockersim"
)

var flocker = vendor{
	name:     "flocker",
	start:    func(t *testing.T) *site { s, _ := startFlocker(t); return s },
	features: conformance.GuardsDelete | conformance.OneWriter,
	passes:   59,
	changes: []string{
		"POST /v1/configuration/datasets {", "POST /v1/configuration/datasets/", "POST /v1/configuration/leases",
		"DELETE /v1/configuration/leases", "DELETE /v1/configuration/datasets",
	},
}

func startFlocker(t *testing.T) (*site, *flockersim.Cluster) {
	cluster := flockersim.Start(t, flockersim.Options{Dir: harness.Dir(t)})
	keyLine := strings.Split(cluster.Secrets()["tls.key"], "\n")[1]
	return newSite(t, cluster, cluster.Server, harness.Setup{Size: 64 * harness.MiB, Hidden: []string{keyLine}}),
		cluster
}

func TestFlockerCreate(t *testing.T) {
	t.Parallel()
	s, cluster := startFlocker(t)
	d := s.run(t, 1)
	v := d.Volume(t, harness.Claim{
		Size: 1, Parameters: map[string]string{"profile": "Gold", "csi.storage.k8s.io/pvc/name": "data-db-0"},
	})
	got := cluster.Dataset(handle(v))
	want(t, "size", got.Size, 64*harness.MiB)
	want(t, "metadata", []string{got.Metadata["clusterhq:flocker:profile"], got.Metadata["pvc"]},
		[]string{"gold", "data-db-0"})

	harness.Must(t, v.Delete(t.Context()))
	again := d.Volume(t, harness.Claim{Name: v.Name, Size: 100_000_001})
	want(t, "the id of a name that is used again", again.ID, v.ID)
	want(t, "size", again.Capacity, 100_000_768)
}

func TestFlockerRefusals(t *testing.T) {
	t.Parallel()
	s, _ := startFlocker(t)
	d := s.run(t, 1)
	v := d.Volume(t, harness.Claim{})
	_, snapshotErr := v.Snapshot(t.Context(), "")
	_, expandErr := v.Expand(t.Context(), harness.GiB)
	for word, err := range map[string]error{
		"snapshot": snapshotErr,
		"grow":     expandErr,
		"clone":    create(t, d, harness.Claim{FromVolume: v.ID}),
		"block":    create(t, d, harness.Claim{Block: true}),
		"node":     create(t, d, harness.Claim{Mode: harness.ReadWriteMany}),
		"ext4":     create(t, d, harness.Claim{FsType: "xfs"}),
	} {
		harness.WantCode(t, err, codes.InvalidArgument, word)
	}
}

func TestFlockerAmbiguousName(t *testing.T) {
	t.Parallel()
	s, cluster := startFlocker(t)
	first, second := cluster.Seed("db", 64*harness.MiB, nil), cluster.Seed("db", 64*harness.MiB, nil)
	d := s.run(t, 1)
	named := d.Static("v1:far:db", nil, harness.Claim{})
	harness.WantCode(t, named.Attach(t.Context(), d.Node), codes.FailedPrecondition, first, second)
	harness.WantCode(t, named.Delete(t.Context()), codes.FailedPrecondition, first, second)

	harness.Must(t, d.Static("v1:far:"+strings.ToUpper(first), nil, harness.Claim{}).Delete(t.Context()))
	named.Mount(t, d.Node).Unmount(t)
	harness.Must(t, named.Delete(t.Context()))
}

func TestFlockerBareDirectory(t *testing.T) {
	t.Parallel()
	s, cluster := startFlocker(t)
	d := s.run(t, 1)
	v := d.Volume(t, harness.Claim{})
	harness.Must(t, v.Attach(t.Context(), d.Node))
	got := cluster.Dataset(handle(v))
	want(t, "where the dataset is mounted and leased", []string{got.Node, got.Holder}, []string{"node1", "node1"})
	harness.Must(t, d.Node.Machine.Unmount(got.Path))
	harness.WantCode(t, v.Stage(t.Context(), d.Node), codes.FailedPrecondition, got.Path, "not a mount")
}

func TestFlockerCertificates(t *testing.T) {
	t.Parallel()
	s, cluster := startFlocker(t)
	d := s.run(t, 1)
	use := func(commonName string) {
		pair := cluster.Authority.Issue(commonName)
		s.writeSecrets(t, map[string]string{"tls.crt": pair.Cert, "tls.key": pair.Key})
	}
	use("node-1234")
	harness.WantCode(t, create(t, d, harness.Claim{}), codes.Unauthenticated, "tls.crt")
	use("user-rotated")
	harness.Must(t, create(t, d, harness.Claim{}))
}

func TestFlockerDatasetOfANodeThatHasGone(t *testing.T) {
	t.Parallel()
	s, cluster := startFlocker(t)
	d := s.run(t, 2)
	deleted, repeated := d.Volume(t, harness.Claim{}), d.Volume(t, harness.Claim{})
	for _, v := range []*harness.Volume{deleted, repeated} {
		v.Mount(t, d.Nodes[1]).Unmount(t)
	}
	cluster.RemoveNode("node2")
	want(t, "health", controllerHealth(t, d, deleted), "DatasetNotMounted")

	harness.Must(t, deleted.Delete(t.Context()))
	d.Volume(t, harness.Claim{Name: repeated.Name})
	harness.Eventually(t, func() error {
		if left, node := cluster.Volumes(), cluster.Dataset(handle(repeated)).Node; len(left) != 1 || node != "node1" {
			return fmt.Errorf("%q are left, and the one that was asked for again is on %q", left, node)
		}
		return nil
	})
}

// An agent loses sight of its own mount of a dataset as soon as that is bound elsewhere.
func TestFlockerDatasetInUse(t *testing.T) {
	t.Parallel()
	s, cluster := startFlocker(t)
	d := s.run(t, 2)
	v := d.Volume(t, harness.Claim{})
	pod := v.Mount(t, d.Node)
	want(t, "health", controllerHealth(t, d, v), "")
	listed, err := d.Controller.ControllerListVolumeHealth(t.Context(), &csi.ControllerListVolumeHealthRequest{})
	if strings.Contains(listed.String(), "DatasetNotMounted") || err != nil {
		t.Errorf("listed %v, error %v", listed, err)
	}
	harness.Must(t, v.Attach(harness.Once(t.Context()), d.Node))
	harness.Must(t, v.Stage(harness.Once(t.Context()), d.Node))
	pod.Write(t, "still attached")

	cluster.Move(handle(v), "node2")
	if pod.TryWrite("after the move") == nil {
		t.Error("the lease stopped another tool's move, which the docs say that it does not")
	}
	want(t, "health after another tool's move", controllerHealth(t, d, v), "DatasetMoved")
}
