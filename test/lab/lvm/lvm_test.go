//go:build lab

// Package lvm_test runs LVM thin volumes, and encryption on top of them, in a guest.
package lvm_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
	"github.com/hawser-csi/hawser/test/sanity"
)

func TestMain(m *testing.M) { lab.Main(m) }

func config(pool string) string {
	return "stores:\n  thin: {backend: local, volumeGroup: lab, thinPool: " + pool + "}\n"
}

// likeAPod leaves the guest with neither udev nor dmeventd.
const likeAPod = `udevadm control --exit --timeout 300; rm -f /run/udev/control; chmod -x /usr/sbin/dmeventd`

// noUdev starts the tests' own changes to the volume group.
const noUdev = "export DM_DISABLE_UDEV=1; "

func setup(t *testing.T) harness.Setup {
	t.Helper()
	guest := lab.Node(t, 1)
	guest.AtBoot(t, likeAPod)
	guest.AtBoot(t, lab.QuickCryptsetup)
	guest.AtBoot(t, noUdev+lab.ThinPool)
	return harness.Setup{
		Config: config("pool"), Nodes: []harness.Host{guest.Host()}, Size: 32 * harness.MiB,
		Leftovers: func() ([]string, error) {
			out, err := guest.Shell(`lvs --noheadings -o lv_name lab | grep hawser || :; dmsetup ls | grep hawser || :`)
			return strings.Fields(out), err
		},
	}
}

// withController adds a controller, which runs where there is no such volume group.
func withController(t *testing.T) harness.Setup {
	s := setup(t)
	s.Channel = harness.Direct
	return s
}

var backend = conformance.Backend{
	New: withController,
	Features: conformance.RawBlock | conformance.OwnFilesystem | conformance.Snapshots | conformance.Growth |
		conformance.GuardsDelete | conformance.Groups | conformance.Encryption | conformance.Portable |
		conformance.ChangedBlocks,
	TrackedBlock: 64 * harness.KiB, // the pool's chunk
}

func TestConformance(t *testing.T) { conformance.Run(t, backend) }

func TestSanity(t *testing.T) {
	for name, block := range map[string]bool{"filesystem": false, "block": true} {
		t.Run(name, func(t *testing.T) {
			sanity.Run(t, harness.Start(t, withController(t)), sanity.Options{Block: block, MinPassed: 83})
		})
	}
}

func TestStorm(t *testing.T) {
	conformance.Storm(t, backend, conformance.Weather{Kills: 4, Users: 2, PowerCuts: true})
}

// The host's udev opens each new device behind the driver's back. This test also pays for the real key derivation.
func TestBesideUdev(t *testing.T) {
	s := encrypted(t)
	s.Nodes[0].Env = []string{"PATH=/usr/sbin:/usr/bin"}
	d := harness.Start(t, s)
	harness.Shell(t, d.Node.Machine, "/lib/systemd/systemd-udevd --daemon >/dev/null 2>&1")
	defer harness.Shell(t, d.Node.Machine, likeAPod)
	target := d.Volume(t, harness.Claim{}).Mount(t, d.Node)
	target.Write(t, "first")
	target.Want(t, "first")
	target.Unmount(t)
	harness.Must(t, target.Volume.Delete(t.Context()))
}

// A virtual machine's disk may hold a volume group with the name of the host's.
func TestVolumeGroupInsideVolumeStaysHidden(t *testing.T) {
	d := harness.Start(t, setup(t))
	target := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
	label, err := d.Node.Machine.ReadAt(lab.BlankDisk, 0, harness.MiB)
	harness.Must(t, err)
	harness.Must(t, d.Node.Machine.WriteAt(target.Path, 0, label))
	if seen := harness.Shell(t, d.Node.Machine, "pvs --noheadings -o pv_name 2>&1"); seen != lab.BlankDisk {
		t.Errorf("the host's LVM sees %q", seen)
	}
}

