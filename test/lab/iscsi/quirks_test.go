//go:build lab

package iscsi_test

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sim/targetdsim"
)

func nameInPool(v *harness.Volume) string { return strings.TrimPrefix(v.ID, "v1:san:") }

func TestTargetdQuirksDoNotStopAFence(t *testing.T) {
	for name, set := range map[string]func(san, *harness.Volume, bool){
		"classic snapshot": func(s san, v *harness.Volume, on bool) { s.SetClassicSnapshot(nameInPool(v), on) },
		"foreign LUN":      func(s san, _ *harness.Volume, on bool) { s.SetQuirks(targetdsim.Quirks{ForeignLUN: on}) },
	} {
		t.Run(name, func(t *testing.T) {
			san := newSAN(t)
			d := harness.Start(t, san.setup(san.onePortal(), plainNode(t)))
			d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node).Write(t, "keeps the session")
			pod := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
			set(san, pod.Volume, true)
			defer set(san, pod.Volume, false)
			harness.Must(t, pod.Volume.Detach(once(t), d.Node))
			if pod.TryWrite("too late") == nil {
				t.Error("the node still writes after its detach")
			}
		})
	}
}

func TestTargetdQuirksAreNamed(t *testing.T) {
	san := newSAN(t)
	d := harness.Start(t, san.setup(san.onePortal(), plainNode(t)))
	with := func(t *testing.T, quirks targetdsim.Quirks) {
		san.SetQuirks(quirks)
		t.Cleanup(func() { san.SetQuirks(targetdsim.Quirks{}) })
	}
	v := d.Volume(t, harness.Claim{})

	t.Run("classic snapshot", func(t *testing.T) {
		harness.Must(t, v.Attach(once(t), d.Node))
		san.SetClassicSnapshot(nameInPool(v), true)
		defer san.SetClassicSnapshot(nameInPool(v), false)
		harness.WantCode(t, v.Delete(once(t)), codes.FailedPrecondition, "classic")
		harness.Must(t, v.Attach(once(t), d.Node))
		harness.Must(t, v.Detach(once(t), d.Node))
		harness.WantCode(t, v.Delete(once(t)), codes.FailedPrecondition, "classic")
	})
	t.Run("foreign LUN", func(t *testing.T) {
		with(t, targetdsim.Quirks{ForeignLUN: true})
		harness.WantCode(t, v.Attach(once(t), d.Node), codes.FailedPrecondition, "/dev/sdb", "another target")
	})
	t.Run("export cut short", func(t *testing.T) {
		v := d.Volume(t, harness.Claim{})
		with(t, targetdsim.Quirks{ExportsCutShort: true})
		harness.WantCode(t, v.Attach(once(t), d.Node), codes.Unavailable)
		san.SetQuirks(targetdsim.Quirks{})
		harness.Must(t, v.Detach(once(t), d.Node))
		harness.Must(t, v.Delete(once(t)))
	})
	t.Run("thick fallback", func(t *testing.T) {
		with(t, targetdsim.Quirks{ThickFallback: true})
		before, _ := san.Leftovers()
		for range 2 {
			_, err := d.Create(once(t), harness.Claim{Name: "thick"})
			harness.WantCode(t, err, codes.FailedPrecondition, "lvremove")
		}
		after, _ := san.Leftovers()
		for _, name := range slices.DeleteFunc(after, func(name string) bool { return slices.Contains(before, name) }) {
			san.SetClassicSnapshot(name, false)
			harness.Must(t, d.Static("v1:san:"+name, nil, harness.Claim{}).Delete(t.Context()))
		}
	})
	t.Run("bad initiator name", func(t *testing.T) {
		for _, name := range []string{"iqn.2000-01.lab:node", "iqn.2000-01.test.lab:node_1"} {
			_, err := d.Controller.ControllerPublishVolume(t.Context(), &csi.ControllerPublishVolumeRequest{
				VolumeId: v.ID, NodeId: "v1:odd,iqn=" + name, VolumeCapability: v.Capability(), Secrets: v.Secrets,
			})
			harness.WantCode(t, err, codes.FailedPrecondition, name, "initiatorname.iscsi")
		}
	})
	t.Run("another client's wrong password", func(t *testing.T) {
		refusals := make(chan error, 2)
		for range cap(refusals) {
			go func() {
				_, err := d.Create(once(t), harness.Claim{Secrets: map[string]string{"password": "canary-wrong"}})
				refusals <- err
			}()
		}
		first, second := <-refusals, <-refusals
		harness.WantCode(t, first, codes.Unavailable, "wrong password")
		harness.WantCode(t, second, codes.Unauthenticated)
	})
}

func TestTargetdThinPoolsCapacity(t *testing.T) {
	san, secretDir := newSAN(t), t.TempDir()
	harness.Must(t, os.WriteFile(secretDir+"/password", []byte(targetdsim.Password), 0o600))
	d := harness.Start(t, san.setup(san.onePortal()+", secretDir: "+secretDir))
	for used, free := range map[int]int64{0: 100, 1: 99, 90: 10, 130: 0} {
		san.SetQuirks(targetdsim.Quirks{PercentUsed: used})
		reply, err := d.Controller.GetCapacity(t.Context(), &csi.GetCapacityRequest{})
		if want := targetdsim.PoolSize * free / 100; reply.GetAvailableCapacity() != want || err != nil {
			t.Errorf("at %d%%: got %v, error %v; want %d", used, reply, err, want)
		}
	}
}
