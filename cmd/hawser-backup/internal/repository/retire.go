package repository

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/content/index"
	"github.com/kopia/kopia/repo/manifest"
	"github.com/kopia/kopia/snapshot"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
)

// A backup writes its note and then looks for the entry that closes its repository. A maintainer writes that entry and
// then looks for notes. So at least one sees the other, whatever the clocks. A closed repository never opens again and
// its name is never used again, so no late request can harm a later backup.
const (
	// savingNote and a backup's name make an empty blob, which the backup writes before it is saved. Since it may then
	// be killed, the note only puts off the retirement, for savingLasts.
	savingNote, savingLasts = "hawser.saving-", 30 * 24 * time.Hour
	// savedNote takes its place, and lasts until the backup is deleted. It shows one whose index or manifest is lost.
	savedNote = "hawser.saved-"
	// allNoted says that the backups of earlier releases have been given their notes.
	allNoted = "hawser.all-noted"
	// A repository's name and closedEntry make an entry of the catalog. With retiredEntry, its blobs are garbage.
	closedEntry, retiredEntry = "_closed", "_retired"
	// quietFor outlasts any upload or restore. It spares a backup a second try, and is not needed for its safety.
	quietFor = 48 * time.Hour
)

var errRetired = errors.New("its repository was empty, and has been retired")

func retiredMeanwhile() error {
	return fault.Unavailable.Errorf("the backup must begin again, since %w; the next try makes a new one", errRetired)
}

// refuseClosed fails if the repository takes no more backups.
func (t *Target) refuseClosed(ctx context.Context, repository string) error {
	catalog, err := t.storage(ctx, catalogDir)
	for _, entry := range []string{closedEntry, retiredEntry} { // the first is deleted only once the second exists
		if err == nil {
			err = catalog.ListBlobs(ctx, blob.ID(repository+entry), func(blob.Metadata) error { return retiredMeanwhile() })
		}
	}
	return err
}

// admit comes before a backup is saved. Once it has succeeded, the repository waits for that backup.
func (t *Target) admit(ctx context.Context, s *session, name string) error {
	note := blob.ID(savingNote + name)
	if err := s.blobs.PutBlob(ctx, note, text(""), blob.PutOptions{}); err != nil {
		return err
	}
	err := t.refuseClosed(ctx, s.name)
	if err != nil {
		err = cmp.Or(s.blobs.DeleteBlob(ctx, note), err)
	}
	return err
}

// noteBackups writes the notes that are missing. The listing must be older than the records, or a backup that was
// deleted in between would get its note back.
func (s *session) noteBackups(
	ctx context.Context, to blob.Storage, listed map[blob.ID]blob.Metadata, records []record,
) error {
	var notes []blob.ID
	for _, r := range records {
		notes = append(notes, blob.ID(savedNote+r.name))
	}
	if _, noted := listed[allNoted]; !noted {
		if err := s.findSignsOfLoss(ctx, listed); err != nil && len(records) == 0 {
			return err
		} else if err == nil {
			notes = append(notes, allNoted)
		}
	}
	for _, note := range notes {
		if _, exists := listed[note]; exists {
			continue
		} else if err := to.PutBlob(ctx, note, text(""), blob.PutOptions{}); err != nil {
			return err
		}
	}
	for _, r := range records {
		if _, exists := listed[blob.ID(savingNote+r.name)]; !exists {
			continue
		} else if err := to.DeleteBlob(ctx, blob.ID(savingNote+r.name)); err != nil {
			return err
		}
	}
	return nil
}

// findSignsOfLoss looks for backups that were lost before they had notes: a manifest that cannot be read, or a pack of
// metadata whose writer finished and has no index. Compacted indexes do not name their writers.
func (s *session) findSignsOfLoss(ctx context.Context, listed map[blob.ID]blob.Metadata) error {
	var names strings.Builder
	compacted := false
	for id := range listed {
		compacted = compacted || startsWithAny(id, "xs", "xr")
		if startsWithAny(id, "xn", string(content.BlobIDPrefixSession)) {
			names.WriteString(string(id))
		}
	}
	for id := range listed {
		if !compacted && startsWithAny(id, "q") && !strings.Contains(names.String(), string(content.SessionIDFromBlobID(id))) {
			return errLostManifests
		}
	}
	manifests := content.IterateOptions{Range: index.PrefixRange(manifest.ContentPrefix), IncludeDeleted: true}
	return s.ContentReader().IterateContents(ctx, manifests, func(info content.Info) error {
		if _, err := s.GetContent(ctx, info.ContentID); err != nil {
			return errLostManifests
		}
		return nil
	})
}

