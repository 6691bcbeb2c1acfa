//go:build long

package vendors

import (
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestLongPortable(t *testing.T) {
	eachRelayed(t, func(t *testing.T, v vendor) { v.portable(t, false) })
}

func TestLongKills(t *testing.T) {
	all := map[string]stages{
		portworx.name: {
			backup:  []string{"/snapshots", "/clone", "/attach", midData, "/detach", "DELETE"},
			restore: []string{"POST /v1/volumes {", "/attach", midData, "/detach", "/clone", "DELETE"},
		},
		// A restore reads nothing where the pool has zero padding.
		scaleIO.name: {
			backup:  []string{`"snapshotName":"ht`, "addMappedSdc", midData, "removeMappedSdc", "removeVolume"},
			restore: []string{"volumeSizeInKb", "addMappedSdc", "removeMappedSdc", "setVolumeName"},
		},
	}
	eachRelayed(t, func(t *testing.T, v vendor) { killAt(t, v, all[v.name]) })
}

func TestLongStorm(t *testing.T) {
	conformance.Storm(t, conformance.Backend{
		Features: portworx.features | conformance.Portable,
		New:      func(t *testing.T) harness.Setup { return portworx.start(t).Setup },
	}, conformance.Weather{Kills: 10, PowerCuts: true})
}
