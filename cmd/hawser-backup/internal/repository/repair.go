package repository

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/content/index"
	"github.com/kopia/kopia/repo/manifest"
	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// suspectNote and the id of a content or a pack name an empty blob, by which a reader says that it met rot there.
// A note is only a hint: whoever finds it reads the data again.
const suspectNote = "hawser.suspect-"

// discardLostManifests lets kopia list the other manifests, which it will not do while one cannot be read.
func (s *session) discardLostManifests(ctx context.Context) error {
	lost, err := s.findLost(ctx, index.PrefixRange(manifest.ContentPrefix), everything)
	if err != nil {
		return err
	}
	// A manifest does not come back once it is marked deleted, so one answer that it is missing is not enough.
	for _, l := range lost {
		if !errors.Is(l.cause, blob.ErrBlobNotFound) && !errors.Is(l.cause, blob.ErrInvalidRange) {
			continue
		} else if pack, err := s.blobs.GetMetadata(ctx, l.PackBlobID); err == nil && pack.Length >= endOf(l.Info) {
			return fault.Unavailable.Errorf("the target has the pack %s, and just said otherwise", l.PackBlobID)
		}
	}
	s.lostManifests = len(lost) > 0
	return s.markDeleted(ctx, lost)
}

// discardLostContents makes kopia upload each lost content again, and not reuse it.
// Rot is seldom in one place, so once any has been met this reads the whole repository.
func (s *session) discardLostContents(ctx context.Context, metRot bool) error {
	isMetadataOrSuspect := func(info content.Info) bool { return info.ContentID.HasPrefix() || s.suspect(info) }
	lost, err := s.findLost(ctx, index.AllIDs, isMetadataOrSuspect)
	if err == nil && (metRot || s.rotten.Load() != nil) {
		lost, err = s.findLost(ctx, index.AllIDs, everything)
	}
	if err == nil {
		err = s.markDeleted(ctx, lost)
	}
	if err != nil {
		return err
	}
	return s.blobs.deleteNotes(ctx, suspectNote, s.suspects)
}

func everything(content.Info) bool { return true }

type loss struct {
	content.Info
	cause error
}

// findLost returns the contents that their packs do not hold. It reads the contents that the function read selects,
// and trusts the listing for the others.
func (s *session) findLost(
	ctx context.Context, ids content.IDRange, read func(content.Info) bool,
) (lost []loss, err error) {
	var mu sync.Mutex
	// GetContent fails without a request for a content that the listing shows to be lost.
	doubtful := func(info content.Info) bool { return s.checkPack(ctx, info) != nil || read(info) }
	all := content.IterateOptions{Range: ids}
	err = inBatches(ctx, s.ContentReader(), all, contentsPerIndex, doubtful, func(batch []content.Info) error {
		var readers errgroup.Group
		readers.SetLimit(readsAhead)
		for _, info := range batch {
			readers.Go(func() error {
				if _, err := s.GetContent(ctx, info.ContentID); err != nil {
					mu.Lock()
					defer mu.Unlock()
					lost = append(lost, loss{info, err})
				}
				return nil
			})
		}
		return readers.Wait()
	})
	return lost, cmp.Or(err, context.Cause(ctx))
}

// markDeleted marks contents as deleted. They can still be read if their packs are put back.
func (s *session) markDeleted(ctx context.Context, lost []loss) error {
	if len(lost) == 0 || ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err := s.Refresh(ctx); err != nil {
		return err
	}
	return s.write(ctx, func(ctx context.Context, w repo.DirectRepositoryWriter) error {
		// The latest entry of a content wins, and another backup may just have stored one of these again.
		return s.shifted(-time.Hour, func() error {
			for _, was := range lost {
				if now, err := w.ContentInfo(ctx, was.ContentID); err != nil || now.PackBlobID != was.PackBlobID {
					continue
				} else if err := w.ContentManager().DeleteContent(ctx, was.ContentID); err != nil {
					return err
				}
			}
			return nil
		})
	})
}
