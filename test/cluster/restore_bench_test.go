//go:build cluster

package cluster

import (
	"fmt"
	"testing"
	"time"
)

// BenchmarkRestore measures how much longer Postgres acknowledges nothing in a restore than in a restart of its pod.
func BenchmarkRestore(b *testing.B) {
	for name, mebibytes := range map[string]int{"100MiB": 100, "5GiB": 5 << 10} {
		b.Run(name, func(b *testing.B) {
			check(b, installFully())
			ns := newNamespace(b)
			db := (&postgres{ns: ns, replicas: 1, size: fmt.Sprint(mebibytes+mebibytes/8+256, "Mi")}).start()
			ns.sh("db-0", fmt.Sprintf("dd if=/dev/urandom of=/data/ballast bs=1M count=%d conv=fsync", mebibytes))
			pause := func(during func()) time.Duration {
				began := db.awaitWrites(0).at
				during()
				db.awaitReady()
				return db.longestPause(0, began)
			}
			restart := pause(func() { ns.remove("pod/db-0") })
			backedUp := db.backUp()
			began := time.Now()
			restore := pause(func() { ns.kubectlHawser("restore", "statefulset/db", "--apply") })
			b.ReportMetric(time.Since(began).Seconds(), "command-s")
			db.expectRows(0, backedUp)
			b.ReportMetric(restart.Seconds(), "restart-s")
			b.ReportMetric(restore.Seconds(), "down-s")
			b.ReportMetric((restore - restart).Seconds(), "beyond-restart-s")
			b.ReportMetric(0, "ns/op")
		})
	}
}
