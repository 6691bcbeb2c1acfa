package repository

import (
	"context"
	"fmt"
	"testing"

	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/content/index"

	"github.com/hawser-csi/hawser/internal/data/transfer"
)

type countedIndex struct {
	index.Index
	searches *int
}

func (c countedIndex) GetInfo(id content.ID, result *index.Info) (bool, error) {
	*c.searches++
	return c.Index.GetInfo(id, result)
}

func TestALookupSearchesOnlyTheIndexThatHasTheContent(t *testing.T) {
	r := startInMemory(t)
	for _, letter := range "abcd" {
		files := folder{}
		for i := range 200 { // kopia joins smaller indexes
			files[fmt.Sprint(i)] = fmt.Append(nil, letter, i)
		}
		must(t, r.store(idOf(letter), "", transfer.Header{Files: true}, files.send))
	}
	must(t, r.withSession(t.Context(), volume, reading, func(ctx context.Context, s *session) error {
		var lookups, searches int
		for _, loaded := range *private[index.Merged](s.ContentReader(), "committedContents", "merged") {
			filtered, ok := loaded.(*filteredIndex)
			if !ok {
				t.Fatal("an index has no filter")
			}
			filtered.Index = countedIndex{filtered.Index, &searches}
		}
		must(t, s.ContentReader().IterateContents(ctx, content.IterateOptions{}, func(want content.Info) error {
			lookups++
			got, err := s.ContentInfo(ctx, want.ContentID)
			if got != want {
				t.Errorf("a lookup gave %v in place of %v", got, want)
			}
			return err
		}))
		if lookups < 800 || searches > lookups*5/4 {
			t.Errorf("%d lookups made %d searches", lookups, searches)
		}
		return nil
	}))
}
