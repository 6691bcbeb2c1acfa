package vendors

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sim/scaleiosim"
)

var scaleIO = vendor{
	name:  "scaleio",
	start: func(t *testing.T) *site { s, _ := startScaleIO(t, ""); return s },
	features: conformance.RawBlock | conformance.OwnFilesystem | conformance.Snapshots | conformance.Growth |
		conformance.GuardsDelete | conformance.OneWriter | conformance.MultiNode | conformance.Groups |
		conformance.NamesOnly,
	passes:  99,
	mutable: map[string]string{"iopsLimit": "500"},
	changes: []string{
		"volumeSizeInKb", "addMappedSdc", "removeMappedSdc", "setMappedSdcLimits", "snapshotVolumes", "setVolumeSize",
		"removeVolume",
	},
}

func startScaleIO(t *testing.T, version string) (*site, *scaleiosim.Array) {
	array := scaleiosim.Start(t, scaleiosim.Options{Dir: harness.Dir(t), Version: version})
	return newSite(t, array, array.Server,
		harness.Setup{Size: 8 * harness.GiB, Hidden: []string{scaleiosim.Password, scaleiosim.TokenPrefix}}), array
}

func TestScaleIOVersionsAndLogins(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"2.0", "3.0", "3.6.700.103", "4.5"} {
		t.Run(version, func(t *testing.T) {
			s, array := startScaleIO(t, version)
			s.set(t, "gateway", array.URL+"/api/")
			d := s.run(t, 1)
			source := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
			source.Write(t, "kept")
			snapshot, err := source.Volume.Snapshot(t.Context(), "")
			harness.Must(t, err)
			restored := d.Volume(t, harness.Claim{Block: true, FromSnapshot: snapshot.GetSnapshotId()}).Mount(t, d.Node)
			restored.Want(t, "kept")
			restored.Write(t, "a restored volume is writable")
			want(t, "logins", array.Calls("/api/login"), 1)

			array.ExpireTokens()
			var calls errgroup.Group
			for range 8 {
				calls.Go(func() error { return create(t, d, harness.Claim{}) })
			}
			harness.Must(t, calls.Wait())
			want(t, "logins after an expiry", array.Calls("/api/login"), 2)
			want(t, "volumes and snapshots", len(array.Volumes()), 11)
			harness.WantCode(t, create(t, d, harness.Claim{Size: 80 * scaleiosim.Capacity}), codes.ResourceExhausted,
				"allocation limit")
		})
	}
}

// Each generation of the array has its own codes for a mapping that exists already, or no longer.
func TestScaleIOMappingThatAnotherControllerChangedFirst(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"3.6", "4.5"} {
		t.Run(version, func(t *testing.T) {
			s, array := startScaleIO(t, version)
			d := s.run(t, 1)
			v := d.Volume(t, harness.Claim{})
			s.Overtake("MappedSdc ")
			harness.Must(t, v.Attach(harness.Once(t.Context()), d.Node))
			want(t, "mappings", array.MappedTo(handle(v)), []string{"node1"})
			harness.Must(t, v.Detach(harness.Once(t.Context()), d.Node))
			want(t, "mappings", len(array.MappedTo(handle(v))), 0)
		})
	}
}

func TestScaleIOCreate(t *testing.T) {
	t.Parallel()
	s, array := startScaleIO(t, "")
	d := s.run(t, 1)
	long := strings.Repeat("n", 127)
	thin := d.Volume(t, harness.Claim{Name: long + "1", Size: 1})
	thick := d.Volume(t, harness.Claim{
		Name: long + "2", Size: 9 * harness.GiB, Parameters: map[string]string{
			"storagemode": " thickprovisioned", "gateway": array.URL + "/api",
		},
	})
	want(t, "sizes", []int64{thin.Capacity, thick.Capacity}, []int64{8 * harness.GiB, 16 * harness.GiB})
	want(t, "types", []string{array.Type(handle(thin)), array.Type(handle(thick))}, []string{
		"ThinProvisioned", "ThickProvisioned",
	})
	want(t, "thin capacity", capacity(t, d, nil), 10*scaleiosim.Capacity-24*harness.GiB)
	want(t, "thick capacity", capacity(t, d, thick.Parameters), scaleiosim.Capacity-16*harness.GiB)

	mounts, err := d.Node.Machine.Mounts(thin.Mount(t, d.Node).Path)
	harness.Must(t, err)
	want(t, "filesystem", mounts[0].FSType, "xfs")

	harness.WantCode(t, create(t, d, harness.Claim{FromVolume: thin.ID, Size: 80 * scaleiosim.Capacity}),
		codes.ResourceExhausted)
	harness.WantCode(t, create(t, d, harness.Claim{Parameters: map[string]string{"storagePool": "other"}}),
		codes.InvalidArgument, "storagePool")
	wrong := maps.Clone(array.Secrets())
	wrong["password"] = "mistyped"
	harness.WantCode(t, create(t, d, harness.Claim{Secrets: wrong}), codes.Unauthenticated, "log in")
}

