package rbd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// signOffLimit bounds what Disconnect spends on telling a Ceph that may be down.
const signOffLimit = 20 * time.Second

func (s *store) Connect(ctx context.Context, req backends.ConnectRequest) (backends.Source, error) {
	if err := checkVolume(req.Handle); err != nil {
		return backends.Source{}, err
	}
	c := s.as(s.class(req.Params).nodeUser, req.Secrets)
	m, err := s.mapping(ctx, req.Handle)
	if err == nil && m != nil {
		m, err = c.adopt(ctx, m, req.Access.ReadOnly)
	}
	if err == nil && m == nil {
		m, err = c.mapImage(ctx, req.Handle, req.Access.ReadOnly)
		if err == nil && !m.readOnly {
			err = c.signOn(ctx, m)
		}
	}
	if err == nil && !m.readOnly {
		err = c.checkSoleMapping(ctx, m)
	}
	if err != nil {
		return backends.Source{}, err
	}
	return backends.Source{Device: m.device()}, nil
}

// adopt returns the mapping if it is fit for use. Otherwise it unmaps it: one with no client entry was either
// blocklisted or never used, and only a new client is sure to work.
func (c session) adopt(ctx context.Context, m *mapping, readOnly bool) (*mapping, error) {
	if m.readOnly != readOnly {
		return nil, c.disconnect(ctx, m)
	}
	if readOnly {
		return m, nil
	}
	clients, err := c.clients(ctx, m.image, m.imageID)
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(clients, func(cl client) bool { return cl.address == m.address }) {
		return m, nil
	}
	if err := c.unmap(ctx, m); err != nil {
		return nil, fmt.Errorf("this node was cut off from the volume, which must be unstaged before it is used here again: %w", err)
	}
	return nil, nil //nolint:nilnil // There is no mapping now.
}

// signOn records the mapping's client, so that Detach can cut it off long after its watch has expired.
func (c session) signOn(ctx context.Context, m *mapping) error {
	if m.imageID == "" {
		return errFormat1(m.image)
	}
	return c.setMetadata(ctx, m.image, clientEntry(m.imageID, m.address), client{Holder: c.holder(c.env.Node)})
}

// checkSoleMapping must come after signOn. It refuses a node that does not hold the lock, or has mapped the image by other means.
func (c session) checkSoleMapping(ctx context.Context, m *mapping) error {
	if twin := m.twin(); twin != "" {
		return fault.InUse.Errorf("this node also has the image mapped as %s; unmap that first", twin)
	}
	held, err := c.lock(ctx, m.imageID)
	switch {
	case err != nil || held.heldBy(c.holder(c.env.Node)):
		return err
	case len(held.Lockers) > 0:
		return fault.InUse.Errorf("%s holds the volume", held.Lockers[0].Holder)
	default:
		return fault.Precondition.Errorf("the volume is not attached to %s; the controller and the node must have the same `cluster`", c.holder(c.env.Node))
	}
}

func (s *store) Disconnect(ctx context.Context, link backends.Link) error {
	m, err := s.mapping(ctx, link.Handle)
	if err != nil || m == nil {
		return err
	}
	return s.disconnect(ctx, m)
}

// disconnect unmaps, and then removes the client entry with the key that the kernel was given.
// An entry that stays costs only a needless line in the blocklist.
func (s *store) disconnect(ctx context.Context, m *mapping) error {
	if err := s.unmap(ctx, m); err != nil || m.readOnly || m.imageID == "" {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, signOffLimit)
	defer cancel()
	if err := s.as(m.user, backends.Secrets{"key": m.key}).forgetClient(ctx, m.image, m.imageID, m.address); err != nil {
		klog.ErrorS(err, "Could not tell Ceph that an image is unmapped; its old client will be blocklisted at detach", "store", s.env.Store, "image", m.image)
	}
	return nil
}

// Rescan is for read-only mappings, which do not watch their image, and for a notice of growth that was lost.
func (s *store) Rescan(ctx context.Context, link backends.Link, _ int64) error {
	m, err := s.mapping(ctx, link.Handle)
	if err != nil {
		return err
	}
	if m == nil {
		return fault.Precondition.Errorf("the image is not mapped on this node")
	}
	err = s.uninterrupted(ctx, m.image, func() error { return writeSysfs(m.path("refresh"), "1") })
	if errors.Is(err, syscall.ESHUTDOWN) {
		return fault.Precondition.Errorf("this node was cut off from the volume: %w", err)
	}
	return err
}
