package repository

import (
	"context"
	"path/filepath"
	"time"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/statefile"
)

const (
	// lookEvery is kopia's own interval between full maintenances.
	lookEvery = 24 * time.Hour
	// settledFor is how long a repository that does not change goes without maintenance, which also renews its summary.
	settledFor = 30 * 24 * time.Hour
)

// upkeep is what this server remembers of a repository that it maintains. Losing it costs one maintenance.
type upkeep struct {
	Version int       `json:"version"`
	Looked  time.Time `json:"looked"`
	// Activity is the fingerprint of the repository's writes from before its last maintenance.
	Activity string `json:"activity"`
	// Settled is the time of that maintenance, if it left nothing to do.
	Settled time.Time `json:"settled,omitzero"`
}

func (t *Target) upkeepFile(repository string) string {
	return filepath.Join(t.dir, "upkeep-"+t.Name, repository+".json")
}

func (t *Target) upkeep(repository string) upkeep {
	u := upkeep{Version: 1}
	if statefile.Load(t.upkeepFile(repository), u.Version, &u) != nil {
		return upkeep{Version: 1}
	}
	return u
}

// within is false for a time in the future, which a wrong clock has left.
func (t *Target) within(span time.Duration, since time.Time) bool {
	age := t.now().Sub(since)
	return age >= 0 && age < span
}

// due reports, at most once a day, that a repository needs maintenance. It lists no packs, so its cost does not grow
// with the volume: a writer leaves the marker of its session until it has written an index.
func (t *Target) due(ctx context.Context, repository string) (bool, error) {
	u := t.upkeep(repository)
	if t.within(lookEvery, u.Looked) {
		return false, nil
	}
	storage, err := t.storage(ctx, dirOf(repository))
	listed := map[blob.ID]blob.Metadata{}
	for _, prefix := range []blob.ID{"s", "xn", deletedNote} { // in the order in which a writer makes them
		if err == nil {
			err = storage.ListBlobs(ctx, prefix, func(found blob.Metadata) error {
				listed[found.BlobID] = found
				return nil
			})
		}
	}
	if err != nil {
		return false, err
	}
	if activity := fingerprint(listed, ""); activity != u.Activity || !t.within(settledFor, u.Settled) {
		u.Activity, u.Settled = activity, time.Time{}
	}
	u.Looked = t.now()
	return u.Settled.IsZero(), statefile.Save(t.upkeepFile(repository), u)
}

func (t *Target) settle(repository string) error {
	u := t.upkeep(repository)
	u.Settled = t.now()
	return statefile.Save(t.upkeepFile(repository), u)
}
