package harness

import (
	"os"
	"path/filepath"
	"testing"
)

// TraceOf returns the name of the tracefs instance from which a local process reads the writes to its images.
func TraceOf(t testing.TB, pid string) string {
	t.Helper()
	descriptors, _ := filepath.Glob("/proc/" + pid + "/fd/*")
	for _, descriptor := range descriptors {
		if path, _ := os.Readlink(descriptor); filepath.Base(path) == "trace_pipe" {
			return filepath.Base(filepath.Dir(path))
		}
	}
	t.Fatalf("the process %s traces no writes", pid)
	return ""
}
