package repository

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content/indexblob"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// indexPartBytes is about the size of an index of contentsPerIndex.
const indexPartBytes = 4 << 20

// compactInParts replaces the function with which kopia merges an epoch's indexes, and leaves to kopia which to merge
// and when to delete them. kopia would make one index of up to 16 million contents. That takes five times its size
// in memory to write, and then several times its size whenever the repository is opened. It has no option for this.
func (s *session) compactInParts(ctx context.Context, partBytes int64) error {
	epochs, exists, err := s.ContentReader().EpochManager(ctx)
	if !exists {
		return err
	}
	compact := private[func(context.Context, []blob.ID, blob.ID) error](epochs, "compact")
	if compact == nil {
		return errors.New("this release of kopia merges its indexes in another way")
	}
	*compact = func(ctx context.Context, indexes []blob.ID, prefix blob.ID) error {
		return s.compact(ctx, indexes, prefix, partBytes)
	}
	return nil
}

// compact writes one of kopia's sets of indexes, which no reader uses until it has all of its parts.
func (s *session) compact(ctx context.Context, indexes []blob.ID, prefix blob.ID, partBytes int64) error {
	s.blobs.expire()
	listed, err := s.blobs.all(ctx)
	if err != nil {
		return err
	}
	// A part drops only the entries that it supersedes itself, and those are most often of about the same time.
	byAge := func(a, b blob.ID) int { return listed[a].Timestamp.Compare(listed[b].Timestamp) }
	var parts [][]blob.ID
	var size int64
	for _, id := range slices.SortedFunc(slices.Values(indexes), byAge) {
		if size += listed[id].Length; parts == nil || size > partBytes {
			parts, size = append(parts, nil), listed[id].Length
		}
		parts[len(parts)-1] = append(parts[len(parts)-1], id)
	}
	set := &indexSet{Storage: s.blobs, suffix: fmt.Sprintf("-s%s-c%d", strings.ToLower(rand.Text()), len(parts))}
	keys := s.ContentReader().ContentFormat()
	merger := indexblob.NewManagerV1(set, indexblob.NewEncryptionManager(set, keys, nil, nil), nil, s.Time, keys, nil)
	for i, part := range parts {
		// The number keeps apart two parts that have the same entries, and so the same hash.
		err := merger.CompactEpoch(ctx, part, prefix+blob.ID(fmt.Sprintf("%04x", i)))
		if errors.Is(err, fault.NoSpace) {
			// Nothing else deletes the parts, which would keep the room of the reserve. The failure has ended ctx.
			return errors.Join(err, blob.DeleteMultiple(context.WithoutCancel(ctx), s.blobs, set.written, 1))
		} else if err != nil {
			return err
		}
	}
	return nil
}

// indexSet gives each index the name of one set, in place of a set of its own.
type indexSet struct {
	blob.Storage
	suffix  string
	written []blob.ID
}

func (s *indexSet) PutBlob(ctx context.Context, id blob.ID, data blob.Bytes, options blob.PutOptions) error {
	name, own, _ := strings.Cut(string(id), "-")
	if !strings.HasSuffix(own, "-c1") { // the set would look whole too soon
		return fmt.Errorf("kopia has split the index %s", id)
	}
	id = blob.ID(name + s.suffix)
	s.written = append(s.written, id)
	return s.Storage.PutBlob(ctx, id, data, options)
}
