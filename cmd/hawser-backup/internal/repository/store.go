package repository

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/kopia/kopia/fs"
	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"
	"github.com/kopia/kopia/snapshot/snapshotfs"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// What stock kopia shows in a snapshot: an image, or else files and their index.
const imageName, filesName, indexName = "volume.img", "files", "hawser-index.jsonl"

// Store makes a backup of the stream, in place of any of the same name.
// The backup exists only once all of it is durable. If its base or a reused chunk has gone,
// the result is a fault.Busy, and a stream of all the data will succeed.
func (t *Target) Store(ctx context.Context, request backup.Request, stream io.Reader) error {
	from, err := transfer.NewReader(stream)
	if err != nil {
		return err
	}
	repository, err := t.newest(ctx, request.ID)
	if err != nil {
		return err
	}
	last := t.readSummaryEarly(ctx, repository)
	defer last()
	err = t.withBackupSession(ctx, repository, func(ctx context.Context, s *session) error {
		if err := t.refuseClosed(ctx, s.name); err != nil {
			return err
		} else if err := s.trust(ctx, last); err != nil {
			return err
		}
		if s.vouched.listed == nil {
			if err := s.discardLostContents(ctx, false); err != nil {
				return err
			}
		}
		err := s.write(ctx, func(ctx context.Context, w repo.DirectRepositoryWriter) error {
			u := newUploader(ctx, w)
			defer u.failed(nil)
			go u.checkpoint(t.checkpointEvery)
			err := t.store(s, u, request, from)
			if err == nil {
				return nil
			} else if err = cmp.Or(context.Cause(u.ctx), err); fault.Of(err) != "" {
				return err
			}
			return fault.Busy.Errorf("data that the backup reuses is missing, so it will be made in full: %w", err)
		})
		if err == nil {
			t.summarize(ctx, s, summaryPatience)
		}
		return err
	})
	if errors.Is(err, errRetired) {
		return retiredMeanwhile()
	}
	// Rot changes no listing. Without the summary, the next try looks at all that this one took on trust.
	if kind := fault.Of(err); (kind == fault.Busy || kind == fault.Precondition || kind == fault.Denied) && last() != nil {
		t.dropSummary(ctx, repository)
	}
	return err
}

// checkpoint indexes what has been written, so that a second try need not send it again.
func (u *uploader) checkpoint(every time.Duration) {
	for tick := time.Tick(every); ; {
		select {
		case <-u.ctx.Done():
			return
		case <-tick:
			u.start(func() (object.ID, error) { return object.EmptyID, u.to.Flush(u.ctx) })
		}
	}
}

func (t *Target) store(s *session, u *uploader, request backup.Request, from *transfer.Reader) (err error) {
	r := record{Version: recordVersion, Backup: request.Backup, Header: from.Header}
	r.Files, r.Header.Changes, r.Damage = from.Files, false, ""
	var base record
	if from.Changes {
		if base, err = t.base(u.ctx, s, request.Base, from.Size); err != nil {
			return err
		}
		r.Header.Bytes = base.Header.Bytes
	}
	var root snapshotfs.DirManifestBuilder
	switch {
	case from.Files:
		r.Root, err = u.storeTree(from, &root)
	case from.Live:
		r.Root, err = u.storePasses(from, base, &r)
	default:
		r.Root, err = u.storeImage(from, base.Root)
	}
	if err != nil {
		return err
	}
	taken := fs.UTCTimestampFromTime(r.Created)
	if !from.Files {
		root.AddEntry(privateFile(imageName, r.Root, from.Size, taken))
	}
	if r.Zeros, err = u.knownZeros(base.Zeros); err != nil {
		return err
	}
	top := &snapshot.DirEntry{Name: "volume", Type: snapshot.EntryTypeDirectory, Permissions: 0o700, ModTime: taken}
	if err := u.writeDirectory(top, &root); err != nil {
		return err
	}
	if err := cmp.Or(u.to.Flush(u.ctx), s.Refresh(u.ctx)); err != nil {
		return err
	}
	if from.Changes { // the base's objects are safe from garbage collection only while the base exists
		if _, err := t.base(u.ctx, s, request.Base, from.Size); err != nil {
			return err
		}
	}
	r.top = top.ObjectID
	if err := s.vouchFor(u.ctx, r); err != nil {
		return err
	} else if err := t.admit(u.ctx, s, request.ID.Name); err != nil {
		return err
	} else if err := s.deleteSnapshots(u.ctx, u.to, request.ID.Name); err != nil {
		return err
	}
	return t.save(u, request.ID, r, top)
}

func (t *Target) base(ctx context.Context, s *session, name string, size int64) (record, error) {
	base, err := t.record(ctx, s, name)
	if errors.Is(err, fault.NotFound) || err == nil && (base.Files || base.Header.Size != size) {
		return base, errors.New("the base backup has gone")
	}
	return base, err
}

func (u *uploader) storeImage(from *transfer.Reader, base object.ID) (object.ID, error) {
	image := u.newFile(from.Size, base)
	if err := from.Blocks(image); err != nil {
		return object.EmptyID, err
	}
	return image.write()()
}

func (u *uploader) knownZeros(ids []object.ID) ([]object.ID, error) {
	for _, zero := range u.zeros {
		if id, err := zero(); err != nil {
			return nil, err
		} else if !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	return ids, nil
}

func privateFile(name string, id object.ID, size int64, modified fs.UTCTimestamp) *snapshot.DirEntry {
	return &snapshot.DirEntry{
		Name: name, Type: snapshot.EntryTypeFile, Permissions: 0o600, FileSize: size, ModTime: modified, ObjectID: id,
	}
}

func (u *uploader) writeDirectory(dir *snapshot.DirEntry, entries *snapshotfs.DirManifestBuilder) (err error) {
	manifest := entries.Build(dir.ModTime, "")
	dir.DirSummary, dir.FileSize = manifest.Summary, manifest.Summary.TotalFileSize
	dir.ObjectID, err = snapshotfs.WriteDirManifest(u.ctx, u.to, dir.Name, manifest, compressor)
	return err
}

func (t *Target) save(u *uploader, id backup.ID, r record, top *snapshot.DirEntry) error {
	description, err := json.Marshal(r)
	if err != nil {
		return err
	}
	_, err = snapshot.SaveSnapshot(u.ctx, u.to, &snapshot.Manifest{
		Source:    snapshot.SourceInfo{Host: client, UserName: client, Path: "/volume"},
		StartTime: top.ModTime, EndTime: fs.UTCTimestampFromTime(t.now()), RootEntry: top,
		Description: string(description), Tags: map[string]string{nameTag: id.Name}, Pins: []string{pin},
	})
	return err
}