func TestScaleIORepeatedRestore(t *testing.T) {
	t.Parallel()
	s, _ := startScaleIO(t, "")
	d := s.run(t, 1)
	source := d.Volume(t, harness.Claim{})
	snapshot, err := source.Snapshot(t.Context(), "")
	harness.Must(t, err)
	restored := d.Volume(t, harness.Claim{FromSnapshot: snapshot.GetSnapshotId(), Size: 2 * s.Size})
	for _, other := range []harness.Claim{
		{}, {FromVolume: source.ID}, {FromSnapshot: restored.FromSnapshot, Size: 3 * s.Size},
	} {
		other.Name = restored.Name
		harness.WantCode(t, create(t, d, other), codes.AlreadyExists)
	}
	harness.Must(t, d.DeleteSnapshot(t.Context(), restored.FromSnapshot))
	harness.Must(t, create(t, d, restored.Claim))
}

func TestScaleIOWrongPlace(t *testing.T) {
	t.Parallel()
	for key, has := range map[string]string{
		"system": scaleiosim.System, "protectionDomain": scaleiosim.Domain, "storagePool": scaleiosim.Pool,
	} {
		t.Run(key, func(t *testing.T) {
			s, _ := startScaleIO(t, "")
			s.set(t, key, "mistyped")
			d := s.run(t, 1)
			harness.WantCode(t, create(t, d, harness.Claim{}), codes.FailedPrecondition, key, "mistyped", has)
			if key == "system" {
				harness.WantCode(t, d.Static("v1:far:elsewhere", nil, harness.Claim{}).Delete(t.Context()),
					codes.FailedPrecondition, key)
			}
		})
	}
}

func TestScaleIOUnpaddedPool(t *testing.T) {
	t.Parallel()
	s, _ := startScaleIO(t, "")
	s.set(t, "storagePool", scaleiosim.UnpaddedPool)
	d := s.run(t, 1)
	harness.WantCode(t, create(t, d, harness.Claim{}), codes.FailedPrecondition, "zero padding", "allowUnpaddedPool")

	s.reconfigure(t, d, "allowUnpaddedPool", "true")
	thick := map[string]string{"storageMode": "ThickProvisioned"}
	harness.Must(t, create(t, d, harness.Claim{}))
	harness.Must(t, create(t, d, harness.Claim{Parameters: thick, Block: true}))
	harness.WantCode(t, create(t, d, harness.Claim{Parameters: thick}), codes.FailedPrecondition, "ThinProvisioned")
}

func TestScaleIOLimits(t *testing.T) {
	t.Parallel()
	s, array := startScaleIO(t, "")
	d := s.run(t, 2)
	v := d.Volume(t, harness.Claim{
		Block: true, Mode: harness.ReadWriteMany, Parameters: map[string]string{
			"iopsLimit": "500", "bandwidthLimitInKbps": "10240",
		},
	})
	wantLimits := func(iops, mbps int64) {
		t.Helper()
		for _, node := range d.Nodes {
			want(t, "mapping on "+node.Name, array.Mappings(handle(v))[node.Name],
				scaleiosim.Mapping{IOPS: iops, MBps: mbps})
		}
	}
	remap := func(between func()) {
		t.Helper()
		for _, node := range d.Nodes {
			harness.Must(t, v.Detach(t.Context(), node))
		}
		between()
		for _, node := range d.Nodes {
			harness.Must(t, v.Attach(t.Context(), node))
		}
	}
	remap(func() {})
	wantLimits(500, 10)
	harness.Must(t, modify(t, d, v, map[string]string{"iopsLimit": "0"}))
	wantLimits(0, 10)
	remap(func() { d.Controller.Restart(t) })
	wantLimits(0, 10)
	remap(func() { harness.Must(t, modify(t, d, v, map[string]string{"bandwidthLimitInKbps": "2048"})) })
	wantLimits(0, 2)

	for key, value := range map[string]string{
		"iopsLimit": "10", "bandwidthLimitInKbps": "1000", "storageMode": "ThinProvisioned",
	} {
		harness.WantCode(t, modify(t, d, v, map[string]string{key: value}), codes.InvalidArgument, key)
	}
	remap(func() { harness.Must(t, v.Delete(t.Context())); v = d.Volume(t, v.Claim) })
	wantLimits(500, 10)
}

