package pathstore

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/poll"
	stream "github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// On a Remote, each file that is made or read costs several requests. So the snapshot of many small files is packed:
// it is one file, which holds a stream of package transfer with its version and checksums.
// A stream cannot be brought up to date in passes, so a source that changes meanwhile is copied as a tree instead.
const (
	leastPacked = 200
	// largestPacked is a mean size. Larger files gain little, and a server may be able to clone them.
	largestPacked = 128 << 10
	packBuffer    = 1 << 20
)

func suitsPacking(scanned tree.Summary) bool {
	return scanned.Entries >= leastPacked && scanned.Bytes <= scanned.Entries*largestPacked
}

// pack returns errSourceChanged, and leaves nothing, unless the source stayed as it was scanned.
func (c *treeCapture) pack(ctx context.Context, in openStore, handle string, before tree.Summary) error {
	t := &c.transfers[0]
	began, err := c.awaitLanding(ctx, before)
	if err == nil {
		err = in.writePack(ctx, t, before.Bytes, c.roomWatch(ctx, handle, before.Bytes))
		if err != nil {
			err = cmp.Or(c.checkStamp(ctx, c.transfers, before), err) // a change explains most failures
		}
	}
	if err == nil {
		pauseErr := c.writers.Pause(func() error {
			t.instant = time.Now()
			err = c.checkStill(ctx, before, began)
			return nil
		})
		err = cmp.Or(err, pauseErr)
	}
	if errors.Is(err, errSourceChanged) || errors.Is(err, tree.ErrMoved) || errors.Is(err, unix.ESTALE) {
		return cmp.Or(c.top.RemoveAll(ctx, t.to), errSourceChanged)
	}
	t.copyPacked = err == nil
	return err
}

// awaitLanding returns the store's time once every write that a scan has seen must have ended.
// A source that was written so lately is likely to be in use, so it is scanned again before any copy is wasted on it.
func (c *treeCapture) awaitLanding(ctx context.Context, before tree.Summary) (int64, error) {
	now, err := c.top.Touch(workDir)
	if err != nil || before.Newest < c.landed(now) {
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

// checkStill first has the nodes write out what they cache.
func (c *treeCapture) checkStill(ctx context.Context, before tree.Summary, began int64) error {
	c.flush()
	if now, err := c.top.Touch(workDir); err != nil {
		return err
	} else if now < began { // a clock that steps back may give a file the time that it had
		return errSourceChanged
	}
	return c.checkStamp(ctx, c.transfers, before)
}

func (s openStore) writePack(ctx context.Context, t *transfer, bytes int64, watch func(int64) error) error {
	file, err := s.top.Open(t.to, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(io.NewOffsetWriter(watched(file, watch), 0), packBuffer)
	err = stream.Write(out, func(w *stream.Writer) (err error) {
		if err = w.Begin(stream.Header{Files: true, Size: t.Size, Bytes: bytes}); err == nil {
			t.copyDigest, err = s.top.Send(ctx, t.path, w)
		}
		return err
	})
	if err == nil {
		err = cmp.Or(out.Flush(), file.Sync())
	}
	return cmp.Or(err, file.Close())
}

// unpack gives the contents of a packed snapshot to use.
func (s openStore) unpack(ctx context.Context, from source, use func(*backends.Contents) error) error {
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
