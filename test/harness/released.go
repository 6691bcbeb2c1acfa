package harness

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// releasedCommit is the last release. Whatever it stored or mounted must open in every later one.
const releasedCommit = "8984e9d"

// ReleasedBinary returns the path of the last release's hawser, which it builds from the project's history.
func ReleasedBinary(t testing.TB) string {
	t.Helper()
	NeedRoot(t)
	path, err := releasedBinary()
	Must(t, err)
	return path
}

const buildReleased = `
mkdir -p "$cache"
exec 9<"$cache" && flock 9
if [ ! -x "$cache/hawser" ]; then
	rm -rf "$cache/source" && mkdir "$cache/source"
	git -c safe.directory='*' archive -o "$cache/source.tar" "$commit"
	tar -x -C "$cache/source" -f "$cache/source.tar"
	CGO_ENABLED=0 go build -C "$cache/source" -buildvcs=false -trimpath -ldflags='-s -w' -o ../new ./cmd/hawser
	mv "$cache/new" "$cache/hawser"
	rm -r "$cache/source" "$cache/source.tar"
fi
cp "$cache/hawser" "$output"`

var releasedBinary = sync.OnceValues(func() (string, error) {
	if prebuilt := os.Getenv(ReleasedVariable); prebuilt != "" {
		return prebuilt, nil
	}
	path := filepath.Join(scratch, "hawser-"+releasedCommit)
	return path, BuildReleased(path)
})

// ReleasedVariable names the result of BuildReleased, for tests that run where Go and the history are out of reach.
const ReleasedVariable = "HAWSER_RELEASED_BINARY"

// BuildReleased builds the last release's hawser.
func BuildReleased(output string) error {
	root, rootErr := Root()
	cache, cacheErr := os.UserCacheDir()
	if err := cmp.Or(rootErr, cacheErr); err != nil {
		return err
	}
	build := exec.Command("sh", "-ec", buildReleased)
	build.Dir = root
	build.Env = append(os.Environ(),
		"commit="+releasedCommit, "output="+output, "cache="+filepath.Join(cache, "hawser", "released", releasedCommit))
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("building the release, which a shallow clone lacks (git fetch --unshallow): %w\n%s", err, out)
	}
	return nil
}

// Upgrade replaces the last release with the current binary on every server, and leaves volumes as they are.
func (d *Driver) Upgrade(t testing.TB) {
	t.Helper()
	d.binary = Binary(t)
	for _, s := range d.Servers() {
		s.Stop(t)
		s.Start(t)
	}
	d.attaches = d.Can(t, csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME)
}
