package conformance

import (
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
)

// Trimmed returns the backend with its filesystems trimmed every second, beside whatever else is done to them.
// Its config must have one store, in YAML's flow style.
func Trimmed(backend Backend) Backend {
	plain := backend.New
	backend.New = func(t *testing.T) harness.Setup {
		setup := plain(t)
		before, after, found := strings.Cut(setup.Config, "{backend:")
		if !found {
			t.Fatalf("there is no store to trim in %q", setup.Config)
		}
		setup.Config = before + "{trimEvery: 1s, backend:" + after
		return setup
	}
	return backend
}
