package server

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

func (d controllerServer) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	s, ref, err := d.claim(ctx, volumeID, req.GetVolumeId(), req.GetSecrets())
	if err != nil {
		return &csi.DeleteVolumeResponse{}, fault.NotFound.Ignore(err)
	}
	provisioner, err := ability[backends.Provisioner](s, "delete volumes; use the reclaim policy Retain")
	if err != nil {
		return nil, recast(err, fault.Unsupported, fault.Precondition)
	}
	if err := d.node.CheckUnused(req.GetVolumeId()); err != nil {
		return nil, err
	}
	return &csi.DeleteVolumeResponse{}, fault.NotFound.Ignore(provisioner.Delete(ctx, ref))
}

// lookUp returns a volume. A store that only serves existing volumes cannot tell, and is taken at the id's word.
func (s *store) lookUp(ctx context.Context, ref backends.Ref) (backends.Volume, error) {
	provisioner, ok := s.adapter.(backends.Provisioner)
	if !ok || s.name == "" {
		return backends.Volume{Handle: ref.Handle}, nil
	}
	volume, err := provisioner.Volume(ctx, ref)
	volume.Handle = ref.Handle // a static volume may have several names
	return volume, recast(err, fault.Elsewhere, fault.NotFound)
}

func (d controllerServer) ControllerGetVolume(ctx context.Context, req *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	s, ref, err := d.refer(ctx, volumeID, req.GetVolumeId(), nil)
	if err != nil {
		return nil, err
	}
	volume, err := s.lookUp(ctx, ref)
	return &csi.ControllerGetVolumeResponse{Volume: d.describeVolume(s, volume), Status: &csi.ControllerGetVolumeResponse_VolumeStatus{}}, err
}

func (d controllerServer) ValidateVolumeCapabilities(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if err := require(given("volume id", req.GetVolumeId()), field{"volume capabilities", len(req.GetVolumeCapabilities()) > 0}); err != nil {
		return nil, err
	}
	c, handle, err := d.volumeClass(ctx, req.GetVolumeId(), req.GetVolumeContext())
	if err != nil {
		return nil, err
	}
	ref, err := c.store.ref(ctx, handle, req.GetSecrets())
	if err != nil {
		return nil, err
	}
	volume, err := c.store.lookUp(ctx, ref)
	if err != nil {
		return nil, err
	}
	if objection := d.objection(ctx, req, volume); objection != nil {
		return &csi.ValidateVolumeCapabilitiesResponse{Message: callOf(ctx).secrets.redact(objection.Error())}, nil
	}
	return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{
		VolumeContext: req.GetVolumeContext(), VolumeCapabilities: req.GetVolumeCapabilities(),
		Parameters: req.GetParameters(), MutableParameters: req.GetMutableParameters(),
	}}, nil
}

// objection says why the volume cannot be used as asked. Its own attributes decide, where the request leaves them out.
func (d *Driver) objection(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest, volume backends.Volume) error {
	c, _, err := d.volumeClass(ctx, req.GetVolumeId(), attributesOf(attributesOf(req.GetParameters(), req.GetVolumeContext()), volume.Attributes))
	if err == nil {
		_, err = c.widestAccess(ctx, req.GetVolumeCapabilities())
	}
	if err == nil && len(req.GetMutableParameters()) > 0 {
		_, err = c.store.planChange(req.GetMutableParameters())
	}
	return err
}

func (d controllerServer) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	if err := require(field{"capacity range", req.GetCapacityRange() != nil}); err != nil {
		return nil, err
	}
	s, ref, err := d.claim(ctx, volumeID, req.GetVolumeId(), req.GetSecrets())
	if err != nil {
		return nil, err
	}
	size, err := sizeFor(req.GetCapacityRange(), s.traits.SizeStep, 0, 0)
	if err == nil && d.reaches(s) { // else the node grows it
		size, err = s.expand(ctx, ref, size, req.GetCapacityRange())
	}
	onNode := s.traits.Device || req.GetVolumeCapability().GetBlock() != nil
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: size, NodeExpansionRequired: onNode}, err
}

func (s *store) expand(ctx context.Context, ref backends.Ref, size int64, capacity *csi.CapacityRange) (int64, error) {
	expander, err := ability[backends.Expander](s, "grow volumes")
	if err != nil {
		return 0, err
	}
	if size, err = expander.Expand(ctx, ref, size); err != nil {
		return 0, err
	}
	if !withinRange(size, capacity) {
		return 0, fault.OutOfRange.Errorf("it has %d bytes, which is outside the range asked for, and volumes do not shrink", size)
	}
	return size, nil
}

func (d controllerServer) ControllerModifyVolume(ctx context.Context, req *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	s, ref, err := d.claim(ctx, volumeID, req.GetVolumeId(), req.GetSecrets())
	if err != nil {
		return nil, err
	}
	change, err := s.planChange(req.GetMutableParameters())
	if err != nil {
		return nil, err
	}
	return &csi.ControllerModifyVolumeResponse{}, change(ctx, ref)
}

func (d controllerServer) GetCapacity(ctx context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	c, err := d.classOf(ctx, req.GetParameters())
	if err != nil {
		return nil, err
	}
	if isLocal(c.store) && !d.includesHere(req.GetAccessibleTopology()) {
		return &csi.GetCapacityResponse{}, nil
	}
	for _, capability := range req.GetVolumeCapabilities() {
		// The provisioner asks with a capability that has no access mode, which is merely invalid.
		if _, err := c.access(ctx, capability); fault.Of(err) == fault.Unsupported {
			return &csi.GetCapacityResponse{}, nil
		}
	}
	available, err := c.available(ctx)
	return &csi.GetCapacityResponse{AvailableCapacity: available}, err
}

func (c class) available(ctx context.Context) (int64, error) {
	gauge, err := ability[backends.Gauge](c.store, "report its capacity")
	secrets, secretsErr := c.store.secrets(ctx, nil)
	if err := cmp.Or(err, secretsErr); err != nil {
		return 0, err
	}
	available, err := gauge.Available(ctx, c.params, secrets)
	return max(available, 0), err
}
