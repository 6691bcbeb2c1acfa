package repository

import (
	"context"
	"slices"
	"strings"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
)

// inBatches visits the selected contents in the order of their packs, at most limit at a time.
// Each batch takes one look through the index, which is sorted by the contents' ids.
func inBatches(
	ctx context.Context, from content.Reader, options content.IterateOptions, limit int,
	selects func(content.Info) bool, visit func([]content.Info) error,
) error {
	order := func(a, b content.Info) int {
		if by := inPackOrder(a, b); by != 0 {
			return by
		}
		return strings.Compare(a.ContentID.String(), b.ContentID.String())
	}
	// A batch runs from first up to next. Either is nil at an end of the index.
	for first := (*content.Info)(nil); ; {
		var batch []content.Info
		var next *content.Info
		trim := func() {
			if slices.SortFunc(batch, order); len(batch) > limit {
				batch, next = batch[:limit], new(batch[limit])
			}
		}
		err := from.IterateContents(ctx, options, func(info content.Info) error {
			if (first == nil || order(info, *first) >= 0) && (next == nil || order(info, *next) < 0) && selects(info) {
				if batch = append(batch, info); len(batch) > limit+limit/2 {
					trim()
				}
			}
			return ctx.Err()
		})
		if trim(); err == nil {
			err = visit(batch)
		}
		if first = next; err != nil || first == nil {
			return err
		}
	}
}

// isShort reports that a pack is worth joining with another. kopia goes by its size alone, and so would copy
// the packs of tiny files for ever, since a pack also ends with each index.
func isShort(pack content.PackInfo) bool {
	const shortBytes, shortCount = 12 << 20, contentsPerIndex * 6 / 10
	return pack.TotalSize < shortBytes && pack.ContentCount < shortCount
}

// shortPacksOnly is what kopia's maintenance gets for a repository. To find the short packs, kopia would hold
// the place of every content in memory, and then the new place of each one that it moves.
type shortPacksOnly struct{ repo.DirectRepositoryWriter }

func (s shortPacksOnly) ContentReader() content.Reader { return shortPackReader{s.ContentManager()} }

type shortPackReader struct{ *content.WriteManager }

// IteratePacks leaves out packs only for the caller that wants their contents, which is the one that joins them.
// It may give a pack in two parts.
func (r shortPackReader) IteratePacks(
	ctx context.Context, options content.IteratePackOptions, visit content.IteratePacksCallback,
) error {
	if !options.IncludeContentInfos {
		return r.WriteManager.IteratePacks(ctx, options, visit)
	}
	options.IncludeContentInfos = false
	short := map[blob.ID]content.PackInfo{}
	err := r.WriteManager.IteratePacks(ctx, options, func(pack content.PackInfo) error {
		if isShort(pack) {
			short[pack.PackID] = pack
		}
		return nil
	})
	if err != nil {
		return err
	}
	all := content.IterateOptions{IncludeDeleted: options.IncludePacksWithOnlyDeletedContent}
	inShortPack := func(info content.Info) bool { return short[info.PackBlobID].ContentCount > 0 }
	return inBatches(ctx, r, all, contentsPerIndex, inShortPack, func(batch []content.Info) error {
		start := 0
		for i, info := range batch {
			if i+1 < len(batch) && batch[i+1].PackBlobID == info.PackBlobID {
				continue
			}
			pack := short[info.PackBlobID]
			pack.ContentInfos, start = batch[start:i+1], i+1
			if err := visit(pack); err != nil {
				return err
			}
		}
		if len(batch) < contentsPerIndex { // kopia flushes at the end
			return nil
		}
		return r.Flush(ctx)
	})
}