func TestRestartResumesWhatWasSuspended(t *testing.T) {
	d := harness.Start(t, setup(t))
	node := d.Node.Machine
	target := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
	d.Node.Kill(t)
	// This is how a kill in the middle of a group snapshot leaves the volume and its gate.
	harness.Shell(t, node,
		`for name in 'hawser\.v1' lab-hawser; do dmsetup suspend "$(dmsetup ls | cut -f1 | grep "^$name")"; done`)
	d.Node.Start(t)
	harness.Eventually(t, func() error {
		_, err := node.Shell(`! grep -H 1 /sys/block/dm-*/dm/suspended`)
		return err
	})
	target.Write(t, "resumed")
	group, err := d.SnapshotGroup(t.Context(), "", target.Volume.ID)
	harness.Must(t, err)
	if taken := group.GetCreationTime().AsTime(); taken.Before(time.Now().AddDate(0, 0, -1)) {
		t.Errorf("the group was taken at %v", taken)
	}
	d.Volume(t, harness.Claim{Block: true, FromSnapshot: group.GetSnapshots()[0].GetSnapshotId()}).Mount(t,
		d.Node).Want(t, "resumed")
}

func TestAGateThatAKillLeftUnfinishedIsMadeAgain(t *testing.T) {
	d := harness.Start(t, setup(t))
	v := d.Volume(t, harness.Claim{Block: true})
	target := v.Mount(t, d.Node)
	target.Write(t, "kept")
	gate := harness.Shell(t, d.Node.Machine, `grep -h '^hawser\.v1' /sys/block/dm-*/dm/name`)
	for _, load := range []string{"", `; dmsetup load "$1" --table '0 8 error'`} {
		target.Unmount(t)
		harness.Shell(t, d.Node.Machine, noUdev+`dmsetup create --notable "$1"`+load, gate)
		target = v.Mount(t, d.Node)
		target.Want(t, "kept")
	}
}

func TestFailedGroupLeavesNothing(t *testing.T) {
	s := setup(t)
	node, dir := s.Nodes[0].Machine, harness.Dir(t)+"/bin"
	harness.Must(t, node.MkdirAll(dir))
	const failSecondSnapshot = `#!/bin/sh
		case "$*" in *--snapshot*) mkdir "$0.once" || exit 5; esac
		exec /usr/sbin/lvm "$@"`
	harness.Must(t, node.WriteFile(dir+"/lvm", []byte(failSecondSnapshot), 0o755))
	s.Nodes[0].Env = []string{"PATH=" + dir + ":/usr/sbin:/usr/bin"}
	d := harness.Start(t, s)
	files, raw := d.Volume(t, harness.Claim{}).Mount(t, d.Node),
		d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
	_, err := d.SnapshotGroup(harness.Once(t.Context()), "", files.Volume.ID, raw.Volume.ID)
	harness.WantCode(t, err, codes.Unavailable, "exit status 5")
	harness.Shell(t, node, `test -d "$1/lvm.once"; ! lvs lab | grep snap`, dir)
	files.Write(t, "thawed")
	raw.Write(t, "resumed")
}

func TestExistingVolumeIsUsedAndKept(t *testing.T) {
	d := harness.Start(t, setup(t))
	node := d.Node.Machine
	harness.Shell(t, node, noUdev+"lvcreate -q -V 32M -T lab/pool -n theirs")
	defer harness.Shell(t, node, noUdev+"lvremove -qy lab/theirs")
	harness.Must(t, node.WriteAt("/dev/lab/theirs", 0, harness.Pattern("theirs", 64*harness.KiB)))
	v := d.Static("v1:thin:theirs", nil, harness.Claim{Block: true})
	target := v.Mount(t, d.Node)
	target.Want(t, "theirs")
	target.Unmount(t)
	harness.Must(t, v.Delete(t.Context()))
	harness.WantData(t, node, "/dev/lab/theirs", 0, harness.Pattern("theirs", 16))
	harness.WantCode(t, d.Static("v1:thin:pool", nil, harness.Claim{Block: true}).Stage(t.Context(), d.Node),
		codes.NotFound)
}

