package lvm

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// opened is a logical volume that is active for a copy. The copy itself runs outside the changeSlot.
type opened struct {
	*os.File
	volume
	sectorSize uint32
}

func (in inventory) open(ctx context.Context, v volume, flags int) (o opened, err error) {
	if err := in.activate(ctx, v.Name); err != nil {
		return o, err
	}
	if o.volume, err = in.reread(ctx, v.handle()); err != nil {
		return o, err
	}
	device := v.device()
	if device == "" {
		return o, in.errInactive(v)
	}
	o.sectorSize = uint32(sysfs.Int(device.Dir(), "queue/logical_block_size"))
	o.File, err = os.OpenFile(device.Path(), flags, 0)
	return o, err
}

// closeVolume ends the copy, also if its caller has left.
func (s *store) closeVolume(ctx context.Context, o opened) error {
	return errors.Join(o.Close(), s.changeSlot.Await(context.WithoutCancel(ctx), func() error {
		return s.deactivate(ctx, o.volume.Name)
	}))
}

// fill gives a volume that has the fillingTag its contents, or removes it.
func (s *store) fill(ctx context.Context, req backends.CreateRequest) error {
	o, err := change(ctx, s, func(in inventory) (opened, error) {
		v, _ := in.lookup(req.Handle)
		return in.open(ctx, v, os.O_WRONLY)
	})
	if err == nil {
		out := &changes.WriteBehind{File: o.File, Uncached: true}
		err = cmp.Or(req.Contents.CopyToDevice(out, o.sectorSize), o.Sync(), s.closeVolume(ctx, o))
	}
	if err != nil {
		return errors.Join(err, s.Abandon(context.WithoutCancel(ctx), req.Ref))
	}
	return s.changeSlot.Await(ctx, func() error {
		return s.lvm(ctx, "lvchange", fillingTag.remove(yes), s.path(o.volume.Name))
	})
}

func (s *store) Abandon(ctx context.Context, ref backends.Ref) error {
	return s.apply(ctx, func(in inventory) error {
		if v, exists := in.lookup(ref.Handle); exists && v.filling() {
			return in.remove(ctx, v)
		}
		return nil
	})
}
