package sanity

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestMain(m *testing.M) { harness.Main(m) }

// defaultStorePasses is every spec but those of attachment and live changes, which local disk lacks.
const defaultStorePasses = 83

func TestDefaultStore(t *testing.T) {
	for access, block := range map[string]bool{"mount": false, "block": true} {
		t.Run(access, func(t *testing.T) {
			t.Parallel()
			d := harness.Start(t, harness.Setup{Channel: harness.Direct})
			Run(t, d, Options{Block: block, MinPassed: defaultStorePasses})
		})
	}
}

func TestDirectoryLayout(t *testing.T) {
	t.Parallel()
	d := harness.Start(t, harness.Setup{Channel: harness.Direct, Parameters: map[string]string{"layout": "directory"}})
	Run(t, d, Options{MinPassed: defaultStorePasses})
}

// The stock binary runs as a newcomer would run it: with its own 10 GiB volumes, on one server with one local store.
// It makes five volumes at once, so the store gets a sparse disk that is larger than the machine's may be.
func TestStockBinary(t *testing.T) {
	t.Parallel()
	program := filepath.Join(harness.Dir(t), "csi-sanity")
	harness.Must(t, harness.Build("github.com/kubernetes-csi/csi-test/v5/cmd/csi-sanity", program))
	for _, access := range []string{"mount", "block"} {
		t.Run(access, func(t *testing.T) {
			disk := t.TempDir()
			harness.Shell(t, machine.Local, `cd "$1"; truncate -s 100G image; mkfs.ext4 -q -J size=16 image
				mount --mkdir -o loop,noinit_itable image mount`, disk)
			t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(disk+"/mount")) })
			config := "stores: {local: {backend: local, path: " + disk + "/mount/store}}"
			server := harness.Start(t, harness.Setup{Config: config}).Node
			judge(t, exec.Command(program, "--ginkgo.no-color", "--csi.endpoint", "unix://"+server.Socket, "--csi.testvolumeaccesstype", access,
				"--csi.mountdir", filepath.Join(server.Dir, "targets"), "--csi.stagingdir", filepath.Join(server.Dir, "staging")), defaultStorePasses)
		})
	}
}
