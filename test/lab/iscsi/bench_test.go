//go:build lab

package iscsi_test

import (
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

// What an administrator would type for one LUN, with no discovery. Without probe and remove, nothing checks
// what the disk holds, and its session must have no other LUN.
const (
	login = `node="iscsiadm -m node -T $1 -p $2"; $node -o new; $node --login
		until sys=(/sys/class/iscsi_session/*/device/target*/*/block/*) && disk=/dev/${sys##*/} && [ -b "$disk" ]
		do sleep 0.01; done;`
	probe  = `blkid -p "$disk";`
	mount  = `mount "$disk" /mnt; umount /mnt;`
	remove = `echo 1 >"$sys/device/delete";`
	logout = `$node --logout; $node -o delete`
)

func BenchmarkStage(b *testing.B) {
	guest, target := plainNode(b), newTarget(b)
	target.addDisk(1, nil)
	d := startOn(b, guest, harness.Setup{})
	v := target.filesystem(d, 1, nil)
	b.Run("same-steps", func(b *testing.B) {
		lab.CompareStage(b, v, d.Node, login+probe+mount+remove+logout, target.iqn, lab.IP)
	})
	b.Run("bare-steps", func(b *testing.B) { lab.CompareStage(b, v, d.Node, login+mount+logout, target.iqn, lab.IP) })
	b.Run("profile", func(b *testing.B) { lab.ProfileStage(b, v, d.Node) })
}
