package lvm

import (
	"context"
	"iter"
	"os"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// backupChunkBytes is the unit of a backup. To store a part of a chunk, it would fetch the rest from its target.
const backupChunkBytes = 1 << 20

// ExportsChanges is false in a pool that fails writes as soon as it is full, since a base could not yield in time.
func (s *store) ExportsChanges(ctx context.Context, _ string) bool {
	in, err := s.readInventory(ctx)
	return err == nil && in.pool.WhenFull != "error" && checkDelta(ctx) == nil
}

// readSnapshot runs work while a snapshot is open, which also keeps the pool active.
// It passes on the thin device of the base, or else the snapshot's own.
func (s *store) readSnapshot(ctx context.Context, handle, base string, work func(o opened, baseID string) error) error {
	var baseID string
	o, err := change(ctx, s, func(in inventory) (opened, error) {
		v, err := in.snapshot(handle)
		earlier := v
		if err == nil && base != "" {
			earlier, err = in.snapshot(base)
		}
		if err != nil {
			return opened{}, err
		}
		baseID = earlier.ThinID
		return in.open(ctx, v, os.O_RDONLY)
	})
	if err != nil {
		return err
	}
	defer func() {
		if err := s.closeVolume(ctx, o); err != nil {
			klog.FromContext(ctx).V(2).Info("A snapshot stays active, perhaps for another copy", "err", err)
		}
	}()
	return work(o, baseID)
}

// changed lists where a snapshot differs from a thin device, or where it has data if that device is its own.
// The whole list is read first, so that the pool's metadata snapshot is not held while the data is copied.
func (s *store) changed(ctx context.Context, o opened, baseID string) (extents []changes.Extent, err error) {
	// A volume with an external origin, which is a second device below it, has data where the pool has none.
	if baseID == o.ThinID && len(sysfs.Glob(o.device().Dir()+"/slaves", "*")) != 1 {
		return []changes.Extent{{Length: o.Size}}, nil
	}
	if err := checkDelta(ctx); err != nil {
		return nil, err
	}
	err = s.withMetadata(ctx, func(device string) error {
		extents, err = runDelta(ctx, device, baseID, o.ThinID)
		return err
	})
	return extents, err
}

func (s *store) Changes(ctx context.Context, req backends.ChangesRequest) iter.Seq2[backends.Extent, error] {
	return changes.Source(func(emit func(changes.Extent) error) error {
		if req.Base == req.Handle {
			return nil
		}
		return s.readSnapshot(ctx, req.Handle, req.Base, func(o opened, baseID string) error {
			extents, err := s.changed(ctx, o, baseID)
			if err != nil {
				return err
			}
			return changes.Of(extents...).RoundedOut(1, o.Size)(emit)
		})
	}).All()
}

// Export reads all of the device if the pool's list cannot be had.
func (s *store) Export(ctx context.Context, req backends.ExportRequest) error {
	return s.readSnapshot(ctx, req.Handle, req.Base, func(o opened, baseID string) error {
		extents, err := s.changed(ctx, o, baseID)
		bytes := changes.Covered(extents)
		if ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			klog.FromContext(ctx).Info("Reading all of a snapshot, since its changes cannot be listed", "err", err)
			extents, bytes = []changes.Extent{{Length: o.Size}}, int64(float64(o.Size)*percent(o.Full)/100)
		}
		to, err := req.BeginBlocks(backends.Shape{SectorSize: o.sectorSize, Bytes: min(bytes, o.Size)})
		if err != nil {
			return err
		}
		return changes.Of(extents...).RoundedOut(backupChunkBytes, o.Size).Copy(ctx, o.File, to)
	})
}
