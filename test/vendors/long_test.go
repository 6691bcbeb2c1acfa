//go:build long

package vendors

import (
	"errors"
	"os/exec"
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/sim/scaleiosim"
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
			restore: []string{"volumeSizeInKb", "addMappedSdc", "removeMappedSdc", `"snapshotName":"hv`, "removeVolume"},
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

func TestLongASecondControllerLeavesARunningCopyAlone(t *testing.T) {
	t.Parallel()
	s := portworx.start(t)
	b := startBacking(t, s)
	claim := harness.Claim{Name: "restored", FromSnapshot: b.backUp(harness.Claim{}, "kept")}
	finish := b.during("/v1/volumes/clone", func() error { return create(t, b.Driver, claim) })
	scratch := s.system.Volumes()

	searches, dir := s.Calls("inspectwithfilters"), t.TempDir()
	rival := exec.Command(harness.Binary(t), "serve", "--mode", "controller", "--config", b.Controller.ConfigFile,
		"--state-dir", dir, "--endpoint", "unix://"+b.Controller.Socket+"2")
	harness.Must(t, rival.Start())
	defer func() { _, _ = rival.Process.Kill(), rival.Wait() }()
	harness.Eventually(t, func() error { // its second search follows the whole of its first
		if s.Calls("inspectwithfilters") < searches+2 {
			return errors.New("the second controller has not searched twice")
		}
		return nil
	})
	want(t, "volumes", s.system.Volumes(), scratch)
	_ = finish()
	b.Volume(t, claim).Mount(t, b.Node).Want(t, "kept")
}

// The source is a small local image, since reading the least of ScaleIO's volumes takes seconds.
func TestLongARestoreErasesAThickVolumesOldData(t *testing.T) {
	t.Parallel()
	s, array := startScaleIO(t, "")
	s.set(t, "storagePool", scaleiosim.UnpaddedPool)
	s.set(t, "allowUnpaddedPool", "true")
	s.addNear(t)
	d := s.run(t, 1)
	source := d.Volume(t, harness.Claim{Block: true, Size: 8 * harness.MiB, Parameters: near}).Mount(t, d.Node)
	const offset = harness.MiB + 5000
	data := harness.Pattern("kept", 9000)
	harness.Must(t, machine.Local.WriteAt(source.Path, offset, data))

	thick := map[string]string{"store": "far", "storageMode": "ThickProvisioned"}
	copied := d.Volume(t, harness.Claim{Block: true, FromVolume: source.Volume.ID, Parameters: thick})
	pod, start := copied.Mount(t, d.Node), make([]byte, 3*harness.MiB)
	copy(start[offset:], data)
	harness.WantData(t, machine.Local, pod.Path, 0, start)
	for _, soiled := range []int64{copied.Capacity / 2, copied.Capacity - 2*harness.MiB} {
		harness.WantData(t, machine.Local, pod.Path, soiled, make([]byte, 2*harness.MiB))
	}
	want(t, "volumes", array.Volumes(), []string{handle(copied)})
}
