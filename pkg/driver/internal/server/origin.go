package server

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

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

// source is what a new volume is copied from. It is zero for an empty one.
type source struct {
	size   int64
	format backends.Format
}

// lookUpOrigin also keeps a snapshot from being deleted during its restore.
func lookUpOrigin(ctx context.Context, c creation) (source, error) {
	s, origin, secrets := c.class.Store, c.request.Origin, c.request.Secrets
	switch {
	case origin.Volume != "":
		volume, err := c.provisioner.Volume(ctx, backends.Ref{Handle: origin.Volume, Secrets: secrets})
		return source{volume.Size, volume.Format}, err
	case origin.Snapshot != "":
		if err := operation.Share(ctx, catalog.SnapshotID.Encode(s.Name, origin.Snapshot)); err != nil {
			return source{}, err
		}
		ref := backends.Ref{Handle: origin.Snapshot, Secrets: secrets}
		snapshot, err := s.Adapter.(backends.Snapshotter).Snapshot(ctx, ref)
		return source{snapshot.Size, snapshot.Format}, err
	}
	return source{}, nil
}

// formatOf returns the new volume's format, or says why its class could not use a copy of the source.
func (c creation) formatOf(ctx context.Context, from source) (backends.Format, error) {
	want := catalog.Format{Encrypted: c.class.Encrypted, Filesystem: c.access.Filesystem}
	switch {
	case !c.class.Traits.Device:
		return "", nil
	case c.request.Origin == backends.Origin{}:
		want.Filesystem = c.access.filesystem.Default
		return want.Encode(), nil
	}
	have, known := catalog.ParseFormat(from.format)
	if sampler, ok := c.class.Store.Adapter.(backends.Sampler); ok {
		head := make([]byte, catalog.SampleBytes)
		hasData, err := sampler.Sample(ctx, c.request.Origin, head)
		if err == nil && hasData {
			have, err = have.WithSample(known, head, c.access.Block)
			known = true
		}
		if err != nil {
			return "", err
		}
	}
	if !known {
		return catalog.Format{Encrypted: want.Encrypted}.Encode(), nil
	}
	return have.Encode(), have.Admits(want)
}
