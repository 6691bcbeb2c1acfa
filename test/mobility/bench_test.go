package mobility

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

var (
	rounds  = flag.Int("bench.rounds", 5, "how many rounds a comparison takes")
	percent = flag.Int("bench.percent", 100, "how much of their usual data the benchmarks use")
)

func scaled(usual int) int { return usual * *percent / 100 }

// sample is data to copy, and the place where its store keeps it.
type sample struct {
	*harness.Volume
	path string
}

// halfText writes this many MiB, of which every other one compresses well.
const halfText = `for i in $(seq $(($2 / 2))); do head -c 1M /dev/urandom; seq ${i}000000 ${i}999999 | head -c 1M; done |
	dd of="$1" bs=4M iflag=fullblock conv=notrunc,fsync status=none`

func eachSample(b *testing.B, start func(*testing.B) node, run func(*testing.B, node, sample)) {
	for name, claim := range map[string]harness.Claim{
		"image": {Block: true, Size: 2 * harness.GiB}, "files": {Parameters: directory, Size: harness.GiB},
	} {
		b.Run(name, func(b *testing.B) {
			n := start(b)
			pod := n.Volume(b, claim).Mount(b, n.Node)
			if claim.Block {
				shell(b, halfText, pod.Path, fmt.Sprint(scaled(1024)))
			}
			for i := 0; i < scaled(100_000) && !claim.Block; i++ {
				file := fmt.Sprintf("%s/%03d/%d", pod.Path, i/200, i)
				harness.Must(b, errors.Join(os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, harness.Pattern(file, 1024), 0o644)))
			}
			pod.Unmount(b)
			run(b, n, sample{pod.Volume, n.dir + "/disk/" + strings.TrimPrefix(pod.Volume.ID, "v1:disk:")})
		})
	}
}

func (s sample) from(id string) harness.Claim {
	return harness.Claim{FromSnapshot: id, Block: s.Block, Size: s.Capacity, Parameters: s.Parameters}
}

// settled times work that starts with nothing waiting to be written.
func settled(b *testing.B, work func()) float64 {
	shell(b, `sync -f "$1"`, harness.Dir(b))
	return harness.Timed(b, func() error { work(); return nil })
}

// startSSH returns the command by which rsync reaches an sshd of the benchmark's own, and its host.
func startSSH(b *testing.B) (ssh, host string) {
	dir, host := harness.SecretDir(b, nil), harness.LoopbackIP()
	shell(b, `cd "$1"; mkdir -p /run/sshd; ssh-keygen -qt ed25519 -N '' -f key`, dir)
	server, err := machine.Local.Start(machine.Command{Args: []string{
		"/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", dir + "/key", "-o", "ListenAddress=" + host + ":2222",
		"-o", "AuthorizedKeysFile=" + dir + "/key.pub", "-o", "StrictModes=no", "-o", "PidFile=none",
	}}, dir+"/log")
	harness.Must(b, err)
	b.Cleanup(func() { _, _ = server.Kill() })
	ssh = "ssh -F none -p 2222 -i " + dir + "/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=" + dir + "/known"
	harness.Eventually(b, func() error { _, err := machine.Local.Run("sh", "-c", ssh+" "+host+" true"); return err })
	return ssh, host
}

// BenchmarkCopyBetweenNodes ends both sides with their data synced.
func BenchmarkCopyBetweenNodes(b *testing.B) {
	var p pair
	eachSample(b, func(b *testing.B) node { p = startPair(b); return p.a }, func(b *testing.B, _ node, s sample) {
		claim := s.from(snapshot(b, s.Volume))
		ssh, host := startSSH(b)
		harness.Compare(b, *rounds, "ms", func() float64 {
			return settled(b, func() { p.b.Volume(b, claim) })
		}, func() float64 {
			to := harness.SecretDir(b, nil)
			return settled(b, func() { shell(b, `rsync -aHAX --sparse -e "$1" "$2" "$3"; sync -f "$3"`, ssh, host+":"+s.path, to) })
		})
	})
}
