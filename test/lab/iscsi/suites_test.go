//go:build lab

package iscsi_test

import (
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sanity"
)

const features = conformance.RawBlock | conformance.OwnFilesystem | conformance.Snapshots | conformance.Growth |
	conformance.GuardsDelete | conformance.OneWriter | conformance.MultiNode | conformance.Encryption |
	conformance.NamesOnly

func TestConformance(t *testing.T) {
	conformance.Run(t, conformance.Backend{Features: features, New: func(t *testing.T) harness.Setup {
		san := newSAN(t)
		return san.setup(san.onePortal(), plainNode(t), multipathNode(t))
	}})
}

// Backups go from a node to the controller. Only a server in mode all has a local store beside targetd's.
func TestPortable(t *testing.T) {
	for check, channel := range map[string]harness.Channel{"Backups": harness.Direct, "RestoreFrom": harness.Direct, "OtherStore": 0} {
		conformance.Run(t, conformance.Backend{
			Features: features | conformance.Portable, Only: []string{check},
			New: func(t *testing.T) harness.Setup {
				san := newSAN(t)
				setup := san.setup(san.onePortal(), plainNode(t))
				setup.Controller, setup.Channel = nil, channel
				return setup
			},
		})
	}
}

func TestTwoControllers(t *testing.T) {
	conformance.TwoControllers(t, conformance.Backend{Features: features, New: func(t *testing.T) harness.Setup {
		san := newSAN(t)
		return san.setup(san.onePortal())
	}})
}

func TestSanity(t *testing.T) {
	for name, block := range map[string]bool{"mount": false, "block": true} {
		t.Run(name, func(t *testing.T) {
			san, guest := newSAN(t), plainNode(t)
			setup, controller := san.setup(san.onePortal(), guest), guest.Host()
			setup.Controller = &controller
			sanity.Run(t, harness.Start(t, setup), sanity.Options{Block: block, MinPassed: 71})
		})
	}
}

// storm runs over multipath, so that a writer outlasts the target's restart.
func storm(t *testing.T, twoControllers bool) {
	san := newSAN(t)
	conformance.Storm(t, conformance.Backend{Features: features, New: func(t *testing.T) harness.Setup {
		return san.setup(san.twoPortals(), multipathNode(t))
	}}, conformance.Weather{
		Kills: 3, Users: 2, PowerCuts: true, Outages: []func(testing.TB){san.restart}, TwoControllers: twoControllers,
	})
}

func TestStorm(t *testing.T)       { storm(t, false) }
func TestRivalsStorm(t *testing.T) { storm(t, true) }
