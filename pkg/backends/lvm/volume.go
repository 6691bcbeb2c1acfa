package lvm

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// The kinds of handle.
const (
	volumeKind   = "vol-"
	snapshotKind = "snap-"
	groupKind    = "group-"
	standbyKind  = "standby-"
	passKind     = "pass-"
)

func (s *store) newHandle(kind, name string) string { return kind + s.env.Digest(name) + s.home.Suffix }

func (s *store) VolumeHandle(name string) string { return s.newHandle(volumeKind, name) }

// name returns the name of the logical volume to make for a handle. The node's name would make it too long.
func (s *store) name(handle string) string {
	return "hawser-" + strings.TrimSuffix(handle, s.home.Suffix)
}

// create makes an inactive thin volume, which the host does not activate at boot.
func (in inventory) create(ctx context.Context, handle string, args ...string) error {
	args = append([]string{
		handleTag.add(handle), clusterTag.add(in.env.Digest("")), installationTag.add(in.env.Installation),
	}, args...)
	for {
		err := in.lvcreate(ctx, in.name(handle), args...)
		if err == nil || !strings.Contains(err.Error(), "already contain thin device") {
			return err
		}
		if failure := cmp.Or(ctx.Err(), in.adoptOrphan(ctx)); failure != nil {
			return errors.Join(err, failure)
		}
	}
}

func (s *store) lvcreate(ctx context.Context, name string, args ...string) error {
	return s.lvm(ctx, append([]string{
		"lvcreate", "--yes", "--name", name, "--setactivationskip", "y", "--activate", "n", "--permission", "rw",
	}, args...)...)
}

func (in inventory) asVolume(v volume) backends.Volume {
	result := backends.Volume{Handle: v.handle(), Size: v.Size, Format: v.format(), Problems: in.problems()}
	if v.ours() {
		result.Origin = &backends.Origin{
			Volume: v.tag(fromVolumeTag), Snapshot: v.tag(fromSnapshotTag), Import: v.tag(fromImportTag),
		}
	}
	return result
}

func (s *store) Volume(ctx context.Context, ref backends.Ref) (backends.Volume, error) {
	in, err := s.readInventory(ctx)
	if err != nil {
		return backends.Volume{}, err
	}
	v, err := in.volume(ref.Handle)
	return in.asVolume(v), err
}

func (s *store) Volumes(ctx context.Context, _ backends.Secrets) ([]backends.Volume, error) {
	in, err := s.readInventory(ctx)
	var volumes []backends.Volume
	for _, v := range in.thin {
		if v.tag(clusterTag) == s.env.Digest("") && v.isVolume() {
			volumes = append(volumes, in.asVolume(v))
		}
	}
	return volumes, err
}

func (s *store) Create(ctx context.Context, req backends.CreateRequest) (backends.Volume, error) {
	var empty bool
	result, err := change(ctx, s, func(in inventory) (result backends.Volume, err error) {
		v, exists := in.lookup(req.Handle)
		if v.filling() {
			exists, err = false, in.remove(ctx, v)
		}
		if err == nil {
			v, err = in.ensure(ctx, req.Handle, v, exists, func() error { return in.makeVolume(ctx, req) })
		}
		if asked, _ := strconv.ParseInt(v.tag(sizeTag), 10, 64); err == nil && v.Size < asked {
			v, err = in.extend(ctx, v, asked)
		}
		empty = v.filling()
		return in.asVolume(v), err
	})
	if err == nil && empty {
		err = s.fill(ctx, req)
	}
	return result, err
}

// ensure calls create until the volume with the handle holds no stranger's data. It starts with v, if that exists.
func (in inventory) ensure(
	ctx context.Context, handle string, v volume, exists bool, create func() error,
) (_ volume, err error) {
	for usable := false; !usable && err == nil; exists = false {
		if !exists {
			if err = create(); err == nil {
				v, err = in.reread(ctx, handle)
			}
		}
		if err == nil {
			usable, err = in.checkEmpty(ctx, v)
		}
	}
	return v, err
}

