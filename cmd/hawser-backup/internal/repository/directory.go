package repository

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// directory is kopia's filesystem storage without shards. kopia's own storage never syncs what it writes.
type directory struct {
	blob.DefaultProviderImplementation
	top, path string
	now       func() time.Time
}

const (
	blobSuffix = ".f"
	// shardsFile tells stock kopia that every blob is in the one directory.
	shardsFile, noShards = ".shards", `{"default":[],"maxNonShardedLength":20}`
	temporaryPrefix      = ".draft-"
)

func openDirectory(top, dir string, now func() time.Time) (blob.Storage, error) {
	if _, err := os.Stat(top); err != nil {
		return nil, fault.Precondition.Errorf("the path cannot be used; make the directory, or mount its disk: %w", err)
	}
	return directory{top: top, path: filepath.Join(top, dir), now: now}, nil
}

func (d directory) file(id blob.ID) string { return filepath.Join(d.path, string(id)+blobSuffix) }

func (d directory) ConnectionInfo() blob.ConnectionInfo { return blob.ConnectionInfo{} }
func (d directory) DisplayName() string                 { return d.path }

var errUnreadable = errors.New("the disk cannot read the file")

func missing(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return blob.ErrBlobNotFound
	}
	return err
}

func (d directory) GetBlob(_ context.Context, id blob.ID, offset, length int64, to blob.OutputBuffer) error {
	to.Reset()
	file, err := os.Open(d.file(id))
	if err != nil {
		return missing(err)
	}
	defer file.Close()
	if length < 0 {
		_, err = io.Copy(to, file)
	} else if _, err = io.CopyN(to, io.NewSectionReader(file, offset, length), length); errors.Is(err, io.EOF) {
		return blob.ErrInvalidRange
	}
	// This is how a filesystem with checksums reports rot. It is also how a soft NFS mount reports a timeout,
	// which retrying.read tells apart.
	if errors.Is(err, syscall.EIO) {
		return fmt.Errorf("%w: %w", errUnreadable, err)
	}
	return err
}

func (d directory) GetMetadata(_ context.Context, id blob.ID) (blob.Metadata, error) {
	info, err := os.Stat(d.file(id))
	if err != nil {
		return blob.Metadata{}, missing(err)
	}
	return blob.Metadata{BlobID: id, Length: info.Size(), Timestamp: info.ModTime()}, nil
}

func (d directory) ListBlobs(ctx context.Context, prefix blob.ID, visit func(blob.Metadata) error) error {
	entries, err := os.ReadDir(d.path)
	if err != nil {
		return tree.IgnoreMissing(err)
	}
	for _, entry := range entries {
		id, isBlob := strings.CutSuffix(entry.Name(), blobSuffix)
		if !isBlob && !entry.IsDir() || !strings.HasPrefix(id, string(prefix)) {
			continue
		}
		found, err := blob.Metadata{BlobID: blob.ID(id + "/")}, error(nil) // as S3 lists a directory
		if isBlob {
			found, err = d.GetMetadata(ctx, blob.ID(id))
		}
		if err == nil {
			err = visit(found)
		}
		if err != nil && !errors.Is(err, blob.ErrBlobNotFound) {
			return err
		}
	}
	return nil
}

func (d directory) DeleteBlob(_ context.Context, id blob.ID) error {
	return statefile.Remove(d.file(id))
}

func (d directory) PutBlob(_ context.Context, id blob.ID, data blob.Bytes, _ blob.PutOptions) error {
	if _, err := os.Stat(filepath.Join(d.path, shardsFile)); err != nil {
		if err := d.create(); err != nil {
			return err
		}
	}
	return d.write(d.file(id), data)
}

func (d directory) create() error {
	if err := os.MkdirAll(d.path, 0o700); err != nil {
		return err
	}
	return cmp.Or(statefile.SyncDir(d.top), statefile.SyncDir(filepath.Dir(d.path)),
		d.write(filepath.Join(d.path, shardsFile), text(noShards)))
}

// write leaves a file's time to the filesystem, whose clock is the one that all servers share.
func (d directory) write(name string, data blob.Bytes) error {
	err := statefile.ReplaceFrom(name, filepath.Join(d.path, temporaryPrefix+rand.Text()), data)
	if err == nil && d.now != nil {
		err = os.Chtimes(name, d.now(), d.now())
	}
	return err
}

// removeTemporaries removes the temporary files that killed writers left before this time.
func removeTemporaries(dir string, before time.Time) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if info, _ := entry.Info(); info != nil && strings.HasPrefix(entry.Name(), temporaryPrefix) &&
			info.ModTime().Before(before) {
			err = errors.Join(err, statefile.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return tree.IgnoreMissing(err)
}

// removeDirectory removes a directory whose blobs have been deleted. It stays if a late writer has put another there.
func removeDirectory(dir string, before time.Time) error {
	err := cmp.Or(removeTemporaries(dir, before), statefile.Remove(filepath.Join(dir, shardsFile)), statefile.Remove(dir))
	if errors.Is(err, syscall.ENOTEMPTY) {
		return nil
	}
	return err
}
