package server

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// find returns the store and handle that an id names. An id that is not ours is NotFound.
// One of ours whose store is not configured is not, since a delete would answer OK and leak it.
func (d *Driver) find(ctx context.Context, kind idKind, id string) (*store, string, error) {
	if err := require(given(idNouns[kind], id)); err != nil {
		return nil, "", err
	}
	name, handle, ok := kind.parse(id)
	if !ok {
		return nil, "", fault.NotFound.Errorf("Hawser has no such id: its own have the form %s and at most %d bytes", kind.encode("STORE", "NAME"), maxIDBytes)
	}
	s := d.storeNamed(name)
	if s == nil {
		return nil, "", fault.Precondition.Errorf("its store %q is not configured (configured stores: %s); put the store back in the config", name, d.storeNames())
	}
	callOf(ctx).concerns(s)
	return s, handle, nil
}

// refer is find, with the secrets to reach the store.
func (d *Driver) refer(ctx context.Context, kind idKind, id string, requestSecrets map[string]string) (*store, backends.Ref, error) {
	s, handle, err := d.find(ctx, kind, id)
	if err != nil {
		return nil, backends.Ref{}, err
	}
	ref, err := s.ref(ctx, handle, requestSecrets)
	return s, ref, err
}

// claim is refer for a call that changes what the id names, and so locks it.
func (d *Driver) claim(ctx context.Context, kind idKind, id string, requestSecrets map[string]string) (*store, backends.Ref, error) {
	s, ref, err := d.refer(ctx, kind, id, requestSecrets)
	if err != nil {
		return nil, ref, err
	}
	return s, ref, d.locks.lock(ctx, id)
}

func (s *store) ref(ctx context.Context, handle string, requestSecrets map[string]string) (backends.Ref, error) {
	secrets, err := s.secrets(ctx, requestSecrets)
	return backends.Ref{Handle: handle, Secrets: secrets}, err
}

// handleIn returns the handle of an id that must be in the store s.
func (s *store) handleIn(kind idKind, id string) (string, error) {
	name, handle, ok := kind.parse(id)
	switch {
	case !ok:
		return "", fault.NotFound.Errorf("Hawser has no source %q: it must have the form %s", id, kind.encode("STORE", "NAME"))
	case name != s.name:
		return "", fault.Invalid.Errorf("the source %q is in another store, and data does not move between stores", id)
	}
	return handle, nil
}

// useRequest is a request to attach, stage or publish a volume.
type useRequest interface {
	GetVolumeId() string
	GetVolumeContext() map[string]string
	GetVolumeCapability() *csi.VolumeCapability
}

// use is a volume, and a way of using it that its class allows.
type use struct {
	class
	handle string
	access access
}

// useOf checks all of the attributes at every call, since a misspelt subPath would publish the whole volume.
func (d *Driver) useOf(ctx context.Context, req useRequest, attachment backends.Attachment) (u use, err error) {
	if err := require(field{"volume capability", req.GetVolumeCapability() != nil}); err != nil {
		return u, err
	}
	if u.class, u.handle, err = d.volumeClass(ctx, req.GetVolumeId(), req.GetVolumeContext()); err == nil {
		u.access, err = u.class.access(ctx, attachedAs(req.GetVolumeCapability(), attachment))
	}
	return u, err
}
