package pathstore

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

func TestSplittingExtentsLosesNoByte(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var all []changes.Extent
		for i, length := range rapid.SliceOfN(rapid.Int64Range(1, 9), 0, 6).Draw(t, "lengths") {
			all = append(all, changes.Extent{Offset: int64(10 * i), Length: length})
		}
		bytes := rapid.Int64Range(1, 40).Draw(t, "bytes")
		head, tail := splitExtents(slices.Clone(all), bytes)
		if changes.Covered(head) != min(bytes, changes.Covered(all)) || len(changes.Common(head, tail)) > 0 ||
			!slices.Equal(changes.Join(slices.Concat(head, tail)), all) {
			t.Fatalf("%v became %v and %v", all, head, tail)
		}
	})
}
