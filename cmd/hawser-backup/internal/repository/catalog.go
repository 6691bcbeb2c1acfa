package repository

import (
	"context"
	"slices"
	"strings"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

const catalogDir, volumesDir = "catalog", "volumes"

func dirOf(repository string) string { return volumesDir + "/" + repository }

// explainMissing explains a repository that cannot be found: the target is the wrong one, or the repository
// has been lost, or it never existed.
func (t *Target) explainMissing(ctx context.Context, repository string) error {
	switch c, err := t.catalog(ctx); {
	case err != nil:
		return err
	case c.closed[repository]:
		return fault.NotFound.Errorf("%s holds no backup of this volume, since %w", t.Where(), errRetired)
	case len(c.repositories)+len(c.closed) == 0:
		return fault.Precondition.Errorf("%s holds no backups at all; check its bucket and prefix, "+
			"or mount its disk", t.Where())
	case len(newestFirst(c.repositories, placeOf(repository).volume)) > 0:
		return t.damaged(repository, errNoFormat)
	}
	return fault.NotFound.Errorf("%s holds no backup of this volume", t.Where())
}

type catalog struct {
	blob.Storage
	// repositories are those that have an entry or a directory, since either may have been lost.
	repositories []string
	entries      map[blob.ID]bool
	bids         map[string][]blob.Metadata
	// closed take no new backup. They include those that have been retired, which are not among the repositories.
	closed map[string]bool
	// remains are the retired repositories of which something is left.
	remains []string
}

func (t *Target) catalog(ctx context.Context) (c catalog, err error) {
	volumes, err := t.storage(ctx, volumesDir)
	if err != nil {
		return c, err
	} else if c.Storage, err = t.storage(ctx, catalogDir); err != nil {
		return c, err
	}
	c.entries, c.bids = map[blob.ID]bool{}, map[string][]blob.Metadata{}
	for _, storage := range []blob.Storage{c.Storage, volumes} {
		err := storage.ListBlobs(ctx, "", func(entry blob.Metadata) error {
			name := strings.TrimSuffix(string(entry.BlobID), "/")
			if repository, _, isBid := strings.Cut(name, "-"); isBid {
				c.bids[repository] = append(c.bids[repository], entry)
				return nil
			}
			c.entries[entry.BlobID] = true
			if isRepository(name) {
				c.repositories = append(c.repositories, name)
			}
			return nil
		})
		if err != nil {
			return catalog{}, err
		}
	}
	slices.Sort(c.repositories)
	c.repositories = slices.Compact(c.repositories)
	c.setAsideRetired()
	return c, nil
}

func (c *catalog) setAsideRetired() {
	c.closed = map[string]bool{}
	retired := map[string]bool{}
	for entry := range c.entries {
		repository, _, _ := strings.Cut(string(entry), "_")
		name := blob.ID(repository)
		if entry != name+closedEntry && entry != name+retiredEntry || !isRepository(repository) {
			continue
		}
		c.closed[repository] = true
		// An earlier release knows nothing of retirement, and would make both the entry and the directory again.
		if entry == name+retiredEntry && (!c.entries[name] || !c.entries[name+"/"]) {
			retired[repository] = true
			if c.entries[name] || c.entries[name+"/"] || c.entries[name+closedEntry] || len(c.bids[repository]) > 0 {
				c.remains = append(c.remains, repository)
			}
		}
	}
	c.repositories = slices.DeleteFunc(c.repositories, func(name string) bool { return retired[name] })
}

// catalogEntry is what each blob of the catalog holds.
const catalogEntry = text(`{"version":1}`)
