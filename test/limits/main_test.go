// Package limits gives the built programs more than they accept, while the kernel caps what they may spend.
package limits

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
)

// program builds a command as it is released, since the race detector alone would pass any cap.
// HAWSER_BINARY and KUBECTL_HAWSER_BINARY name prebuilt ones.
func program(t testing.TB, name string) string {
	if prebuilt := os.Getenv(strings.ToUpper(strings.ReplaceAll(name, "-", "_")) + "_BINARY"); prebuilt != "" {
		return prebuilt
	}
	path := filepath.Join(t.TempDir(), name)
	harness.Must(t, harness.BuildStatic("./cmd/"+name, path))
	return path
}

// capped returns a command under prlimit's limits, which ends with the test.
func capped(t testing.TB, limits []string, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), "prlimit", append(limits, args...)...)
}

// serve returns the arguments of a server that needs no root.
func serve(t *testing.T, hawser string) []string {
	dir := t.TempDir()
	return []string{hawser, "serve", "--mode=controller", "--state-dir", dir, "--endpoint", filepath.Join(dir, "s")}
}
