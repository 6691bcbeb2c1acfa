package server

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// creation is a CreateVolume request that has been checked.
type creation struct {
	class       catalog.Class
	provisioner backends.Provisioner
	request     backends.CreateRequest
	access      access
	// modify applies the mutable parameters, if there are any.
	modify func(context.Context, backends.Ref) error
}

func (d controllerServer) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	c, err := d.planCreation(ctx, req)
	if err != nil {
		return nil, err
	}
	s := c.class.Store
	if c.request.Writers, err = d.lockForCopy(ctx, s, catalog.VolumeID.Encode(s.Name, c.request.Handle), c.request.Origin.Volume); err != nil {
		return nil, err
	}
	volume, err := d.create(ctx, c, req.GetCapacityRange())
	if err != nil {
		// ResourceExhausted is the one code that makes the scheduler try another node.
		return nil, outcomeUnknown(recast(err, fault.Elsewhere, fault.NoSpace))
	}
	if err := c.finish(ctx, volume, req.GetCapacityRange()); err != nil {
		return nil, err
	}
	volume.Origin = &c.request.Origin
	described := d.describeVolume(s, volume)
	described.VolumeContext = catalog.AttributesOf(req.GetParameters(), volume.Attributes)
	return &csi.CreateVolumeResponse{Volume: described}, nil
}

func (d *Driver) planCreation(ctx context.Context, req *csi.CreateVolumeRequest) (c creation, err error) {
	if err := require(given("name", req.GetName()), field{"volume capabilities", len(req.GetVolumeCapabilities()) > 0}); err != nil {
		return c, err
	}
	parameters := req.GetParameters()
	if c.class, err = d.catalog.Class(ctx, parameters); err != nil {
		return c, err
	}
	s := c.class.Store
	if c.provisioner, err = catalog.Ability[backends.Provisioner](s, "create volumes; it serves existing ones"); err != nil {
		return c, err
	}
	if c.access, err = widestAccess(ctx, c.class, req.GetVolumeCapabilities()); err != nil {
		return c, err
	}
	if len(req.GetMutableParameters()) > 0 {
		if c.modify, err = planChange(s, req.GetMutableParameters()); err != nil {
			return c, err
		}
	}
	c.request = backends.CreateRequest{
		Ref: backends.Ref{Handle: c.provisioner.VolumeHandle(req.GetName())}, Name: req.GetName(), Access: c.access.Access, Params: c.class.Params,
		Claim: backends.Claim{
			Namespace: parameters[catalog.KubernetesKey+"pvc/namespace"], Name: parameters[catalog.KubernetesKey+"pvc/name"], Volume: parameters[catalog.KubernetesKey+"pv/name"],
		},
	}
	if c.request.Origin, err = originOf(s, req.GetVolumeContentSource()); err != nil {
		return c, err
	}
	if err := d.checkPlacement(s, req.GetAccessibilityRequirements()); err != nil {
		return c, err
	}
	c.request.Secrets, err = s.Secrets(ctx, req.GetSecrets())
	return c, err
}

func originOf(s *catalog.Store, source *csi.VolumeContentSource) (origin backends.Origin, err error) {
	if source == nil {
		return origin, nil
	}
	if _, err := catalog.Ability[backends.Snapshotter](s, "restore snapshots or clone volumes"); err != nil {
		return origin, err
	}
	switch {
	case source.GetSnapshot().GetSnapshotId() != "":
		origin.Snapshot, err = s.HandleIn(catalog.SnapshotID, source.GetSnapshot().GetSnapshotId())
	case source.GetVolume().GetVolumeId() != "":
		origin.Volume, err = s.HandleIn(catalog.VolumeID, source.GetVolume().GetVolumeId())
	default:
		err = fault.Invalid.Errorf("the content source names neither a snapshot nor a volume")
	}
	return origin, err
}

func planChange(s *catalog.Store, mutable map[string]string) (func(context.Context, backends.Ref) error, error) {
	modifier, err := catalog.Ability[backends.Modifier](s, "take mutable parameters")
	if err != nil {
		return nil, err
	}
	p := params.New(mutable)
	change := modifier.Change(p)
	return change, p.Err()
}

func (d *Driver) create(ctx context.Context, c creation, capacity *csi.CapacityRange) (backends.Volume, error) {
	originSize, originErr := d.sizeOfOrigin(ctx, c)
	size, err := sizeFor(capacity, c.class.Traits.SizeStep, minSize(c.class, c.access), cmp.Or(originSize, defaultSize))
	if err := cmp.Or(err, fault.NotFound.Ignore(originErr)); err != nil {
		return backends.Volume{}, err
	}
	if size < originSize {
		originErr = fault.OutOfRange.Errorf("its source has %d bytes; ask for at least as many", originSize)
	}
	if originErr != nil { // which does not matter if the source grew, or was deleted, after an earlier attempt succeeded
		if _, err := c.provisioner.Volume(ctx, c.request.Ref); err != nil {
			return backends.Volume{}, cmp.Or(fault.NotFound.Ignore(err), originErr)
		}
	}
	c.request.Size = size
	return c.provisioner.Create(ctx, c.request)
}

// finish judges whether the volume, which may have existed, is the one asked for, and gives it its mutable parameters.
func (c creation) finish(ctx context.Context, volume backends.Volume, capacity *csi.CapacityRange) error {
	switch {
	case !withinRange(volume.Size, capacity):
		return fault.Exists.Errorf("it already exists with %d bytes, which is outside the range asked for", volume.Size)
	case volume.Origin != nil && *volume.Origin != c.request.Origin:
		return fault.Exists.Errorf("it already exists, made from another source")
	case c.modify != nil:
		if err := c.modify(ctx, c.request.Ref); err != nil {
			return fault.Unavailable.Errorf("it was made, but its mutable parameters are not set yet: %w", err)
		}
	}
	return nil
}

// sizeOfOrigin also keeps a snapshot from being deleted during its restore.
func (d *Driver) sizeOfOrigin(ctx context.Context, c creation) (int64, error) {
	s, origin := c.class.Store, c.request.Origin
	switch {
	case origin.Volume != "":
		source, err := c.provisioner.Volume(ctx, backends.Ref{Handle: origin.Volume, Secrets: c.request.Secrets})
		return source.Size, err
	case origin.Snapshot != "":
		if err := operation.Share(ctx, catalog.SnapshotID.Encode(s.Name, origin.Snapshot)); err != nil {
			return 0, err
		}
		source, err := s.Adapter.(backends.Snapshotter).Snapshot(ctx, backends.Ref{Handle: origin.Snapshot, Secrets: c.request.Secrets})
		return source.Size, err
	}
	return 0, nil
}

func (d *Driver) describeVolume(s *catalog.Store, volume backends.Volume) *csi.Volume {
	described := &csi.Volume{VolumeId: catalog.VolumeID.Encode(s.Name, volume.Handle), CapacityBytes: volume.Size, AccessibleTopology: d.topologyOf(s)}
	switch origin := volume.Origin; {
	case origin == nil:
	case origin.Snapshot != "":
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: catalog.SnapshotID.Encode(s.Name, origin.Snapshot)},
		}}
	case origin.Volume != "":
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: catalog.VolumeID.Encode(s.Name, origin.Volume)},
		}}
	}
	return described
}
