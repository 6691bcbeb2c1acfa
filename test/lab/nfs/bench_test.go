//go:build lab

package nfs_test

import (
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

// BenchmarkStage times a stage and an unstage, in turns with mount and umount from a shell.
func BenchmarkStage(b *testing.B) {
	for _, version := range []string{"3", "4.1"} {
		b.Run("v"+version, func(b *testing.B) {
			e := newExport(b)
			d := start(b, e.setup(b, version))
			v := d.Volume(b, harness.Claim{})
			address := lab.IP + ":" + e.path() + "/" + strings.TrimPrefix(v.ID, "v1:shares:")
			round := func() (hawser, shell time.Duration) {
				began := time.Now()
				must(b, v.Stage(b.Context(), d.Node))
				must(b, v.Unstage(b.Context(), d.Node))
				hawser = time.Since(began)
				harness.Shell(b, d.Node.Machine, `mount -t nfs -o "nfsvers=$1" "$2" "$3"; umount "$3"`, version, address, v.StagingPath(d.Node))
				return hawser, time.Since(began) - hawser
			}
			round() // loads the modules
			var hawser, shell time.Duration
			for b.Loop() {
				ours, theirs := round()
				hawser, shell = hawser+ours, shell+theirs
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(hawser.Milliseconds())/float64(b.N), "hawser-ms")
			b.ReportMetric(float64(shell.Milliseconds())/float64(b.N), "shell-ms")
			b.ReportMetric(float64(hawser)/float64(shell), "ratio")
		})
	}
}
