//go:build lab

package nfs_test

import (
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

func BenchmarkStage(b *testing.B) {
	for _, version := range []string{"3", "4.1"} {
		b.Run("v"+version, func(b *testing.B) {
			e := newExport(b)
			d := start(b, e.setup(b, version))
			v := d.Volume(b, harness.Claim{})
			address := lab.IP + ":" + e.path() + "/" + strings.TrimPrefix(v.ID, "v1:shares:")
			lab.CompareStage(b, v, d.Node, `mount -t nfs -o "nfsvers=$1" "$2" /mnt; umount /mnt`, version, address)
		})
	}
	b.Run("profile", func(b *testing.B) {
		d := start(b, newExport(b).setup(b, "4.1"))
		lab.ProfileStage(b, d.Volume(b, harness.Claim{}), d.Node)
	})
}
