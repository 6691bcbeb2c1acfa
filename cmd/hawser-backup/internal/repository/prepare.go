package repository

import (
	"context"
	"errors"
	"slices"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// Prepare makes a repository for the id's volume if need be, and returns the volume's backups. So that its cost does
// not grow with their number, it looks for damage only in those that a new backup could be or build on: the id's own,
// and the latest.
func (t *Target) Prepare(ctx context.Context, id backup.ID) ([]backup.Backup, error) {
	if t.ReadOnly {
		return nil, fault.Precondition.Errorf("the target has readOnly: true; remove that to make backups in it")
	}
	c, err := t.catalog(ctx)
	if err != nil {
		return nil, err
	}
	keys, err := t.keyring(ctx, c.repositories)
	if err != nil {
		return nil, err
	}
	var found []backup.Backup
	next, usable := place{volume: id.Repository, generation: keys.generation}, false
	for i, repository := range newestFirst(c.repositories, id.Repository) {
		backups, takesMore, err := t.recent(ctx, repository, id)
		isCurrent := i == 0 && placeOf(repository).generation == keys.generation
		unopened := errors.Is(err, errPassphrase) || errors.Is(err, errNoFormat)
		if err != nil && !unopened && (isCurrent || !errors.Is(err, errDamaged)) {
			return nil, err
		}
		found = append(slices.DeleteFunc(backups, func(b backup.Backup) bool { return has(found, b.ID) }), found...)
		if isCurrent {
			next, usable = placeOf(repository), takesMore
			if !usable && (err == nil || ignoreEmpty(err) != nil) {
				next.attempt++
			}
		}
	}
	for c.closed[next.String()] {
		next.attempt, usable = next.attempt+1, false
	}
	if !usable {
		if err = keys.check(ctx); err == nil {
			next, err = t.create(ctx, next)
		}
	}
	if err == nil && !c.entries[blob.ID(next.String())] {
		err = c.PutBlob(ctx, blob.ID(next.String()), catalogEntry, blob.PutOptions{})
	}
	if err == nil && !has(found, id.String()) {
		err = c.keepReserve(ctx)
	}
	return found, err
}

func has(backups []backup.Backup, id string) bool {
	return slices.ContainsFunc(backups, func(b backup.Backup) bool { return b.ID == id })
}

// create makes a repository with random keys, in this place or the next that is free.
//
// A killed attempt's writes may reach the server late, and not every server has conditional writes. So an attempt first
// writes its spare format, whose name is its own, and goes on only if it then sees no other. Of two attempts, at least
// one sees the other, so a repository never gets two sets of keys.
func (t *Target) create(ctx context.Context, at place) (place, error) {
	made, err := newFormat(ctx, nil, t.secrets[passphraseKey])
	for ; err == nil; at.attempt++ {
		storage, err := t.storage(ctx, dirOf(at.String()))
		if err != nil {
			return at, err
		} else if err := storage.PutBlob(ctx, spareOf(made), made, blob.PutOptions{}); err != nil {
			return at, err
		}
		all, err := blob.ListAllBlobs(ctx, storage, "")
		if err != nil {
			return at, err
		}
		isRival := func(b blob.Metadata) bool { return isFormat(b.BlobID) && b.BlobID != spareOf(made) }
		if !slices.ContainsFunc(all, isRival) {
			return at, replaceFormat(ctx, storage, made)
		}
	}
	return at, err
}
