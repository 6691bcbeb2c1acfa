package lvm

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"os"
	"slices"
	"strconv"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/devmapper"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A standby is a thin volume with a handle of its own kind. A promotion gives that same logical volume a volume's
// handle, so the two need room only once. The volume's deletion gives it a standby's handle again.

// standbyTag has the standby's name, in base64 since a tag takes few characters.
const standbyTag tag = ourTags + "standby"

func encodeName(name string) string { return base64.RawURLEncoding.EncodeToString([]byte(name)) }

// newStandbyHandle is random, since a promoted volume keeps its logical volume's name.
func (s *store) newStandbyHandle() string { return standbyKind + s.env.Digest(rand.Text()) }

func (in inventory) standby(name string) (volume, bool) {
	i := slices.IndexFunc(in.thin, func(v volume) bool {
		return v.tag(standbyTag) == encodeName(name) && v.tag(clusterTag) == in.env.Digest("")
	})
	if i < 0 {
		return volume{}, false
	}
	return in.thin[i], true
}

// usableStandby refuses one that is half made, or promoted.
func (in inventory) usableStandby(name string) (volume, error) {
	switch v, exists := in.standby(name); {
	case !exists || v.tag(uncheckedTag) != "":
		return v, fault.NotFound.Errorf("the thin pool has no standby of %s", name)
	case !v.hidden():
		return v, fault.InUse.Errorf("the standby of %s has become the volume %s", name, v.handle())
	default:
		return v, nil
	}
}

func (s *store) KeepStandby(ctx context.Context, name string, size int64) error {
	size = (size + extentBytes - 1) / extentBytes * extentBytes
	return s.apply(ctx, func(in inventory) (err error) {
		v, exists := in.standby(name)
		handle := cmp.Or(v.tag(handleTag), s.newStandbyHandle())
		v, err = in.ensure(ctx, handle, v, exists, func() error {
			if err := cmp.Or(in.checkZeroes(), in.admit(size, 0)); err != nil {
				return err
			}
			return in.create(ctx, handle, standbyTag.add(encodeName(name)), uncheckedTag.add(yes),
				"--virtualsize", bytes(size), "--thinpool", in.path(in.pool.Name))
		})
		if err == nil {
			_, err = in.grow(ctx, v, size)
		}
		return err
	})
}

// OpenStandby leaves the standby active, so that the next pass opens it with no call of lvm.
func (s *store) OpenStandby(ctx context.Context, name string) (backends.StandbyFile, error) {
	file, err := s.openActive(name)
	if file == nil {
		err = s.applyAndWait(ctx, func(in inventory) error {
			v, err := in.usableStandby(name)
			if err != nil {
				return err
			}
			o, err := in.open(ctx, v, os.O_RDWR)
			if file = o.File; err == nil {
				s.activeStandbys.Store(name, s.mapperName(v.Name))
			}
			return err
		})
	}
	return backends.StandbyFile{File: file, Release: file.Close}, err
}

func (s *store) openActive(name string) (*os.File, error) {
	known, _ := s.activeStandbys.Load(name)
	if mapping, ok := known.(string); ok {
		if device := devmapper.Named(mapping); device.Live() {
			return os.OpenFile(device.Path(), os.O_RDWR, 0)
		}
	}
	return nil, os.ErrNotExist
}

func (s *store) Standbys(ctx context.Context) (names []string, _ error) {
	in, err := s.readInventory(ctx)
	for _, v := range in.thin {
		name, _ := base64.RawURLEncoding.DecodeString(v.tag(standbyTag))
		if len(name) > 0 && v.tag(clusterTag) == s.env.Digest("") {
			names = append(names, string(name))
		}
	}
	return names, err
}

func (s *store) DropStandby(ctx context.Context, name string) error {
	return s.apply(ctx, func(in inventory) error {
		s.activeStandbys.Delete(name)
		switch v, exists := in.standby(name); {
		case !exists:
			return nil
		case v.hidden():
			return in.remove(ctx, v)
		default:
			return s.lvm(ctx, "lvchange", standbyTag.remove(encodeName(name)), s.path(v.Name))
		}
	})
}

func (s *store) Promote(
	ctx context.Context, name string, sectorSize uint32, req backends.CreateRequest,
) (backends.Volume, error) {
	return change(ctx, s, func(in inventory) (none backends.Volume, _ error) {
		if v, exists := in.lookup(req.Handle); exists {
			return in.asVolume(v), nil
		}
		v, err := in.usableStandby(name)
		if err != nil {
			return none, err
		}
		own, err := in.sectorSizeOf(ctx, v)
		if err != nil {
			return none, err
		} else if own > sectorSize || own < sectorSize && req.Access.Block { // which may have a partition table
			return none, fault.Invalid.Errorf("the volume had sectors of %d bytes and this pool has %d, under which its "+
				"data would be misread; restore it to a class of local images", sectorSize, own)
		}
		if v, err = in.grow(ctx, v, req.Size); err != nil {
			return none, err
		}
		s.activeStandbys.Delete(name)
		if err := s.deactivate(ctx, v.Name); err != nil {
			return none, err
		}
		if err := s.lvm(ctx, "lvchange", handleTag.remove(v.handle()), handleTag.add(req.Handle),
			sizeTag.add(strconv.FormatInt(req.Size, 10)), formatTag.add(string(req.Format)), addClaimTag(req.Claim),
			fromImportTag.add(req.Origin.Import), s.path(v.Name)); err != nil {
			return none, err
		}
		v, err = s.reread(ctx, req.Handle)
		return in.asVolume(v), err
	})
}

// demote deletes a promoted volume whose standby is still kept.
func (in inventory) demote(ctx context.Context, v volume) error {
	if err := in.checkRemovable(v); err != nil {
		return err
	}
	args := []string{"lvchange", handleTag.add(in.newStandbyHandle()), in.path(v.Name)}
	for _, key := range []tag{handleTag, sizeTag, formatTag, claimTag, fromImportTag, stampTag} {
		args = append(args, key.remove(v.tag(key)))
	}
	return in.lvm(ctx, args...)
}
