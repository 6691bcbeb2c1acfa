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
	anyLayout   = conformance.Snapshots | conformance.Growth | conformance.GuardsDelete
	imageLayout = anyLayout | conformance.RawBlock | conformance.OwnFilesystem | conformance.Groups | conformance.ChangedBlocks
)

var (
	ext4      = conformance.Backend{New: local("image", "ext4", 32*harness.MiB), Features: imageLayout}
	xfs       = conformance.Backend{New: local("image", "xfs", 320*harness.MiB), Features: imageLayout &^ conformance.RawBlock}
	directory = conformance.Backend{New: local("directory", "", 32*harness.MiB), Features: anyLayout}

	layouts = map[string]conformance.Backend{"image": ext4, "directory": directory}
)

func storePath(t *testing.T) string { return filepath.Join(harness.Dir(t), "store") }

func local(layout, fsType string, size int64) func(*testing.T) harness.Setup {
	return func(t *testing.T) harness.Setup {
		t.Parallel()
		store := storePath(t)
		return harness.Setup{
			Config:     "stores: {disk: {backend: local, path: " + store + "}}",
			Parameters: map[string]string{"store": "disk", "layout": layout},
			FsType:     fsType, Size: size,
			Leftovers: func() ([]string, error) { return contents(store) },
		}
	}
}

// contents lists all that a store holds, but for its marker and its own empty directories.
func contents(store string) ([]string, error) {
	volumes, volumesErr := filepath.Glob(store + "/[^.]*")
	records, recordsErr := filepath.Glob(store + "/.hawser/*/*")
	return append(volumes, records...), errors.Join(volumesErr, recordsErr)
}

func TestImageExt4(t *testing.T) { conformance.Run(t, ext4) }
func TestImageXFS(t *testing.T)  { conformance.Run(t, xfs) }
func TestDirectory(t *testing.T) { conformance.Run(t, directory) }

func TestStorm(t *testing.T) {
	for name, backend := range map[string]conformance.Backend{"ext4": ext4, "xfs": xfs, "directory": directory} {
		t.Run(name, func(t *testing.T) { conformance.Storm(t, backend, conformance.Weather{Kills: 20, PowerCuts: true}) })
	}
}
