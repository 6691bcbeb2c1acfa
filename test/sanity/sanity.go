// Package sanity runs csi-sanity, the CSI project's own suite, against a running driver.
package sanity

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strconv"
	"testing"

	upstream "github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// Options say how to run the suite, beyond what the driver's Setup says.
type Options struct {
	// Block tests raw block volumes instead of filesystems.
	Block bool
	// MinPassed is how many specs must pass. The suite skips those of a capability that is not
	// advertised, so this is what notices that one has gone.
	MinPassed int
	// MutableParameters are valid ones, for a driver that has ControllerModifyVolume.
	MutableParameters map[string]string
}

// Run runs the suite on the driver's controller and first node, and returns how many specs passed.
// The test fails if any spec does. Volumes have the Setup's Size, and grow to twice that.
func Run(t *testing.T, d *harness.Driver, options Options) int {
	t.Helper()
	encoded, err := json.Marshal(job{
		Options:    options,
		Node:       endpoint{d.Node.Machine.Addr(), d.Node.Socket},
		Controller: endpoint{d.Controller.Machine.Addr(), d.Controller.Socket},
		Dir:        d.Node.Dir, Size: d.Setup.Size, Parameters: d.Setup.Parameters,
		SecretsFile: writeSecrets(t, d.Setup.Secrets),
	})
	harness.Must(t, err)
	// Ginkgo runs once in a process, so each run gets a new one.
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), jobVariable+"="+string(encoded), "GINKGO_NO_COLOR=true")
	return judge(t, cmd, options.MinPassed)
}

var summary = regexp.MustCompile(`(\d+) Passed.*\b0 Failed.*`)

// judge runs a suite and holds its summary against the number of specs that must pass.
func judge(t *testing.T, cmd *exec.Cmd, minPassed int) int {
	t.Helper()
	out, err := cmd.CombinedOutput()
	match := summary.FindSubmatch(out)
	if err != nil || match == nil {
		t.Fatalf("csi-sanity: %v\n%s", err, out)
	}
	passed, err := strconv.Atoi(string(match[1]))
	harness.Must(t, err)
	t.Logf("csi-sanity: %s", match[0])
	if passed < minPassed {
		t.Errorf("%d specs passed, want at least %d", passed, minPassed)
	}
	return passed
}

func writeSecrets(t *testing.T, secrets map[string]string) string {
	t.Helper()
	byCall := map[string]map[string]string{}
	for field := range reflect.TypeFor[upstream.CSISecrets]().Fields() {
		byCall[field.Name] = secrets
	}
	text, err := yaml.Marshal(byCall)
	harness.Must(t, err)
	path := filepath.Join(harness.Dir(t), "sanity-secrets.yaml")
	harness.Must(t, os.WriteFile(path, text, 0o600))
	return path
}

const jobVariable = "HAWSER_SANITY_JOB"

// A job is what Run tells the process that it starts.
type job struct {
	Options
	Node, Controller endpoint
	Dir, SecretsFile string
	Size             int64
	Parameters       map[string]string
}

type endpoint struct{ Machine, Socket string }

// init turns any test binary that imports this package into the process that Run starts.
func init() {
	encoded := os.Getenv(jobVariable)
	if encoded == "" {
		return
	}
	var j job
	if err := json.Unmarshal([]byte(encoded), &j); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	var code exitCode
	upstream.Test(&code, j.config())
	os.Exit(int(code))
}

type exitCode int

// Fail is how Ginkgo reports a failure.
func (code *exitCode) Fail() { *code = 1 }

func (j job) config() upstream.TestConfig {
	node := machine.At(j.Node.Machine)
	config := upstream.NewTestConfig()
	config.Address, config.ControllerAddress = "passthrough:///node", "passthrough:///controller"
	config.DialOptions = append(config.DialOptions, j.Node.dialer())
	config.ControllerDialOptions = append(config.ControllerDialOptions, j.Controller.dialer())
	config.SecretsFile = j.SecretsFile
	config.TestVolumeSize, config.TestVolumeExpandSize = j.Size, 2*j.Size
	config.TestVolumeParameters, config.TestVolumeMutableParameters = j.Parameters, j.MutableParameters
	if j.Block {
		config.TestVolumeAccessType = "block"
	}
	if node != machine.Local {
		config.IdempotentCount = 2 // Each repeat may start several programs, which is slow in a guest.
	}

	config.TargetPath, config.StagingPath = filepath.Join(j.Dir, "sanity-targets"), filepath.Join(j.Dir, "sanity-staging")
	config.CreateTargetDir = func(path string) (string, error) { return path, node.MkdirAll(path) }
	config.CreateStagingDir = config.CreateTargetDir
	config.RemoveTargetPath, config.RemoveStagingPath = node.Remove, node.Remove
	config.CheckPath = func(path string) (upstream.PathKind, error) { return kind(node, path) }
	return config
}

func (e endpoint) dialer() grpc.DialOption {
	return grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return machine.At(e.Machine).Dial(e.Socket) })
}

func kind(m *machine.Machine, path string) (upstream.PathKind, error) {
	stat, err := m.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return upstream.PathIsNotFound, nil
	case stat.Mode&unix.S_IFMT == unix.S_IFDIR:
		return upstream.PathIsDir, nil
	case stat.Mode&unix.S_IFMT == unix.S_IFREG:
		return upstream.PathIsFile, nil
	}
	return upstream.PathIsOther, err
}
