//go:build lab

package iscsi_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
)

func TestASessionEndsAfterItsLastLUN(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1, 2, 3, 4)
	d := startOn(t, guest, harness.Setup{})
	first, second := target.block(d, 1, nil).Mount(t, d.Node), target.block(d, 2, nil).Mount(t, d.Node)
	session := wantCount(t, guest, sessions, 1)[0]
	wantCount(t, guest, disks, 2)

	stop := keepWriting(t, second)
	d.Node.Restart(t)
	harness.Must(t, first.Unpublish(t.Context()))
	unstaged := make(chan error, 1)
	go func() { unstaged <- first.Volume.Unstage(t.Context(), d.Node) }()
	third := target.block(d, 3, nil).Mount(t, d.Node)
	harness.Must(t, <-unstaged)
	stop()
	third.Want(t, "lun3")
	wantCount(t, guest, disks, 2)

	second.Unmount(t)
	third.Write(t, "alone")
	if now := wantCount(t, guest, sessions, 1)[0]; now != session {
		t.Errorf("the session is %s, want still %s", now, session)
	}
	third.Unmount(t)
	wantNothing(t, guest)
}

func TestTheHostsOwnSessionIsLeftAlone(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	d := startOn(t, guest, harness.Setup{})
	iscsiadm := func(args string) {
		t.Helper()
		harness.Shell(t, guest.Machine,
			fmt.Sprintf("iscsiadm -m node -T %s -p %s -I default %s", target.iqn, lab.IP, args))
	}
	pod := target.block(d, 1, nil).Mount(t, d.Node)
	harness.Shell(t, guest.Machine, "iscsiadm -m discovery -t sendtargets -p "+lab.IP)
	iscsiadm("--login") // which needs the discovery to have chosen the default interface
	pod.Unmount(t)
	wantCount(t, guest, sessions, 1)
	harness.WantData(t, guest.Machine, "/dev/"+filepath.Base(wantCount(t, guest, disks, 1)[0]), 0, labelled("lun1"))

	pod.Volume.Mount(t, d.Node)
	iscsiadm("--logout")
	harness.Shell(t, guest.Machine, "iscsiadm -m discoverydb -t sendtargets -o delete -p "+lab.IP)
	pod.Write(t, "after the host's logout")
}

func TestAReusedLUNNumberNeverShowsTheOldDisk(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1, 2)
	d := startOn(t, guest, harness.Setup{})
	target.block(d, 1, nil).Mount(t, d.Node) // keeps the session up
	v := target.block(d, 2, nil)
	v.Mount(t, d.Node).Unmount(t)
	target.swapDisk(2, "second disk")
	pod := v.Mount(t, d.Node)
	pod.Want(t, "second disk")
	pod.Unmount(t)

	// Somebody's scan of the whole target leaves a device for a LUN that is not staged.
	harness.Shell(t, guest.Machine, "iscsiadm -m session --rescan")
	wantCount(t, guest, "/sys/class/scsi_device/*:2", 1)
	target.swapDisk(2, "third disk")
	pod = v.Mount(t, d.Node)
	pod.Want(t, "third disk")

	target.swapDisk(2, "fourth disk")
	next := target.block(d, 2, nil)
	for _, v := range []*harness.Volume{v, next} {
		harness.WantCode(t, v.Stage(once(t), d.Node), codes.FailedPrecondition, "another disk")
	}
	pod.Unmount(t)
	next.Mount(t, d.Node).Want(t, "fourth disk")
}

func TestTwoVolumesMayNameOneLUN(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	d := startOn(t, guest, harness.Setup{})
	first, second := target.block(d, 1, nil).Mount(t, d.Node), target.block(d, 1, nil).Mount(t, d.Node)
	first.Unmount(t)
	second.Want(t, "lun1")
	second.Unmount(t)
	wantNothing(t, guest)
}

