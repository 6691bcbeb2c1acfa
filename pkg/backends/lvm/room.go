package lvm

import (
	"context"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// unused returns the bytes of the pool that hold no data. An inactive pool does not say, and counts as empty.
func (in inventory) unused() int64 {
	return int64(float64(in.pool.Size) * (100 - percent(in.pool.Full)) / 100)
}

// borrows is true of the snapshots that yield their room.
func (in inventory) borrows(v volume) bool { return v.ofPass() || in.IsTemporary(v.handle()) }

// free leaves out the reserve. Temporary snapshots count as free, as far as the other volumes' sizes prove.
func (in inventory) free() int64 {
	free := max(0, in.unused()-in.reserve.Of(in.pool.Size))
	if slices.ContainsFunc(in.thin, in.borrows) {
		return max(free, in.unpromised(true))
	}
	return free
}

// unpromised returns what would be left of the pool if every volume were full. A strict count has snapshots at their
// whole size, since LVM does not say how much of a snapshot differs from its volume. It also keeps some blocks back:
// to overwrite a block that a snapshot once shared, the pool takes a new block before it frees the old one.
func (in inventory) unpromised(strict bool) int64 {
	left := in.pool.Size - in.reserve.Of(in.pool.Size)
	if strict {
		left -= max(extentBytes, in.pool.Size/1024)
	}
	for _, v := range in.thin {
		if v.tag(orphanTag) == "" && !in.borrows(v) && (strict || !v.isSnapshot()) {
			left -= v.Size
		}
	}
	return max(0, left)
}

// admit agrees to size more bytes of volumes or snapshots, of which some start as blocks shared with their source.
func (in inventory) admit(size, shared int64) error {
	if free := in.free(); size-shared > free || free == 0 {
		return fault.NoSpace.Errorf("the thin pool %s has only %d bytes free; grow it with lvextend",
			in.path(in.pool.Name), free)
	}
	if left := in.unpromised(true); !in.overcommit && size > left {
		return fault.NoSpace.Errorf("%d bytes are needed and the thin pool %s has %d that are not promised to others; "+
			"grow it with lvextend", size, in.path(in.pool.Name), left)
	}
	return nil
}

// Available leaves out what volumes have been promised and have yet to write.
func (s *store) Available(ctx context.Context, _ *params.Set, _ backends.Secrets) (int64, error) {
	in, err := s.readInventory(ctx)
	return min(in.unpromised(!s.overcommit), in.free()), err
}

func (s *store) CheckRoom(ctx context.Context, _ backends.Secrets) (time.Duration, error) {
	in, err := s.readInventory(ctx)
	if err != nil {
		return 0, err
	}
	spare, err := in.spare(0)
	return min(max(reserve.Lasts(spare), time.Second), monitorEvery), err
}

// spare returns how much can be written before the temporary snapshots must be deleted, given another of this size.
// The margin is small, since a full pool holds writes back for a minute before it fails them.
func (in inventory) spare(another int64) (int64, error) {
	const fullMetadata = 95
	sizes := another
	for _, v := range in.thin {
		sizes += v.Size
	}
	spare := in.unused() - reserve.Margin(in.pool.Size)/4
	if spare < 0 && sizes > in.pool.Size || percent(in.pool.MetadataFull) >= fullMetadata {
		return 0, fault.NoSpace.Errorf("the thin pool %s has used %s%% of its data and %s%% of its metadata; "+
			"grow it with lvextend", in.path(in.pool.Name), in.pool.Full, in.pool.MetadataFull)
	}
	return spare, nil
}
