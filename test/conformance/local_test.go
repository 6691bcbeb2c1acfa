package conformance_test

import (
	"errors"
	"path/filepath"
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

const (
	anyLayout   = conformance.Snapshots | conformance.Growth | conformance.GuardsDelete | conformance.Portable
	imageLayout = anyLayout | conformance.RawBlock | conformance.OwnFilesystem | conformance.Groups | conformance.ChangedBlocks
)

var (
	image     = conformance.Backend{New: local("image"), Features: imageLayout}
	directory = conformance.Backend{New: local("directory"), Features: anyLayout}

	layouts = map[string]conformance.Backend{"image": image, "directory": directory}
)

func storePath(t *testing.T) string { return filepath.Join(harness.Dir(t), "store") }

func local(layout string) func(*testing.T) harness.Setup {
	return func(t *testing.T) harness.Setup {
		t.Parallel()
		store := storePath(t)
		return harness.Setup{
			Config:     "stores: {disk: {backend: local, path: " + store + "}}",
			Parameters: map[string]string{"store": "disk", "layout": layout},
			Size:       32 * harness.MiB,
			Leftovers:  func() ([]string, error) { return contents(store) },
		}
	}
}

// contents lists all that a store holds, but for its marker and its own empty directories.
func contents(store string) ([]string, error) {
	volumes, volumesErr := filepath.Glob(store + "/[^.]*")
	records, recordsErr := filepath.Glob(store + "/.hawser/*/*")
	return append(volumes, records...), errors.Join(volumesErr, recordsErr)
}

func TestImage(t *testing.T)     { conformance.Run(t, image) }
func TestDirectory(t *testing.T) { conformance.Run(t, directory) }

func TestStorm(t *testing.T) {
	conformance.Storm(t, conformance.Trimmed(image), conformance.Weather{Kills: 20, PowerCuts: true})
	conformance.Storm(t, conformance.Trimmed(image), conformance.Weather{Kills: 20, PowerCuts: true, XFS: true})
	conformance.Storm(t, directory, conformance.Weather{Kills: 20, PowerCuts: true})
}
