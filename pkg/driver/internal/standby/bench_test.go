package standby_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/test/harness"
)

const interval = 10 * time.Second

func onEachFilesystem(b *testing.B, apart bool, run func(*testing.B, *pair)) {
	for _, fsType := range []string{"xfs", "ext4"} {
		b.Run(fsType, func(b *testing.B) {
			run(b, start(b, disks{fsType: fsType, mib: 6 << 10, direct: true, apart: apart}))
		})
	}
}

// inEachSetting measures what a pod pays for its own node's work, as in a cluster, and what it pays when the standby's
// node also shares its cores and its disk.
func inEachSetting(b *testing.B, run func(*testing.B, *pair)) {
	b.Run("apart", func(b *testing.B) { onEachFilesystem(b, true, run) })
	b.Run("shared", func(b *testing.B) { onEachFilesystem(b, false, run) })
}

// writeAtRandom writes blocks to a file's first bytes until ctx ends, and returns how many, and the longest wait.
func writeAtRandom(
	ctx context.Context, path string, size int64, rest time.Duration,
) (count int64, longest time.Duration, err error) {
	file, err := os.OpenFile(path, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		return 0, 0, err
	}
	block, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	for ; err == nil && ctx.Err() == nil; time.Sleep(rest) {
		count++
		copy(block, strconv.FormatInt(count, 10))
		began := time.Now()
		_, err = file.WriteAt(block, rand.Int64N(size/4096)*4096)
		longest = max(longest, time.Since(began))
	}
	return count, longest, errors.Join(err, unix.Munmap(block), file.Close())
}

// compareLoad runs a load for an interval with a standby and without. Beside the load, a second writer on the same
// filesystem shows the longest pause.
func compareLoad(b *testing.B, p *pair, pod *harness.Target, unit string, load func(time.Duration) float64) {
	v, probe := pod.Volume, pod.Path+"/probe"
	shell(b, `dd if=/dev/zero of="$1" bs=1M count=16 conv=fsync`, probe)
	worst := map[string]time.Duration{}
	measure := func(who string) (rate float64) {
		ctx, stop := context.WithCancel(b.Context())
		var prober errgroup.Group
		var pause, lag time.Duration
		prober.Go(func() (err error) {
			_, pause, err = writeAtRandom(ctx, probe, 16*harness.MiB, 5*time.Millisecond)
			return err
		})
		client := p.on(p.b)
		prober.Go(func() error {
			for poll.Sleep(ctx, 100*time.Millisecond) {
				if report, err := client.Report(ctx); err == nil {
					lag = max(lag, report.Copies[0].Lag)
				}
			}
			return nil
		})
		rate = load(interval)
		stop()
		harness.Must(b, prober.Wait())
		worst[who+"-pause-ms"] = max(worst[who+"-pause-ms"], pause)
		if who == "hawser" {
			worst["lag-ms"] = max(worst["lag-ms"], lag)
		}
		return rate
	}
	p.keep(0, v)
	harness.Compare(b, 2, unit, func() float64 {
		p.keep(interval, v)
		load(interval * 9 / 10) // so that the sample has all of a pass, of a whole interval's writes
		return measure("hawser")
	}, func() float64 {
		harness.Must(b, second(p.on(p.b).Keep(b.Context(), p.setOf(0, v))))
		harness.Must(b, p.on(p.a).Allow(b.Context(), v.ID, nil))
		return measure("baseline")
	})
	for name, took := range worst {
		b.ReportMetric(float64(took.Milliseconds()), name)
	}
}

func BenchmarkRandomWritesWithAStandby(b *testing.B) {
	inEachSetting(b, func(b *testing.B, p *pair) {
		const size, writers = 512 * harness.MiB, 4
		pod := p.Volume(b, harness.Claim{Size: 2 * size}).Mount(b, p.a)
		shell(b, `yes | dd of="$1" bs=1M count=512 iflag=fullblock oflag=direct conv=fsync`, pod.DataPath())
		compareLoad(b, p, pod, "IOPS", func(length time.Duration) float64 {
			ctx, stop := context.WithTimeout(b.Context(), length)
			defer stop()
			var all errgroup.Group
			var total atomic.Int64
			for range writers {
				all.Go(func() error {
					count, _, err := writeAtRandom(ctx, pod.DataPath(), size, 0)
					total.Add(count)
					return err
				})
			}
			harness.Must(b, all.Wait())
			return float64(total.Load()) / length.Seconds()
		})
	})
}

