// Package layout checks what the module's shape promises. golangci-lint checks the direction of imports.
package layout

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func runGo(t *testing.T, dir string, args ...string) string {
	t.Helper()
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	out, err := cmd.Output()
	harness.Must(t, err)
	return string(out)
}

func TestTheDriverLinksNeitherClientGoNorKopia(t *testing.T) {
	for library, user := range map[string]string{"k8s.io/client-go/": "kubectl-hawser", "github.com/kopia/": "hawser-backup"} {
		for program, want := range map[string]bool{"hawser": false, user: true} {
			if got := strings.Contains(runGo(t, "../..", "list", "-deps", "./cmd/"+program), library); got != want {
				t.Errorf("whether %s links %s is %t", program, library, got)
			}
		}
	}
}

func TestAnAdapterInAModuleOfItsOwnServesAVolume(t *testing.T) {
	root, rootErr := harness.Root()
	module, store := filepath.Join(harness.Dir(t), "module"), filepath.Join(harness.Dir(t), "folders")
	harness.Must(t, errors.Join(rootErr, os.CopyFS(module, os.DirFS("testdata/folders")), os.Mkdir(store, 0o700)))
	runGo(t, module, "mod", "init", "example.com/folders")
	runGo(t, module, "work", "init", ".", root)
	runGo(t, module, "build", "-buildvcs=false", "-o", "folders", ".")

	d := harness.Start(t, harness.Setup{
		Binary:    filepath.Join(module, "folders"),
		Config:    "stores: {mine: {backend: folders, path: " + store + "}}",
		Leftovers: func() ([]string, error) { return filepath.Glob(store + "/*") },
	})
	_, err := d.Create(t.Context(), harness.Claim{Parameters: map[string]string{"colour": "red"}})
	harness.WantCode(t, err, codes.InvalidArgument, `unknown key "colour"`)
	v := d.Volume(t, harness.Claim{})
	pod := v.Mount(t, d.Node)
	pod.Write(t, "outside")
	pod.Unmount(t)
	pod = v.Mount(t, d.Node)
	pod.Want(t, "outside")
	pod.Unmount(t)
	harness.Must(t, v.Delete(t.Context()))
	harness.WantCode(t, v.Stage(t.Context(), d.Node), codes.NotFound, "no folder")
}

// To compile it for macOS takes minutes, so this checks only that it imports nothing of Hawser's that needs Linux.
func TestThePluginNeedsNoLinuxOnMacOS(t *testing.T) {
	t.Setenv("GOOS", "darwin")
	for _, name := range strings.Fields(runGo(t, "../..", "list", "-deps", "./cmd/kubectl-hawser")) {
		if strings.Contains(name, "/hawser/internal/linux/") || strings.HasSuffix(name, "/hawser/internal/data/tree") {
			t.Errorf("on macOS the plugin imports %s", name)
		}
	}
}
