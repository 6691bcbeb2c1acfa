//go:build lab

package iscsi_test

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
)

// addTwin is addDisk for a disk with the WWID that the name stands for.
func (g target) addTwin(number int, name, label string) string {
	g.t.Helper()
	file := g.addDisk(number, labelled(label))
	g.admin(fmt.Sprintf("--mode logicalunit --op update --lun %d --params scsi_id=%s", number, name))
	return file
}

func TestASecondDiskWithOneWWIDIsRefused(t *testing.T) {
	for name, c := range map[string]struct {
		node  func(testing.TB) *lab.Guest
		extra attributes
		wwid  string
	}{"multipath": {multipathNode, twoPortals, "aa01"}, "plain": {plainNode, nil, "aa02"}} {
		t.Run(name, func(t *testing.T) {
			guest, a, b := c.node(t), newTarget(t), newTarget(t)
			a.addTwin(1, c.wwid, "a")
			untouched := []string{b.addTwin(1, c.wwid, "twin"), a.addTwin(2, c.wwid, "twin")}
			d := startOn(t, guest, harness.Setup{})
			first := a.block(d, 1, c.extra).Mount(t, d.Node)

			stop := keepWriting(t, first)
			second := b.block(d, 1, c.extra)
			for _, v := range []*harness.Volume{second, a.block(d, 2, c.extra), second} {
				harness.WantCode(t, v.Stage(once(t), d.Node), codes.FailedPrecondition, "same WWID", "LUN 1 of "+a.iqn)
				wantCount(t, guest, disks, 1+len(c.extra))
			}
			stop()
			for _, file := range untouched {
				harness.WantData(t, machine.Local, file, 0, labelled("twin"))
			}
			awaitPaths(t, first, allPathsUp)

			first.Unmount(t)
			second.Mount(t, d.Node).Want(t, "twin")
		})
	}
}

// Hawser cannot keep the host from logging in to a twin.
func TestAMapWithAForeignDiskIsNamedAndSpared(t *testing.T) {
	guest, ours, theirs := multipathNode(t), newTarget(t), newTarget(t)
	ours.addTwin(1, "aa03", "ours")
	theirs.addTwin(1, "aa03", "theirs")
	d := startOn(t, guest, harness.Setup{})
	pod := ours.block(d, 1, twoPortals).Mount(t, d.Node)

	node := fmt.Sprintf("iscsiadm -m node -T %s -p %s -I default ", theirs.iqn, lab.IP)
	harness.Shell(t, guest.Machine, node+"-o new; "+node+"--login")
	t.Cleanup(func() {
		harness.Shell(t, guest.Machine, `multipathd del maps; `+node+"--logout; "+node+"-o delete")
	})
	harness.Eventually(t, func() error {
		problems, err := pod.Health(t.Context())
		if text := fmt.Sprint(problems); !strings.Contains(text, "DATA_LOSS") || !strings.Contains(text, theirs.iqn) {
			return fmt.Errorf("the health is %v, error %w", problems, err)
		}
		return nil
	})
	harness.WantCode(t, pod.Volume.Stage(once(t), d.Node), codes.FailedPrecondition, "also holds", theirs.iqn)

	pod.Unmount(t)
	wantCount(t, guest, disks, 1)
	wantCount(t, guest, dmMaps+"/slaves/*", 1)
}
