package vendors

import (
	"math"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sim"
	"github.com/hawser-csi/hawser/test/sim/portworxsim"
)

var portworx = vendor{
	name:  "portworx",
	start: func(t *testing.T) *site { s, _ := startPortworx(t, true); return s },
	features: conformance.RawBlock | conformance.Snapshots | conformance.Growth |
		conformance.GuardsDelete | conformance.OneWriter | conformance.MultiNode,
	passes:  85,
	mutable: map[string]string{"repl": "2"},
	changes: []string{
		"POST /v1/volumes {", "/attach", "/mount ", "/unmount", "/detach", "/snapshots", "/clone", `{"spec":{"size"`,
		`{"ha_level"`, "DELETE",
	},
}

func startPortworx(t *testing.T, secure bool) (*site, *portworxsim.Cluster) {
	cluster := portworxsim.Start(t, portworxsim.Options{Dir: harness.Dir(t), Secure: secure})
	s := newSite(t, cluster, cluster.Server, harness.Setup{
		Size: harness.GiB, Hidden: []string{portworxsim.TokenPrefix},
	})
	if secure {
		s.Hidden = append(s.Hidden, cluster.Secrets()["auth-token"])
	}
	s.Nodes[0].PowerOn = func() error { cluster.Reboot("node1"); return nil }
	return s, cluster
}

func TestPortworxCreate(t *testing.T) {
	t.Parallel()
	s, cluster := startPortworx(t, false)
	d := s.run(t, 1)
	plain := d.Volume(t, harness.Claim{Size: 1})
	defaults := portworxsim.Spec{
		Size: harness.GiB, HALevel: 1, Format: "FS_TYPE_EXT4", Cos: "LOW", IOProfile: "IO_PROFILE_AUTO",
		AggregationLevel: 1, Xattr: "COW_ON_DEMAND", Fastpath: true,
	}
	want(t, "the default spec", cluster.Volume(handle(plain)).Spec, defaults)

	tuned := d.Volume(t, harness.Claim{Parameters: map[string]string{
		"fs": "XFS", "repl": "2", "block_size": "32", "priority_io": "3", "snap_interval": "70",
		"aggregation_level": "auto", "journal": "True",
		"io_profile": "db_remote", "secret_key": "vault-key", "nodes": "a;b", "group": "db", "io_throttle_wr_bw": "10",
		"labels":                      "team=a b, tier=1",
		"csi.storage.k8s.io/pvc/name": "data-db-0", "cow_ondemand": "false", "fastpath": "false",
	}})
	spec := portworxsim.Spec{
		Size: harness.GiB, HALevel: 2, Format: "FS_TYPE_XFS", BlockSize: 32768, Cos: "HIGH", SnapshotInterval: 70,
		AggregationLevel: math.MaxUint32,
		Journal:          true, IOProfile: "IO_PROFILE_DB_REMOTE", Encrypted: true, Passphrase: "vault-key",
		Throttle: portworxsim.Throttle{WriteMB: 10},
	}
	spec.ReplicaSet.Nodes, spec.Group.ID = []string{"a", "b"}, "db"
	got := cluster.Volume(handle(tuned))
	want(t, "the spec", got.Spec, spec)
	want(t, "labels", []string{got.Labels["pvc"], got.Labels["team"], got.Labels["tier"]},
		[]string{"data-db-0", "a b", "1"})
	tuned.Mount(t, d.Node).Write(t, "with no token, and a key of its own")

	const free = 2*portworxsim.NodeCapacity - 3*harness.GiB
	for replicas, room := range map[string]int64{"1": free, "2": free / 2, "3": 0} {
		want(t, "capacity for repl "+replicas, capacity(t, d, map[string]string{"repl": replicas}), room)
	}
	harness.WantCode(t, create(t, d, harness.Claim{Block: true, Mode: harness.ReadWriteMany}), codes.InvalidArgument,
		"raw block")
	harness.WantCode(t, create(t, d, harness.Claim{FsType: "ext4", Parameters: map[string]string{"fs": "xfs"}}),
		codes.InvalidArgument, "keep one")
	harness.WantCode(t, create(t, d, harness.Claim{FromVolume: d.Volume(t, harness.Claim{Block: true}).ID}),
		codes.InvalidArgument, "volumeMode")
	harness.WantCode(t, create(t, d, harness.Claim{FromVolume: plain.ID, Size: 4 * portworxsim.NodeCapacity}),
		codes.Unavailable, "enough nodes")
}

func TestPortworxGrowthAndClones(t *testing.T) {
	t.Parallel()
	s, cluster := startPortworx(t, false)
	d := s.run(t, 2)
	target := d.Volume(t, harness.Claim{FsType: "xfs"}).Mount(t, d.Node)
	target.Write(t, "kept")
	wantSize := func(target *harness.Target, gib int64) {
		t.Helper()
		fs, err := target.Node.Machine.Statfs(target.Path)
		harness.Must(t, err)
		want(t, "size in GiB, rounded up", int64(fs.Blocks)*fs.Bsize/harness.GiB+1, gib)
		target.Want(t, "kept")
	}
	_, err := target.Volume.Expand(t.Context(), 2*harness.GiB)
	harness.Must(t, err)
	wantSize(target, 2)

	shared := d.Volume(t, harness.Claim{
		FromVolume: target.Volume.ID, Size: 3 * harness.GiB, Mode: harness.ReadWriteMany,
	})
	for _, node := range d.Nodes {
		wantSize(shared.Mount(t, node), 3)
	}
	single := d.Volume(t, harness.Claim{FromVolume: shared.ID, Size: shared.Size})
	want(t, "sharing of a single-node clone", cluster.Volume(handle(single)).Spec.Sharedv4, false)
}

