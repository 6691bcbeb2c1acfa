//go:build lab

package iscsi_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

// lio is a guest's kernel target with one LUN, which its own tools set up and restore.
type lio struct{ *lab.Guest }

const lioIQN = "iqn.2000-01.test.lab:lio"

func newLIO(t *testing.T, nodes ...*lab.Guest) lio {
	t.Helper()
	guest := lab.Node(t, 3)
	guest.AtBoot(t, lab.LIO)
	group := "/iscsi/" + lioIQN + "/tpg1"
	commands := []string{
		"/backstores/fileio create disk /var/disk 32M write_back=true", "/iscsi create " + lioIQN,
		group + "/luns create /backstores/fileio/disk",
	}
	for _, node := range nodes {
		commands = append(commands, group+"/acls create "+node.IQN)
	}
	harness.Shell(t, guest.Machine, `printf '%s\n' "$@" exit | targetcli`, commands...)
	t.Cleanup(func() { harness.Shell(t, guest.Machine, "targetctl clear; rm -f /var/disk /etc/rtslib-fb-target/pr/*") })
	return lio{guest}
}

func (l lio) volume(d *harness.Driver, claim harness.Claim) *harness.Volume {
	claim.Size = lunSize
	return d.Static(harness.NewName("pv"), attributes{
		"backend": "iscsi", "targetPortal": l.IP, "portals": l.SecondIP, "iqn": lioIQN, "lun": "0",
		"reservations": "true",
	}, claim)
}

func startOnBoth(t *testing.T, first, second *lab.Guest) (d *harness.Driver, a, b *harness.Server) {
	t.Helper()
	d = harness.Start(t, harness.Setup{
		Config: noStores, Controller: &harness.Host{}, Nodes: []harness.Host{first.Host(), second.Host()},
	})
	return d, d.Nodes[0], d.Nodes[1]
}

func wantCutOff(t *testing.T, pod *harness.Target) {
	t.Helper()
	if pod.TryWrite("too late") == nil {
		t.Error("the old node still writes")
	}
}

func wantReason(t *testing.T, pod *harness.Target, reason string) {
	t.Helper()
	if problems, err := pod.Health(t.Context()); !strings.Contains(fmt.Sprint(problems), reason) {
		t.Errorf("the health is %v, error %v; want %s", problems, err, reason)
	}
}

func TestReservationsOnTGT(t *testing.T) {
	target := newTarget(t, 1, 2)
	first, second := plainNode(t), multipathNode(t)
	d, a, b := startOnBoth(t, first, second)
	reserved := attributes{"reservations": "true"}
	v := target.block(d, 1, reserved)
	old := v.Mount(t, a)
	old.Write(t, "first node")
	neighbour := target.block(d, 2, reserved).Mount(t, a)
	harness.Must(t, v.Stage(once(t), a))

	harness.Must(t, v.Detach(t.Context(), a))
	pod := v.Mount(t, b)
	pod.Want(t, "first node")
	wantCutOff(t, old)
	wantReason(t, old, "ReservationLost")
	neighbour.Write(t, "not cut off")
	harness.WantCode(t, v.Stage(once(t), a), codes.FailedPrecondition, "lost the LUN's reservation")
	pod.Write(t, "second node")

	// Neither its successor's leaving nor a new attachment revives the old device.
	pod.Unmount(t)
	wantCutOff(t, old)
	harness.Must(t, old.Unpublish(t.Context()))
	harness.Must(t, v.Unstage(t.Context(), a))
	harness.WantCode(t, v.Stage(once(t), a), codes.FailedPrecondition, "reserved for an attachment of")
	again := v.Mount(t, a)
	again.Want(t, "second node")
	again.Write(t, "back on the first")

	shared := target.block(d, 2, reserved)
	shared.Mode = harness.ReadWriteMany
	harness.WantCode(t, shared.Attach(once(t), b), codes.InvalidArgument)
}

func TestAStageThatWasOvertakenNeverPreempts(t *testing.T) {
	target := newTarget(t, 1)
	d, a, b := startOnBoth(t, plainNode(t), multipathNode(t))
	v := target.block(d, 1, attributes{"reservations": "true"})
	pod := v.Mount(t, a)
	harness.Must(t, v.Detach(t.Context(), a))
	harness.Must(t, v.Attach(t.Context(), b))
	harness.Must(t, v.Detach(t.Context(), b))
	pod.Write(t, "never cut off")
	harness.Must(t, errors.Join(v.Attach(t.Context(), a), v.Stage(once(t), a)))

	harness.WantCode(t, v.Stage(once(t), b), codes.FailedPrecondition, "reserved for an attachment of")
	pod.Write(t, "still the holder")
	a.Reboot(t)
	harness.Must(t, v.Stage(once(t), a))
	v.Publish(t, a, harness.Pod{}).Write(t, "after a reboot, with the same attachment")
}

func TestReservationsOnLIOWithMultipath(t *testing.T) {
	first, second := plainNode(t), multipathNode(t)
	target := newLIO(t, first, second)
	d, a, b := startOnBoth(t, first, second)
	v := target.volume(d, harness.Claim{FsType: "ext4"})
	onePath := target.volume(d, harness.Claim{FsType: "ext4"})
	delete(onePath.Context, "portals")
	old := onePath.Mount(t, a)
	old.Write(t, "first node")

	thaw := first.Freeze(t)
	pod := v.Mount(t, b)
	pod.Want(t, "first node")
	if caches := harness.Shell(t, second.Machine,
		`sort -u /sys/block/sd*/queue/write_cache /sys/block/dm-*/queue/write_cache`); caches != "write back" {
		t.Errorf("the new node's devices have the caches %q, so it would not flush the target's", caches)
	}
	thaw()
	harness.Must(t, onePath.Attach(t.Context(), a))
	harness.Eventually(t, func() error { // once iscsid is back in
		if err := onePath.Stage(once(t), a); !strings.Contains(fmt.Sprint(err), "lost the LUN's reservation") {
			return fmt.Errorf("the old node's stage got: %w", err)
		}
		return nil
	})

	// Each path in turn is the only one, after it has been away.
	for _, portal := range []string{target.IP, target.SecondIP, target.IP} {
		mend := lab.Cut(t, portal, iscsiPort)
		awaitPaths(t, pod, onePathDown)
		pod.Write(t, "without "+portal)
		mend()
		awaitPaths(t, pod, allPathsUp)
	}

	harness.Shell(t, target.Machine, "sync")
	harness.Must(t, errors.Join(target.PowerOff(), target.PowerOn()))
	harness.Shell(t, target.Machine, "targetctl restore")
	pod.Write(t, "after the target's restart")
	wantCutOff(t, old)
	old.Unmount(t)
	pod.Want(t, "after the target's restart")
	awaitPaths(t, pod, allPathsUp)

	onePath.Mount(t, a).Want(t, "after the target's restart")
	wantCutOff(t, pod)
}

func TestATargetWithoutReservationsIsNamed(t *testing.T) {
	guest := multipathNode(t)
	target := newLIO(t, guest)
	harness.Shell(t, target.Machine, "echo 0 >$(echo /sys/kernel/config/target/core/*/disk/attrib/emulate_pr)")
	d := startOn(t, guest, harness.Setup{})
	v := target.volume(d, harness.Claim{})
	harness.Must(t, v.Attach(t.Context(), d.Node))
	harness.WantCode(t, v.Stage(once(t), d.Node), codes.FailedPrecondition, "no SCSI-3 persistent reservations")
	wantNothing(t, guest)
}
