package mobility

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/s3"
)

// bucket is an S3 server, with its address at each distance.
type bucket struct {
	s3.Server
	at map[string]string
}

var distances = []string{"near", "far"}

// startWithBucket gives a node the targets near0, far0, near1 and so on, so that each round can make a first backup.
func startWithBucket(b *testing.B) (node, bucket) {
	server := s3.Start(b)
	at := map[string]string{"near": server.Address, "far": server.Delayed(b, 30*time.Millisecond)}
	config := "backups:\n  warm: " + s3Target(b, server.Address, s3.Bucket, s3Secret()) + "\n"
	for distance, address := range at {
		for i := range *rounds {
			name, target := fmt.Sprint(distance, i), s3Target(b, address, s3.Bucket, s3Secret())
			config += fmt.Sprintf("  %s: %s\n", name, strings.Replace(target, "prod", name, 1))
		}
	}
	mountXFS(b)
	n := startNode(b, "n", config, "--v", "0")
	backUp(b, n.Volume(b, harness.Claim{}), "warm") // a new server stalls the first backup for several seconds
	return n, bucket{server, at}
}

func BenchmarkBackup(b *testing.B) {
	var s3s bucket
	start := func(b *testing.B) (n node) { n, s3s = startWithBucket(b); return n }
	eachSample(b, start, func(b *testing.B, n node, s sample) {
		b.Cleanup(func() { harness.Must(b, os.RemoveAll(n.dir+"/restic")) })
		shell(b, `sync -f "$1"`, n.dir)
		for _, distance := range distances {
			var id string
			var restic s3.Restic
			backups, repositories := 0, 0
			b.Run(distance+"/first", func(sub *testing.B) {
				harness.Compare(sub, *rounds, "ms", func() float64 {
					backups++
					return settled(b, func() { id = backUp(b, s.Volume, fmt.Sprint(distance, backups-1)) })
				}, func() float64 {
					repositories++
					restic = s3.NewRestic(b, s3s.at[distance], fmt.Sprint("restic-", distance, repositories))
					return settled(b, func() { restic(`restic -q init; restic -q backup "$1"`, s.path) })
				})
			})
			b.Run(distance+"/restore", func(sub *testing.B) {
				// Files are removed only at the end, since xfs frees their inodes in the background.
				harness.Compare(sub, *rounds, "ms", func() float64 {
					var restored *harness.Volume
					took := settled(b, func() { restored = n.Volume(b, s.from(id)) })
					if s.Block {
						harness.Must(b, restored.Delete(b.Context()))
					}
					return took
				}, func() float64 {
					to := filepath.Join(n.dir, "restic", harness.NewName("round"))
					took := settled(b, func() { restic(`restic -q restore latest --sparse --target "$1"; sync -f "$1"`, to) })
					if s.Block {
						harness.Must(b, os.RemoveAll(to))
					}
					return took
				})
			})
		}
	})
}

// BenchmarkLaterBackup changes a thousandth of an image before each backup, in pieces of one size at random places.
// The image repeats itself, which shortens only the first backups.
func BenchmarkLaterBackup(b *testing.B) {
	n, s3s := startWithBucket(b)
	size := int64(scaled(5120)) * harness.MiB
	pod := n.Volume(b, harness.Claim{Block: true, Size: size}).Mount(b, n.Node)
	shell(b, `head -c 64M /dev/urandom >"$3"; for i in $(seq $(($2 / 64))); do cat "$3"; done |
		dd of="$1" bs=4M iflag=fullblock oflag=direct status=none`, pod.Path, fmt.Sprint(size/harness.MiB), harness.Dir(b)+"/noise")
	restic, image := s3.NewRestic(b, s3s.Address, "restic"), n.dir+"/disk/"+strings.TrimPrefix(pod.Volume.ID, "v1:disk:")
	backUp(b, pod.Volume, "near0")
	restic(`restic -q init; restic -q backup "$1"`, image)
	for _, piece := range []int64{256 * harness.KiB, 4 * harness.KiB} {
		b.Run(fmt.Sprint(piece/harness.KiB, "KiB"), func(sub *testing.B) {
			calls, added := 0, map[string][]float64{}
			measure := func(who string, work func()) float64 {
				for i := int64(0); calls%2 == 0 && i < size/1000; i += piece { // once for both sides of a round
					change := harness.Pattern(harness.NewName("change"), int(piece))
					harness.Must(b, machine.Local.WriteAt(pod.Path, rand.Int64N(size-piece)&^4095, change))
				}
				calls++
				before, took := bucketSize(b, s3s.Server), settled(b, work)
				added[who] = append(added[who], float64(bucketSize(b, s3s.Server)-before)/harness.MiB)
				return took
			}
			harness.Compare(sub, *rounds, "ms", func() float64 {
				return measure("hawser", func() { backUp(b, pod.Volume, "near0") })
			}, func() float64 {
				return measure("baseline", func() { restic(`restic -q backup "$1"`, image) })
			})
			for who, sizes := range added {
				sub.ReportMetric(harness.Median(sizes), who+"-MiB")
			}
		})
	}
}