func TestScaleIOCutsOffADeadNode(t *testing.T) {
	t.Parallel()
	s, array := startScaleIO(t, "")
	d := s.run(t, 2)
	old := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Nodes[1])
	v := old.Volume
	old.Write(t, "before")
	want(t, "health", controllerHealth(t, d, v)+nodeHealth(t, old), "")
	array.SetConnected("node2", false)
	want(t, "the controller's report", controllerHealth(t, d, v), "SDCDisconnected")

	writer, err := os.OpenFile(old.Path, os.O_WRONLY|os.O_SYNC, 0)
	harness.Must(t, err)
	defer writer.Close()
	harness.Must(t, v.Detach(t.Context(), d.Nodes[1]))
	successor := v.Mount(t, d.Nodes[0])
	if _, err := writer.Write(make([]byte, 4096)); err == nil {
		t.Error("the node that was cut off can still write")
	}
	successor.Want(t, "before")
	want(t, "the controller's report", controllerHealth(t, d, v), "")
	want(t, "the old node's report", nodeHealth(t, old), "DeviceMissing NotMapped")
}

func TestScaleIOReaders(t *testing.T) {
	t.Parallel()
	s, array := startScaleIO(t, "")
	d := s.run(t, 2)
	v := d.Volume(t, harness.Claim{})
	harness.Must(t, v.Attach(t.Context(), d.Nodes[0]))
	v.Mode = harness.ReadOnlyMany
	harness.WantCode(t, v.Attach(t.Context(), d.Nodes[0]), codes.AlreadyExists, "ReadWrite")
	harness.WantCode(t, v.Attach(t.Context(), d.Nodes[1]), codes.FailedPrecondition, "node1")

	harness.Must(t, v.Detach(t.Context(), d.Nodes[0]))
	for _, node := range d.Nodes {
		harness.Must(t, v.Attach(t.Context(), node))
	}
	want(t, "mappings", array.Mappings(handle(v)), map[string]scaleiosim.Mapping{
		"node1": {ReadOnly: true}, "node2": {ReadOnly: true},
	})
	_, err := d.Controller.ControllerUnpublishVolume(t.Context(), &csi.ControllerUnpublishVolumeRequest{VolumeId: v.ID})
	harness.Must(t, err)
	want(t, "mappings after a detach from every node", len(array.MappedTo(handle(v))), 0)
}

func TestScaleIOGroupIsWholeOrAbsent(t *testing.T) {
	t.Parallel()
	s, array := startScaleIO(t, "")
	d := s.run(t, 1)
	first, second := d.Volume(t, harness.Claim{}), d.Volume(t, harness.Claim{})
	_, err := d.SnapshotGroup(t.Context(), "nightly", first.ID, "v1:far:zzz-absent")
	harness.WantCode(t, err, codes.NotFound)
	want(t, "volumes", len(array.Volumes()), 2)

	array.LoseReplies(true)
	group, err := d.SnapshotGroup(t.Context(), "nightly", first.ID, second.ID)
	harness.Must(t, err)
	want(t, "lost replies", array.Lost("snapshotVolumes"), 1)
	want(t, "volumes and snapshots", len(array.Volumes()), 4)
	_, err = d.SnapshotGroup(t.Context(), "nightly", first.ID)
	harness.WantCode(t, err, codes.AlreadyExists)
	harness.Must(t, first.Delete(t.Context()))
	harness.Must(t, d.DeleteGroup(t.Context(), group))
	want(t, "volumes", array.Volumes(), []string{handle(second)})
}

func TestScaleIOWithoutItsModule(t *testing.T) {
	t.Parallel()
	t.Run("drv_cfg fails", func(t *testing.T) { withoutModule(t, "/bin/false") })
	t.Run("no SDC at all", func(t *testing.T) { withoutModule(t, filepath.Join(harness.Dir(t), "absent")) })
}

func withoutModule(t *testing.T, drvCfg string) {
	s, _ := startScaleIO(t, "")
	s.keys[0]["drvCfg"] = drvCfg
	s.Nodes[0].Config = config(t, map[string]map[string]string{
		"far": s.keys[0], "disk": {"backend": "local", "path": filepath.Join(harness.Dir(t), "disk")},
	})
	d := s.run(t, 1)

	v := d.Volume(t, harness.Claim{Parameters: map[string]string{"store": "far"}})
	harness.WantCode(t, v.Attach(t.Context(), d.Node), codes.FailedPrecondition, "far", "scini")
	harness.WantCode(t, v.Stage(t.Context(), d.Node), codes.FailedPrecondition, "far", "scini")
	d.Volume(t, harness.Claim{Parameters: map[string]string{"store": "disk"}}).Mount(t, d.Node).Write(t, "unaffected")
	if out, err := d.Node.Hawser("check", "--config", d.Node.ConfigFile, "--store", "far"); err == nil ||
		!strings.Contains(out+err.Error(), "scini") {
		t.Errorf("hawser check: got %v, want a failure that names the module:\n%s", err, out)
	}
}