func BenchmarkPgbenchWithAStandby(b *testing.B) {
	inEachSetting(b, func(b *testing.B, p *pair) {
		pod := p.Volume(b, harness.Claim{Size: 1024 * harness.MiB}).Mount(b, p.a)
		run := startPostgres(b, pod)
		run("pgbench", "--initialize", "--scale=10")
		compareLoad(b, p, pod, "tps", func(length time.Duration) float64 {
			out := run("pgbench", "--client=4", "--no-vacuum", "--time="+strconv.Itoa(int(length.Seconds())))
			tps, err := strconv.ParseFloat(regexp.MustCompile(`tps = ([0-9.]+)`).FindStringSubmatch(out)[1], 64)
			harness.Must(b, err)
			return tps
		})
	})
}

// postgresIn returns a program of Postgres that runs as nobody, with its data and its socket in dir.
func postgresIn(t testing.TB, dir, program string, args ...string) *exec.Cmd {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + program)
	if len(found) == 0 {
		t.Fatalf("there is no %s; install Debian's postgresql", program)
	}
	cmd := exec.Command(found[0], args...)
	cmd.Dir, cmd.Env = dir, []string{"PGHOST=" + dir, "PGDATA=" + dir + "/data/pg", "PGDATABASE=postgres"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	return cmd
}

// startPostgres starts the database that the volume holds, or a new one. It listens only on a socket.
func startPostgres(t testing.TB, pod *harness.Target) (run func(program string, args ...string) string) {
	dir, err := os.MkdirTemp("", "postgres") // nobody cannot enter the test's directory
	harness.Must(t, err)
	t.Cleanup(func() { shell(t, `cd "$1"; umount data; rmdir data; rm -r "$1"`, dir) })
	shell(t, `cd "$1"; mkdir data; mount --bind "$2" data; chown 65534 . data; rm -f data/pg/postmaster.pid`, dir, pod.Path)
	run = func(program string, args ...string) string {
		t.Helper()
		out, err := postgresIn(t, dir, program, args...).CombinedOutput()
		if err != nil {
			log, _ := os.ReadFile(dir + "/log")
			t.Fatalf("%s: %v\n%s\n%s", program, err, out, log)
		}
		return strings.TrimSpace(string(out))
	}
	if _, err := os.Stat(dir + "/data/pg"); err != nil {
		run("initdb", "--data-checksums", "--no-sync")
		shell(t, `sync -f "$1"`, pod.Path)
	}
	run("pg_ctl", "start", "--timeout=600", "--log=log", "--options=-h '' -k "+dir+" -c max_wal_size=256MB")
	t.Cleanup(func() { run("pg_ctl", "stop", "--mode=immediate") })
	return run
}

// use returns the CPU time that a server has used, and the memory that is its own.
func (p *pair) use(server *harness.Server) (cpu time.Duration, mib float64) {
	fields := strings.Fields(shell(p.t, `cat /proc/"$1"/task/*/schedstat | awk '{ sum += $1 } END { printf "%.0f ", sum }'
		awk '$1 == "RssAnon:" { print $2 }' /proc/"$1"/status`, server.PID(p.t)))
	nanoseconds, err := strconv.ParseInt(fields[0], 10, 64)
	kib, kibErr := strconv.ParseFloat(fields[1], 64)
	harness.Must(p.t, errors.Join(err, kibErr))
	return time.Duration(nanoseconds), kib / 1024
}

func BenchmarkAHundredIdleStandbys(b *testing.B) {
	onEachFilesystem(b, false, func(b *testing.B, p *pair) {
		var volumes []*harness.Volume
		for range 100 {
			volumes = append(volumes, p.raw(4, 1).Volume)
		}
		measure := func(who string, length time.Duration) {
			cpuA, _ := p.use(p.a)
			cpuB, _ := p.use(p.b)
			time.Sleep(length)
			for name, before := range map[string]time.Duration{"source": cpuA, "standby": cpuB} {
				cpu, mib := p.use(map[string]*harness.Server{"source": p.a, "standby": p.b}[name])
				b.ReportMetric(100*(cpu-before).Seconds()/length.Seconds(), who+"-"+name+"-%core")
				b.ReportMetric(mib, who+"-"+name+"-MiB")
			}
		}
		measure("baseline", interval)
		for _, v := range volumes {
			p.keep(interval, v)
		}
		time.Sleep(interval)
		measure("hawser", 2*interval)
		var lag time.Duration
		for _, v := range volumes {
			lag = max(lag, p.copyOf(v).Lag)
		}
		b.ReportMetric(float64(lag.Milliseconds()), "lag-ms")
		b.ReportMetric(0, "ns/op")
	})
}
