package server

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

func (d controllerServer) DeleteVolume(
	ctx context.Context, req *csi.DeleteVolumeRequest,
) (*csi.DeleteVolumeResponse, error) {
	s, ref, err := volumes.ResolveAndLock(ctx, d.Catalog, csiid.Volume, req.GetVolumeId(), req.GetSecrets())
	if err != nil {
		return &csi.DeleteVolumeResponse{}, fault.NotFound.Ignore(err)
	}
	provisioner, err := catalog.Ability[backends.Provisioner](s, "delete volumes; use the reclaim policy Retain")
	if err != nil {
		return nil, recast(err, fault.Unsupported, fault.Precondition)
	}
	if err := d.Node.CheckUnused(req.GetVolumeId()); err != nil {
		return nil, err
	}
	remove := func() error { return fault.NotFound.Ignore(provisioner.Delete(ctx, ref)) }
	if err := d.Wants.Delete(ctx, req.GetVolumeId(), remove); err != nil {
		return nil, err
	}
	return &csi.DeleteVolumeResponse{}, d.Copies.DeleteBases(ctx, req.GetVolumeId(), req.GetSecrets())
}

func (d controllerServer) ControllerGetVolume(
	ctx context.Context, req *csi.ControllerGetVolumeRequest,
) (*csi.ControllerGetVolumeResponse, error) {
	s, ref, err := d.Catalog.ResolveRef(ctx, csiid.Volume, req.GetVolumeId(), nil)
	if err != nil {
		return nil, err
	}
	volume, err := s.LookUpVolume(ctx, ref)
	return &csi.ControllerGetVolumeResponse{
		Volume: d.describeVolume(s, volume), Status: &csi.ControllerGetVolumeResponse_VolumeStatus{},
	}, err
}

func (d controllerServer) ValidateVolumeCapabilities(
	ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest,
) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if err := require(given("volume id", req.GetVolumeId()),
		field{"volume capabilities", len(req.GetVolumeCapabilities()) > 0}); err != nil {
		return nil, err
	}
	c, handle, err := d.Catalog.VolumeClass(ctx, req.GetVolumeId(), req.GetVolumeContext())
	if err != nil {
		return nil, err
	}
	ref, err := c.Store.Ref(ctx, handle, req.GetSecrets())
	if err != nil {
		return nil, err
	}
	volume, err := c.Store.LookUpVolume(ctx, ref)
	if err != nil {
		return nil, err
	}
	if objection := d.objection(ctx, req, volume); objection != nil {
		return &csi.ValidateVolumeCapabilitiesResponse{Message: operation.Redact(ctx, objection.Error())}, nil
	}
	return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{
		VolumeContext: req.GetVolumeContext(), VolumeCapabilities: req.GetVolumeCapabilities(),
		Parameters: req.GetParameters(), MutableParameters: req.GetMutableParameters(),
	}}, nil
}

// objection says why the volume cannot be used as asked. Its own attributes decide, where the request leaves them out.
func (d *Driver) objection(
	ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest, volume backends.Volume,
) error {
	c, _, err := d.Catalog.VolumeClass(ctx, req.GetVolumeId(),
		catalog.AttributesOf(catalog.AttributesOf(req.GetParameters(), req.GetVolumeContext()), volume.Attributes))
	if err == nil {
		_, err = widestAccess(ctx, c, req.GetVolumeCapabilities())
	}
	if err == nil && len(req.GetMutableParameters()) > 0 {
		_, err = planChange(c.Store, req.GetMutableParameters())
	}
	return err
}

func (d controllerServer) ControllerExpandVolume(
	ctx context.Context, req *csi.ControllerExpandVolumeRequest,
) (*csi.ControllerExpandVolumeResponse, error) {
	if err := require(field{"capacity range", req.GetCapacityRange() != nil}); err != nil {
		return nil, err
	}
	s, ref, err := volumes.ResolveAndLock(ctx, d.Catalog, csiid.Volume, req.GetVolumeId(), req.GetSecrets())
	if err != nil {
		return nil, err
	}
	size, err := sizeFor(req.GetCapacityRange(), s.Traits.SizeStep, 0, 0)
	if err == nil && s.ReachableIn(d.Mode) { // else the node grows it
		size, err = d.expand(ctx, s, ref, req.GetCapacityRange(), req.GetVolumeCapability().GetBlock() != nil)
	}
	if codeOf(err) == codes.ResourceExhausted { // the resizer would repeat this size even if the claim asked for less
		err = fault.OutOfRange.Errorf("%w", err)
	}
	onNode := s.Traits.Device || req.GetVolumeCapability().GetBlock() != nil
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: size, NodeExpansionRequired: onNode}, err
}

