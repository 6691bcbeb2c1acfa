// Package vendors tests the built driver against the simulators of ScaleIO, Portworx and Flocker.
package vendors

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sanity"
	"github.com/hawser-csi/hawser/test/sim"
)

func TestMain(m *testing.M) { harness.Main(m) }

// A vendor is one backend, with what the shared tests need to know of it.
type vendor struct {
	name     string
	start    func(*testing.T) *site
	features conformance.Features
	// passes is how many csi-sanity specs apply.
	passes  int
	mutable map[string]string
	// changes are the calls in a volume's life that alter the system.
	changes []string
}

var vendors = []vendor{scaleIO, portworx, flocker}

func eachVendor(t *testing.T, test func(*testing.T, vendor)) {
	t.Parallel()
	for _, v := range vendors {
		t.Run(v.name, func(t *testing.T) {
			t.Parallel()
			test(t, v)
		})
	}
}

// simulator is what the three have in common.
type simulator interface {
	AddNode(name string) map[string]string
	Secrets() map[string]string
	Seed(name string, size int64, files map[string]string) string
	Volumes() []string
}

// A site is a simulated system with two nodes, and a deployment whose store "far" uses it.
type site struct {
	harness.Setup
	*sim.Server
	system    simulator
	secretDir string
	// keys are the store's on each node.
	keys []map[string]string
}

func newSite(t *testing.T, system simulator, server *sim.Server, setup harness.Setup) *site {
	t.Helper()
	s := &site{Setup: setup, Server: server, system: system}
	var err error
	s.secretDir, err = os.MkdirTemp(harness.Dir(t), "secret")
	harness.Must(t, err)
	s.writeSecrets(t, system.Secrets())
	s.Leftovers = func() ([]string, error) { return system.Volumes(), nil }
	for _, name := range []string{"node1", "node2"} {
		s.keys = append(s.keys, system.AddNode(name))
		s.Nodes = append(s.Nodes, harness.Host{Name: name, PowerOn: func() error { return nil }})
	}
	if len(system.Secrets()) == 0 {
		s.secretDir = ""
	}
	s.set(t, "secretDir", s.secretDir)
	return s
}

func (s *site) writeSecrets(t *testing.T, secrets map[string]string) {
	t.Helper()
	for key, value := range secrets {
		harness.Must(t, os.WriteFile(filepath.Join(s.secretDir, key), []byte(value+"\n"), 0o600))
	}
}

// set gives the store a key on every node.
func (s *site) set(t *testing.T, key, value string) {
	t.Helper()
	for i, keys := range s.keys {
		keys[key] = value
		s.Nodes[i].Config = config(t, map[string]map[string]string{"far": keys})
	}
}

func config(t *testing.T, stores map[string]map[string]string) string {
	t.Helper()
	text, err := yaml.Marshal(map[string]any{"cluster": "test", "stores": stores})
	harness.Must(t, err)
	return string(text)
}

// run starts the driver on the first few nodes.
func (s *site) run(t *testing.T, nodes int) *harness.Driver {
	t.Helper()
	setup := s.Setup
	setup.Nodes = s.Nodes[:nodes]
	return harness.Start(t, setup)
}

// reconfigure restarts the first node with another value for a store key.
func (s *site) reconfigure(t *testing.T, d *harness.Driver, key, value string) {
	t.Helper()
	s.set(t, key, value)
	d.Node.Config = s.Nodes[0].Config
	d.Node.Restart(t)
}

// handle returns a volume's name on the backend.
func handle(v *harness.Volume) string { return strings.TrimPrefix(v.ID, "v1:far:") }

func want[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

func create(t *testing.T, d *harness.Driver, claim harness.Claim) error {
	_, err := d.Create(harness.Once(t.Context()), claim)
	return err
}

func modify(t *testing.T, d *harness.Driver, v *harness.Volume, parameters map[string]string) error {
	_, err := harness.Retry(t.Context(), d.Controller.ControllerModifyVolume, &csi.ControllerModifyVolumeRequest{
		VolumeId: v.ID, MutableParameters: parameters,
	})
	return err
}

func capacity(t *testing.T, d *harness.Driver, parameters map[string]string) int64 {
	t.Helper()
	reply, err := d.Controller.GetCapacity(t.Context(), &csi.GetCapacityRequest{Parameters: parameters})
	harness.Must(t, err)
	return reply.GetAvailableCapacity()
}

func reasons(problems []*csi.VolumeHealth_VolumeHealthEntry) string {
	var found []string
	for _, problem := range problems {
		found = append(found, problem.GetReason())
	}
	return strings.Join(found, " ")
}

func controllerHealth(t *testing.T, d *harness.Driver, v *harness.Volume) string {
	t.Helper()
	reply, err := d.Controller.ControllerGetVolumeHealth(t.Context(),
		&csi.ControllerGetVolumeHealthRequest{VolumeId: v.ID})
	harness.Must(t, err)
	return reasons(reply.GetVolumeHealth().GetHealthStatuses())
}

func nodeHealth(t *testing.T, target *harness.Target) string {
	t.Helper()
	problems, err := target.Health(t.Context())
	harness.Must(t, err)
	return reasons(problems)
}

// backend sends the credentials in requests as well, which the suites spoil to see that they do not leak.
func (v vendor) backend() conformance.Backend {
	return conformance.Backend{Features: v.features, New: func(t *testing.T) harness.Setup {
		s := v.start(t)
		s.Secrets = s.system.Secrets()
		return s.Setup
	}}
}

func TestConformance(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) { conformance.Run(t, v.backend()) })
}

func TestStorm(t *testing.T)       { storm(t, false) }
func TestRivalsStorm(t *testing.T) { storm(t, true) }

func storm(t *testing.T, twoControllers bool) {
	eachVendor(t, func(t *testing.T, v vendor) {
		s := v.start(t)
		outage := func(testing.TB) {
			s.SetCondition(sim.Down)
			time.AfterFunc(200*time.Millisecond, func() { s.SetCondition(sim.Up) })
		}
		backend := conformance.Backend{Features: v.features, New: func(*testing.T) harness.Setup { return s.Setup }}
		conformance.Storm(t, backend, conformance.Weather{
			Kills: 5, PowerCuts: true, Outages: []func(testing.TB){outage}, TwoControllers: twoControllers,
		})
	})
}

func TestTwoControllers(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) { conformance.TwoControllers(t, v.backend()) })
}

func TestSanity(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) {
		d := v.start(t).run(t, 1)
		sanity.Run(t, d, sanity.Options{MinPassed: v.passes, MutableParameters: v.mutable})
		if v.features&conformance.RawBlock != 0 {
			sanity.Run(t, d, sanity.Options{Block: true, MinPassed: v.passes, MutableParameters: v.mutable})
		}
	})
}
