package vendors

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sim"
)

// TestLostReplies has every change succeed once without an answer. Calls are repeated only on the codes that a sidecar
// repeats, and the harness finds whatever is left at the end.
func TestLostReplies(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) {
		s := v.start(t)
		d := s.run(t, 2)
		s.LoseReplies(true)
		volume := d.Volume(t, harness.Claim{})
		want(t, "volumes", s.system.Volumes(), []string{handle(volume)})
		first := volume.Mount(t, d.Nodes[0])
		first.Write(t, "kept")
		first.Unmount(t)
		second := volume.Mount(t, d.Nodes[1])
		second.Want(t, "kept")

		if v.features&conformance.Snapshots != 0 {
			harness.Must(t, modify(t, d, volume, v.mutable))
			snapshot, err := volume.Snapshot(t.Context(), "")
			harness.Must(t, err)
			restored := d.Volume(t, harness.Claim{FromSnapshot: snapshot.GetSnapshotId(), Size: 2 * s.Size})
			want(t, "size of the restored volume", restored.Capacity, 2*s.Size)
			want(t, "volumes and snapshots", len(s.system.Volumes()), 3)
			restored.Mount(t, d.Node).Want(t, "kept")
			harness.Must(t, d.DeleteSnapshot(t.Context(), snapshot.GetSnapshotId()))
		}
		second.Unmount(t)
		harness.Must(t, volume.Delete(t.Context()))
		for _, call := range v.changes {
			if s.Lost(call) == 0 {
				t.Errorf("no reply to %q was lost", call)
			}
		}
	})
}

// The other controller has answered OK, so this one must not take the refusal of its own step for a reason to clean up.
func TestAChangeThatAnotherControllerMadeFirstIsKept(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) {
		s := v.start(t)
		d := s.run(t, 1)
		for _, change := range v.changes {
			s.Overtake(change)
			pod := d.Volume(t, harness.Claim{}).Mount(t, d.Node)
			pod.Write(t, change)
			if v.features&conformance.Snapshots != 0 {
				clone := d.Volume(t, harness.Claim{FromVolume: pod.Volume.ID, Size: 2 * s.Size})
				clonePod := clone.Mount(t, d.Node)
				clonePod.Want(t, change)
				clonePod.Unmount(t)
				harness.Must(t, clone.Delete(t.Context()))
			}
			pod.Unmount(t)
			harness.Must(t, pod.Volume.Delete(t.Context()))
		}
	})
}

func TestAnEmptyReplyIsNoProofThatAVolumeIsGone(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) {
		s := v.start(t)
		volume := s.run(t, 1).Volume(t, harness.Claim{})
		defer s.AnswerWith("")
		for _, body := range []string{"null", "{}", `""`, " "} {
			s.AnswerWith(body)
			harness.WantCode(t, volume.Delete(harness.Once(t.Context())), codes.Unavailable)
		}
	})
}

// A node that is reinstalled keeps its name and gets another identity, or none, and Kubernetes detaches it under its
// new id.
func TestNodeWithANewIdentityIsDetached(t *testing.T) {
	for _, v := range []vendor{scaleIO, flocker} {
		t.Run(v.name, func(t *testing.T) {
			t.Parallel()
			d := v.start(t).run(t, 2)
			volume, reinstalled := d.Volume(t, harness.Claim{}), d.Nodes[1]
			harness.Must(t, volume.Attach(t.Context(), reinstalled))
			d.Controller.Restart(t)
			reinstalled.NodeID = "v1:" + reinstalled.Name
			harness.Must(t, volume.Detach(t.Context(), reinstalled))
			volume.Mount(t, d.Nodes[0]).Unmount(t)
			if notes, err := filepath.Glob(d.Controller.StateDir + "/holders/*"); len(notes) > 0 || err != nil {
				t.Errorf("%q are left, error %v", notes, err)
			}
		})
	}
}

func TestLateDevice(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) {
		s := v.start(t)
		d := s.run(t, 2)
		volume := d.Volume(t, harness.Claim{Block: v.features&conformance.RawBlock != 0})
		first := volume.Mount(t, d.Nodes[0])
		first.Write(t, "kept")
		first.Unmount(t)

		s.DelayDevices(500 * time.Millisecond)
		harness.Must(t, volume.Attach(harness.Once(t.Context()), d.Nodes[1]))
		harness.Must(t, volume.Stage(harness.Once(t.Context()), d.Nodes[1]))
		volume.Publish(t, d.Nodes[1], harness.Pod{}).Want(t, "kept")
		s.DelayDevices(0)
	})
}

