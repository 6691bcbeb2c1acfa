package repository

import (
	"context"
	"errors"
	"fmt"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"

	"github.com/hawser-csi/hawser/internal/backup"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/transfer"
)

const (
	recordVersion = 1
	// nameTag finds a backup's snapshot. pin keeps any retention policy from deleting it.
	nameTag, pin = "tag:hawser", "hawser"
)

// record is the description of a backup's kopia snapshot.
type record struct {
	Version int `json:"version"`
	backup.Backup
	Header transfer.Header `json:"header"`
	// Root is the image, or the index of a tree. Zeros are objects that a restore need not read.
	Root  object.ID   `json:"root"`
	Zeros []object.ID `json:"zeros,omitempty"`
}

func (t *Target) records(
	ctx context.Context, in repo.Repository, tags map[string]string,
) (records []record, err error) {
	manifests, err := snapshot.ListSnapshotManifests(ctx, in, nil, tags)
	for _, id := range manifests {
		manifest, err := snapshot.LoadSnapshot(ctx, in, id)
		if err != nil {
			return nil, err
		} else if manifest.Tags[nameTag] == "" { // someone's own, made with stock kopia
			continue
		}
		var r record
		if err := statefile.Decode([]byte(manifest.Description), recordVersion, &r); errors.Is(err,
			statefile.ErrVersion) {
			return nil, fault.Precondition.Errorf("a backup in %s: %w", t.Where(), err)
		} else if err != nil {
			return nil, err
		}
		id, _ := backup.ParseID(r.ID)
		id.Target = t.Name // which another cluster may have called something else
		r.ID, r.Target, r.Repository = id.String(), t.Name, dirOf(id.Repository)
		records = append(records, r)
	}
	return records, err
}

func (t *Target) record(ctx context.Context, in repo.Repository, name string) (record, error) {
	found, err := t.records(ctx, in, map[string]string{nameTag: name})
	if err != nil {
		return record{}, err
	} else if len(found) == 0 {
		return record{}, fault.NotFound.Errorf("%s holds no such backup", t.Where())
	}
	return found[0], nil
}

func (t *Target) list(ctx context.Context, repository string) (backups []backup.Backup, err error) {
	err = t.within(ctx, repository, readOnly, func(in repo.DirectRepository) error {
		records, err := t.records(ctx, in, nil)
		for _, r := range records {
			backups = append(backups, r.Backup)
		}
		return err
	})
	return backups, err
}

// List returns every backup that can be read, and says why others cannot.
func (t *Target) List(ctx context.Context) (all []backup.Backup, err error) {
	c, err := t.catalog(ctx)
	for _, repository := range c.repositories {
		found, failure := t.list(ctx, repository)
		if kind := fault.Of(failure); kind == fault.Unavailable || kind == fault.Denied && len(all) == 0 {
			return all, errors.Join(err, failure)
		} else if failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", dirOf(repository), failure))
		}
		all = append(all, found...)
	}
	return all, err
}

// Find returns one backup.
func (t *Target) Find(ctx context.Context, id backup.ID) (found backup.Backup, err error) {
	err = t.within(ctx, id.Repository, readOnly, func(in repo.DirectRepository) error {
		r, err := t.record(ctx, in, id.Name)
		found = r.Backup
		return err
	})
	return found, err
}

// Delete removes a backup's snapshot. Maintain frees its space later.
func (t *Target) Delete(ctx context.Context, id backup.ID) error {
	return t.within(ctx, id.Repository, readWrite, func(in repo.DirectRepository) error {
		return repo.WriteSession(ctx, in, repo.WriteSessionOptions{},
			func(ctx context.Context, w repo.RepositoryWriter) error {
				manifests, err := snapshot.ListSnapshotManifests(ctx, w, nil, map[string]string{nameTag: id.Name})
				for _, manifest := range manifests {
					err = errors.Join(err, w.DeleteManifest(ctx, manifest))
				}
				return err
			})
	})
}
