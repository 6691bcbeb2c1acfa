package server

import (
	"fmt"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// store is an adapter and what the driver knows about it.
type store struct {
	// name is empty for a backend's static volumes.
	name      string
	backend   string
	adapter   backends.Store
	secretDir string
	// traits are those of a class with no parameters.
	traits backends.Traits
}

// label names the store in errors, logs and metrics.
func (s *store) label() string {
	if s.name == "" {
		return "static:" + s.backend
	}
	return s.name
}

// named says which store an error is from, in a call that concerns several.
func (s *store) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("store %q: %w", s.label(), err)
}

// ability returns the store's adapter as an optional interface, or the error that says what it cannot do.
func ability[T any](s *store, what string) (T, error) {
	able, ok := s.adapter.(T)
	if !ok {
		return able, fault.Unsupported.Errorf("this %s store cannot %s", s.backend, what)
	}
	return able, nil
}

func has[T any](s *store) bool {
	_, ok := s.adapter.(T)
	return ok
}

func isLocal(s *store) bool { return s.traits.NodeLocal }

// reaches reports whether this server can touch the store. A controller is not on the node that holds a local one.
func (d *Driver) reaches(s *store) bool { return !isLocal(s) || d.options.Mode != ModeController }
