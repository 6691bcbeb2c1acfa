package catalog

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Store is an adapter and what the driver knows about it.
type Store struct {
	// Name is empty for a backend's static volumes.
	Name    string
	Backend string
	Adapter backends.Store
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

// Label names the store in errors, logs and metrics.
func (s *Store) Label() string {
	if s.Name == "" {
		return "static:" + s.Backend
	}
	return s.Name
}

// Named says which store an error is from, in a call that concerns several.
func (s *Store) Named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("store %q: %w", s.Label(), err)
}

// Ability returns the store's adapter as an optional interface, or the error that says what it cannot do.
func Ability[T any](s *Store, what string) (T, error) {
	able, ok := s.Adapter.(T)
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
		return errors.New("it did not answer in time")
	}
	return answer
}

// Digest is backends.Env's.
func (s *Store) Digest(name string) string { return s.env.Digest(name) }