func TestFullOrMissingPool(t *testing.T) {
	s := setup(t)
	s.Config, s.Size = config("small, overcommit: true"), 8*harness.MiB
	d := harness.Start(t, s)
	node := d.Node.Machine
	harness.WantCode(t, d.Static("v1:thin:any", nil, harness.Claim{}).Delete(t.Context()), codes.FailedPrecondition,
		"lab/small")

	harness.Shell(t, node, noUdev+"lvcreate -q -L 12M --errorwhenfull y -T lab/small")
	_, err := d.Create(t.Context(), harness.Claim{Size: 16 * harness.MiB})
	harness.WantCode(t, err, codes.ResourceExhausted)
	first := d.Volume(t, harness.Claim{Block: true})
	if reply, err := d.Controller.GetCapacity(t.Context(),
		&csi.GetCapacityRequest{}); reply.GetAvailableCapacity() != 4*harness.MiB {
		t.Errorf("got %v, error %v; want 4 MiB", reply, err)
	}

	full, starved := first.Mount(t, d.Node), d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
	data := harness.Pattern("filler", 8*harness.MiB)
	harness.Must(t, node.WriteAt(full.Path, 0, data))
	harness.Shell(t, node,
		`cd /etc/lvm; mv lvmlocal.conf before
		echo 'activation { thin_pool_autoextend_threshold = 50 }' >lvmlocal.conf`)
	_, err = first.Snapshot(harness.Once(t.Context()), "")
	harness.Shell(t, node, `cd /etc/lvm; mv before lvmlocal.conf`)
	harness.WantCode(t, err, codes.ResourceExhausted, "threshold")

	if node.WriteAt(starved.Path, 0, data) == nil {
		t.Fatal("the pool took more than its size")
	}
	if problems, err := full.Health(t.Context()); !strings.Contains(fmt.Sprint(problems), "PoolFull") {
		t.Errorf("a full pool is reported as %v, error %v", problems, err)
	}
	_, err = first.Snapshot(t.Context(), "")
	harness.WantCode(t, err, codes.ResourceExhausted)

	harness.Shell(t, node, noUdev+"lvextend -q -L 32M lab/small")
	harness.Must(t, node.WriteAt(starved.Path, 0, data))
	if problems, err := full.Health(t.Context()); len(problems) > 0 || err != nil {
		t.Errorf("a pool that has grown is reported as %v, error %v", problems, err)
	}
}

// onLoopDevice runs a script with a blank device as $disk, which lasts for the test.
func onLoopDevice(t *testing.T, d *harness.Driver, script string) (disk string) {
	t.Helper()
	disk = harness.Shell(t, d.Node.Machine,
		`file=$(mktemp); truncate -s 16M "$file"; losetup --find --show "$file"; rm "$file"`)
	t.Cleanup(func() { harness.Shell(t, d.Node.Machine, `losetup --detach "$1"`, disk) })
	harness.Shell(t, d.Node.Machine, noUdev+"disk=$1; "+script, disk)
	return disk
}

func TestOtherDevicesOfTheNodeAreNotRead(t *testing.T) {
	d := harness.Start(t, setup(t))
	v := d.Volume(t, harness.Claim{Block: true})
	onLoopDevice(t, d, `vgcreate -q --devices $disk lab $disk`)
	v.Mount(t, d.Node).Unmount(t)
	harness.Must(t, v.Delete(t.Context()))
}

func TestGroupMayGainADisk(t *testing.T) {
	d := harness.Start(t, setup(t))
	d.Volume(t, harness.Claim{})
	disk := onLoopDevice(t, d, `vgextend -q lab $disk`)
	defer harness.Shell(t, d.Node.Machine, noUdev+`vgreduce -q lab "$1"`, disk)
	_, err := d.Create(harness.Once(t.Context()), harness.Claim{})
	harness.Must(t, err)
}
