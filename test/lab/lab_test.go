//go:build lab

package lab_test

import (
	"errors"
	"io/fs"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestPowerCutKeepsOnlyWhatWasSynced(t *testing.T) {
	guest := lab.Node(t, 1)
	harness.Must(t, guest.WriteAt("/var/synced", 0, []byte("kept")))
	harness.Must(t, guest.WriteFile("/run/volatile", []byte("lost"), 0o600))
	harness.Must(t, guest.PowerOff())
	harness.Must(t, guest.PowerOn())
	harness.WantData(t, guest.Machine, "/var/synced", 0, []byte("kept"))
	if _, err := guest.ReadFile("/run/volatile"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a file in memory after a power cut: got %v, want it gone", err)
	}
}

func TestCutStopsOnePathUntilMended(t *testing.T) {
	lab.TGT.Start(t)
	guest := lab.Node(t, 1)
	reach := func(ip string) error {
		_, err := guest.Run("timeout", "3", "bash", "-c", `: <"/dev/tcp/$0/3260"`, ip)
		return err
	}
	mend := lab.Cut(t, lab.IPv6, 3260, 3261)
	if reach(lab.IPv6) == nil {
		t.Error("the cut path still works")
	}
	harness.Eventually(t, func() error { return reach(lab.SecondIP) })
	mend()
	harness.Eventually(t, func() error { return reach(lab.IPv6) })
}