func (in inventory) checkZeroes() error {
	if in.pool.Zeroes == yes {
		return nil
	}
	return fault.Precondition.Errorf("the thin pool does not zero new blocks, "+
		"so the holes of a copy would hold old data; run `lvchange --zero y %s`", in.path(in.pool.Name))
}

func (in inventory) makeVolume(ctx context.Context, req backends.CreateRequest) error {
	size, format := sizeTag.add(strconv.FormatInt(req.Size, 10)), formatTag.add(string(req.Format))
	claim := addClaimTag(req.Claim)
	switch {
	case req.Origin.Volume != "":
		source, err := in.volume(req.Origin.Volume)
		if err = cmp.Or(err, in.admit(req.Size, source.Size)); err != nil {
			return err
		}
		return req.Writers.Pause(func() error {
			return in.create(ctx, req.Handle, size, format, claim,
				fromVolumeTag.add(source.handle()), "--snapshot", in.path(source.Name))
		})
	case req.Origin.Snapshot != "":
		source, err := in.snapshot(req.Origin.Snapshot)
		if err = cmp.Or(err, in.admit(req.Size, source.Size)); err != nil {
			return err
		}
		return in.create(ctx, req.Handle, size, format, claim,
			fromSnapshotTag.add(source.handle()), "--snapshot", in.path(source.Name))
	case req.Contents != nil && in.checkZeroes() != nil:
		return in.checkZeroes()
	}
	if err := in.admit(req.Size, 0); err != nil {
		return err
	}
	args := []string{
		size, format, claim, uncheckedTag.add(yes),
		"--virtualsize", bytes(req.Size), "--thinpool", in.path(in.pool.Name),
	}
	if req.Contents != nil {
		args = append(args, fromImportTag.add(req.Origin.Import), fillingTag.add(yes))
	}
	return in.create(ctx, req.Handle, args...)
}

func bytes(size int64) string { return strconv.FormatInt(size, 10) + "b" }

func (in inventory) extend(ctx context.Context, v volume, size int64) (volume, error) {
	if err := in.lvm(ctx, "lvextend", "--size", bytes(size), in.path(v.Name)); err != nil {
		return v, err
	}
	return in.reread(ctx, v.handle())
}

func (s *store) Expand(ctx context.Context, ref backends.Ref, size int64) (int64, error) {
	return change(ctx, s, func(in inventory) (int64, error) {
		v, err := in.volume(ref.Handle)
		if err == nil {
			v, err = in.grow(ctx, v, size)
		}
		return v.Size, err
	})
}

// grow admits what a volume lacks of a size, and adds it.
func (in inventory) grow(ctx context.Context, v volume, size int64) (volume, error) {
	if v.Size >= size {
		return v, nil
	} else if err := in.admit(size-v.Size, 0); err != nil {
		return v, err
	}
	return in.extend(ctx, v, size)
}

func (s *store) Delete(ctx context.Context, ref backends.Ref) error {
	return s.apply(ctx, func(in inventory) error {
		v, err := in.volume(ref.Handle)
		if half, _ := in.lookup(ref.Handle); half.filling() {
			v, err = half, nil
		}
		if err != nil || !v.ours() {
			return err
		} else if v.tag(standbyTag) != "" {
			return in.demote(ctx, v)
		}
		return in.remove(ctx, v)
	})
}

func (in inventory) checkRemovable(v volume) error {
	if v.Open == yes {
		return fault.InUse.Errorf("%s is in use; unstage it first", in.path(v.Name))
	}
	return in.home.BeforeDelete(v.handle())
}

func (in inventory) remove(ctx context.Context, volumes ...volume) error {
	args := []string{"lvremove", "--yes"}
	for _, v := range volumes {
		if err := in.checkRemovable(v); err != nil {
			return err
		}
		in.activations.Delete(v.Name)
		args = append(args, in.path(v.Name))
	}
	if len(volumes) == 0 {
		return nil
	}
	return in.lvm(ctx, args...)
}
