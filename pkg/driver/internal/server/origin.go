package server

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

const restoreSnapshots = "restore snapshots or clone volumes"

// planOrigin reads the request's content source.
func (c *creation) planOrigin(source *csi.VolumeContentSource) (err error) {
	if source == nil {
		return nil
	}
	s := c.class.Store
	kind, handle := csiid.Snapshot, &c.request.Origin.Snapshot
	if c.sourceID = source.GetSnapshot().GetSnapshotId(); c.sourceID == "" {
		c.sourceID, kind, handle = source.GetVolume().GetVolumeId(), csiid.Volume, &c.request.Origin.Volume
	}
	_, isBackup := backup.ParseID(source.GetSnapshot().GetSnapshotId())
	switch store, _, ours := kind.Parse(c.sourceID); {
	case c.sourceID == "":
		err = fault.Invalid.Errorf("the content source names neither a snapshot nor a volume")
	case isBackup, kind == csiid.Snapshot && csiid.KindOf(c.sourceID) == csiid.Standby, ours && store != s.Name:
		c.planImport()
	case !catalog.Has[backends.Snapshotter](s):
		_, err = catalog.Ability[backends.Snapshotter](s, restoreSnapshots)
	default:
		*handle, err = s.HandleIn(kind, c.sourceID)
	}
	return err
}

func (c *creation) planImport() {
	c.request.Origin = backends.Origin{Import: c.class.Store.Digest(c.sourceID)}
}

// onAnotherNode reports whether a peer may have the source. A controller's ticket says so even if this node has
// something of the same name.
func (d *Driver) onAnotherNode(ctx context.Context, c creation) bool {
	if d.Copies.Peers == nil || !c.class.Store.NodeLocal() {
		return false
	} else if peers.TicketIn(ctx) != nil {
		return true
	}
	_, err := lookUpOrigin(ctx, c)
	return fault.Of(err) == fault.Elsewhere
}

// source is what a new volume is copied from. It is zero for an empty one.
type source struct {
	size   int64
	format backends.Format
	// head is the start of a device that holds data, if its store can tell.
	head []byte
}

// lookUpOrigin also keeps a snapshot from being deleted during its restore.
func lookUpOrigin(ctx context.Context, c creation) (source, error) {
	s, origin, secrets := c.class.Store, c.request.Origin, c.request.Secrets
	switch {
	case origin.Volume != "":
		volume, err := c.provisioner.Volume(ctx, backends.Ref{Handle: origin.Volume, Secrets: secrets})
		return source{size: volume.Size, format: volume.Format}, err
	case origin.Snapshot != "":
		snapshotter, err := catalog.Ability[backends.Snapshotter](s, restoreSnapshots)
		if err := cmp.Or(err, operation.Share(ctx, s.SnapshotID(origin.Snapshot))); err != nil {
			return source{}, err
		}
		snapshot, err := snapshotter.Snapshot(ctx, backends.Ref{Handle: origin.Snapshot, Secrets: secrets})
		return source{size: snapshot.Size, format: snapshot.Format}, err
	}
	return source{}, nil
}

// formatOf returns the new volume's format, or says why its class could not use a copy of the source.
func (c creation) formatOf(ctx context.Context, from source) (backends.Format, error) {
	want := catalog.Format{
		Encrypted: c.class.Encrypted, Wrapped: c.class.KeyService != "", Filesystem: c.access.Filesystem,
	}
	switch {
	case !c.class.Traits.Device && (c.request.Contents == nil || c.request.Contents.Files):
		return "", nil
	case c.request.Origin == backends.Origin{}:
		want.Filesystem = c.access.filesystem.Default
		return want.Encode(), nil
	}
	var err error
	if c.request.Contents == nil {
		from.head, err = c.class.Store.Sample(ctx, c.request.Origin)
	}
	have, known := catalog.ParseFormat(from.format)
	if err == nil && from.head != nil {
		// On a volume with room for a header, a LUKS header is the driver's and not a pod's.
		have, err = have.WithSample(known, from.head, c.access.Block && from.format != backends.WithHeader)
		known = true
	}
	if err != nil {
		return "", err
	}
	if !known {
		return catalog.Format{Encrypted: want.Encrypted, Wrapped: want.Wrapped}.Encode(), nil
	}
	return have.Encode(), have.Admits(want)
}
