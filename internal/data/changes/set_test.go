package changes

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

func TestASetCoversWhatWasAdded(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		const size = 1 << 40
		set, added := NewSet(BlockSize), []Extent(nil)
		for range rapid.IntRange(0, 8).Draw(t, "count") {
			e := Extent{rapid.Int64Range(0, size/2).Draw(t, "offset"), rapid.Int64Range(1, 1<<21).Draw(t, "length")}
			set.Add(e)
			added = append(added, e)
		}
		if got, want := set.Extents(), Union(BlockSize, size, added); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestALargeSetGrowsCoarserAndLosesNothing(t *testing.T) {
	set, added := NewSet(BlockSize), []Extent(nil)
	for i := range int64(2 * maxWords) {
		added = append(added, Extent{(67*i + 1) * BlockSize, 512})
		set.Add(added[i])
	}
	if both := Common(set.Extents(), added); len(set.words) > maxWords || !slices.Equal(both, added) {
		t.Errorf("%d words hold %d of %d extents", len(set.words), len(both), len(added))
	}
}