func TestANewDeviceIsNotMountedOverADeadOne(t *testing.T) {
	guest, target := plainNode(t), newTarget(t)
	target.addDisk(1, nil)
	d := startOn(t, guest, harness.Setup{})
	v := target.filesystem(d, 1, nil)
	pod := v.Mount(t, d.Node)
	pod.Write(t, "kept")
	harness.Must(t, pod.Unpublish(t.Context()))
	harness.Must(t, guest.WriteFile(wantCount(t, guest, disks, 1)[0]+"/device/delete", []byte("1"), 0))

	v.Mount(t, d.Node).Want(t, "kept")
	mounts, err := guest.Mounts(v.StagingPath(d.Node))
	if err != nil || len(mounts) != 1 {
		t.Errorf("got %d mounts at the staging path, error %v; want 1", len(mounts), err)
	}
	pod.Unmount(t)
	wantNothing(t, guest)
}

func TestAStoreWithoutTargetdNamesVolumesByLUN(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	config := func(portal string) string {
		return fmt.Sprintf("stores: {san: {backend: iscsi, portals: [%q], iqn: %q}}", portal, target.iqn)
	}
	d := startOn(t, guest, harness.Setup{Config: config(lab.IP)})
	_, err := d.Node.Hawser("check", "--config", d.Node.ConfigFile)
	harness.Must(t, err)
	harness.WantCode(t, d.Static("v1:san:disk", nil, harness.Claim{}).Stage(once(t), d.Node), codes.NotFound, "LUN")

	v := d.Static("v1:san:1", nil, harness.Claim{Block: true})
	pod := v.Mount(t, d.Node)
	if usage, err := pod.Usage(t.Context(), csi.VolumeUsage_BYTES); usage.GetTotal() != lunSize {
		t.Errorf("got %v, error %v; want a total of %d", usage, err, lunSize)
	}

	// A staged volume keeps its portal when the store moves, and takes the new one at its next stage.
	d.Node.Config = config(lab.SecondIP)
	d.Node.Restart(t)
	for _, want := range []string{lab.IP, lab.SecondIP} {
		v.Mount(t, d.Node).Want(t, "lun1")
		address, err := guest.ReadFile(wantCount(t, guest, "/sys/class/iscsi_connection/*/address", 1)[0])
		if string(address) != want+"\n" {
			t.Errorf("the session goes to %q, error %v; want %s", address, err, want)
		}
		pod.Unmount(t)
	}
}

// Asked for 257 as Linux encodes it, tgt serves LUN 1.
func TestAHighLUNIsNeverAnotherDisk(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1, 257)
	d := startOn(t, guest, harness.Setup{})
	harness.WantCode(t, target.block(d, 257, nil).Stage(once(t), d.Node), codes.InvalidArgument, "wwid", "16641")
	target.block(d, 16641, nil).Mount(t, d.Node).Want(t, "lun257")
}

func TestAReaderReplaysNoJournal(t *testing.T) {
	guest, target := plainNode(t), newTarget(t)
	file := target.addDisk(1, nil)
	harness.Shell(t, machine.Local, `mkdir "$1.files"; echo kept >"$1.files/file"; mkfs.ext4 -q -d "$1.files" "$1"
		debugfs -w -R 'feature needs_recovery' "$1" 2>&1; cp "$1" "$1.before"`, file)
	d := startOn(t, guest, harness.Setup{})
	v := target.filesystem(d, 1, nil)
	v.Mode = harness.ReadOnlyMany
	pod := v.Mount(t, d.Node)
	harness.WantData(t, guest.Machine, pod.Path+"/file", 0, []byte("kept"))
	harness.WantData(t, guest.Machine, wantCount(t, guest, disks, 1)[0]+"/ro", 0, []byte("0"))
	pod.Unmount(t)
	harness.Shell(t, machine.Local, `cmp "$1" "$1.before"`, file)
}

func TestAReadOnlyViewKeepsTheSectorSize(t *testing.T) {
	guest, target := plainNode(t), newTarget(t)
	target.addDisk(1, nil, "--blocksize 4096")
	d := startOn(t, guest, harness.Setup{})
	v := target.block(d, 1, nil)
	v.Mount(t, d.Node)
	reader := v.Publish(t, d.Node, harness.Pod{Name: "reader", ReadOnly: true})
	if size := harness.Shell(t, guest.Machine, `blockdev --getss "$1"`, reader.Path); size != "4096" {
		t.Errorf("the reader's sectors have %s bytes", size)
	}
}
