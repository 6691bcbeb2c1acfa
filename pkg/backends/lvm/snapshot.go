package lvm

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

func (s *store) SnapshotHandle(name string) string { return s.newHandle(snapshotKind, name) }
func (s *store) GroupHandle(name string) string    { return s.newHandle(groupKind, name) }

func (v volume) asSnapshot() backends.Snapshot {
	seconds, _ := strconv.ParseInt(v.Created, 10, 64)
	return backends.Snapshot{
		Handle: v.handle(), Volume: v.tag(fromVolumeTag), Group: v.tag(groupTag), Size: v.Size, Format: v.format(),
		Created: time.Unix(seconds, 0),
	}
}

// members returns the snapshots of a group, and whether that is all of them.
func (in inventory) members(group string) (members []volume, whole bool) {
	for _, v := range in.thin {
		if group != "" && v.tag(groupTag) == group {
			members, whole = append(members, v), whole || v.tag(wholeTag) != ""
		}
	}
	return members, whole
}

// restorable reports whether v is a snapshot, and not part of a group that is half made or half deleted.
func (in inventory) restorable(v volume) bool {
	members, whole := in.members(v.tag(groupTag))
	return v.isSnapshot() && (whole || members == nil)
}

func (in inventory) snapshot(handle string) (volume, error) {
	if v, ok := in.lookup(handle); ok && in.restorable(v) {
		return v, nil
	}
	return volume{}, in.home.Absent(handle)
}

func (s *store) Snapshot(ctx context.Context, ref backends.Ref) (backends.Snapshot, error) {
	in, err := s.readInventory(ctx)
	if err != nil {
		return backends.Snapshot{}, err
	}
	v, err := in.snapshot(ref.Handle)
	return v.asSnapshot(), err
}

func (s *store) Snapshots(ctx context.Context, _ backends.Secrets) ([]backends.Snapshot, error) {
	in, err := s.readInventory(ctx)
	var snapshots []backends.Snapshot
	for _, v := range in.thin {
		if v.tag(clusterTag) == s.env.Digest("") && in.restorable(v) {
			snapshots = append(snapshots, v.asSnapshot())
		}
	}
	return snapshots, err
}

func (in inventory) take(ctx context.Context, handle string, source volume, tags ...string) error {
	return in.create(ctx, handle,
		append(tags, formatTag.add(string(source.format())), claimTag.add(source.tag(claimTag)),
			fromVolumeTag.add(source.handle()), "--snapshot", in.path(source.Name))...)
}

// setPauseLimit bounds the pause of a set's member, which waits for the snapshots of the members before it.
const setPauseLimit = 30 * time.Second

// CreateSnapshot lets the member of a set wait for the others outside the changeSlot, which they may need.
func (s *store) CreateSnapshot(ctx context.Context, req backends.SnapshotRequest) (taken backends.Snapshot, _ error) {
	if _, inSet := req.Writers.(backends.SetWriters); !inSet {
		return s.takeSnapshot(ctx, req, req.Writers.Pause)
	}
	err := req.Writers.Pause(func() (err error) {
		ctx, cancel := context.WithTimeout(ctx, setPauseLimit)
		defer cancel()
		own := false
		taken, err = s.takeSnapshot(ctx, req, func(take func() error) error { own = true; return take() })
		if err == nil && !own {
			return backends.ErrLateSnapshot
		}
		return err
	})
	return taken, err
}

func (s *store) takeSnapshot(
	ctx context.Context, req backends.SnapshotRequest, pause func(func() error) error,
) (backends.Snapshot, error) {
	return change(ctx, s, func(in inventory) (backends.Snapshot, error) {
		if v, exists := in.lookup(req.Handle); exists {
			return v.asSnapshot(), nil
		}
		source, err := in.volume(req.Volume)
		if err == nil && s.IsTemporary(req.Handle) {
			_, err = in.spare(source.Size)
		} else if err == nil {
			err = in.admit(source.Size, source.Size)
		}
		if err != nil {
			return backends.Snapshot{}, err
		}
		if err := pause(func() error { return in.take(ctx, req.Handle, source) }); err != nil {
			return backends.Snapshot{}, err
		}
		v, err := s.reread(ctx, req.Handle)
		return v.asSnapshot(), err
	})
}

