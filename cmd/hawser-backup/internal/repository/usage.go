package repository

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/object"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// usage has the packs in which a checker has found chunks. It leaves out directories and lists, which each check reads.
type usage map[blob.ID]packUse

type packUse struct {
	// holders are the directories and lists that have chunks in the pack, and chunks is how many they have there.
	holders []object.ID
	chunks  int
}

// add does nothing on a nil usage.
func (u usage) add(pack blob.ID, holder object.ID) {
	if u == nil || pack == "" {
		return
	}
	use := u[pack]
	if use.chunks++; use.chunks == 1 || use.holders[len(use.holders)-1] != holder {
		use.holders = append(use.holders, holder)
	}
	u[pack] = use
}

func (u usage) oldestFirst(timeOf func(blob.ID) int64) []blob.ID {
	return slices.SortedFunc(maps.Keys(u), func(a, b blob.ID) int {
		return cmp.Or(cmp.Compare(timeOf(a), timeOf(b)), cmp.Compare(a, b))
	})
}

// oldest returns for each directory and list the earliest time of the packs that it needs.
func (c *checker) oldest(timeOf func(blob.ID) int64) map[object.ID]int64 {
	times := map[object.ID]int64{}
	for _, pack := range c.usage.oldestFirst(timeOf) {
		for above := slices.Clone(c.usage[pack].holders); len(above) > 0; above = above[1:] {
			if _, dated := times[above[0]]; !dated {
				times[above[0]], above = timeOf(pack), append(above, c.parents[above[0]]...)
			}
		}
	}
	return times
}

// unreadSince gives the time at which a pack was last read, or else written.
func (l ledger) unreadSince(blobs map[blob.ID]blob.Metadata) func(blob.ID) int64 {
	return func(pack blob.ID) int64 { return cmp.Or(l.Packs[pack], blobs[pack].Timestamp.Unix()) }
}

// date sets the Verification of the records that the checker has walked, by the ledger that the repository has.
func (c *checker) date(ctx context.Context, records []record) error {
	l := newLedger()
	blobs, err := c.blobs.all(ctx)
	if _, exists := blobs[ledgerBlob]; exists && len(records) > 0 {
		l, err = c.readLedger(ctx, c.blobs)
	}
	c.dateBy(l, blobs, records)
	return err
}

func (c *checker) dateBy(l ledger, blobs map[blob.ID]blob.Metadata, records []record) {
	read, since := c.oldest(func(pack blob.ID) int64 { return l.Packs[pack] }), c.oldest(l.unreadSince(blobs))
	var size int64
	for pack := range c.usage {
		size += blobs[pack].Length
	}
	for i, r := range records {
		verified, unread := l.Backups[r.top.String()], int64(0)
		if r.Damage == "" {
			verified = max(verified, read[r.top])
			unread = max(verified, since[r.top])
		}
		records[i].Verification = backup.Verification{Verified: fromUnix(verified), UnreadSince: fromUnix(unread)}
		records[i].RepositoryBytes = size
	}
}

func fromUnix(seconds int64) time.Time {
	if seconds <= 0 {
		return time.Time{}
	}
	return time.Unix(seconds, 0).UTC()
}
