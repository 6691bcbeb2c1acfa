package repository

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/manifest"
	"github.com/kopia/kopia/snapshot"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// kopia must write in order to delete, which a full target does not allow.
const (
	// deletedNote and a backup's name make an empty blob, which hides the backup until a writer has room to delete it.
	deletedNote = "hawser.deleted-"
	// reserveEntry is a blob of the catalog that reserves space. It is deleted when the target is too full
	// even for an empty blob, or for maintenance.
	reserveEntry = "reserve"
	reserveSize  = 1 << 20
)

// Delete removes a backup's snapshot. Maintain frees its space later.
func (t *Target) Delete(ctx context.Context, id backup.ID) error {
	if t.ReadOnly {
		if _, err := t.Find(ctx, id); err != nil {
			return fault.NotFound.Ignore(err)
		}
		return fault.Precondition.Errorf("the target has readOnly: true; remove that to delete backups in it")
	}
	all, err := t.repositoriesOf(ctx, id.Repository)
	if err != nil {
		return err
	}
	// A repository that is locked may hold the backup, unless another does.
	holder, _ := t.holder(ctx, id)
	var locked error
	for _, repository := range all { // a damaged backup may have been made again in a later one
		if err := t.deleteFrom(ctx, repository, id); errors.Is(err, errPassphrase) {
			if holder == "" || holder == repository {
				locked = err
			}
		} else if err != nil {
			return err
		}
	}
	return locked
}

func (t *Target) deleteFrom(ctx context.Context, repository string, id backup.ID) error {
	err := t.withSession(ctx, repository, writing, func(ctx context.Context, s *session) error {
		err := s.deleteBackup(ctx, id.Name)
		if err == nil {
			t.summarize(ctx, s, summaryPatience)
		}
		return err
	})
	if errors.Is(err, errShared) { // nothing will carry this deletion out, so only a backup that is there gets a note
		err = t.lookFor(ctx, repository, id)
		if err == nil {
			err = t.note(ctx, repository, deletedNote+id.Name)
		}
		return fault.NotFound.Ignore(err)
	} else if fault.Of(err) == fault.NoSpace {
		return t.withReserve(ctx, func() error { return t.note(ctx, repository, deletedNote+id.Name) })
	}
	if errors.Is(err, errRetired) {
		return nil
	}
	return ignoreEmpty(err)
}

func (s *session) deleteBackup(ctx context.Context, name string) error {
	err := s.write(ctx, func(ctx context.Context, w repo.DirectRepositoryWriter) error {
		return s.deleteSnapshots(ctx, w, name)
	})
	if err != nil {
		return err
	}
	return s.blobs.DeleteBlob(ctx, blob.ID(savedNote+name))
}

// finishDeletes carries out the deletions that were only noted.
func (s *session) finishDeletes(ctx context.Context) error {
	for name := range s.deleted {
		if err := s.deleteBackup(ctx, name); err != nil {
			return err
		}
	}
	return s.blobs.deleteNotes(ctx, deletedNote, s.deleted)
}

func (s *session) deleteSnapshots(ctx context.Context, w repo.RepositoryWriter, name string) error {
	found, err := w.FindManifests(ctx, map[string]string{manifest.TypeLabelKey: snapshot.ManifestType, nameTag: name})
	for _, entry := range found {
		// kopia ignores a deletion that is not later than the snapshot, whose writer's clock may have been ahead.
		ahead := max(0, entry.ModTime.Sub(w.Time())+time.Second)
		err = errors.Join(err, s.shifted(ahead, func() error { return w.DeleteManifest(ctx, entry.ID) }))
	}
	return err
}

// keepReserve fails on a target that has no room for the reserve, and so none for a backup.
func (c catalog) keepReserve(ctx context.Context) error {
	if c.entries[reserveEntry] {
		return nil
	}
	incompressible := make([]byte, reserveSize)
	_, _ = rand.Read(incompressible)
	return c.PutBlob(ctx, reserveEntry, text(incompressible), blob.PutOptions{})
}

// withReserve runs work. If the target is full, it deletes the reserve and runs work again.
func (t *Target) withReserve(ctx context.Context, work func() error) error {
	if err := work(); !errors.Is(err, fault.NoSpace) {
		return err
	}
	catalog, err := t.storage(ctx, catalogDir)
	if err != nil {
		return err
	} else if err := catalog.DeleteBlob(ctx, reserveEntry); err != nil {
		return err
	}
	return work()
}
