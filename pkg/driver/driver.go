// Package driver is Hawser's CSI server. It checks a config, puts the server's parts together, and runs them.
// Storage is left to the adapters of package backends.
package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/admin"
	"github.com/hawser-csi/hawser/pkg/driver/internal/backups"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/server"
)

// DefaultName is the driver's name unless another is given.
const DefaultName = wellknown.NetworkDriver

// Mode says which of the CSI services a server runs.
type Mode = config.Mode

// The modes.
const (
	ModeAll        = config.ModeAll
	ModeController = config.ModeController
	ModeNode       = config.ModeNode
)

// Options describe a driver.
type Options struct {
	Config   config.Config
	Backends []backends.Backend
	Name     string
	Version  string
	Mode     Mode
	NodeName string
	StateDir string
	// ServiceAccountDir, if set, has the token and ca.crt with which a controller reads the Kubernetes API.
	ServiceAccountDir string
	// Installation, such as the UID of kube-system, is noted on volumes, to tell them from those of another cluster.
	Installation string
	// ClassesFile, if set, lists in JSON the StorageClasses whose mistakes the metrics are to show.
	ClassesFile string
}

// Endpoints say where a driver listens.
type Endpoints struct {
	// CSI is unix:///PATH, or just the path.
	CSI string
	// HTTP, if set, is the host and port for /healthz and /metrics.
	HTTP string
	// KubeletDir, if set, is where the driver registers itself.
	KubeletDir string
}

// Driver serves the stores of one config.
type Driver struct {
	options Options
	catalog *catalog.Catalog
	targets *backups.Targets
	// peers is nil unless peers are configured.
	peers  *peers.Peers
	runner operation.Runner
}

var (
	driverName     = regexp.MustCompile(`^[a-zA-Z0-9]([a-zA-Z0-9.-]{0,61}[a-zA-Z0-9])?$`)
	installationID = regexp.MustCompile(`^[a-zA-Z0-9-]{0,64}$`)
)

// New checks the options and every store's keys. It touches neither the host nor the network.
func New(o Options) (_ *Driver, err error) {
	switch {
	case !slices.Contains([]Mode{ModeAll, ModeController, ModeNode}, o.Mode):
		return nil, fmt.Errorf("--mode %q is not one of all, controller, node", o.Mode)
	case !driverName.MatchString(o.Name):
		return nil, fmt.Errorf("--driver-name %q must be a domain name of at most 63 characters", o.Name)
	case !installationID.MatchString(o.Installation):
		return nil, fmt.Errorf("--installation %.80q must be at most 64 letters, digits and dashes", o.Installation)
	}
	if _, err := catalog.EncodeNodeID(backends.Node{Name: o.NodeName}); err != nil {
		return nil, fmt.Errorf("--node-id: %w", err)
	}
	d := &Driver{options: o}
	if d.catalog, err = catalog.Open(o.Config, o.Backends, o.NodeName, o.Installation, o.StateDir); err != nil {
		return nil, err
	}
	if d.targets, err = backups.New(o.Config, filepath.Join(o.StateDir, "backups")); err != nil {
		return nil, err
	}
	if len(o.Config.Peers) > 0 {
		if d.peers, err = peers.New(params.New(o.Config.Peers), o.Mode); err != nil {
			return nil, fmt.Errorf("peers: %w", err)
		}
		d.catalog.Standbys = o.Mode != ModeAll
	}
	return d, nil
}

// CheckHost says what this host lacks for the driver's stores.
func (d *Driver) CheckHost(ctx context.Context) []backends.Finding {
	return admin.CheckHost(ctx, d.catalog, d.targets, d.peers)
}

// ValidateClass checks a StorageClass's parameters as CreateVolume does.
func (d *Driver) ValidateClass(parameters map[string]string) error {
	_, _, err := d.catalog.CheckClass(parameters)
	return err
}

// ValidateUse checks a PersistentVolume and one way of using it, with all of NodeStageVolume's checks that need no I/O.
func (d *Driver) ValidateUse(handle string, attributes map[string]string, capability *csi.VolumeCapability) error {
	return server.ValidateUse(d.catalog, &csi.NodeStageVolumeRequest{
		VolumeId: handle, VolumeContext: attributes, VolumeCapability: capability,
	})
}

// Report is a staged volume's record beside what the kernel says of it.
type Report = node.Report

// ListStaged reports on the volumes that a server with this state directory has staged.
// It changes nothing, and needs no running server.
func ListStaged(ctx context.Context, stateDir string, kinds []backends.Backend) (reports []Report, _ error) {
	last, err := catalog.LoadProfile(stateDir)
	if errors.Is(err, os.ErrNotExist) {
		last.Node = "unknown"
		if _, err = os.Stat(stateDir); err != nil {
			err = fmt.Errorf("%w; give the --state-dir that the server runs with", err)
		}
	}
	if err != nil {
		return nil, err
	}
	stores, err := catalog.Open(last.Config, kinds, last.Node, "", stateDir)
	if err != nil {
		return nil, err
	}
	records, err := node.Load(stateDir)
	if err != nil {
		return nil, err
	}
	spec := operation.Spec{Name: "ListStaged", Limit: operation.ShortLimit, Background: true}
	err = new(operation.Runner).Run(ctx, spec, func(ctx context.Context) error {
		reports = (&admin.Admin{Catalog: stores, Node: records}).ListStaged(ctx)
		return stores.Close()
	})
	return reports, err
}
