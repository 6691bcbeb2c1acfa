package server

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// creation is a CreateVolume request that has been checked.
type creation struct {
	class       class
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
	s := c.class.store
	if c.request.Writers, err = d.holdForCopy(ctx, s, volumeID.encode(s.name, c.request.Handle), c.request.Origin.Volume); err != nil {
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
	described.VolumeContext = attributesOf(req.GetParameters(), volume.Attributes)
	return &csi.CreateVolumeResponse{Volume: described}, nil
}

func (d *Driver) planCreation(ctx context.Context, req *csi.CreateVolumeRequest) (c creation, err error) {
	if err := require(given("name", req.GetName()), field{"volume capabilities", len(req.GetVolumeCapabilities()) > 0}); err != nil {
		return c, err
	}
	parameters := req.GetParameters()
	if c.class, err = d.classOf(ctx, parameters); err != nil {
		return c, err
	}
	s := c.class.store
	if c.provisioner, err = ability[backends.Provisioner](s, "create volumes; it serves existing ones"); err != nil {
		return c, err
	}
	if c.access, err = c.class.widestAccess(ctx, req.GetVolumeCapabilities()); err != nil {
		return c, err
	}
	if len(req.GetMutableParameters()) > 0 {
		if c.modify, err = s.planChange(req.GetMutableParameters()); err != nil {
			return c, err
		}
	}
	c.request = backends.CreateRequest{
		Ref: backends.Ref{Handle: c.provisioner.VolumeHandle(req.GetName())}, Name: req.GetName(), Access: c.access.Access, Params: c.class.params,
		Claim: backends.Claim{
			Namespace: parameters[kubernetesKey+"pvc/namespace"], Name: parameters[kubernetesKey+"pvc/name"], Volume: parameters[kubernetesKey+"pv/name"],
		},
	}
	if c.request.Origin, err = s.originOf(req.GetVolumeContentSource()); err != nil {
		return c, err
	}
	if err := d.checkPlacement(s, req.GetAccessibilityRequirements()); err != nil {
		return c, err
	}
	c.request.Secrets, err = s.secrets(ctx, req.GetSecrets())
	return c, err
}

func (s *store) originOf(source *csi.VolumeContentSource) (origin backends.Origin, err error) {
	if source == nil {
		return origin, nil
	}
	if _, err := ability[backends.Snapshotter](s, "restore snapshots or clone volumes"); err != nil {
		return origin, err
	}
	switch {
	case source.GetSnapshot().GetSnapshotId() != "":
		origin.Snapshot, err = s.handleIn(snapshotID, source.GetSnapshot().GetSnapshotId())
	case source.GetVolume().GetVolumeId() != "":
		origin.Volume, err = s.handleIn(volumeID, source.GetVolume().GetVolumeId())
	default:
		err = fault.Invalid.Errorf("the content source names neither a snapshot nor a volume")
	}
	return origin, err
}

func (s *store) planChange(mutable map[string]string) (func(context.Context, backends.Ref) error, error) {
	modifier, err := ability[backends.Modifier](s, "take mutable parameters")
	if err != nil {
		return nil, err
	}
	p := params.New(mutable)
	change := modifier.Change(p)
	return change, p.Err()
}

func (d *Driver) create(ctx context.Context, c creation, capacity *csi.CapacityRange) (backends.Volume, error) {
	originSize, originErr := d.sizeOfOrigin(ctx, c)
	size, err := sizeFor(capacity, c.class.traits.SizeStep, c.class.minSize(c.access), cmp.Or(originSize, defaultSize))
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
	s, origin := c.class.store, c.request.Origin
	switch {
	case origin.Volume != "":
		source, err := c.provisioner.Volume(ctx, backends.Ref{Handle: origin.Volume, Secrets: c.request.Secrets})
		return source.Size, err
	case origin.Snapshot != "":
		if err := d.locks.share(ctx, snapshotID.encode(s.name, origin.Snapshot)); err != nil {
			return 0, err
		}
		source, err := s.adapter.(backends.Snapshotter).Snapshot(ctx, backends.Ref{Handle: origin.Snapshot, Secrets: c.request.Secrets})
		return source.Size, err
	}
	return 0, nil
}

// holdForCopy locks the id that is being made and the volumes that it is copied from, and returns their writers on this node.
func (d *Driver) holdForCopy(ctx context.Context, s *store, made string, sources ...string) (backends.Writers, error) {
	var ids []string
	for _, handle := range sources {
		if handle != "" {
			ids = append(ids, volumeID.encode(s.name, handle))
		}
	}
	if err := d.locks.lock(ctx, append(ids, made)...); err != nil {
		return nil, err
	}
	return d.node.Writers(ids...)
}

func (d *Driver) describeVolume(s *store, volume backends.Volume) *csi.Volume {
	described := &csi.Volume{VolumeId: volumeID.encode(s.name, volume.Handle), CapacityBytes: volume.Size, AccessibleTopology: d.topologyOf(s)}
	switch origin := volume.Origin; {
	case origin == nil:
	case origin.Snapshot != "":
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: snapshotID.encode(s.name, origin.Snapshot)},
		}}
	case origin.Volume != "":
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: volumeID.encode(s.name, origin.Volume)},
		}}
	}
	return described
}
