package vendors

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sim/portworxsim"
)

const target = "vault"

// backing is a controller that has a backup target, and its nodes.
type backing struct {
	*harness.Driver
	t    *testing.T
	site *site
}

func backupsConfig(t *testing.T) string {
	harness.BackupBinary(t)
	dir := filepath.Join(harness.Dir(t), harness.NewName(target))
	harness.Must(t, os.Mkdir(dir, 0o700))
	return fmt.Sprintf("backups: {%s: {path: %s, secretDir: %s}}\n",
		target, dir, harness.SecretDir(t, map[string]string{"passphrase": "correct horse"}))
}

func startBacking(t *testing.T, s *site) backing {
	s.Channel, s.Controller = harness.Direct, &harness.Host{Config: s.Nodes[0].Config + backupsConfig(t)}
	return backing{s.run(t, len(s.Nodes)), t, s}
}

// portable checks the copies that go through a node. A local store is beside the vendor's only in mode all.
func (v vendor) portable(t *testing.T, sample bool) {
	alone := v.backend()
	alone.Features, alone.Only, alone.Sample = v.features|conformance.Portable, []string{"OtherStore"}, sample
	apart := alone
	apart.Only, apart.New = []string{"Backups"}, func(t *testing.T) harness.Setup {
		setup := alone.New(t)
		setup.Channel, setup.Controller = harness.Direct, &harness.Host{Config: setup.Nodes[0].Config}
		return setup
	}
	if !sample {
		apart.Only = append(apart.Only, "RestoreFrom")
	}
	conformance.Run(t, apart)
	if !sample || v.name != scaleIO.name { // reading the least of ScaleIO's volumes takes seconds
		conformance.Run(t, alone)
	}
}

func eachRelayed(t *testing.T, test func(*testing.T, vendor)) {
	t.Parallel()
	for _, v := range []vendor{scaleIO, portworx} {
		t.Run(v.name, func(t *testing.T) {
			t.Parallel()
			test(t, v)
		})
	}
}

func TestPortable(t *testing.T) {
	eachRelayed(t, func(t *testing.T, v vendor) { v.portable(t, true) })
}

// backUp returns the backup of a new volume that holds the label's pattern, and deletes the volume.
func (b backing) backUp(claim harness.Claim, label string) string {
	b.t.Helper()
	pod := b.Volume(b.t, claim).Mount(b.t, b.Node)
	pod.Write(b.t, label)
	taken, err := pod.Volume.BackUp(b.t.Context(), "", target)
	harness.Must(b.t, err)
	pod.Unmount(b.t)
	harness.Must(b.t, pod.Volume.Delete(b.t.Context()))
	return taken.GetSnapshotId()
}

// wantOnly waits until the system holds only these volumes, and no running node has a record of a scratch volume.
func (b backing) wantOnly(volumes ...*harness.Volume) {
	b.t.Helper()
	b.wantNoneBut(func(name string) bool {
		return slices.ContainsFunc(volumes, func(v *harness.Volume) bool { return handle(v) == name })
	})
}

func (b backing) wantNoneBut(wanted func(name string) bool) {
	b.t.Helper()
	harness.Eventually(b.t, func() error {
		left := slices.DeleteFunc(b.site.system.Volumes(), wanted)
		for _, node := range b.Nodes {
			if node.Process() != nil {
				left = append(left, scratchRecords(node)...)
			}
		}
		if len(left) > 0 {
			return fmt.Errorf("left over: %q", left)
		}
		return nil
	})
}

func scratchRecords(node *harness.Server) []string {
	records, _ := filepath.Glob(node.StateDir + "/scratch/[^.]*")
	return records
}

// during begins a call, and returns once it has made a request that holds the text. The system serves that at finish.
func (b backing) during(text string, call func() error) (finish func() error) {
	b.t.Helper()
	arrived, release := b.site.Hold(text)
	ended := make(chan error, 1)
	go func() { ended <- call() }()
	select {
	case <-arrived:
	case err := <-ended:
		b.t.Fatalf("the call ended before %s: %v", text, err)
	}
	return func() error { release(); return <-ended }
}

