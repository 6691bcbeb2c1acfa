package repository

import (
	"context"
	"hash/maphash"
	"reflect"
	"sync"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/content/index"
)

// filteredIndex has a Bloom filter, which knows of 99 in 100 contents that the index lacks them, and hides none
// that it has. kopia searches every index for every content, which takes most of the time for millions of files.
type filteredIndex struct {
	index.Index
	words []uint64
}

// newFilteredIndex returns the index as it is if it cannot be read to its end.
func newFilteredIndex(plain index.Index) index.Index {
	const contentsPerWord = 4
	f := &filteredIndex{plain, make([]uint64, 1+plain.ApproximateCount()/contentsPerWord)}
	err := plain.Iterate(index.AllIDs, func(info index.Info) error {
		word, bits := f.bitsOf(info.ContentID)
		*word |= bits
		return nil
	})
	if err != nil {
		return plain
	}
	return f
}

// bitsOf picks four bits of one word, so that a lookup reads memory once.
func (f *filteredIndex) bitsOf(id content.ID) (word *uint64, bits uint64) {
	hash := maphash.Comparable(contentSeed, id)
	for range 4 {
		bits, hash = bits|1<<(hash%64), hash/64
	}
	return &f.words[hash%uint64(len(f.words))], bits
}

func (f *filteredIndex) GetInfo(id content.ID, result *index.Info) (bool, error) {
	if word, bits := f.bitsOf(id); *word&bits != bits {
		return false, nil
	}
	return f.Index.GetInfo(id, result)
}

// filterIndexes gives a filter to each index that kopia has loaded. An index without one is only slower.
func filterIndexes(contents content.Reader) {
	const manager = "committedContents"
	lock, merged := private[sync.RWMutex](contents, manager, "mu"), private[index.Merged](contents, manager, "merged")
	inUse := private[map[blob.ID]index.Index](contents, manager, "inUse")
	if lock == nil || merged == nil || inUse == nil {
		return
	}
	lock.Lock()
	defer lock.Unlock()
	filtered := map[index.Index]index.Index{}
	for i, plain := range *merged {
		if _, done := plain.(*filteredIndex); !done {
			filtered[plain] = newFilteredIndex(plain)
			(*merged)[i] = filtered[plain]
		}
	}
	for id, plain := range *inUse { // from which kopia makes the next merged
		if filtered[plain] != nil {
			(*inUse)[id] = filtered[plain]
		}
	}
}

// Refresh reads the indexes that are new.
func (s *session) Refresh(ctx context.Context) error {
	defer filterIndexes(s.ContentReader())
	return s.DirectRepository.Refresh(ctx)
}

// private returns a field that kopia does not export, by its path from a pointer to a struct. It returns nil
// if this release of kopia has no such field.
func private[T any](owner any, path ...string) *T {
	field := reflect.ValueOf(owner)
	for _, name := range path {
		if field = reflect.Indirect(field); field.Kind() != reflect.Struct {
			return nil
		}
		field = field.FieldByName(name)
	}
	if !field.IsValid() || !field.Type().AssignableTo(reflect.TypeFor[T]()) {
		return nil
	}
	return (*T)(field.Addr().UnsafePointer())
}
