package mobility

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// BenchmarkOneDirectory shows whether what a file costs grows with the size of its directory.
func BenchmarkOneDirectory(b *testing.B) {
	for _, files := range []int{scaled(10_000), scaled(500_000)} {
		b.Run(fmt.Sprint(files), func(b *testing.B) { timeOneDirectory(b, files) })
	}
}

func timeOneDirectory(b *testing.B, files int) {
	// One filesystem holds every copy, and unmounting it is far quicker than removing them.
	dir := harness.Dir(b)
	shell(b, `truncate -s 30G "$1.img"; mkfs.xfs -q "$1.img"; mount -o loop "$1.img" "$1"; rm "$1.img"`, dir)
	b.Cleanup(func() { harness.Must(b, machine.Local.Unmount(dir)) })
	p, claim := startPair(b), harness.Claim{Parameters: directory, Size: 3 * harness.GiB}
	pod := p.a.Volume(b, claim).Mount(b, p.a.Node)
	for i := range files {
		harness.Must(b, os.WriteFile(fmt.Sprint(pod.Path, "/", i), fmt.Appendf(nil, "%40d", i), 0o644))
	}
	b.ReportMetric(0, "ns/op")
	step := func(name string, work func()) { b.ReportMetric(settled(b, work)*1000/float64(files), name+"-µs/file") }
	step("stats", func() { _, err := pod.Usage(b.Context(), csi.VolumeUsage_BYTES); harness.Must(b, err) })

	restored, cloned := claim, claim
	var copied *harness.Volume
	step("snapshot", func() { restored.FromSnapshot = snapshot(b, pod.Volume) })
	step("other-node", func() { copied = p.b.Volume(b, restored) })
	step("delete", func() { harness.Must(b, copied.Delete(b.Context())) })
	harness.Must(b, p.a.DeleteSnapshot(b.Context(), restored.FromSnapshot))
	cloned.FromVolume = pod.Volume.ID
	step("clone", func() { copied = p.a.Volume(b, cloned) })
	harness.Must(b, copied.Delete(b.Context()))
	for name, n := range map[string]node{"source": p.a, "target": p.b} {
		peak := harness.Shell(b, n.Node.Machine, `awk '/VmHWM/ { print $2 }' /proc/$1/status`, n.Node.PID(b))
		var kibibytes float64
		_, err := fmt.Sscan(peak, &kibibytes)
		harness.Must(b, err)
		b.ReportMetric(kibibytes/1024, name+"-peak-MiB")
	}

	to := harness.SecretDir(b, nil)
	var peak float64
	step("first-pass", func() { peak = movePass(b, pod.Path, to, false) })
	step("final-pass", func() { peak = max(peak, movePass(b, pod.Path, to, true)) })
	b.ReportMetric(peak, "mover-peak-MiB")
}

// movePass returns the most MiB that either end had resident.
func movePass(b *testing.B, from, to string, final bool) (peak float64) {
	key, err := mover.NewKey()
	harness.Must(b, err)
	keyFile, address := harness.SecretDir(b, map[string]string{"key": string(key)})+"/key", harness.FreeAddress()
	var output strings.Builder
	sender := exec.CommandContext(b.Context(), harness.Binary(b), "mover", from, "--key", keyFile, "--listen", address)
	receiver := exec.Command(harness.Binary(b), "mover", to, "--key", keyFile, "--from", address,
		fmt.Sprint("--final=", final))
	receiver.Stderr = &output
	if err := errors.Join(sender.Start(), receiver.Run()); err != nil {
		b.Fatalf("%v: %s", err, &output)
	}
	harness.Must(b, sender.Wait())
	for _, end := range []*exec.Cmd{sender, receiver} {
		usage, _ := end.ProcessState.SysUsage().(*syscall.Rusage)
		peak = max(peak, float64(usage.Maxrss)/1024)
	}
	return peak
}