// worker returns the node that is connecting a scratch volume.
func (b backing) worker() *harness.Server {
	b.t.Helper()
	i := slices.IndexFunc(b.Nodes, func(node *harness.Server) bool { return len(scratchRecords(node)) > 0 })
	if i < 0 {
		b.t.Fatal("no node has a scratch volume")
	}
	return b.Nodes[i]
}

// replaceController loses the state directory, as a new pod does.
func (b backing) replaceController() {
	b.Controller.Kill(b.t)
	harness.Must(b.t, os.RemoveAll(b.Controller.StateDir))
	b.Controller.Start(b.t)
}

func TestARestoreShowsNothingUntilItIsWhole(t *testing.T) {
	t.Parallel()
	b := startBacking(t, portworx.start(t))
	claim := harness.Claim{Name: "restored", FromSnapshot: b.backUp(harness.Claim{}, "kept")}
	finish := b.during("/v1/volumes/clone", func() error { return create(t, b.Driver, claim) })
	want(t, "scratch volumes", len(b.site.system.Volumes()), 1)
	listed, err := b.Controller.ListVolumes(t.Context(), &csi.ListVolumesRequest{})
	harness.Must(t, err)
	var inventory adminapi.Inventory
	b.Controller.Ask(t, adminapi.ListInventory, struct{}{}, &inventory)
	want(t, "volumes for Kubernetes and for orphans", len(listed.GetEntries())+len(inventory.Items), 0)
	_ = finish() // the call may have answered with its progress

	restored := b.Volume(t, claim)
	pod := restored.Mount(t, b.Node)
	pod.Want(t, "kept")
	pod.Write(t, "newer")
	b.replaceController()
	want(t, "the repeat's id", b.Volume(t, claim).ID, restored.ID)
	pod.Want(t, "newer")
	b.wantOnly(restored)
}

// The array serves a killed controller's last request while the next controller is deleting the scratch volume.
func TestASweepSparesACopyThatIsFinishedLate(t *testing.T) {
	t.Parallel()
	s := scaleIO.start(t)
	s.addNear(t)
	d := s.run(t, 1)
	source := d.Volume(t, harness.Claim{Block: true, Size: 8 * harness.MiB, Parameters: near}).Mount(t, d.Node)
	source.Write(t, "kept")
	claim := harness.Claim{
		Name: "copied", Block: true, FromVolume: source.Volume.ID, Parameters: map[string]string{"store": "far"},
	}
	source.Unmount(t)
	promoting, promote := s.Hold(`"snapshotName":"hv`)
	go func() { _, _ = d.Create(harness.Once(t.Context()), claim) }()
	<-promoting
	d.Node.Kill(t)
	harness.Must(t, os.RemoveAll(d.Node.StateDir))
	removing, remove := s.Hold("removeVolume")
	d.Node.Start(t)
	<-removing
	promote()
	b := backing{d, t, s}
	isCopy := func(name string) bool { return !scratchName.MatchString(name) }
	harness.Eventually(t, func() error {
		if !slices.ContainsFunc(s.system.Volumes(), isCopy) {
			return errors.New("the copy has not appeared")
		}
		return nil
	})
	copied := d.Volume(t, claim)
	remove()
	b.wantOnly(copied)
	copied.Mount(t, d.Node).Want(t, "kept")
}

