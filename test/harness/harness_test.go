package harness

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestMain(m *testing.M) { Main(m) }

// A witness is a test whose errors are expected.
type witness struct {
	testing.TB
	errors   strings.Builder
	cleanups []func()
}

func (w *witness) Cleanup(f func())                  { w.cleanups = append(w.cleanups, f) }
func (w *witness) Errorf(format string, args ...any) { fmt.Fprintf(&w.errors, format+"\n", args...) }
func (w *witness) Logf(string, ...any)               {}
func (w *witness) Failed() bool                      { return true } // So that no leak is waited for.

// end ends the witness's test, which must have failed with each of the texts.
func (w *witness) end(texts ...string) {
	w.Helper()
	for _, cleanup := range slices.Backward(w.cleanups) {
		cleanup()
	}
	for _, text := range texts {
		if !strings.Contains(w.errors.String(), text) {
			w.TB.Errorf("no error mentions %q:\n%s", text, &w.errors)
		}
	}
}

func TestLeakedMountsAndLoopsAreReportedAndRemoved(t *testing.T) {
	w := &witness{TB: t}
	dir := Dir(w)
	stacked := Shell(t, machine.Local, `cd "$1"; mkdir leak; mount -t tmpfs none leak
		truncate -s 1M image; losetup --show -rf "$(losetup --show -f image)"`, dir)
	w.end(filepath.Join(dir, "leak"), filepath.Join(dir, "image"), stacked+" on /dev/loop")
	wantNone(t, "not removed", func() ([]string, error) { return held(machine.Local, dir) })
}

func TestKillEndsChildrenInOtherProcessGroups(t *testing.T) {
	log := filepath.Join(Dir(t), "log")
	process, err := machine.Local.Start(machine.Command{Args: []string{"bash", "-c", "set -m; sleep 600 & echo $!; wait"}}, log)
	Must(t, err)
	var child string
	Eventually(t, func() error {
		text, _ := machine.Local.ReadFile(log)
		_, err := fmt.Sscan(string(text), &child)
		return err
	})
	_, err = process.Kill()
	Must(t, err)
	if line, _ := machine.Local.ReadFile("/proc/" + child + "/cmdline"); len(line) > 0 {
		t.Errorf("the child %q is still running", line)
	}
}

func TestSecretsFreezesAndLeftoversAreReported(t *testing.T) {
	w := &witness{TB: t}
	// What the driver rightly shows stands in for a secret.
	d := Start(w, Setup{Hidden: []string{"v1:local:"}, Leftovers: func() ([]string, error) { return []string{"an image"}, nil }})
	target := d.Volume(w, Claim{}).Mount(w, d.Node)
	Shell(t, machine.Local, `fsfreeze -f "$1"`, target.Path)
	w.end("a secret is in the log of node1", "a secret is in "+d.Node.StateDir, "left frozen", "an image")
}
