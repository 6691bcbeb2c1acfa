package rbd

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/internal/lease"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A snapshot is an RBD snapshot of its volume's image, and an empty clone of that with the same name.
// The clone is how a handle finds the snapshot: Ceph keeps its parent's name true when the volume is retired.

func (s *store) SnapshotHandle(name string) string {
	return s.clusterPrefix(snapshotPrefix) + s.env.Digest(name)
}

func checkSnapshot(handle string) error {
	if !plainName.MatchString(handle) || !strings.HasPrefix(handle, snapshotPrefix) {
		return fault.NotFound.Errorf("%q is not a snapshot that Hawser took", handle)
	}
	return nil
}

// whole reports whether the image stands for a snapshot that is neither half made nor half deleted.
func (r recorded) whole() bool {
	return r.record != nil && r.Parent != nil && r.Parent.Snapshot == r.Name
}

func (c session) loadSnapshot(ctx context.Context, handle string) (recorded, error) {
	if err := checkSnapshot(handle); err != nil {
		return recorded{}, err
	}
	found, err := c.load(ctx, handle)
	if err == nil && !found.whole() {
		err = fault.NotFound.Errorf("the snapshot is half made or half deleted")
	}
	return found, err
}

func (s *store) snapshotSpec(r recorded) string { return s.spec(r.Parent.Image) + "@" + r.Name }

// moved reclassifies the failure to find a snapshot that was there a moment ago.
func moved(err error) error {
	if errors.Is(err, syscall.ENOENT) {
		return fault.Busy.Errorf("the snapshot or its volume is being deleted: %v", err) // Hides NotFound.
	}
	return err
}

func (r recorded) snapshot() backends.Snapshot {
	return backends.Snapshot{Handle: r.Name, Volume: r.record.Volume, Size: r.Size, Created: r.record.Created}
}

func (s *store) Snapshot(ctx context.Context, ref backends.Ref) (backends.Snapshot, error) {
	found, err := s.as(s.user, ref.Secrets).loadSnapshot(ctx, ref.Handle)
	if err != nil {
		return backends.Snapshot{}, err
	}
	return found.snapshot(), nil
}

func (s *store) CreateSnapshot(ctx context.Context, req backends.SnapshotRequest) (backends.Snapshot, error) {
	c := s.as(s.user, req.Secrets)
	var made recorded
	err := lease.Hold(ctx, c.lease(req.Handle), func(ctx context.Context) (err error) {
		made, err = c.ensure(ctx, req.Handle, func() (record, error) { return c.buildSnapshot(ctx, req) })
		return err
	})
	if err != nil {
		return backends.Snapshot{}, err
	}
	if !made.whole() {
		return backends.Snapshot{}, fault.Busy.Errorf("a snapshot of this name is being deleted")
	}
	return made.snapshot(), nil
}

func (c session) buildSnapshot(ctx context.Context, req backends.SnapshotRequest) (record, error) {
	source, err := c.loadVolume(ctx, req.Volume)
	if err != nil {
		return record{}, err
	}
	rec := record{Volume: req.Volume, Created: time.Now().UTC(), Depth: source.depth() + 1}
	return rec, c.branch(ctx, source.image, req.Handle, "--image-feature", "layering")
}

func (s *store) DeleteSnapshot(ctx context.Context, ref backends.Ref) error {
	c := s.as(s.user, ref.Secrets)
	if err := checkSnapshot(ref.Handle); err != nil {
		return err
	}
	return lease.HoldToFree(ctx, c.lease(ref.Handle), func(ctx context.Context) error {
		img, err := c.info(ctx, ref.Handle)
		if ignore(err, syscall.ENOENT) != nil {
			return err
		}
		return c.clear(ctx, img, ref.Handle)
	})
}

func (s *store) Snapshots(ctx context.Context, secrets backends.Secrets) ([]backends.Snapshot, error) {
	names, err := decode[[]string](s.as(s.user, secrets).rbd(ctx, "ls", "--format", "json", s.spec("")))
	if err != nil {
		return nil, err
	}
	var snapshots []backends.Snapshot
	for _, name := range names {
		if !strings.HasPrefix(name, s.clusterPrefix(snapshotPrefix)) {
			continue
		}
		switch snapshot, err := s.Snapshot(ctx, backends.Ref{Handle: name, Secrets: secrets}); {
		case err == nil:
			snapshots = append(snapshots, snapshot)
		case !errors.Is(err, fault.NotFound):
			return nil, err
		}
	}
	return snapshots, nil
}

func (s *store) Changes(ctx context.Context, req backends.ChangesRequest) iter.Seq2[backends.Extent, error] {
	return func(yield func(backends.Extent, error) bool) {
		extents, err := s.as(s.user, req.Secrets).diff(ctx, req.Base, req.Handle)
		if err != nil {
			yield(backends.Extent{}, err)
		}
		for _, extent := range extents {
			if !yield(extent, nil) {
				return
			}
		}
	}
}

// change is a line of `rbd diff`.
type change struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
	// Exists is "false" for a range that was discarded.
	Exists string `json:"exists"`
}

func (c session) diff(ctx context.Context, base, handle string) ([]backends.Extent, error) {
	target, err := c.loadSnapshot(ctx, handle)
	if err != nil {
		return nil, err
	}
	args := []string{"diff", "--format", "json", c.snapshotSpec(target)}
	if base != "" {
		args = append(args, "--from-snap", base)
	}
	changes, err := decode[[]change](c.bulk(ctx, args...))
	if errors.Is(err, syscall.EINVAL) {
		return nil, fault.Invalid.Errorf("the base snapshot must be the older of the two: %w", err)
	}
	if base == "" {
		changes = slices.DeleteFunc(changes, func(ch change) bool { return ch.Exists == "false" })
	}
	return merge(changes), moved(err)
}

// merge sorts the changes, and joins those that touch.
func merge(changes []change) []backends.Extent {
	slices.SortFunc(changes, func(a, b change) int { return cmp.Compare(a.Offset, b.Offset) })
	var extents []backends.Extent
	for _, ch := range changes {
		if n := len(extents) - 1; n >= 0 && ch.Offset <= extents[n].Offset+extents[n].Length {
			extents[n].Length = max(extents[n].Length, ch.Offset+ch.Length-extents[n].Offset)
		} else if ch.Length > 0 {
			extents = append(extents, backends.Extent{Offset: ch.Offset, Length: ch.Length})
		}
	}
	return extents
}