// expand returns the size that the volume's user gets.
func (d *Driver) expand(
	ctx context.Context, s *catalog.Store, ref backends.Ref, capacity *csi.CapacityRange, raw bool,
) (int64, error) {
	expander, err := catalog.Ability[backends.Expander](s, "grow volumes")
	if err != nil {
		return 0, err
	}
	overhead, err := d.overheadOf(ctx, s, expander, ref, raw)
	if err != nil {
		return 0, err
	}
	size, err := sizeFor(widened(capacity, overhead), s.Traits.SizeStep, 0, 0)
	if err == nil {
		size, err = expander.Expand(ctx, ref, size)
	}
	if err == nil {
		err = d.Wants.Grown(s.VolumeID(ref.Handle), size)
	}
	if err != nil {
		return 0, err
	}
	size -= overhead
	if !withinRange(size, capacity) {
		return 0, fault.OutOfRange.Errorf("it has %d bytes, which is outside the range asked for, "+
			"and volumes do not shrink", size)
	}
	return size, nil
}

// overheadOf returns the room that a volume keeps for a LUKS header. A HeaderNamer's raw volume may have a header
// that its handle does not show, if the volume is static or older than release 0.3.0.
func (d *Driver) overheadOf(
	ctx context.Context, s *catalog.Store, expander backends.Expander, ref backends.Ref, raw bool,
) (int64, error) {
	named := catalog.Has[backends.HeaderNamer](s)
	if !named && !s.Traits.KeepsFormat {
		return 0, nil
	}
	volume, err := expander.Volume(ctx, ref)
	if err != nil || volume.Format != "" || !named || !raw {
		return catalog.Overhead(volume.Format), err
	}
	if encrypted, err := d.Attachments.Encrypted(ctx, s.VolumeID(ref.Handle)); !encrypted {
		return 0, err
	}
	return catalog.Overhead(backends.WithHeader), nil
}

func (d controllerServer) ControllerModifyVolume(
	ctx context.Context, req *csi.ControllerModifyVolumeRequest,
) (*csi.ControllerModifyVolumeResponse, error) {
	s, ref, err := volumes.ResolveAndLock(ctx, d.Catalog, csiid.Volume, req.GetVolumeId(), req.GetSecrets())
	if err != nil {
		return nil, err
	}
	change, err := planChange(s, req.GetMutableParameters())
	if err != nil {
		return nil, err
	}
	return &csi.ControllerModifyVolumeResponse{}, change(ctx, ref)
}

func (d controllerServer) GetCapacity(
	ctx context.Context, req *csi.GetCapacityRequest,
) (*csi.GetCapacityResponse, error) {
	c, err := d.Catalog.Class(ctx, req.GetParameters())
	if err != nil {
		return nil, err
	}
	if c.Store.Excluded || c.Store.NodeLocal() && !d.includesHere(req.GetAccessibleTopology()) {
		return &csi.GetCapacityResponse{}, nil
	}
	for _, capability := range req.GetVolumeCapabilities() {
		// The provisioner asks with a capability that has no access mode, which is merely invalid.
		if _, err := accessOf(ctx, c, capability); fault.Of(err) == fault.Unsupported {
			return &csi.GetCapacityResponse{}, nil
		}
	}
	bytes, err := c.Store.Available(ctx, c.Params)
	if c.Encrypted {
		bytes = max(0, bytes-mounter.LUKSHeaderBytes)
	}
	if step := c.Traits.SizeStep; c.Traits.NodeLocal && step > 0 { // so that a claim of this very size fits
		bytes -= bytes % step
	}
	return &csi.GetCapacityResponse{AvailableCapacity: bytes}, err
}