func TestPortworxSingleNodeCopyOfASharedVolumeHasOneWriter(t *testing.T) {
	t.Parallel()
	s, _ := startPortworx(t, false)
	d := s.run(t, 2)
	for _, sharing := range []string{"shared", "sharedv4"} {
		source := d.Volume(t, harness.Claim{Parameters: map[string]string{sharing: "true"}})
		snapshot, err := source.Snapshot(t.Context(), "")
		harness.Must(t, err)
		for _, claim := range []harness.Claim{{FromVolume: source.ID}, {FromSnapshot: snapshot.GetSnapshotId()}} {
			v := d.Volume(t, claim)
			v.Mount(t, d.Nodes[0])
			harness.WantCode(t, v.Stage(t.Context(), d.Nodes[1]), codes.FailedPrecondition, "node1")
		}
	}
}

func TestPortworxModify(t *testing.T) {
	t.Parallel()
	s, cluster := startPortworx(t, false)
	cluster.AddNode("node3")
	d := s.run(t, 1)
	live := d.Volume(t, harness.Claim{Parameters: map[string]string{"io_throttle_rd_iops": "100",
		"io_throttle_wr_iops": "200"}}).Mount(t, d.Node)
	v := live.Volume
	spec := cluster.Volume(handle(v)).Spec

	change := map[string]string{
		"repl": "3", "io_priority": "High", "io_throttle_rd_iops": "0", "io_throttle_rd_bw": "50",
	}
	cluster.DelayDevices(200 * time.Millisecond)
	harness.Must(t, modify(t, d, v, change))
	want(t, "replicas", cluster.Volume(handle(v)).Replicas, 3)
	spec.HALevel, spec.Cos, spec.Throttle = 3, "HIGH", portworxsim.Throttle{WriteIOPS: 200, ReadMB: 50}
	want(t, "the spec", cluster.Volume(handle(v)).Spec, spec)
	updates := cluster.Calls("PUT")
	harness.Must(t, modify(t, d, v, change))
	want(t, "updates after a repeat", cluster.Calls("PUT"), updates)

	harness.Must(t, modify(t, d, v, map[string]string{"repl": "1"}))
	spec.HALevel = 1
	want(t, "the spec", cluster.Volume(handle(v)).Spec, spec)
	harness.WantCode(t, modify(t, d, v, map[string]string{"fs": "xfs"}), codes.InvalidArgument, "fs")
	live.Write(t, "still mounted")
}

func TestPortworxToken(t *testing.T) {
	t.Parallel()
	s, cluster := startPortworx(t, true)
	d := s.run(t, 1)
	target := d.Volume(t, harness.Claim{}).Mount(t, d.Node)
	v := target.Volume
	harness.Must(t, target.Unpublish(t.Context()))

	cluster.ExpireTokens()
	harness.WantCode(t, create(t, d, harness.Claim{}), codes.Unauthenticated, "auth-token")
	harness.WantCode(t, v.Unstage(t.Context(), d.Node), codes.Unauthenticated, "auth-token")
	s.writeSecrets(t, cluster.Secrets())
	harness.Must(t, v.Unstage(t.Context(), d.Node))

	// A guest's searches omit the volume, which must not pass for its being gone.
	v.Secrets = map[string]string{"token-under-a-wrong-key": cluster.Secrets()["auth-token"]}
	harness.WantCode(t, v.Delete(t.Context()), codes.Unauthenticated, "auth-token")
	v.Secrets = nil
	want(t, "volumes", cluster.Volumes(), []string{handle(v)})
}

func TestPortworxHealth(t *testing.T) {
	t.Parallel()
	s, cluster := startPortworx(t, false)
	d := s.run(t, 1)
	target := d.Volume(t, harness.Claim{}).Mount(t, d.Node)
	for _, state := range [][2]string{{"DEGRADED", "ReplicaDown"}, {"DOWN", "VolumeDown"}, {"UP", ""}} {
		cluster.SetStatus(handle(target.Volume), "VOLUME_STATUS_"+state[0])
		want(t, "the controller's report", controllerHealth(t, d, target.Volume), state[1])
		want(t, "the node's report", nodeHealth(t, target), state[1])
	}

	restore := cluster.Hide(handle(target.Volume))
	want(t, "the node's report", nodeHealth(t, target), "VolumeMissing")
	restore()

	cluster.SetCondition(sim.Down)
	want(t, "the node's report", nodeHealth(t, target), "PortworxUnreachable")
	harness.Must(t, target.Unpublish(t.Context()))
	harness.WantCode(t, target.Volume.Unstage(harness.Once(t.Context()), d.Node), codes.Unavailable, "far")
	cluster.SetCondition(sim.Up)
}

func TestPortworxListTooLongForTheGateway(t *testing.T) {
	t.Parallel()
	s, cluster := startPortworx(t, false)
	d := s.run(t, 1)
	d.Volume(t, harness.Claim{})
	d.Volume(t, harness.Claim{})
	cluster.Crowd()
	listed, err := d.Controller.ListVolumes(t.Context(), &csi.ListVolumesRequest{})
	harness.Must(t, err)
	want(t, "volumes", len(listed.GetEntries()), 2)
}
