package repository

import (
	"context"

	"github.com/kopia/kopia/repo/blob"
)

// confirmedEntry tells a target that has no backups yet from a mistyped prefix, or from a path that is not mounted.
const confirmedEntry = "confirmed"

// Confirm records that this is the right target, and returns how many backups it holds. They must all be readable.
func (t *Target) Confirm(ctx context.Context) (int, error) {
	all, err := t.List(ctx)
	if err != nil {
		return 0, err
	}
	catalog, err := t.storage(ctx, catalogDir)
	if err != nil {
		return 0, err
	}
	return len(all), catalog.PutBlob(ctx, confirmedEntry, catalogEntry, blob.PutOptions{})
}

// Confirmed reports whether Confirm has been run on the target.
func (t *Target) Confirmed(ctx context.Context) (bool, error) {
	catalog, err := t.storage(ctx, catalogDir)
	if err != nil {
		return false, err
	}
	found, err := blob.ListAllBlobs(ctx, catalog, confirmedEntry)
	return len(found) == 1 && found[0].BlobID == confirmedEntry, err
}