func (s *store) DeleteSnapshot(ctx context.Context, ref backends.Ref) error {
	err := s.apply(ctx, func(in inventory) error {
		v, err := in.snapshot(ref.Handle)
		if err != nil {
			return err
		}
		if group := v.tag(groupTag); group != "" {
			return fault.Invalid.Errorf("the snapshot is part of the group %s; delete the group", group)
		}
		return in.remove(ctx, v)
	})
	if fault.NotFound.Ignore(err) == nil {
		s.Unmark(ref.Handle)
	}
	return err
}

func (s *store) Group(ctx context.Context, ref backends.Ref) (backends.Group, error) {
	in, err := s.readInventory(ctx)
	if err != nil {
		return backends.Group{}, err
	}
	members, whole := in.members(ref.Handle)
	if !whole {
		return backends.Group{}, s.home.Absent(ref.Handle)
	}
	group := backends.Group{Handle: ref.Handle, Created: members[0].asSnapshot().Created}
	for _, v := range members {
		group.Snapshots = append(group.Snapshots, v.asSnapshot())
	}
	return group, nil
}

func (s *store) CreateGroup(ctx context.Context, req backends.GroupRequest) (backends.Group, error) {
	err := s.apply(ctx, func(in inventory) error {
		leftovers, whole := in.members(req.Handle)
		if whole {
			return nil
		}
		if err := in.remove(ctx, leftovers...); err != nil {
			return err
		}
		failure := in.takeGroup(ctx, req)
		if failure == nil {
			return nil
		}
		in, err := s.readInventory(context.WithoutCancel(ctx))
		leftovers, _ = in.members(req.Handle)
		return errors.Join(failure, err, in.remove(ctx, leftovers...))
	})
	if err != nil {
		return backends.Group{}, err
	}
	return s.Group(ctx, req.Ref)
}

func (in inventory) takeGroup(ctx context.Context, req backends.GroupRequest) (err error) {
	sources := make([]volume, len(req.Volumes))
	var size int64
	for i, handle := range req.Volumes {
		if sources[i], err = in.volume(handle); err != nil {
			return err
		}
		size += sources[i].Size
	}
	if err := in.admit(size, size); err != nil {
		return err
	}
	member := func(source volume) string { return in.SnapshotHandle(req.Handle + "\x00" + source.handle()) }
	err = req.Writers.Pause(func() error {
		return in.whileSuspended(ctx, req.Volumes, func() error {
			for _, source := range sources {
				if err := in.take(ctx, member(source), source, groupTag.add(req.Handle)); err != nil {
					return err
				}
			}
			return nil
		})
	})
	if err != nil {
		return err
	}
	return in.lvm(ctx, "lvchange", wholeTag.add(yes), in.path(in.name(member(sources[0]))))
}

func (s *store) DeleteGroup(ctx context.Context, ref backends.Ref) error {
	return s.apply(ctx, func(in inventory) error {
		members, _ := in.members(ref.Handle)
		if members == nil {
			return s.home.Absent(ref.Handle)
		}
		if err := s.home.BeforeDelete(ref.Handle); err != nil {
			return err
		}
		// lvremove keeps to its own order, so the member that says that the group is whole goes alone.
		if i := slices.IndexFunc(members, func(v volume) bool { return v.tag(wholeTag) != "" }); i >= 0 {
			if err := in.remove(ctx, members[i]); err != nil {
				return err
			}
			members = slices.Delete(members, i, i+1)
		}
		return in.remove(ctx, members...)
	})
}
