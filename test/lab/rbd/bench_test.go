//go:build lab

package rbd_test

import (
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

// bareSteps is the least that puts a filesystem in place and takes it away. It records no client, so nothing could
// fence it.
const bareSteps = `device=$(rbd map -o noshare "$1"); mount "$device" /mnt; umount /mnt; rbd unmap "$device"`

// sameSteps does by hand what a stage and an unstage do.
const sameSteps = `device=$(rbd map -o noshare "$1"); sys=/sys/bus/rbd/devices/${device#/dev/rbd}
	read -r address <"$sys/client_addr"; read -r id <"$sys/image_id"
	rbd image-meta set "$1" "$address" node
	rados --pool rbd --namespace "$2" lock info "rbd_header.$id" hawser.v1
	blkid -p "$device"; mount "$device" /mnt
	umount /mnt; rbd unmap "$device"
	rbd image-meta remove "$1" "$address"`

func BenchmarkStage(b *testing.B) {
	p := newPlace(b)
	d := harness.Start(b, p.setup(b, 1))
	v := d.Volume(b, harness.Claim{})
	harness.Must(b, v.Attach(b.Context(), d.Node))
	b.Run("same-steps", func(b *testing.B) { lab.CompareStage(b, v, d.Node, sameSteps, p.spec(imageOf(v.ID)), p.name) })
	b.Run("bare-steps", func(b *testing.B) { lab.CompareStage(b, v, d.Node, bareSteps, p.spec(imageOf(v.ID))) })
	b.Run("profile", func(b *testing.B) { lab.ProfileStage(b, v, d.Node) })
}
