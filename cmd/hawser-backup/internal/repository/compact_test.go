package repository

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// compactFirstEpoch gives each index a part of its own.
func (r rig) compactFirstEpoch() error {
	return r.withSession(r.t.Context(), volume, maintaining, func(ctx context.Context, s *session) error {
		must(r.t, s.compactInParts(ctx, 1))
		epochs, _, err := s.ContentReader().EpochManager(ctx)
		must(r.t, err)
		_, err = epochs.MaybeCompactSingleEpoch(ctx)
		return err
	})
}

func TestIndexesMergedInPartsReplaceTheirSourcesOnlyWhenAllAreWritten(t *testing.T) {
	r := startInMemory(t)
	r.backUp('a', chunks(1))
	r.backUp('b', chunks(2))
	sources := len(r.blobs("xn0_*"))
	r.put("xe2", "epoch-marker")
	var written atomic.Int64
	var failure error = syscall.ENOSPC
	failing, _ := r.watching(func(verb string, id blob.ID) error {
		if verb == "put" && strings.HasPrefix(string(id), "xs") && written.Add(1) >= int64(sources) {
			return failure
		}
		return nil
	})
	if err := failing.compactFirstEpoch(); !errors.Is(err, fault.NoSpace) || len(r.blobs("xs0_*")) > 0 {
		t.Fatalf("a full target is left with %v, error %v", r.blobs("xs0_*"), err)
	}
	written.Store(0)
	failure = errors.New("the disk has failed")
	if err := failing.compactFirstEpoch(); err == nil || len(r.blobs("xs0_*")) != sources-1 {
		t.Fatalf("%d indexes gave %v, error %v", sources, r.blobs("xs0_*"), err)
	}
	r.want(idOf('a'), chunks(1))
	r.want(idOf('b'), chunks(2))

	must(t, r.compactFirstEpoch())
	if parts := r.blobs("xs0_*"); len(parts) != 2*sources-1 {
		t.Fatalf("%d indexes gave %v", sources, parts)
	}
	*r.ahead += day
	r.backUp('c', chunks(3)) // kopia tells the age of a set by a newer index
	if err := r.maintainFor(day); err != nil || len(r.blobs("xn0_*")) > 0 {
		t.Fatalf("maintenance has left %v, error %v", r.blobs("xn0_*"), err)
	}
	for i, letter := range "abc" {
		r.want(idOf(letter), chunks(byte(i+1)))
	}
}

func TestBatchesHaveEachSelectedContentOnceInTheOrderOfThePacks(t *testing.T) {
	r, files := startInMemory(t), folder{}
	for i := range 60 {
		files[fmt.Sprint(i)] = []byte(fmt.Sprint(i))
	}
	must(t, r.store(idOf('a'), "", transfer.Header{Files: true}, files.send))
	r.backUp('b', chunks(1))
	must(t, r.withSession(t.Context(), volume, reading, func(ctx context.Context, s *session) error {
		isData := func(info content.Info) bool { return !info.ContentID.HasPrefix() }
		var want []content.Info
		must(t, s.ContentReader().IterateContents(ctx, content.IterateOptions{}, func(info content.Info) error {
			if isData(info) {
				want = append(want, info)
			}
			return nil
		}))
		slices.SortFunc(want, inPackOrder)
		for _, limit := range []int{1, 2, 7, len(want) - 1, len(want), len(want) + 1} {
			var got []content.Info
			must(t, inBatches(ctx, s.ContentReader(), content.IterateOptions{}, limit, isData, func(batch []content.Info) error {
				if got = append(got, batch...); len(batch) > limit {
					t.Errorf("a batch has %d contents, and the limit is %d", len(batch), limit)
				}
				return nil
			}))
			if len(want) < len(files) || !slices.Equal(got, want) {
				t.Errorf("batches of %d have %d contents, which differ from the %d there are", limit, len(got), len(want))
			}
		}
		return nil
	}))
}
