package pathstore

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// Export implements backends.Exporter, for a request with no Base. An adapter that has images serves the others.
func (s *Store) Export(ctx context.Context, req backends.ExportRequest) error {
	_, err := within(ctx, s, reading, "", func(in openStore) (source, error) {
		from, err := in.snapshotSource(req.Handle)
		if err != nil {
			return from, err
		}
		if from.packed {
			return from, in.unpack(ctx, from, func(contents *backends.Contents) error {
				to, err := req.Begin(contents.Shape)
				if err != nil {
					return err
				}
				return contents.CopyFiles(to)
			})
		}
		return from, in.readingAllOf(ctx, from, func(in openStore) error { return in.export(ctx, from, req) })
	})
	return err
}

func (s openStore) export(ctx context.Context, from source, req backends.ExportRequest) error {
	summary, err := s.top.Scan(ctx, from.path)
	if err != nil {
		return err
	}
	to, err := req.Begin(backends.Shape{
		Files: from.Layout == Directory, SectorSize: from.SectorSize, Bytes: summary.Bytes,
	})
	if err != nil {
		return err
	}
	if from.Layout == Image {
		to = dataOnly{to}
	}
	found, err := s.top.SendSealed(ctx, from.path, to)
	if err != nil {
		return err
	}
	return from.verify(found)
}

// ExportsChanges implements backends.Exporter. The snapshot of an image is cheap to keep if it is a reflink.
func (s *Store) ExportsChanges(ctx context.Context, volume string) bool {
	shares, _ := within(ctx, s, reading, "", func(in openStore) (bool, error) {
		e, err := in.find(volume)
		return e.Layout == Image && in.top.CanReflink(workDir), err
	})
	return shares
}

// dataOnly turns a tree of one file into a device's blocks.
type dataOnly struct{ io.WriterAt }

func (dataOnly) Enter(tree.Entry) error { return nil }
func (dataOnly) Leave() error           { return nil }

var noReceiver = dataOnly{changes.Sink(func(int64, []byte) error { return nil })}

// digestOf reads all the data at path.
func (s openStore) digestOf(ctx context.Context, path string) (tree.Digest, error) {
	return s.top.Send(ctx, path, noReceiver)
}

// Abandon implements backends.Importer.
func (s *Store) Abandon(ctx context.Context, ref backends.Ref) error {
	if kindOf(ref.Handle) != volumeKind {
		return nil
	}
	_, err := change(ctx, s, undoing, ref.Handle, func(ctx context.Context, in openStore) (none struct{}, _ error) {
		return none, in.discard(ctx, ref.Handle)
	})
	return err
}

// receive writes contents durably to the work path. For a directory volume that path exists already.
func (s openStore) receive(ctx context.Context, handle, work string, contents *backends.Contents) error {
	if err := s.checkRoom(ctx, "copy", contents.Bytes+headroom); err != nil {
		return err
	}
	watch := s.roomWatch(ctx, handle, contents.Bytes)
	if contents.Files {
		return s.withFreshCache(ctx, func(in openStore) error {
			builder := in.top.NewBuilder(work, tree.CopyOptions{BeforeWrite: watch})
			if err := cmp.Or(contents.CopyFiles(builder), builder.Close()); err != nil {
				return err
			}
			return unix.Syncfs(in.top.Fd())
		})
	}
	image, err := s.top.Open(work, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	out := watched(&changes.WriteBehind{File: image, Uncached: true}, watch)
	return errors.Join(contents.CopyBlocks(out), image.Sync(), image.Close())
}

// watched calls before, which may refuse, ahead of each write.
func watched(to io.WriterAt, before func(bytes int64) error) changes.Sink {
	return func(offset int64, data []byte) error {
		if err := before(int64(len(data))); err != nil {
			return err
		}
		return changes.Into(to)(offset, data)
	}
}
