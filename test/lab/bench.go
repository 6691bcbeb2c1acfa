package lab

import (
	"errors"
	"path"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
)

const stageRounds = 15

// timeStage leaves out kubelet's search of the mount table, which is no part of a driver's time.
func timeStage(b *testing.B, v *harness.Volume, node *harness.Server) float64 {
	harness.Shell(b, node.Machine, "udevadm settle")
	return harness.Timed(b, func() error {
		return errors.Join(v.Stage(b.Context(), node), v.CallUnstage(b.Context(), node))
	})
}

// CompareStage takes turns between a stage and unstage of the volume and a bash script, which is timed from within.
// Both start with udev idle, and have run once before. The server logs at its default level.
func CompareStage(b *testing.B, v *harness.Volume, node *harness.Server, script string, args ...string) {
	node.Args = []string{"--v", "0"}
	node.Restart(b)
	hawser := func() float64 { return timeStage(b, v, node) }
	timed := "udevadm settle; start=${EPOCHREALTIME/./}\n{\n" + script + "\n} >/dev/null 2>&1; echo $((${EPOCHREALTIME/./} - start))"
	byHand := func() float64 {
		microseconds, err := strconv.ParseFloat(harness.Shell(b, node.Machine, `bash -ec "$@"`, append([]string{timed, "bash"}, args...)...), 64)
		harness.Must(b, err)
		return microseconds / 1000
	}
	hawser()
	byHand()
	harness.Compare(b, stageRounds, "ms", hawser, byHand)
}

var loggedStep = regexp.MustCompile(`"(?:Ran a program|Wrote to the kernel)" name="(.*?)".* took="(.*?)"`)

// ProfileStage divides the mean time of a stage and unstage among the programs and sysfs writes that the server logs.
func ProfileStage(b *testing.B, v *harness.Volume, node *harness.Server) {
	node.Args = []string{"--v", "4"}
	node.Restart(b)
	timeStage(b, v, node)
	earlier, total := len(node.Log()), 0.0
	for range stageRounds {
		total += timeStage(b, v, node) / stageRounds
	}
	steps := map[string]time.Duration{}
	for _, step := range loggedStep.FindAllStringSubmatch(node.Log()[earlier:], -1) {
		took, err := time.ParseDuration(step[2])
		harness.Must(b, err)
		steps[path.Base(step[1])] += took / stageRounds
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(total, "total-ms")
	for name, took := range steps {
		b.ReportMetric(float64(took.Milliseconds()), name+"-ms")
	}
}
