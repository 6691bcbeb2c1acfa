package changes

import (
	"maps"
	"math/bits"
	"slices"
)

// maxWords keeps a Set within about 2 MiB.
const maxWords = 1 << 16

// Set collects extents in bounded memory, and takes none for the parts of a device that did not change.
// It rounds the extents out to its grain, which it doubles whenever it would be too large.
type Set struct {
	grain int64
	// words is a bitmap of grains, without its empty words.
	words map[int64]uint64
}

// NewSet returns an empty set.
func NewSet(grain int64) Set { return Set{grain, map[int64]uint64{}} }

// Add adds an extent that is not empty.
func (s *Set) Add(e Extent) {
	for int64(len(s.words))+e.Length/s.grain/64 >= maxWords {
		coarser := NewSet(2 * s.grain)
		for index, word := range s.words {
			for ; word != 0; word &= word - 1 {
				grain := (index*64 + int64(bits.TrailingZeros64(word))) / 2
				coarser.words[grain/64] |= 1 << (grain % 64)
			}
		}
		*s = coarser
	}
	for at, last := e.Offset/s.grain, (e.End()-1)/s.grain; at <= last; at += 64 - at%64 {
		s.words[at/64] |= ^uint64(0) >> (63 - min(last-at, 63)) << (at % 64)
	}
}

// Empty reports whether nothing was added.
func (s *Set) Empty() bool { return len(s.words) == 0 }

// Extents returns the set's extents, joined.
func (s *Set) Extents() (all []Extent) {
	for _, index := range slices.Sorted(maps.Keys(s.words)) {
		for word := s.words[index]; word != 0; word &= word - 1 {
			all = extend(all, Extent{(index*64 + int64(bits.TrailingZeros64(word))) * s.grain, s.grain})
		}
	}
	return all
}

// extend appends to a joined list an extent that lies after all of the list.
func extend(joined []Extent, e Extent) []Extent {
	if last := len(joined) - 1; last >= 0 && joined[last].End() == e.Offset {
		joined[last].Length += e.Length
		return joined
	}
	return append(joined, e)
}

// Union returns, joined, the steps of the first size bytes that any of the extents touches.
func Union(step, size int64, lists ...[]Extent) (all []Extent) {
	for e := range Of(Join(slices.Concat(lists...))...).RoundedOut(step, size).All() {
		all = extend(all, e)
	}
	return all
}

// Common returns what lies in both of two joined lists.
func Common(a, b []Extent) (both []Extent) {
	for len(a) > 0 && len(b) > 0 {
		if e := Between(max(a[0].Offset, b[0].Offset), min(a[0].End(), b[0].End())); e.Length > 0 {
			both = append(both, e)
		}
		if a[0].End() < b[0].End() {
			a = a[1:]
		} else {
			b = b[1:]
		}
	}
	return both
}
