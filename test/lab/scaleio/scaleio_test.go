//go:build lab

// Package scaleio_test runs the ScaleIO simulator's suites inside a guest, whose kernel has dm-crypt.
// Its nodes share that kernel, so nothing here reboots a node or opens a volume on two.
package scaleio_test

import (
	"flag"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m, "./test/vendors.test") }

func TestEncryptedConformance(t *testing.T) {
	runInGuest(t, "^TestConformance$/scaleio/^(Data|ReadOnly|Killed|Growth|Copies)$", "-matrix.sample")
}

func TestEncryptedStorm(t *testing.T) { runInGuest(t, "^TestStorm$/scaleio") }

func runInGuest(t *testing.T, tests string, flags ...string) {
	flag.Visit(func(f *flag.Flag) {
		if strings.HasPrefix(f.Name, "storm.") {
			flags = append(flags, "-"+f.Name+"="+f.Value.String())
		}
	})
	guest, logPath := lab.Node(t, 1), filepath.Join("/var/tmp", t.Name()+".log")
	process, err := guest.Start(machine.Command{
		Args: append([]string{"vendors.test", "-test.v", "-test.run", tests, "-encrypted"}, flags...),
		Env:  []string{"CI=true", "TMPDIR=/var/tmp", harness.BinaryVariable + "=/usr/local/bin/hawser"},
	}, logPath)
	harness.Must(t, err)
	var status string
	for status == "" {
		time.Sleep(time.Second)
		status, err = process.Status()
		harness.Must(t, err)
	}
	output, err := guest.ReadFile(logPath)
	harness.Must(t, err)
	t.Log(string(output))
	if status != "exit status 0" || !strings.Contains(string(output), "/encrypted-") {
		t.Fatalf("no encrypted volume was tested, or one failed: %s", status)
	}
}
