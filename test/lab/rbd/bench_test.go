//go:build lab

package rbd_test

import (
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
)

// bareSteps is the least that puts a filesystem in place and takes it away. It records no client, so nothing could fence it.
const bareSteps = `device=$(rbd map -o noshare "$1"); mount "$device" /mnt; umount /mnt; rbd unmap "$device"`

// sameSteps does by hand what a stage and an unstage do.
const sameSteps = `device=$(rbd map -o noshare "$1"); sys=/sys/bus/rbd/devices/${device#/dev/rbd}
	read -r address <"$sys/client_addr"; read -r id <"$sys/image_id"
	rbd image-meta set "$1" "$address" node
	rados --pool rbd --namespace "$2" lock info "rbd_header.$id" hawser.v1
	blkid -p "$device"; e2fsck -p "$device"; mount "$device" /mnt
	umount /mnt; rbd unmap "$device"
	rbd image-meta remove "$1" "$address"`

// BenchmarkStage takes turns between the driver and the two scripts, in a guest.
func BenchmarkStage(b *testing.B) {
	p := newPlace(b)
	d := harness.Start(b, p.setup(b, 1))
	v := d.Volume(b, harness.Claim{})
	harness.Must(b, v.Attach(b.Context(), d.Node))
	turns := []func(){
		func() {
			harness.Must(b, v.Stage(b.Context(), d.Node))
			harness.Must(b, v.Unstage(b.Context(), d.Node))
		},
		func() { harness.Shell(b, d.Node.Machine, sameSteps, p.spec(imageOf(v.ID)), p.name) },
		func() { harness.Shell(b, d.Node.Machine, bareSteps, p.spec(imageOf(v.ID))) },
	}
	for _, turn := range turns {
		turn()
	}
	var spent [3]time.Duration
	for b.Loop() {
		for i, turn := range turns {
			start := time.Now()
			turn()
			spent[i] += time.Since(start)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(spent[0].Seconds()/float64(b.N), "s/op")
	b.ReportMetric(float64(spent[0])/float64(spent[1]), "x-same-steps")
	b.ReportMetric(float64(spent[0])/float64(spent[2]), "x-bare-steps")
}
