// Package server answers CSI calls. It checks requests, chooses error codes, registers with kubelet and keeps metrics.
package server

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
)

// DefaultName is the driver's name unless another is given.
const DefaultName = "csi.hawser.io"

// Mode says which of the CSI services a server runs.
type Mode string

// The modes.
const (
	ModeAll        Mode = "all"
	ModeController Mode = "controller"
	ModeNode       Mode = "node"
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
}

// Driver serves the stores of one config.
type Driver struct {
	options Options
	// stores are sorted by name.
	stores []*store
	// statics serve the volumes that their attributes describe, by backend.
	statics map[string]*store

	node    *node.Node
	calls   calls
	locks   locks
	pings   flight.Group[error]
	metrics *metrics
}

var driverName = regexp.MustCompile(`^[a-zA-Z0-9]([a-zA-Z0-9.-]{0,61}[a-zA-Z0-9])?$`)

// New checks the options and every store's keys. It touches neither the host nor the network.
func New(options Options) (*Driver, error) {
	switch {
	case !slices.Contains([]Mode{ModeAll, ModeController, ModeNode}, options.Mode):
		return nil, fmt.Errorf("--mode %q is not one of all, controller, node", options.Mode)
	case !driverName.MatchString(options.Name):
		return nil, fmt.Errorf("--driver-name %q must be a domain name of at most 63 characters", options.Name)
	}
	if _, err := encodeNodeID(backends.Node{Name: options.NodeName}); err != nil {
		return nil, fmt.Errorf("--node-id: %w", err)
	}
	d := &Driver{options: options, statics: map[string]*store{}}
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(options.Config.Stores)) {
		s, err := d.open(name, params.New(options.Config.Stores[name]))
		if err != nil {
			errs = append(errs, fmt.Errorf("store %q: %w", name, err))
		}
		d.stores = append(d.stores, s)
	}
	for _, backend := range options.Backends {
		if backend.Static != nil {
			env := d.env("")
			env.Dir = filepath.Join(options.StateDir, "static", backend.Name)
			d.statics[backend.Name] = &store{backend: backend.Name, adapter: backend.Static(env)}
		}
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	d.metrics = newMetrics(d)
	return d, nil
}

func (d *Driver) open(name string, keys *params.Set) (*store, error) {
	var names []string
	for _, backend := range d.options.Backends {
		names = append(names, backend.Name)
	}
	asked := keys.String("backend", "")
	i := slices.Index(names, strings.ToLower(asked))
	if i < 0 {
		return nil, fmt.Errorf(`key "backend": %q is not one of %s`, asked, strings.Join(names, ", "))
	}
	s := &store{name: name, backend: names[i], secretDir: keys.String("secretDir", "")}
	if s.secretDir != "" && !filepath.IsAbs(s.secretDir) {
		keys.Fail("secretDir", "%q is not an absolute path", s.secretDir)
	}
	s.adapter = d.options.Backends[i].Open(d.env(name), keys)
	if err := keys.Err(); err != nil {
		return nil, err
	}
	s.traits = s.adapter.Traits(params.New(nil))
	return s, nil
}

func (d *Driver) env(store string) backends.Env {
	return backends.Env{
		Store: store, Cluster: d.options.Config.Cluster, Node: d.options.NodeName, Dir: filepath.Join(d.options.StateDir, "stores", store),
	}
}

func (d *Driver) closeStores() error {
	var errs []error
	for _, s := range slices.AppendSeq(slices.Clone(d.stores), maps.Values(d.statics)) {
		if closer, ok := s.adapter.(io.Closer); ok {
			errs = append(errs, s.named(closer.Close()))
		}
	}
	return errors.Join(errs...)
}

func (d *Driver) storeNames() string {
	if len(d.stores) == 0 {
		return "none"
	}
	return strings.Join(slices.Sorted(maps.Keys(d.options.Config.Stores)), ", ")
}

func (d *Driver) storeNamed(name string) *store {
	if i := slices.IndexFunc(d.stores, func(s *store) bool { return s.name == name }); i >= 0 {
		return d.stores[i]
	}
	return nil
}

// eachAtOnce keeps a slow store or volume from delaying the others.
func eachAtOnce[T any](items []T, visit func(int, T)) {
	var group sync.WaitGroup
	for i, item := range items {
		group.Go(func() { visit(i, item) })
	}
	group.Wait()
}
