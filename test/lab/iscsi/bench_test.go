//go:build lab

package iscsi_test

import (
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

// byHand is what an administrator would type for one LUN, less the discovery. It prints how many microseconds that took.
const byHand = `node="iscsiadm -m node -T $1 -p $2" start=${EPOCHREALTIME/./}
	$node -o new >/dev/null
	$node --login >/dev/null
	until disk=(/sys/class/iscsi_session/*/device/target*/*/block/*) && [ -b "/dev/${disk##*/}" ]; do sleep 0.01; done
	mount "/dev/${disk##*/}" /mnt
	umount /mnt
	$node --logout >/dev/null
	$node -o delete
	echo $((${EPOCHREALTIME/./} - start))`

// BenchmarkStageAndUnstage takes turns between the driver and the same steps from a shell, on a LUN that holds an ext4.
func BenchmarkStageAndUnstage(b *testing.B) {
	guest, target := plainNode(b), newTarget(b)
	target.addDisk(1, nil)
	d := startOn(b, guest, harness.Setup{})
	v := target.filesystem(d, 1, nil)
	v.Mount(b, d.Node).Unmount(b)

	var driver, shell time.Duration
	for b.Loop() {
		harness.Shell(b, guest.Machine, "udevadm settle")
		start := time.Now()
		harness.Must(b, v.Stage(b.Context(), d.Node))
		harness.Must(b, v.Unstage(b.Context(), d.Node))
		driver += time.Since(start)

		harness.Shell(b, guest.Machine, "udevadm settle")
		took, err := time.ParseDuration(harness.Shell(b, guest.Machine, `bash -ec "$1" bash "$2" "$3"`, byHand, target.iqn, lab.IP) + "us")
		harness.Must(b, err)
		shell += took
	}
	b.ReportMetric(float64(driver)/float64(b.N), "ns/op")
	b.ReportMetric(float64(shell)/float64(b.N), "baseline-ns/op")
	b.ReportMetric(float64(driver)/float64(shell), "x-baseline")
}
