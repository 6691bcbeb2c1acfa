// Package limits gives the built programs more than they accept, while the kernel caps what they may spend.
package limits

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
)

// program builds a command as it is released, since the race detector alone would pass any cap.
func program(t *testing.T, name string) string {
	path := filepath.Join(t.TempDir(), name)
	harness.Must(t, harness.BuildStatic("./cmd/"+name, path))
	return path
}

// capped returns a command under prlimit's limits, which ends with the test.
func capped(t *testing.T, limits []string, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), "prlimit", append(limits, args...)...)
}

// serve returns the arguments of a server that needs no root.
func serve(t *testing.T, hawser string) []string {
	dir := t.TempDir()
	return []string{hawser, "serve", "--mode=controller", "--state-dir", dir, "--endpoint", filepath.Join(dir, "s")}
}
