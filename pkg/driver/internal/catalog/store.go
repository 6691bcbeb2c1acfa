package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Store is an adapter and what the driver knows about it.
type Store struct {
	// Name is empty for a backend's static volumes.
	Name    string
	Backend string
	Adapter backends.Store
	// Relay is set for a backends.ScratchKeeper, on a server that makes its volumes.
	Relay Relay
	// Traits are those of a class with no parameters.
	Traits backends.Traits
	// TrimEvery is zero for a store whose filesystems are not trimmed.
	TrimEvery time.Duration
	// Excluded means that this node makes no volumes in the store. It still serves those that it has.
	Excluded bool

	env       backends.Env
	stateDir  string
	secretDir string
	pings     flight.Group[error]
}

// Relay reads and fills a store's volumes through a node. A volume that it has made is whole once it exists.
type Relay interface {
	backends.Exporter
	backends.Importer
}

// Label names the store in errors, logs and metrics.
func (s *Store) Label() string {
	if s.Name == "" {
		return "static:" + s.Backend
	}
	return s.Name
}

// Named adds the store's name to an error, in a call that concerns several.
func (s *Store) Named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("store %q: %w", s.Label(), err)
}

// Ability returns the store's adapter or Relay as an optional interface, or the error that says what it cannot do.
func Ability[T any](s *Store, what string) (T, error) {
	able, ok := s.Adapter.(T)
	if !ok {
		able, ok = s.Relay.(T)
	}
	if !ok {
		return able, fault.Unsupported.Errorf("this %s store cannot %s", s.Backend, what)
	}
	return able, nil
}

// Has reports whether the store's adapter implements an optional interface.
func Has[T any](s *Store) bool {
	_, ok := s.Adapter.(T)
	return ok
}

// NodeLocal reports whether the store's volumes exist only on the node that made them.
func (s *Store) NodeLocal() bool { return s.Traits.NodeLocal }

// ReachableIn reports whether a server in this mode can touch the store. A controller cannot touch a local store.
func (s *Store) ReachableIn(mode config.Mode) bool {
	return !s.NodeLocal() || mode != config.ModeController
}

// VolumeID returns the id of a volume in the store.
func (s *Store) VolumeID(handle string) string { return csiid.Volume.Encode(s.Name, handle) }

// SnapshotID returns the id of a snapshot in the store.
func (s *Store) SnapshotID(handle string) string { return csiid.Snapshot.Encode(s.Name, handle) }

// LookUpVolume returns a volume. A store that only serves existing volumes cannot tell, so the id is trusted.
func (s *Store) LookUpVolume(ctx context.Context, ref backends.Ref) (backends.Volume, error) {
	provisioner, ok := s.Adapter.(backends.Provisioner)
	if !ok || s.Name == "" {
		return backends.Volume{Handle: ref.Handle}, nil
	}
	volume, err := provisioner.Volume(ctx, ref)
	volume.Handle = ref.Handle // a static volume may have several names
	if fault.Of(err) == fault.Elsewhere {
		err = fault.NotFound.Errorf("%w", err)
	}
	return volume, err
}

// ListVolumes returns the volumes that this cluster made in the store.
func (s *Store) ListVolumes(ctx context.Context, secrets backends.Secrets) ([]backends.Volume, error) {
	lister, err := Ability[backends.Lister](s, "list its volumes")
	if err != nil {
		return nil, err
	}
	return lister.Volumes(ctx, secrets)
}

// Available returns the bytes left for new volumes of a class with these parameters.
func (s *Store) Available(ctx context.Context, p *params.Set) (int64, error) {
	reporter, err := Ability[backends.CapacityReporter](s, "report its capacity")
	secrets, secretsErr := s.Secrets(ctx, nil)
	if err := cmp.Or(err, secretsErr); err != nil {
		return 0, err
	}
	available, err := reporter.Available(ctx, p, secrets)
	return max(available, 0), err
}

// pingLimit lets a slow store's answer serve a later caller.
const pingLimit = 20 * time.Second

// Ping spends at most one probe on a store, however many callers give up on it.
func (s *Store) Ping(ctx context.Context, requestSecrets map[string]string) error {
	secrets, err := s.Secrets(ctx, requestSecrets)
	if err != nil {
		return err
	}
	answer, err := s.pings.Share(ctx, "", func() error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), pingLimit)
		defer cancel()
		if err := flight.Guard(func() error { return s.Adapter.Ping(ctx, secrets) }); err != nil {
			return errors.New(operation.Redact(ctx, err.Error())) // other operations share the answer
		}
		return nil
	})
	if err != nil {
		return errors.New("the store did not answer in time")
	}
	return answer
}

// Digest is backends.Env.Digest for this store.
func (s *Store) Digest(name string) string { return s.env.Digest(name) }
