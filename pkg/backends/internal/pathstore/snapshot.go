package pathstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A snapshot is kept as a group of one, so a group too appears and goes in one step.
// The handle of a group's snapshot is the group's handle, this separator and the snapshot's index.
const memberSeparator = "_"

func snapshotPath(handle string) string { return snapshotsDir + "/" + handle }

func memberPath(dir string, index int) string { return dir + "/" + strconv.Itoa(index) }

func (r record) snapshots() []backends.Snapshot {
	snapshots := make([]backends.Snapshot, len(r.Members))
	for i, m := range r.Members {
		snapshots[i] = backends.Snapshot{
			Handle: r.Handle, Volume: m.Volume, Size: m.Size, Format: m.Format,
			Created: r.Created,
		}
		if kindOf(r.Handle) == groupKind {
			snapshots[i].Handle, snapshots[i].Group = r.Handle+memberSeparator+strconv.Itoa(i), r.Handle
		}
	}
	return snapshots
}

// findSnapshot returns the record that holds a snapshot, and its index there.
func (s openStore) findSnapshot(handle string) (record, int, error) {
	r, err := s.lookUp(handle)
	if err != nil {
		return r, 0, err
	}
	i := slices.IndexFunc(r.snapshots(), func(snapshot backends.Snapshot) bool { return snapshot.Handle == handle })
	if i < 0 {
		return r, 0, fault.NotFound.Errorf("%s has no snapshot %q", s.Where, handle)
	}
	return r, i, nil
}

func (s openStore) snapshotSource(handle string) (source, error) {
	r, i, err := s.findSnapshot(handle)
	if err != nil {
		return source{}, err
	}
	m := r.Members[i]
	from, stored := source{Shape: m.Shape, path: memberPath(r.Path, i), digest: m.Digest, packed: m.Packed}, m.Layout
	if m.Packed {
		stored = Image // which is any regular file
	}
	switch stat, err := s.top.Lstat(from.path); {
	case tree.IgnoreMissing(err) != nil:
		return from, err
	case layoutOf(&stat) != stored:
		return from, damagedSnapshot(from, "the data is missing")
	case from.Layout == Image && stat.Size < from.Size:
		return from, damagedSnapshot(from, fmt.Sprintf("the image has %d of its %d bytes", stat.Size, from.Size))
	}
	return from, nil
}

// SnapshotHandle implements backends.Snapshotter.
func (s *Store) SnapshotHandle(name string) string { return s.handle(snapshotKind, name) }

// Snapshot implements backends.Snapshotter.
func (s *Store) Snapshot(ctx context.Context, ref backends.Ref) (backends.Snapshot, error) {
	return within(ctx, s, reading, "", func(in openStore) (backends.Snapshot, error) {
		r, i, err := in.findSnapshot(ref.Handle)
		if err != nil {
			return backends.Snapshot{}, err
		}
		return r.snapshots()[i], nil
	})
}

// CreateSnapshot implements backends.Snapshotter.
func (s *Store) CreateSnapshot(ctx context.Context, req backends.SnapshotRequest) (backends.Snapshot, error) {
	r, err := s.take(ctx, snapshotKind, req.Handle, []string{req.Volume}, req.Writers)
	if err != nil {
		return backends.Snapshot{}, err
	}
	return r.snapshots()[0], nil
}

func (s *Store) take(
	ctx context.Context, k kind, handle string, volumes []string, writers backends.Writers,
) (record, error) {
	if kindOf(handle) != k || len(volumes) == 0 {
		return record{}, fault.Invalid.Errorf("%q cannot be taken of %d volumes", handle, len(volumes))
	}
	return change(ctx, s, making, handle, func(ctx context.Context, in openStore) (record, error) {
		return in.readOrMake(handle, func() (record, error) { return in.takeNew(ctx, handle, volumes, writers) })
	})
}