func TestAnotherNodeTakesOverFromADeadOne(t *testing.T) {
	t.Parallel()
	b := startBacking(t, portworx.start(t))
	pod := b.Volume(t, harness.Claim{Block: true}).Mount(t, b.Node)
	pod.Write(t, "kept")
	pod.Unmount(t)
	var taken *csi.Snapshot
	// At its detach the node has read everything, and the volume is still attached.
	finish := b.during("/detach", func() (err error) {
		taken, err = pod.Volume.BackUp(t.Context(), "", target)
		return err
	})
	dead := b.worker()
	dead.Kill(t)
	b.wantOnly(pod.Volume)
	harness.Must(t, finish())
	dead.Start(t)
	b.wantOnly(pod.Volume)
	b.Volume(t, harness.Claim{Block: true, FromSnapshot: taken.GetSnapshotId()}).Mount(t, b.Node).Want(t, "kept")
}

func TestPortworxRestoresAsTheClassSays(t *testing.T) {
	t.Parallel()
	s, cluster := startPortworx(t, true)
	b := startBacking(t, s)
	secure := map[string]string{"secret_key": "vault-key", "sharedv4": "true"}
	id := b.backUp(harness.Claim{FsType: "xfs", Parameters: secure}, "kept")
	want(t, "mounts, of which the pod's is one", s.Calls("/mount "), 1)

	harness.WantCode(t, create(t, b.Driver, harness.Claim{FromSnapshot: id, FsType: "ext4"}),
		codes.InvalidArgument, "holds xfs")
	restored := b.Volume(t, harness.Claim{FromSnapshot: id, Size: 2 * harness.GiB, Parameters: secure})
	spec := cluster.Volume(handle(restored)).Spec
	want(t, "the spec", []any{spec.Format, spec.Sharedv4, spec.Passphrase}, []any{"FS_TYPE_XFS", true, "vault-key"})
	pod := restored.Mount(t, b.Node)
	pod.Want(t, "kept")
	usage, err := pod.Usage(t.Context(), csi.VolumeUsage_BYTES)
	if harness.Must(t, err); usage.GetTotal() < 3*harness.GiB/2 {
		t.Errorf("the filesystem has %d bytes", usage.GetTotal())
	}
	b.wantOnly(restored)
}

// backUpSet backs up the pods' volumes as a set, and restores them.
func (b backing) backUpSet(pods ...*harness.Target) (restored []string, whyMixed string) {
	b.t.Helper()
	var volumes []*harness.Volume
	for _, pod := range pods {
		volumes = append(volumes, pod.Volume)
	}
	b.AwaitNodes(b.t)
	taken, err := harness.BackUpSet(b.t.Context(), target, backup.Membership{}, volumes...)
	harness.Must(b.t, err)
	var ids []string
	for _, member := range taken {
		ids = append(ids, member.GetSnapshotId())
		restored = append(restored, b.Volume(b.t, harness.Claim{FromSnapshot: member.GetSnapshotId()}).Mount(b.t, b.Node).Path)
	}
	return restored, backup.WhyMixed(harness.ListBackups(b.t, b.Controller, ids...))
}

func TestPortworxVolumesOfAPodAreOneInstant(t *testing.T) {
	t.Parallel()
	b := startBacking(t, portworx.start(t))
	cgroup := harness.NewPodCgroup(t, b.Node.Machine)
	var pods []*harness.Target
	for range 2 {
		v := b.Volume(t, harness.Claim{})
		harness.Must(t, v.Stage(t.Context(), b.Node))
		pods = append(pods, v.Publish(t, b.Node, cgroup.Pod()))
	}
	cgroup.StartCounting(t, pods[0].Path, pods[1].Path)
	restored, whyMixed := b.backUpSet(pods...)
	want(t, "why the set is mixed", whyMixed, "")
	want(t, "whether the pod is still paused", cgroup.Paused(), false)
	harness.WantOneCount(t, b.Node.Machine, restored...)
}

