//go:build lab

package iscsi_test

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
	"github.com/hawser-csi/hawser/test/sim/targetdsim"
)

// A san is the targetd simulator and the guest that holds its volumes.
type san struct {
	*targetdsim.Server
	guest *lab.Guest
}

func newSAN(t testing.TB) san {
	t.Helper()
	guest := lab.Node(t, 3)
	guest.AtBoot(t, lab.LIO)
	return san{targetdsim.Start(t, lab.IP, guest.Machine), guest}
}

func (s san) onePortal() string { return fmt.Sprintf("portals: [%s]", s.guest.IP) }
func (s san) twoPortals() string {
	return fmt.Sprintf("portals: [%s, %s]", s.guest.IP, s.guest.SecondIP)
}

// setup has a store with the keys, the nodes, and a controller of its own beside the tests.
func (s san) setup(keys string, nodes ...*lab.Guest) harness.Setup {
	setup := harness.Setup{
		Config: fmt.Sprintf("stores: {san: {backend: iscsi, iqn: %q, targetd: {url: %q, pool: %s}, %s}}",
			targetdsim.IQN, s.URL, targetdsim.Pool, keys),
		Controller: &harness.Host{},
		Secrets:    map[string]string{"username": targetdsim.User, "password": targetdsim.Password},
		Hidden:     []string{"canary"},
		Size:       lunSize,
		Leftovers:  s.Leftovers,
	}
	for _, node := range nodes {
		setup.Nodes = append(setup.Nodes, node.Host())
	}
	return setup
}

func (s san) restart(t testing.TB) {
	t.Helper()
	harness.Must(t, s.Restart(func() error { return errors.Join(s.guest.PowerOff(), s.guest.PowerOn()) }))
}

func TestOneWriterAtATime(t *testing.T) {
	san := newSAN(t)
	first, second := plainNode(t), multipathNode(t)
	d := harness.Start(t, san.setup(san.onePortal(), first, second))
	a, b := d.Nodes[0], d.Nodes[1]
	other := d.Volume(t, harness.Claim{Block: true}).Mount(t, a)
	v := d.Volume(t, harness.Claim{})
	old := v.Mount(t, a)
	old.Write(t, "first node")

	harness.WantCode(t, v.Attach(once(t), b), codes.FailedPrecondition, first.IQN)
	harness.WantCode(t, v.Stage(once(t), b), codes.FailedPrecondition, "not attached")
	harness.WantCode(t, v.Delete(once(t)), codes.FailedPrecondition, "exported")

	harness.Must(t, v.Detach(t.Context(), a))
	if old.TryWrite("too late") == nil {
		t.Error("the first node still writes after its detach")
	}
	other.Write(t, "the first node's other volume")
	pod := v.Mount(t, b)
	pod.Want(t, "first node")
	pod.Write(t, "second node")
	old.Unmount(t)
	wantCount(t, first, disks, 1)
	pod.Want(t, "second node")
}

func TestTargetdWithMutualCHAP(t *testing.T) {
	san, guest := newSAN(t), plainNode(t)
	setup := san.setup(san.onePortal()+", chapAuthSession: true", guest)
	maps.Copy(setup.Secrets, chapSecrets)
	d := harness.Start(t, setup)
	v := d.Volume(t, harness.Claim{Block: true})
	v.Mount(t, d.Node).Unmount(t) // after which targetd has forgotten the login

	harness.Must(t, v.Attach(t.Context(), d.Node))
	v.Secrets = maps.Clone(setup.Secrets)
	v.Secrets["node.session.auth.password"] = "canary-wrong-pass"
	harness.WantCode(t, v.Stage(once(t), d.Node), codes.Unauthenticated, "check the CHAP secret")
	wantNothing(t, guest)
	v.Secrets = setup.Secrets
	v.Mount(t, d.Node).Write(t, "admitted")
}

func TestAVolumeThatHawserDidNotMakeIsUsedAndKept(t *testing.T) {
	san, guest := newSAN(t), plainNode(t)
	harness.Must(t, san.Seed("legacy", lunSize))
	setup := san.setup(san.onePortal(), guest)
	setup.Leftovers = nil
	d := harness.Start(t, setup)
	v := d.Static("v1:san:legacy", nil, harness.Claim{Block: true})
	pod := v.Mount(t, d.Node)
	pod.Write(t, "old data")
	pod.Unmount(t)
	harness.WantCode(t, v.Delete(once(t)), codes.FailedPrecondition, "not made by Hawser")
	v.Mount(t, d.Node).Want(t, "old data")
}

func TestAMountedExt4SurvivesACutPathAndGrowsOnBoth(t *testing.T) {
	san, guest := newSAN(t), multipathNode(t)
	d := harness.Start(t, san.setup(san.twoPortals(), guest))
	v := d.Volume(t, harness.Claim{FsType: "ext4"})
	pod := v.Mount(t, d.Node)
	wantMap(t, guest, pod, 2)
	awaitPaths(t, pod, allPathsUp)

	stop := keepWriting(t, pod)
	cut := activePortal(t, guest)
	mend := lab.Cut(t, cut, iscsiPort)
	awaitPaths(t, pod, onePathDown)
	stop()
	pod.Write(t, "on one path")
	if listing, err := d.Node.Hawser("volumes", "--state-dir", d.Node.StateDir, "-o",
		"json"); !strings.Contains(listing, "PathFailed") {
		t.Errorf("hawser volumes shows no failed path, error %v: %s", err, listing)
	}

	_, err := v.Expand(t.Context(), 4*lunSize)
	harness.Must(t, err)
	harness.WantCode(t, pod.Expand(once(t), 4*lunSize), codes.Unavailable, cut, "old size")
	mend()
	awaitPaths(t, pod, allPathsUp)
	harness.Must(t, pod.Expand(t.Context(), 4*lunSize))
	if usage, err := pod.Usage(t.Context(), csi.VolumeUsage_BYTES); usage.GetTotal() < 3*lunSize {
		t.Errorf("got %v, error %v; want a total near %d", usage, err, 4*lunSize)
	}
	pod.Want(t, "on one path")
}

// activePortal returns the address of the path that the node's one map is writing through.
func activePortal(t testing.TB, guest *lab.Guest) string {
	t.Helper()
	return harness.Shell(t, guest.Machine, `busiest=$(awk '{print $5, FILENAME}' /sys/block/sd*/stat |
			sort -n | tail -n 1 | cut -d/ -f4)
		cat /sys/block/$busiest/device/../../connection*/iscsi_connection/*/address`)
}
