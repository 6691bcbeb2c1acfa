// Package check tries a host and its stores:
// it runs a private server, and takes a real volume through its life over gRPC.
package check

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// Run checks the store named only, or each in the options' config, and then the backup targets.
// With no config it checks a temporary local store.
func Run(ctx context.Context, out io.Writer, options driver.Options, only string) error {
	klog.SetLogger(logr.Discard()) // each failure is printed with its step
	// The config is judged as a node's, whose peers need no addresses.
	options.Mode = driver.ModeNode
	names := []string{"local"}
	var configured *driver.Driver
	if options.Config.Stores != nil {
		var err error
		if configured, err = driver.New(options); err != nil {
			return err
		}
		names = slices.Sorted(maps.Keys(options.Config.Stores))
	}
	if only != "" {
		if !slices.Contains(names, only) {
			return fmt.Errorf("--store %q is not configured (configured stores: %s)", only, strings.Join(names, ", "))
		}
		names = []string{only}
	}
	var failed []string
	for _, name := range names {
		nodes := params.New(options.Config.Stores[name]).List("nodes")
		if excluded, _ := adminapi.Excludes(nodes, options.NodeName); excluded { // New has judged the patterns
			fmt.Fprintf(out, "store %s skipped: its key nodes leaves out %s\n", name, options.NodeName)
		} else if err := checkStore(ctx, out, options, name); err != nil {
			fmt.Fprintf(out, "store %s failed: %v\n", name, err)
			failed = append(failed, name)
		}
	}
	if configured != nil {
		failed = append(failed, checkTargets(ctx, out, configured)...)
	}
	if len(failed) > 0 {
		return fmt.Errorf("the check failed for %s", strings.Join(failed, ", "))
	}
	fmt.Fprintln(out, "all checks passed")
	return nil
}

func checkTargets(ctx context.Context, out io.Writer, d *driver.Driver) (failed []string) {
	for _, target := range d.CheckTargets(ctx) {
		fmt.Fprintln(out, "backup target", target.Name)
		if target.Problem == "" {
			fmt.Fprintln(out, "  ok    it answers, and accepts the Secret")
		} else {
			fmt.Fprintf(out, "  FAIL  %s\n        cure: %s\n", target.Problem, adminapi.TargetCure)
			failed = append(failed, "the backup target "+target.Name)
		}
	}
	return failed
}

func checkStore(ctx context.Context, out io.Writer, options driver.Options, name string) error {
	dir, err := os.MkdirTemp("", "hawser-check-")
	if err != nil {
		return err
	}
	options.StateDir = filepath.Join(dir, "state")
	if options.Config.Stores == nil {
		options.Config = config.Default(options.StateDir)
	}
	options.Config.Stores = map[string]config.Store{name: options.Config.Stores[name]}
	fmt.Fprintf(out, "store %s (%s)\n", name, options.Config.Stores[name]["backend"])

	t := &trial{out: out, dir: dir, store: name}
	err = t.serve(ctx, options)
	if t.cleanupFailed {
		return errors.Join(err, fmt.Errorf("something could not be cleaned up; "+
			"`hawser volumes --state-dir %s` shows what is still mounted", options.StateDir))
	}
	return errors.Join(err, removeUnmounted(dir))
}

func (t *trial) serve(ctx context.Context, options driver.Options) error {
	d, err := driver.New(options)
	if err != nil {
		return err
	}
	if err := t.checkHost(ctx, d); err != nil {
		return err
	}
	// The port and the backups are those of the server that is running.
	options.Config.Peers, options.Config.Backups, options.Mode = nil, nil, driver.ModeAll
	if d, err = driver.New(options); err != nil {
		return err
	}
	socket := filepath.Join(t.dir, "csi.sock")
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(quickReconnect))
	if err != nil {
		return err
	}
	defer conn.Close()

	// The server outlives an interrupt, so that the trial can clean up.
	serverCtx, stopServer := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stopTrial := context.WithCancel(ctx)
	served := make(chan error)
	go func() {
		defer close(served)
		err := d.Serve(serverCtx, driver.Endpoints{CSI: socket})
		stopTrial()
		served <- err
	}()
	err = t.run(ctx, conn)
	stopServer()
	return errors.Join(err, <-served)
}

func (t *trial) checkHost(ctx context.Context, d *driver.Driver) (err error) {
	for _, finding := range d.CheckHost(ctx) {
		t.report(finding)
		if !finding.Warning {
			err = errors.New("the host lacks what is listed above")
		}
	}
	return err
}

func (t *trial) report(finding backends.Finding) {
	label := "FAIL"
	if finding.Warning {
		label = "note"
	}
	fmt.Fprintf(t.out, "  %s  %s\n        cure: %s\n", label, finding.Problem, finding.Cure)
}

// removeUnmounted refuses a tree that has a mount in it, through which a removal would reach a volume or an export.
func removeUnmounted(dir string) error {
	err := filepath.WalkDir(dir, func(path string, _ os.DirEntry, err error) error {
		if point, statErr := mounter.StatMount(path); statErr != nil || point.Mounted {
			return fmt.Errorf("%s is still mounted, so %s was left in place", path, dir)
		}
		return err
	})
	if err != nil {
		return err
	}
	return os.RemoveAll(dir)
}