// BenchmarkSparseBackup has the same 64 MiB of data in images of two sizes.
func BenchmarkSparseBackup(b *testing.B) {
	config, _ := directoryTarget(b)
	mountXFSOf(b, "2400G")
	n := startNode(b, "n", config, "--v", "0")
	for _, size := range []int64{harness.GiB, 1024 * harness.GiB} {
		b.Run(fmt.Sprint(size/harness.GiB, "GiB"), func(sub *testing.B) {
			pod := n.Volume(b, harness.Claim{Block: true, Size: size}).Mount(b, n.Node)
			write := func(pieces int64) {
				for i := range pieces {
					data := harness.Pattern(harness.NewName("piece"), harness.MiB)
					harness.Must(b, machine.Local.WriteAt(pod.Path, size/pieces*i, data))
				}
			}
			var id string
			measure := func(name string, work func()) {
				sub.ReportMetric(peakOfChild(b, func() { sub.ReportMetric(settled(b, work), name+"-ms") }), name+"-MiB")
			}
			sub.ReportMetric(0, "ns/op")
			write(64)
			measure("backup", func() { backUp(b, pod.Volume, "nas") })
			write(4)
			measure("later", func() { id = backUp(b, pod.Volume, "nas") })
			measure("restore", func() { n.Volume(b, sample{Volume: pod.Volume}.from(id)) })
			sub.ReportMetric(settled(b, func() { _, err := n.hawserBackup(b, "verify", id); harness.Must(b, err) }), "verify-ms")
		})
	}
}

func bucketSize(b *testing.B, server s3.Server) (size int64) {
	for object := range server.ListObjects(b.Context(), s3.Bucket, minio.ListObjectsOptions{Recursive: true}) {
		harness.Must(b, object.Err)
		size += object.Size
	}
	return size
}

// peakOfChild returns the most MiB that a hawser-backup had resident during work.
func peakOfChild(b *testing.B, work func()) (peak float64) {
	var done atomic.Bool
	var watcher errgroup.Group
	watcher.Go(func() error {
		for ; !done.Load(); time.Sleep(50 * time.Millisecond) {
			for _, pid := range children(b, backup.Verb("")) {
				var kibibytes float64
				status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
				_, rest, _ := strings.Cut(string(status), "VmHWM:")
				_, _ = fmt.Sscan(rest, &kibibytes) // it may have ended
				peak = max(peak, kibibytes/1024)
			}
		}
		return nil
	})
	work()
	done.Store(true)
	harness.Must(b, watcher.Wait())
	return peak
}

func BenchmarkBackupMemory(b *testing.B) {
	mountXFS(b)
	n := startNode(b, "n", "backups: {s3: "+s3Target(b, s3.Start(b).Address, s3.Bucket, s3Secret())+"}")
	pod := n.Volume(b, harness.Claim{Block: true, Size: 10 * harness.GiB}).Mount(b, n.Node)
	shell(b, halfText, pod.Path, fmt.Sprint(scaled(10240)))
	var id string
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(peakOfChild(b, func() { id = backUp(b, pod.Volume, "s3") }), "backup-MiB")
	b.ReportMetric(peakOfChild(b, func() { n.Volume(b, sample{Volume: pod.Volume}.from(id)) }), "restore-MiB")
}
