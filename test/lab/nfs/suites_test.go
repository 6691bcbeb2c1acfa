//go:build lab

package nfs_test

import (
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
	"github.com/hawser-csi/hawser/test/sanity"
)

func backend(version string) conformance.Backend {
	return conformance.Backend{
		New:      func(t *testing.T) harness.Setup { return newExport(t).setup(t, version) },
		Features: conformance.Snapshots | conformance.Growth | conformance.MultiNode | conformance.Portable,
	}
}

func TestConformance(t *testing.T) {
	onEachVersion(t, func(t *testing.T, version string) { conformance.Run(t, backend(version)) })
}

func TestTwoControllers(t *testing.T) {
	onEachVersion(t, func(t *testing.T, version string) { conformance.TwoControllers(t, backend(version)) })
}

func TestSanity(t *testing.T) {
	onEachVersion(t, func(t *testing.T, version string) {
		sanity.Run(t, start(t, newExport(t).setup(t, version)), sanity.Options{MinPassed: 77})
	})
}

func storm(t *testing.T, twoControllers bool) {
	conformance.Storm(t, backend("4.1"), conformance.Weather{
		Kills: 5, Users: 3, PowerCuts: true, Outages: []func(testing.TB){lab.NFS.Restart},
		TwoControllers: twoControllers,
	})
}

func TestStorm(t *testing.T)       { storm(t, false) }
func TestRivalsStorm(t *testing.T) { storm(t, true) }