// retireIfEmpty reports whether the repository needs no other maintenance now.
func (t *Target) retireIfEmpty(ctx context.Context, s *session) (handled bool, err error) {
	// The listing comes first, so that it has no backup that the indexes lack.
	listed, err := s.blobs.all(ctx)
	if err = cmp.Or(err, s.Refresh(ctx)); err != nil {
		return false, err
	}
	snapshots, err := snapshot.ListSnapshotManifests(ctx, s, nil, nil) // stock kopia's count too
	if err != nil || len(snapshots) > 0 {
		return false, err
	}
	saved := slices.ContainsFunc(slices.Collect(maps.Keys(listed)), func(id blob.ID) bool {
		return startsWithAny(id, savedNote)
	})
	if !saved {
		err = s.noteBackups(ctx, s.blobs, listed, nil)
	}
	switch {
	case err != nil && !errors.Is(err, errLostManifests):
		return true, err
	case !t.quiet(listed, quietFor, "p", "q", "s", formatBlob):
		// Uploads that keep failing would put off the retirement for ever, so their space is freed as usual.
		return saved || err != nil || t.quiet(listed, quietFor, "p", "s"), nil
	case saved || err != nil:
		return true, fault.Precondition.Errorf("it shows no backup, and is kept since %w; put its files back, "+
			"or delete those backups by their ids, or remove its directory and its entry in %s/", errLostManifests, catalogDir)
	case !t.quiet(listed, savingLasts, savingNote):
		return false, nil
	}
	return true, t.retire(ctx, s.name, listed)
}

// quiet reports whether all blobs with these prefixes are this old.
func (t *Target) quiet(listed map[blob.ID]blob.Metadata, age time.Duration, prefixes ...string) bool {
	for id, found := range listed {
		if startsWithAny(id, prefixes...) && t.now().Sub(found.Timestamp) < age {
			return false
		}
	}
	return true
}

// retire removes a repository that was empty when it had this listing. If a backup has come since, it stays closed.
func (t *Target) retire(ctx context.Context, repository string, empty map[blob.ID]blob.Metadata) error {
	catalog, unopened := t.storage(ctx, catalogDir)
	storage, err := t.storage(ctx, dirOf(repository))
	if err = cmp.Or(unopened, err); err != nil {
		return err
	} else if err := catalog.PutBlob(ctx, blob.ID(repository+closedEntry), text(""), blob.PutOptions{}); err != nil {
		return err
	}
	listed, err := blob.ReadBlobMap(ctx, storage)
	written := []string{"p", "q", "s", indexPrefix, savingNote, savedNote}
	if err != nil || fingerprint(listed, written...) != fingerprint(empty, written...) {
		return err
	} else if err := catalog.PutBlob(ctx, blob.ID(repository+retiredEntry), text(""), blob.PutOptions{}); err != nil {
		return err
	}
	return t.erase(ctx, catalog, storage, repository, listed)
}

// sweep removes what a killed maintainer or a late upload has left of a retired repository.
func (t *Target) sweep(ctx context.Context, c catalog, repository string) error {
	storage, err := t.storage(ctx, dirOf(repository))
	if err != nil {
		return err
	}
	listed, err := blob.ReadBlobMap(ctx, storage)
	if err != nil {
		return err
	} else if used, err := t.usedAgain(ctx, repository, listed); err != nil {
		return err
	} else if used {
		return c.PutBlob(ctx, blob.ID(repository), catalogEntry, blob.PutOptions{})
	} else if !t.quiet(listed, quietFor, "") {
		return nil
	}
	return cmp.Or(blob.DeleteMultiple(ctx, c, blob.IDsFromMetadata(c.bids[repository]), 1),
		t.erase(ctx, c, storage, repository, listed))
}

// usedAgain reports that a retired repository may have backups, which were put back or come from an earlier release.
// Without its format blob, a damaged one is only what a partial erasure has uncovered.
func (t *Target) usedAgain(ctx context.Context, repository string, listed map[blob.ID]blob.Metadata) (bool, error) {
	if len(listed) == 0 {
		return false, nil
	}
	found, err := t.list(ctx, repository)
	if err != nil && !errors.Is(err, errDamaged) && !errors.Is(err, errPassphrase) && !errors.Is(err, errRetired) {
		return false, err
	} else if _, hasKeys := listed[formatBlob]; hasKeys {
		return len(found) > 0 || err != nil, nil
	}
	return len(slices.DeleteFunc(found, isDamaged)) > 0, nil
}

// erase deletes the keys first, so that no reader takes a part of the repository for all of it.
func (t *Target) erase(
	ctx context.Context, catalog, storage blob.Storage, repository string, listed map[blob.ID]blob.Metadata,
) error {
	const deletesAtOnce = 16
	all := slices.Collect(maps.Keys(listed))
	keys := slices.DeleteFunc(slices.Clone(all), func(id blob.ID) bool { return !isFormat(id) })
	entries := []blob.ID{blob.ID(repository), blob.ID(repository + closedEntry)}
	if err := blob.DeleteMultiple(ctx, catalog, entries, 1); err != nil {
		return err
	} else if err := blob.DeleteMultiple(ctx, storage, keys, 1); err != nil {
		return err
	} else if err := blob.DeleteMultiple(ctx, storage, slices.DeleteFunc(all, isFormat), deletesAtOnce); err != nil {
		return err
	} else if t.Path != "" {
		if err := removeDirectory(filepath.Join(t.Path, dirOf(repository)), t.now().Add(-quietFor)); err != nil {
			return err
		}
	}
	return statefile.Remove(t.upkeepFile(repository))
}