func TestExistingVolume(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) {
		s := v.start(t)
		id := s.system.Seed("k8svol-0123456789a", s.Size, map[string]string{"old": "from before"})
		d := s.run(t, 1)
		handles := []string{"k8svol-0123456789a", id}
		if v.name == scaleIO.name {
			handles = handles[:1]
		}
		for _, handle := range handles {
			target := d.Static("v1:far:"+handle, nil, harness.Claim{}).Mount(t, d.Node)
			harness.WantData(t, d.Node.Machine, filepath.Join(target.Path, "old"), 0, []byte("from before"))
			target.Unmount(t)
		}
		listed, err := d.Controller.ListVolumes(t.Context(), &csi.ListVolumesRequest{})
		harness.Must(t, err)
		want(t, "volumes that the cluster made", len(listed.GetEntries()), 0)

		for _, handle := range []string{
			"k8svol", "../k8svol-0123456789a", "k8svol-0123456789a?x", "k8svol-0123456789a#x", "%6b8svol-0123456789a",
			"a b", "..",
		} {
			harness.Must(t, d.Static("v1:far:"+handle, nil, harness.Claim{}).Delete(t.Context()))
		}
		want(t, "volumes", s.system.Volumes(), handles[:1])
		harness.Must(t, d.Static("v1:far:"+handles[0], nil, harness.Claim{}).Delete(t.Context()))
	})
}

// TestServerIsVerified also shows that a delete which cannot reach the store is not an OK.
func TestServerIsVerified(t *testing.T) {
	eachVendor(t, func(t *testing.T, v vendor) {
		s := v.start(t)
		d := s.run(t, 1)
		volume := d.Volume(t, harness.Claim{})
		s.writeSecrets(t, map[string]string{"ca.crt": sim.NewAuthority(t).PEM})
		harness.WantCode(t, volume.Delete(t.Context()), codes.FailedPrecondition, "far", "ca.crt", "insecureSkipVerify")

		s.reconfigure(t, d, "insecureSkipVerify", "true")
		harness.Must(t, volume.Delete(t.Context()))
	})
}

// TestOneStoreFails runs one server with all three stores and a local one, and takes each away in turn.
func TestOneStoreFails(t *testing.T) {
	t.Parallel()
	sites := map[string]*site{}
	stores := map[string]map[string]string{"disk": {"backend": "local", "path": filepath.Join(harness.Dir(t), "disk")}}
	for _, v := range vendors {
		sites["my-"+v.name] = v.start(t)
		stores["my-"+v.name] = sites["my-"+v.name].keys[0]
	}
	d := harness.Start(t, harness.Setup{Config: config(t, stores), Leftovers: func() (left []string, _ error) {
		for _, s := range sites {
			left = append(left, s.system.Volumes()...)
		}
		return left, nil
	}})
	claim := func(store string) harness.Claim {
		return harness.Claim{Parameters: map[string]string{"store": store}}
	}

	for failing, s := range sites {
		staged := d.Volume(t, claim(failing)).Mount(t, d.Node)
		s.SetCondition(sim.Down)
		d.Node.Restart(t)
		harness.WantCode(t, create(t, d, claim(failing)), codes.Unavailable, failing)
		harness.WantCode(t, d.Static("v1:"+failing+":absent", nil, harness.Claim{}).Delete(harness.Once(t.Context())),
			codes.Unavailable, failing)
		staged.Write(t, "the data path needs no API")
		wantUnreachable(t, d, failing)

		s.SetCondition(sim.Stalled)
		stalled := make(chan error, 1)
		go func() {
			_, err := d.Controller.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{
				VolumeId: "v1:" + failing + ":absent",
			})
			stalled <- err
		}()
		for store := range stores {
			if store != failing {
				target := d.Volume(t, claim(store)).Mount(t, d.Node)
				target.Write(t, "unaffected")
				target.Unmount(t)
			}
		}
		want(t, "calls on the stalled store that have ended", len(stalled), 0)
		s.SetCondition(sim.Up)
		<-stalled
		staged.Unmount(t)
	}
	wantUnreachable(t, d, "")
}

// wantUnreachable waits until the node's health report names this store, or none if the name is empty.
func wantUnreachable(t *testing.T, d *harness.Driver, store string) {
	t.Helper()
	harness.Eventually(t, func() error {
		reply, err := d.Node.NodeGetStorageHealth(t.Context(), &csi.NodeGetStorageHealthRequest{})
		if report := reply.String(); err == nil &&
			(strings.Contains(report, "UNREACHABLE") != (store != "") || !strings.Contains(report, store)) {
			return fmt.Errorf("the health report is %q", report)
		}
		return err
	})
}
