//go:build lab

// Package pgbench_test times a database on an LVM thin volume, in a guest.
package pgbench_test

import (
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

func TestMain(m *testing.M) { lab.MainWithPostgres(m) }

// BenchmarkPgbench compares a thin volume with the guest's own filesystem, which is on a disk of the same kind.
func BenchmarkPgbench(b *testing.B) {
	guest := lab.Node(b, 1)
	guest.AtBoot(b, lab.ThinPool)
	guest.AtBoot(b, "tar -C / --skip-old-files --keep-directory-symlink -xf /lab/postgres.tar; mkdir -p /srv/host")
	d := harness.Start(b, harness.Setup{
		Config: "stores: {thin: {backend: local, volumeGroup: lab, thinPool: pool}}",
		Nodes:  []harness.Host{guest.Host()},
	})
	pod := d.Volume(b, harness.Claim{Size: harness.GiB}).Mount(b, d.Node)
	harness.ComparePgbench(b, guest.Machine, 1, 11, pod.Path, "/srv/host")
}
