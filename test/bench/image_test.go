package bench

import (
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// BenchmarkImageBesideHost compares small random I/O on an image volume with that on the filesystem beneath it,
// as Hawser sets the volume up and with each change that might narrow the gap.
func BenchmarkImageBesideHost(b *testing.B) {
	d, host := start(b, ""), scratch(b, "host")
	for _, change := range []string{
		"as-staged", "preallocated", "nomerges=2", "rq_affinity=2", "iostats=0", "scheduler=mq-deadline",
	} {
		b.Run(change, func(b *testing.B) {
			v := d.Volume(b, harness.Claim{Size: harness.GiB})
			pod := v.Mount(b, d.Node)
			if change == "preallocated" {
				shell(b, `fallocate --length 1G "$1"`, onHost(d, v))
			}
			restore := func() {}
			if setting, value, ok := strings.Cut(change, "="); ok {
				restore = setQueue(b, pod.Path, setting, value)
			}
			for _, pattern := range []string{"randread", "randwrite"} {
				b.Run(pattern, func(b *testing.B) {
					on := func(dir string) func() float64 {
						fio(b, dir, pattern, "4k") // lays the file out
						return func() float64 { return fio(b, dir, pattern, "4k") }
					}
					harness.Compare(b, 15, "MiB/s", on(pod.Path), on(host))
				})
			}
			restore()
			harness.Must(b, tearDown(b, pod))
		})
	}
}

// setQueue changes the loop device under a mount. The setting would outlast its volume.
func setQueue(b *testing.B, mount, setting, value string) (restore func()) {
	file := shell(b, `echo "/sys/dev/block/$(mountpoint -d "$1")/queue/$2"`, mount, setting)
	old := shell(b, `sed 's/.*\[\(.*\)\].*/\1/' "$1"; echo "$2" >"$1"`, file, value)
	return func() { shell(b, `echo "$2" >"$1"`, file, old) }
}

// BenchmarkPgbench compares a database's commits on an image volume with those on the filesystem beneath it.
func BenchmarkPgbench(b *testing.B) {
	for _, fsType := range []string{"ext4", "xfs"} {
		b.Run(fsType, func(b *testing.B) {
			d := start(b, "")
			pod := d.Volume(b, harness.Claim{Size: 4 * harness.GiB, FsType: fsType}).Mount(b, d.Node)
			harness.ComparePgbench(b, machine.Local, 10, 11, pod.Path, scratch(b, "host"))
		})
	}
}
