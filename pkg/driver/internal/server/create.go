package server

import (
	"cmp"
	"context"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/copies"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// creation is a CreateVolume request that has been checked.
type creation struct {
	class       catalog.Class
	provisioner backends.Provisioner
	request     backends.CreateRequest
	access      access
	// sourceID is the id of the snapshot, volume or backup to copy, if any.
	sourceID string
	// fills says that restoreFrom decides the source. A retry accepts the volume that an earlier decision made.
	fills bool
	// modify applies the mutable parameters, if there are any.
	modify func(context.Context, backends.Ref) error
}

func (d controllerServer) CreateVolume(
	ctx context.Context, req *csi.CreateVolumeRequest,
) (*csi.CreateVolumeResponse, error) {
	c, err := d.planCreation(ctx, req)
	if err != nil {
		return nil, err
	}
	if d.onAnotherNode(ctx, c) {
		c.planImport()
	}
	create := d.createInStore
	if d.promotes(ctx, c) {
		create = d.promote
	} else if c.request.Origin.Import != "" {
		create = d.importVolume
	}
	volume, err := create(ctx, c, req.GetCapacityRange())
	if err != nil {
		// ResourceExhausted is the one code that makes the scheduler try another node.
		return nil, outcomeUnknown(recast(err, fault.Elsewhere, fault.NoSpace))
	}
	if err := c.finish(ctx, volume, req.GetCapacityRange()); err != nil {
		return nil, err
	}
	described := d.describeVolume(c.class.Store, volume)
	if err := d.Wants.Note(ctx, described.GetVolumeId(), c.class.StandbyEvery, c.request.Claim, c.sourceID); err != nil {
		return nil, fault.Unavailable.Errorf("it was made, but its standby is not asked for yet: %w", err)
	}
	described.ContentSource = req.GetVolumeContentSource()
	described.VolumeContext = catalog.AttributesOf(req.GetParameters(), volume.Attributes)
	if c.madeOtherwise(volume) {
		delete(described.VolumeContext, wellknown.RestoredFrom)
	}
	return &csi.CreateVolumeResponse{Volume: described}, nil
}

func (d *Driver) planCreation(ctx context.Context, req *csi.CreateVolumeRequest) (c creation, err error) {
	if err := require(given("name", req.GetName()),
		field{"volume capabilities", len(req.GetVolumeCapabilities()) > 0}); err != nil {
		return c, err
	}
	parameters := req.GetParameters()
	if c.class, err = d.Catalog.Class(ctx, parameters); err != nil {
		return c, err
	}
	s := c.class.Store
	if c.provisioner, err = catalog.Ability[backends.Provisioner](s,
		"create volumes; it serves existing ones"); err != nil {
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
		Ref: backends.Ref{Handle: c.provisioner.VolumeHandle(req.GetName())}, Name: req.GetName(),
		Access: c.access.Access, Params: c.class.Params,
		Claim: catalog.ClaimIn(parameters),
	}
	if err := c.planOrigin(req.GetVolumeContentSource()); err != nil {
		return c, err
	}
	c.planFill(req)
	if err := d.checkPlacement(s, req.GetAccessibilityRequirements()); err != nil {
		return c, err
	}
	if c.request.Secrets, err = s.Secrets(ctx, req.GetSecrets()); err != nil {
		return c, err
	}
	return c, c.planHeader(ctx)
}

// planHeader picks a handle that shows whether the volume has room for a LUKS header, since an expansion request has
// no attributes. An earlier attempt, or an earlier release, may have created the volume under the other handle.
func (c *creation) planHeader(ctx context.Context) error {
	namer, ok := c.provisioner.(backends.HeaderNamer)
	if !ok {
		return nil
	}
	other := backends.Ref{Handle: namer.HeaderHandle(c.request.Name), Secrets: c.request.Secrets}
	if c.overhead() > 0 {
		c.request.Ref, other = other, c.request.Ref
	}
	switch _, err := c.provisioner.Volume(ctx, other); {
	case err != nil:
		return outcomeUnknown(fault.NotFound.Ignore(err))
	case c.overhead() == 0:
		return fault.Exists.Errorf("it already exists, as an encrypted raw block volume")
	}
	c.request.Ref = other
	return nil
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

func (d *Driver) createInStore(
	ctx context.Context, c creation, capacity *csi.CapacityRange,
) (_ backends.Volume, err error) {
	id := c.class.Store.VolumeID(c.request.Handle)
	c.request.Writers, err = d.Writers.LockForCopy(ctx, c.class.Store, id, c.request.Origin.Volume)
	if err != nil {
		return backends.Volume{}, err
	}
	from, err := lookUpOrigin(ctx, c)
	return d.create(ctx, c, capacity, from, err)
}

// importVolume makes a volume from a source that is not in its store on this node.
func (d *Driver) importVolume(ctx context.Context, c creation, capacity *csi.CapacityRange) (backends.Volume, error) {
	return d.Copies.Import(ctx, copies.ImportRequest{
		Class: c.class, Ref: c.request.Ref, Name: c.request.Name, SourceID: c.sourceID,
		Ticket: peers.TicketIn(ctx),
		Create: func(ctx context.Context, h transfer.Header, contents *backends.Contents) (backends.Volume, error) {
			c.request.Contents = contents
			if relay := c.class.Store.Relay; relay != nil {
				c.provisioner = relay
			}
			from := source{size: h.Size, format: backends.Format(h.Format), head: h.Head}
			return d.create(ctx, c, capacity, from, nil)
		},
	})
}

func (d *Driver) create(
	ctx context.Context, c creation, capacity *csi.CapacityRange, from source, originErr error,
) (backends.Volume, error) {
	overhead := c.overhead()
	usual := cmp.Or(from.size, defaultSize+overhead)
	floor := minSize(c.class, c.access)
	if c.fills { // the claim may have grown since its manifest was written
		floor = max(floor, from.size)
	}
	size, err := sizeFor(widened(capacity, overhead), c.class.Traits.SizeStep, floor, usual)
	if err := cmp.Or(err, fault.NotFound.Ignore(originErr)); err != nil {
		return backends.Volume{}, err
	}
	if originErr == nil {
		c.request.Format, originErr = c.formatOf(ctx, from)
	}
	if originErr == nil && size < from.size {
		originErr = fault.OutOfRange.Errorf("its source has %d bytes; ask for at least as many", from.size-overhead)
	}
	if originErr == nil {
		originErr = d.tryMkfs(ctx, c, size)
	}
	if originErr != nil && c.request.Contents != nil {
		return backends.Volume{}, originErr
	} else if originErr != nil { // which does not matter if the source changed after an earlier attempt succeeded
		if _, err := c.provisioner.Volume(ctx, c.request.Ref); err != nil {
			return backends.Volume{}, cmp.Or(fault.NotFound.Ignore(err), originErr)
		}
	}
	c.request.Size, c.request.SmallSectors = size, c.access.filesystem.Mkfs.SmallSectors()
	volume, err := c.provisioner.Create(ctx, c.request)
	if format, known := catalog.ParseFormat(volume.Format); known && format.Encrypted != c.class.Encrypted {
		return volume, fault.Exists.Errorf("it already exists, with encrypted set to %t", format.Encrypted)
	} else if volume.Format == "" && volume.Size >= size {
		volume.Size -= overhead
	}
	return volume, err
}

// overhead is the extra room for a LUKS header. Some stores cannot record that a volume is encrypted. There, only raw
// volumes get it: a filesystem offers less than its size anyway, and on ScaleIO the header would cost 8 GiB more.
func (c creation) overhead() int64 {
	if c.class.Encrypted && (c.class.Traits.KeepsFormat || c.access.Block) {
		return mounter.LUKSHeaderBytes
	}
	return 0
}

func (d *Driver) tryMkfs(ctx context.Context, c creation, size int64) error {
	fs := c.access.filesystem
	if len(fs.Mkfs) == 0 {
		return nil
	}
	if c.class.Encrypted {
		size -= mounter.LUKSHeaderBytes
	}
	if err := fs.Mkfs.Try(ctx, fs.Default, size, d.StateDir); err != nil {
		return fmt.Errorf(`key "mkfsOptions": %w`, err)
	}
	return nil
}

func (c creation) madeOtherwise(volume backends.Volume) bool {
	return volume.Origin != nil && *volume.Origin != c.request.Origin
}

// finish checks that the volume, which may have existed, matches the request, and applies the mutable parameters.
func (c creation) finish(ctx context.Context, volume backends.Volume, capacity *csi.CapacityRange) error {
	switch size := volume.Size - catalog.Overhead(volume.Format); {
	case !withinRange(size, capacity):
		return fault.Exists.Errorf("it already exists with %d bytes, which is outside the range asked for", size)
	case c.madeOtherwise(volume) && !c.fills:
		return fault.Exists.Errorf("it already exists, made from another source")
	case c.modify != nil:
		if err := c.modify(ctx, c.request.Ref); err != nil {
			return fault.Unavailable.Errorf("it was made, but its mutable parameters are not set yet: %w", err)
		}
	}
	return nil
}

func (d *Driver) describeVolume(s *catalog.Store, volume backends.Volume) *csi.Volume {
	described := &csi.Volume{
		VolumeId: s.VolumeID(volume.Handle), AccessibleTopology: d.topologyOf(s),
		CapacityBytes: max(0, volume.Size-catalog.Overhead(volume.Format)),
	}
	switch origin := volume.Origin; {
	case origin == nil:
	case origin.Snapshot != "":
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: s.SnapshotID(origin.Snapshot)},
		}}
	case origin.Volume != "":
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: s.VolumeID(origin.Volume)},
		}}
	}
	return described
}
