package repository

import (
	"cmp"
	"context"
	"hash/maphash"
	"slices"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/maintenance"
	"github.com/kopia/kopia/repo/maintenancestats"
	"github.com/kopia/kopia/repo/manifest"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"
)

// contentSet holds hashes, since there may be millions. A collision only keeps some garbage for another day.
type contentSet struct {
	hashes []uint64
	// sorted is how many of them are known to be in order and distinct.
	sorted int
}

var contentSeed = maphash.MakeSeed()

func (c *contentSet) add(id content.ID) {
	if c.hashes = append(c.hashes, maphash.Comparable(contentSeed, id)); len(c.hashes) > c.sorted+1<<19 {
		c.sort()
	}
}

func (c *contentSet) sort() {
	slices.Sort(c.hashes)
	c.hashes = slices.Compact(c.hashes)
	c.sorted = len(c.hashes)
}

func (c *contentSet) has(id content.ID) bool {
	if c.sorted < len(c.hashes) {
		c.sort()
	}
	_, found := slices.BinarySearch(c.hashes, maphash.Comparable(contentSeed, id))
	return found
}

// usedContents returns all that the snapshots need, also those that stock kopia made. It fails if any is damaged.
func (s *session) usedContents(ctx context.Context) (*contentSet, error) {
	ids, err := snapshot.ListSnapshotManifests(ctx, s, nil, nil)
	if err != nil {
		return nil, err
	}
	used, c := new(contentSet), newChecker(s)
	c.onContent = used.add
	for _, id := range ids {
		saved, err := snapshot.LoadSnapshot(ctx, s, id)
		if err != nil {
			return nil, err
		} else if root := saved.RootEntry; root != nil {
			c.visit(ctx, object.EmptyID, root.ObjectID, root.Type == snapshot.EntryTypeDirectory)
		}
	}
	c.walk(ctx)
	return used, cmp.Or(context.Cause(ctx), c.damage[object.EmptyID])
}

// collect marks the contents that no snapshot needs as deleted, and revives those that a backup has reused meanwhile.
// It stands in for kopia's own collection, under the same margins. That makes a request for every list of every backup.
// unused says that some content is not needed, even if it is too young to be marked.
func (s *session) collect(
	ctx context.Context, w repo.DirectRepositoryWriter, run maintenance.RunParameters,
) (unused bool, _ error) {
	err := maintenance.ReportRun(ctx, w, maintenance.TaskSnapshotGarbageCollection, nil, func() (maintenancestats.Kind, error) {
		used, err := s.usedContents(ctx)
		if err != nil {
			return nil, err
		}
		marked := 0
		err = w.ContentReader().IterateContents(ctx, content.IterateOptions{IncludeDeleted: true}, func(info content.Info) error {
			switch needed := used.has(info.ContentID); {
			case needed && info.Deleted:
				return w.ContentManager().UndeleteContent(ctx, info.ContentID)
			case needed, info.ContentID.Prefix() == manifest.ContentPrefix:
				return nil
			}
			unused = true
			if info.Deleted || run.MaintenanceStartTime.Sub(info.Timestamp()) < maintenance.SafetyFull.MinContentAgeSubjectToGC {
				return nil
			} else if marked++; marked%contentsPerIndex == 0 {
				err = w.Flush(ctx)
			}
			return cmp.Or(err, w.ContentManager().DeleteContent(ctx, info.ContentID))
		})
		if err != nil {
			return nil, err
		}
		return nil, w.Flush(ctx)
	})
	return unused, err
}

// tidy reports that kopia has no pack left to delete or to join with another, and no upload to wait for.
func (s *session) tidy(ctx context.Context) (bool, error) {
	listed, err := s.blobs.all(ctx)
	if err != nil {
		return false, err
	}
	tidy, held := true, map[blob.ID]content.PackInfo{}
	err = s.ContentReader().IterateContents(ctx, content.IterateOptions{IncludeDeleted: true}, func(info content.Info) error {
		tidy = tidy && !info.Deleted
		pack := held[info.PackBlobID]
		pack.ContentCount, pack.TotalSize = pack.ContentCount+1, pack.TotalSize+int64(info.PackedLength)
		held[info.PackBlobID] = pack
		return ctx.Err()
	})
	short := map[blob.ID]int{}
	for id := range listed {
		if startsWithAny(id, "p", "q", "s") && isShort(held[id]) {
			short[id[:1]]++
			tidy = tidy && held[id].TotalSize > 0 && short[id[:1]] == 1
		}
	}
	return tidy, err
}
