package pathstore

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	stream "github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// On a Remote, each file that is made or read costs several requests. So the snapshot of many small files is packed:
// it is one file, which holds a stream of package transfer with its version and checksums.
// A local store packs its temporary snapshots, since making and removing a file takes longer than reading it.
// A stream cannot be brought up to date in passes, so a source that changes meanwhile is copied as a tree instead.
const (
	leastPacked = 200
	// largestPacked is a mean size. Larger files gain little, and a server may be able to clone them.
	largestPacked = 128 << 10
	// largestPackedLocally is a mean size up to which a copy is quicker than a reflink.
	largestPackedLocally = 16 << 10
	packBuffer           = 1 << 20
)

// suitsPacking is given the store's time before the scan. A local source that has just changed is likely to be in use.
func (c *treeCapture) suitsPacking(scanned tree.Summary, clock int64) bool {
	if !c.remote && (scanned.Bytes > scanned.Entries*largestPackedLocally ||
		scanned.Newest >= clock-asyncWrite.Nanoseconds()) {
		return false
	}
	return scanned.Entries >= leastPacked && scanned.Bytes <= scanned.Entries*largestPacked
}

// needTree are the failures of a pack after which the source is copied as a tree.
var needTree = []error{
	errSourceChanged, tree.ErrMoved, unix.ESTALE, tree.ErrHidesWrites, tree.ErrOwnerRefused, stream.ErrEntryTooLarge,
}

// pack returns errSourceChanged, and leaves nothing, unless the source stayed as it was scanned.
func (c *treeCapture) pack(ctx context.Context, in openStore, handle string, before tree.Summary) error {
	t, sum := &c.transfers[0], xxhash.New()
	began, err := c.awaitLanding(ctx, before)
	if err == nil && !c.remote { // the copy may have been admitted as a reflink
		err = c.admitCopy(ctx, handle, c.transfers, before.Bytes, false)
	}
	if err == nil {
		err = in.writePack(ctx, t, sum, before.Bytes, c.roomWatch(ctx, handle, before.Bytes))
		if err != nil {
			err = cmp.Or(c.checkStamp(ctx, c.transfers, before), err) // a change explains most failures
		}
	}
	if err == nil {
		pauseErr := c.writers.Pause(func() error {
			t.instant = time.Now()
			err = c.checkStill(ctx, before, began, sum.Sum64())
			return nil
		})
		err = cmp.Or(err, pauseErr)
	}
	if err == nil {
		t.copyDigest, err = in.digestOfPack(t.to)
	}
	if slices.ContainsFunc(needTree, func(cause error) bool { return errors.Is(err, cause) }) ||
		errors.Is(err, fault.NoSpace) && !c.remote {
		return cmp.Or(c.top.RemoveAll(ctx, t.to), errSourceChanged)
	}
	t.copyPacked = err == nil
	return err
}

// awaitLanding returns the store's time. On a Remote it waits until every write that a scan has seen must have ended.
// A source that was written so lately is likely to be in use, so it is scanned again before any copy is wasted on it.
func (c *treeCapture) awaitLanding(ctx context.Context, before tree.Summary) (int64, error) {
	now, err := c.top.Touch(workDir)
	if err != nil || !c.remote || before.Newest < c.landed(now) {
		return now, err
	}
	if err := c.checkStamp(ctx, c.transfers, before); err != nil {
		return 0, err
	}
	err = poll.Until(ctx, longestTick, "the store's clock to advance", func() (_ bool, err error) {
		now, err = c.top.Touch(workDir)
		return before.Newest < c.landed(now), err
	})
	return now, err
}

// checkStill first has the nodes of a Remote write out what they cache. No pod of a local store has been paused,
// so its source is read again if a write that the scan saw may have landed after the first read.
func (c *treeCapture) checkStill(ctx context.Context, before tree.Summary, began int64, packed uint64) error {
	if t, sum := c.transfers[0], xxhash.New(); c.remote {
		c.flush()
	} else if before.Newest >= began-longestWrite.Nanoseconds() {
		found, err := c.top.SendInUse(ctx, t.path, summed{noReceiver, sum})
		if err != nil {
			return cmp.Or(c.checkStamp(ctx, c.transfers, before), err)
		} else if found != t.copyDigest || sum.Sum64() != packed {
			return errSourceChanged
		}
	}
	if now, err := c.top.Touch(workDir); err != nil {
		return err
	} else if now < began { // a clock that steps back may give a file the time that it had
		return errSourceChanged
	}
	return c.checkStamp(ctx, c.transfers, before)
}

// summed hashes the data that it passes on. A digest's CRC would miss a change to a record that ends in its own CRC.
type summed struct {
	tree.Receiver
	sum *xxhash.Digest
}

func (s summed) WriteAt(data []byte, offset int64) (int, error) {
	_, _ = s.sum.Write(data) // it never fails
	return s.Receiver.WriteAt(data, offset)
}

func (s openStore) writePack(
	ctx context.Context, t *transfer, sum *xxhash.Digest, bytes int64, watch func(int64) error,
) error {
	file, err := s.top.Open(t.to, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	// On an export with root_squash, a pack could be made but never restored.
	if err := (tree.Policy{}).SetOwner(file, tree.Entry{}); err != nil {
		return errors.Join(err, file.Close())
	}
	out := bufio.NewWriterSize(io.NewOffsetWriter(watched(file, watch), 0), packBuffer)
	err = stream.Write(out, func(w *stream.Writer) (err error) {
		if err = w.Begin(stream.Header{Files: true, Size: t.Size, Bytes: bytes}); err == nil {
			t.copyDigest, err = s.top.SendInUse(ctx, t.path, summed{w, sum})
		}
		return err
	})
	if err == nil {
		err = cmp.Or(out.Flush(), file.Sync())
	}
	return cmp.Or(err, file.Close())
}

// digestOfPack ties a pack to its record. A stream's own checksums would pass for the pack of any other snapshot.
func (s openStore) digestOfPack(path string) (tree.Digest, error) {
	file, err := s.top.Open(path, os.O_RDONLY)
	if err != nil {
		return tree.Digest{}, err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return tree.Digest{}, err
	}
	sum, err := stream.LastChecksum(file, size)
	return tree.Digest{Shape: uint64(size), Contents: uint64(sum)}, err
}

// unpack gives the contents of a packed snapshot to use.
func (s openStore) unpack(ctx context.Context, from source, use func(*backends.Contents) error) error {
	found, err := s.digestOfPack(from.path)
	if err := cmp.Or(err, from.verify(found)); err != nil {
		return err
	}
	file, err := s.top.Open(from.path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	reader, err := stream.NewReader(bufio.NewReaderSize(packReader{ctx, file, from}, packBuffer))
	if err == nil {
		err = use(&backends.Contents{Shape: backends.Shape{Files: true, Bytes: reader.Bytes}, CopyFiles: reader.Tree})
	}
	if errors.Is(err, stream.ErrDamaged) {
		return damagedSnapshot(from, "the data does not match its checksum")
	}
	return err
}

// packReader reads a stream that has its own end, so the end of the file is damage.
type packReader struct {
	ctx  context.Context
	file *os.File
	from source
}

func (r packReader) Read(into []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := r.file.Read(into)
	if errors.Is(err, io.EOF) {
		err = damagedSnapshot(r.from, "the data ends early")
	}
	return n, err
}