func TestAStickyVolumeLeavesNoStickyCopies(t *testing.T) {
	t.Parallel()
	s, cluster := startPortworx(t, false)
	b := startBacking(t, s)
	sticky := b.Volume(t, harness.Claim{Block: true, Parameters: map[string]string{"sticky": "true"}})
	_, err := sticky.BackUp(t.Context(), "", target)
	harness.Must(t, err)
	b.wantOnly(sticky)
	harness.WantCode(t, sticky.Delete(t.Context()), codes.FailedPrecondition, "sticky")
	cluster.Unstick(handle(sticky))
}

func TestANodeThatCannotReachTheStoreIsPassedOver(t *testing.T) {
	t.Parallel()
	s := portworx.start(t)
	nobody := "http://" + harness.FreeAddress()
	s.Nodes[1].Config = strings.ReplaceAll(s.Nodes[1].Config, s.keys[1]["nodeEndpoint"], nobody)
	b := startBacking(t, s)
	v := b.Volume(t, harness.Claim{Block: true})
	b.Node.Kill(t)
	wantFailedBackup(t, v, "node "+b.Nodes[1].Name)
	b.Node.Start(t)
	b.AwaitNodes(t)
	_, err := v.BackUp(harness.RetryIf(t.Context(), func(error) bool { return true }), "only", target)
	harness.Must(t, err)
	b.wantOnly(v)
}

func TestABackupLeavesTheLastRoomToPods(t *testing.T) {
	t.Parallel()
	b := startBacking(t, portworx.start(t))
	small := b.Volume(t, harness.Claim{Block: true})
	filler := b.Volume(t, harness.Claim{
		Block: true, Size: portworxsim.NodeCapacity - harness.GiB, Parameters: map[string]string{"repl": "2"},
	})
	if _, err := small.BackUp(t.Context(), "", target); !strings.Contains(fmt.Sprint(err), "make room") {
		t.Errorf("in a nearly full pool, a backup gave %v", err)
	}
	b.wantOnly(small, filler)
}

// A local image that was never staged has a filesystem by its class, and none on it.
func TestABlankSourceKeepsPortworxsOwnFilesystem(t *testing.T) {
	t.Parallel()
	s := portworx.start(t)
	s.addNear(t)
	d := s.run(t, 1)
	blank := d.Volume(t, harness.Claim{Parameters: near})
	d.Volume(t, harness.Claim{FromVolume: blank.ID, Parameters: map[string]string{"store": "far"}}).Mount(t, d.Node).
		Write(t, "usable")
}

var near = map[string]string{"store": "near"}

// addNear gives the first node a local store.
func (s *site) addNear(t *testing.T) {
	s.Nodes[0].Config = config(t, map[string]map[string]string{
		"far": s.keys[0], "near": {"backend": "local", "path": harness.Dir(t) + "/near"},
	})
}

func TestAStoreWithoutSnapshotsRefusesBackups(t *testing.T) {
	t.Parallel()
	herd := flocker.start(t)
	herd.Nodes[0].Config += backupsConfig(t)
	_, err := herd.run(t, 1).Volume(t, harness.Claim{}).BackUp(t.Context(), "", target)
	harness.WantCode(t, err, codes.InvalidArgument, "takes no snapshots")
}

func TestAControllerWithoutPeersSaysWhatABackupNeeds(t *testing.T) {
	t.Parallel()
	alone := portworx.start(t)
	alone.Controller = &harness.Host{Config: alone.Nodes[0].Config + backupsConfig(t)}
	wantFailedBackup(t, alone.run(t, 1).Volume(t, harness.Claim{}), "add peers")
}

// wantFailedBackup asks for the backup "only" until it has also given its id, by which the harness deletes it.
func wantFailedBackup(t *testing.T, v *harness.Volume, cause string) {
	t.Helper()
	var named bool
	harness.Eventually(t, func() error {
		taken, err := v.BackUp(harness.Once(t.Context()), "only", target)
		if named = named || taken != nil; !named || !strings.Contains(fmt.Sprint(err), cause) {
			return fmt.Errorf("the backup has not failed with %q: %w", cause, err)
		}
		return nil
	})
}
