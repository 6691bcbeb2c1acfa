package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// A pod makes ten small writes a second to one of the files, which hold 256 MiB together.
func BenchmarkSnapshotOfADirectoryInUse(b *testing.B) {
	for _, c := range []struct {
		filesystem string
		files      int
	}{{"ext4", 1}, {"ext4", 4096}, {"xfs", 1}} {
		b.Run(fmt.Sprint(c.filesystem, "-", c.files), func(b *testing.B) {
			d := start(b, byHand(b, "store", "mkfs."+c.filesystem, "4G"))
			pod := harness.NewPodCgroup(b, machine.Local)
			v := d.Volume(b, harness.Claim{Size: harness.GiB, Parameters: map[string]string{"layout": "directory"}})
			harness.Must(b, v.Stage(b.Context(), d.Node))
			path := v.Publish(b, d.Node, pod.Pod()).Path
			shell(b, `cd "$1"; head -c 256M /dev/urandom | split -d -a 4 -b $2; sync -f .; sleep 4`,
				path, fmt.Sprint(256*harness.MiB/c.files))
			pod.Start(b, "sh", "-c", `while sleep 0.1; do date +%N 1<>"$0/x0000"; done`, path)
			written := func() (bytes float64) {
				_, err := fmt.Sscan(shell(b, `sed -n 's/wchar://p' /proc/$1/io`, d.Node.PID(b)), &bytes)
				harness.Must(b, err)
				return bytes / harness.MiB
			}
			var pauses, writes []float64
			for range 5 {
				before, ended := written(), make(chan error, 1)
				go func() { _, err := v.Snapshot(b.Context(), ""); ended <- err }()
				var longest time.Duration
				for running := time.Now(); len(ended) == 0; time.Sleep(time.Millisecond) {
					if !pod.Paused() {
						running = time.Now()
					}
					longest = max(longest, time.Since(running))
				}
				harness.Must(b, <-ended)
				pauses, writes = append(pauses, longest.Seconds()*1000), append(writes, written()-before)
			}
			b.ReportMetric(harness.Median(pauses), "ms-paused")
			b.ReportMetric(harness.Median(writes), "MiB-written")
		})
	}
}