func (s openStore) takeNew(
	ctx context.Context, handle string, volumes []string, writers backends.Writers,
) (record, error) {
	r := s.newRecord(handle, snapshotPath(handle))
	transfers := make([]transfer, len(volumes))
	for i, volume := range volumes {
		from, err := s.volumeSource(volume)
		if err != nil {
			return r, err
		}
		transfers[i] = transfer{source: from, to: memberPath(workPath(handle), i)}
		r.Members = append(r.Members, member{Volume: volume, Shape: from.Shape})
	}
	if first, err := s.read(volumes[0]); err == nil { // a static volume has no record
		r.Claim = first.Claim
	}
	err := s.build(ctx, &r, func(work string) error {
		prepare := func() error { return s.top.MkdirAll(work, 0o700) }
		if err := s.capture(ctx, handle, writers, prepare, transfers); err != nil {
			return err
		}
		r.Created = transfers[0].instant.UTC()
		for i := range transfers {
			r.Members[i].Digest, r.Members[i].Packed = &transfers[i].copyDigest, transfers[i].copyPacked
		}
		return s.top.Sync(work)
	})
	return r, err
}

// DeleteSnapshot implements backends.Snapshotter.
func (s *Store) DeleteSnapshot(ctx context.Context, ref backends.Ref) error {
	if !strings.Contains(ref.Handle, memberSeparator) {
		err := s.drop(ctx, snapshotKind, ref.Handle)
		if err == nil || isAbsent(err) {
			s.Unmark(ref.Handle)
		}
		return err
	}
	snapshot, err := s.Snapshot(ctx, ref)
	if err != nil {
		return err
	}
	return fault.Invalid.Errorf("the snapshot is part of the group %s; delete the group", snapshot.Group)
}

// Snapshots implements backends.SnapshotLister. It leaves out snapshots whose records cannot be read.
func (s *Store) Snapshots(ctx context.Context, _ backends.Secrets) ([]backends.Snapshot, error) {
	return within(ctx, s, reading, "", func(in openStore) ([]backends.Snapshot, error) {
		handles, err := in.handles(snapshotKind, groupKind)
		if err != nil {
			return nil, err
		}
		var snapshots []backends.Snapshot
		for _, handle := range handles {
			switch r, err := in.read(handle); {
			case err == nil && s.madeHere(r):
				snapshots = append(snapshots, r.snapshots()...)
			case errors.Is(err, fault.Precondition):
				klog.FromContext(ctx).Error(err, "Left a snapshot out of the list")
			case err != nil && !errors.Is(err, os.ErrNotExist):
				return nil, err
			}
		}
		return snapshots, nil
	})
}

// Groups adds the methods of backends.GroupSnapshotter to a store.
type Groups struct{ Of *Store }

func (r record) group() backends.Group {
	return backends.Group{Handle: r.Handle, Snapshots: r.snapshots(), Created: r.Created}
}

// GroupHandle implements backends.GroupSnapshotter.
func (g Groups) GroupHandle(name string) string { return g.Of.handle(groupKind, name) }

// Group implements backends.GroupSnapshotter.
func (g Groups) Group(ctx context.Context, ref backends.Ref) (backends.Group, error) {
	if kindOf(ref.Handle) != groupKind {
		return backends.Group{}, fault.NotFound.Errorf("%q is not a group", ref.Handle)
	}
	r, err := within(ctx, g.Of, reading, "", func(in openStore) (record, error) { return in.lookUp(ref.Handle) })
	return r.group(), err
}

// CreateGroup implements backends.GroupSnapshotter.
func (g Groups) CreateGroup(ctx context.Context, req backends.GroupRequest) (backends.Group, error) {
	r, err := g.Of.take(ctx, groupKind, req.Handle, req.Volumes, req.Writers)
	return r.group(), err
}

// DeleteGroup implements backends.GroupSnapshotter.
func (g Groups) DeleteGroup(ctx context.Context, ref backends.Ref) error {
	return g.Of.drop(ctx, groupKind, ref.Handle)
}

// OpenImage opens the snapshot of an image volume for reading, and returns its shape too.
func (s *Store) OpenImage(ctx context.Context, snapshot string) (image *os.File, shape Shape, err error) {
	image, err = within(ctx, s, reading, "", func(in openStore) (*os.File, error) {
		from, err := in.snapshotSource(snapshot)
		if err != nil {
			return nil, err
		}
		if from.Layout != Image {
			return nil, fault.Invalid.Errorf("a snapshot of a directory has no blocks; use the layout %s", Image)
		}
		found, err := in.top.DigestOfFile(from.path)
		if err := cmp.Or(err, from.verify(found)); err != nil {
			return nil, err
		}
		shape = from.Shape
		return in.top.Open(from.path, os.O_RDONLY)
	})
	return image, shape, err
}
