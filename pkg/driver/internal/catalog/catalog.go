// Package catalog knows the configured stores, and finds the store that an id or a class's parameters name.
package catalog

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/keys"
)

// Catalog is the stores of one config.
type Catalog struct {
	// Stores are sorted by name.
	Stores      []*Store
	KeyServices []*keys.Vault
	// Standbys is true of a controller and its nodes. Other servers refuse a class that asks for standbys.
	Standbys bool
	// statics serve the volumes that their attributes describe, by backend.
	statics map[string]*Store

	config         config.Config
	node, stateDir string
}

// Open checks every store's keys. It touches neither the host nor the network.
func Open(file config.Config, kinds []backends.Backend, node, installation, stateDir string) (*Catalog, error) {
	c := &Catalog{statics: map[string]*Store{}, config: file, node: node, stateDir: stateDir}
	errs := []error{c.openKeyServices(file.KeyServices)}
	for _, name := range slices.Sorted(maps.Keys(file.Stores)) {
		env := backends.Env{
			Store: name, Cluster: file.Cluster, Installation: installation,
			Node: node, Dir: filepath.Join(stateDir, "stores", name),
		}
		s := &Store{Name: name, env: env, stateDir: stateDir}
		keys := params.New(file.Stores[name])
		err := s.open(kinds, keys)
		if err == nil && keys.Has(nodesKey) && !s.NodeLocal() {
			err = fmt.Errorf("key %q: only a local store can be limited to some nodes", nodesKey)
		}
		errs = append(errs, s.Named(err))
		c.Stores = append(c.Stores, s)
	}
	for _, kind := range kinds {
		if kind.Static != nil {
			env := backends.Env{Cluster: file.Cluster, Node: node, Dir: filepath.Join(stateDir, "static", kind.Name)}
			c.statics[kind.Name] = &Store{Backend: kind.Name, Adapter: kind.Static(env)}
		}
	}
	return c, errors.Join(errs...)
}

func (s *Store) open(kinds []backends.Backend, keys *params.Set) error {
	var names []string
	for _, kind := range kinds {
		names = append(names, kind.Name)
	}
	asked := keys.String("backend", "")
	i := slices.Index(names, strings.ToLower(asked))
	if i < 0 {
		return fmt.Errorf(`key "backend": %q is not one of %s`, asked, strings.Join(names, ", "))
	}
	s.Backend, s.secretDir = names[i], keys.Path("secretDir", "")
	var err error
	if s.Excluded, err = adminapi.Excludes(keys.List(nodesKey), s.env.Node); err != nil {
		keys.Fail(nodesKey, "%v", err)
	}
	s.Adapter, s.TrimEvery = kinds[i].Open(s.env, keys), readTrimEvery(keys)
	if err := keys.Err(); err != nil {
		return err
	}
	s.Traits = s.Adapter.Traits(params.New(nil))
	if s.TrimEvery > 0 && !s.Traits.Device {
		keys.Fail("trimEvery", "Hawser does not mount %s volumes from a device, so it cannot trim them", s.Backend)
	}
	return keys.Err()
}

func readTrimEvery(keys *params.Set) time.Duration {
	text := keys.String("trimEvery", "0")
	every, err := time.ParseDuration(text)
	if err != nil || every != 0 && every < time.Second {
		keys.Fail("trimEvery", "%q is not a time of at least a second, such as 24h or 90m, or 0 for never", text)
	}
	return every
}

const nodesKey = "nodes"

// Close closes the key services, and the adapters that are io.Closers.
func (c *Catalog) Close() error {
	var errs []error
	for _, service := range c.KeyServices {
		errs = append(errs, service.Close())
	}
	for _, s := range slices.AppendSeq(slices.Clone(c.Stores), maps.Values(c.statics)) {
		if closer, ok := s.Adapter.(io.Closer); ok {
			errs = append(errs, s.Named(closer.Close()))
		}
	}
	return errors.Join(errs...)
}

// String lists the stores' names.
func (c *Catalog) String() string {
	var names []string
	for _, s := range c.Stores {
		names = append(names, s.Name)
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}

// Named returns the store of this name, or nil.
func (c *Catalog) Named(name string) *Store {
	if i := slices.IndexFunc(c.Stores, func(s *Store) bool { return s.Name == name }); i >= 0 {
		return c.Stores[i]
	}
	return nil
}

// Local returns the catalog of the node-local stores alone.
func (c *Catalog) Local() *Catalog {
	stores := slices.DeleteFunc(slices.Clone(c.Stores), func(s *Store) bool { return !s.NodeLocal() })
	return &Catalog{Stores: stores, KeyServices: c.KeyServices, Standbys: c.Standbys}
}

// Static returns the store of a backend's static volumes, or nil.
func (c *Catalog) Static(backend string) *Store { return c.statics[backend] }
