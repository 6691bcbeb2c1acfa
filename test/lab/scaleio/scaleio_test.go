//go:build lab

// Package scaleio_test has encrypted volumes of the ScaleIO simulator on guests, whose kernel has dm-crypt.
// test/vendors has the plain ones.
package scaleio_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
	"github.com/hawser-csi/hawser/test/sim"
	"github.com/hawser-csi/hawser/test/sim/scaleiosim"
)

func TestMain(m *testing.M) { lab.Main(m) }

var encrypted = conformance.Backend{
	New: func(t *testing.T) harness.Setup { _, setup := start(t); return setup },
	Features: conformance.RawBlock | conformance.OwnFilesystem | conformance.Snapshots | conformance.Growth |
		conformance.GuardsDelete | conformance.OneWriter | conformance.MultiNode | conformance.Groups |
		conformance.NamesOnly,
	OnlyEncrypted: true,
}

func TestConformance(t *testing.T) { conformance.Run(t, encrypted) }

func TestStorm(t *testing.T) {
	array, setup := start(t)
	outage := func(testing.TB) {
		array.SetCondition(sim.Down)
		time.AfterFunc(2*time.Second, func() { array.SetCondition(sim.Up) })
	}
	backend := encrypted
	backend.New = func(*testing.T) harness.Setup { return setup }
	conformance.Storm(t, backend, conformance.Weather{Kills: 4, PowerCuts: true, Outages: []func(testing.TB){outage}})
}

// start runs an array whose files the guests share, and makes two of them its nodes.
func start(t *testing.T) (*scaleiosim.Array, harness.Setup) {
	guests := lab.Nodes(t, 1, 2)
	shared, err := os.MkdirTemp("/lab", "scaleio")
	harness.Must(t, err)
	t.Cleanup(func() { harness.Must(t, os.RemoveAll(shared)) })
	array := scaleiosim.Start(t, scaleiosim.Options{Listen: lab.IP + ":0", Dir: shared})

	secretDir := filepath.Join(shared, "secret")
	harness.Must(t, os.Mkdir(secretDir, 0o700))
	for key, value := range array.Secrets() {
		harness.Must(t, os.WriteFile(filepath.Join(secretDir, key), []byte(value), 0o600))
	}
	setup := harness.Setup{
		Controller: &harness.Host{}, Size: 8 * harness.GiB, Secrets: array.Secrets(),
		Hidden:    []string{scaleiosim.Password, scaleiosim.TokenPrefix},
		Leftovers: func() ([]string, error) { return array.Volumes(), nil },
	}
	for _, guest := range guests {
		guest.AtBoot(t, lab.QuickCryptsetup)
		store := array.AddGuest(guest.Name, guest.Machine)
		store["secretDir"] = secretDir
		config, err := yaml.Marshal(map[string]any{"cluster": "test", "stores": map[string]any{"far": store}})
		harness.Must(t, err)

		node := guest.Host()
		node.Config, setup.Config = string(config), string(config)
		node.PowerOff = func() error { array.Halt(guest.Name); return guest.PowerOff() }
		node.PowerOn = func() error {
			if err := guest.PowerOn(); err != nil {
				return err
			}
			return array.Boot(guest.Name)
		}
		setup.Nodes = append(setup.Nodes, node)
	}
	return array, setup
}
