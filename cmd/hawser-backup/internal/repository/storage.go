package repository

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/format"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

const (
	// A try is given up when the server has been silent for firstTimeout, and each further try waits twice as long.
	// It is longer than the retries of bucket.persist take.
	tries        = 3
	firstTimeout = 20 * time.Second
	// slowestUpload is in bytes a second. Buffers on the way may hold all of an upload, so its silence may last
	// as long as its size needs.
	slowestUpload = 64 << 10
	// maxSkew is as much as kopia's maintenance allows.
	maxSkew = 5 * time.Minute
	// probe is an empty blob that shows that a disk works.
	probe = "hawser.probe"
)

// retrying is a storage whose calls time out and are retried, and whose failures have a fault.Kind.
type retrying struct {
	blob.Storage
	target *Target
	// failed is told of each failure of the storage itself.
	failed func(error)
	// writer is set if a blob that cannot be read will be marked as lost for good.
	writer bool
	// skew is how far the target's clock was ahead of this server's at the last write, if by more than maxSkew.
	skew atomic.Int64
}

var errSilent = errors.New("the server does not answer")

// call retries work while the target is unavailable. work calls alive whenever bytes pass to or from the server.
func (r *retrying) call(
	ctx context.Context, upload int, work func(ctx context.Context, alive func()) error,
) (err error) {
	for try := range tries {
		if ctx.Err() != nil { // a directory's methods ignore the context
			return r.target.explain(context.Cause(ctx))
		}
		time.Sleep(time.Duration(try) * time.Second / 2)
		timeout := firstTimeout<<try + time.Duration(upload/slowestUpload)*time.Second
		if err = r.target.explain(watch(ctx, timeout, work)); fault.Of(err) != fault.Unavailable ||
			r.target.hasty {
			break
		}
	}
	if fault.Of(err) != "" && ctx.Err() == nil {
		r.failed(err)
	}
	return err
}

// read believes that a blob is missing or unreadable only if every try says so, and the target works in
// between. A proxy whose server has gone may answer 404 to everything, and a disk that is cut off fails every read.
func (r *retrying) read(ctx context.Context, id blob.ID, work func(ctx context.Context, alive func()) error) error {
	err := r.call(ctx, 0, work)
	if id == format.KopiaBlobCfgBlobID && errors.Is(err, blob.ErrBlobNotFound) { // it is optional, and usually absent
		return err
	}
	for range tries - 1 {
		switch {
		case errors.Is(err, errUnreadable) && r.writer: // a listing could come from the kernel's cache
			err = cmp.Or(r.PutBlob(ctx, probe, text(""), blob.PutOptions{}), r.DeleteBlob(ctx, probe))
		case errors.Is(err, errUnreadable), errors.Is(err, blob.ErrBlobNotFound):
			err = r.ListBlobs(ctx, id, func(blob.Metadata) error { return nil })
		default:
			return err
		}
		if err == nil {
			err = r.call(ctx, 0, work)
		}
	}
	return err
}

func watch(ctx context.Context, timeout time.Duration, work func(context.Context, func()) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(timeout, func() { cancel(errSilent) })
	defer timer.Stop()
	if err := work(ctx, func() { timer.Reset(timeout) }); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

type watchedBuffer struct {
	blob.OutputBuffer
	alive func()
}

func (w watchedBuffer) Write(data []byte) (int, error) {
	w.alive()
	return w.OutputBuffer.Write(data)
}

// watchedBytes is read as it is sent. The S3 client would first copy all of a reader that had no ReadAt.
type watchedBytes struct {
	blob.Bytes
	alive func()
}

func (w watchedBytes) Reader() io.ReadSeekCloser {
	return unclosed{io.NewSectionReader(w, 0, int64(w.Length()))}
}

func (w watchedBytes) ReadAt(data []byte, offset int64) (int, error) {
	w.alive()
	reader, ok := w.Bytes.Reader().(io.ReaderAt)
	if !ok {
		return 0, errors.New("kopia gave a blob that cannot be read at an offset")
	}
	return reader.ReadAt(data, offset)
}

func (r *retrying) GetBlob(ctx context.Context, id blob.ID, offset, length int64, to blob.OutputBuffer) error {
	return r.read(ctx, id, func(ctx context.Context, alive func()) error {
		return r.Storage.GetBlob(ctx, id, offset, length, watchedBuffer{to, alive})
	})
}

func (r *retrying) GetMetadata(ctx context.Context, id blob.ID) (found blob.Metadata, err error) {
	err = r.read(ctx, id, func(ctx context.Context, _ func()) (err error) {
		found, err = r.Storage.GetMetadata(ctx, id)
		return err
	})
	return found, err
}

func (r *retrying) PutBlob(ctx context.Context, id blob.ID, data blob.Bytes, options blob.PutOptions) error {
	// Neither a bucket nor a directory gives the time of a write.
	modified := options.GetModTime
	options.GetModTime = nil
	err := r.call(ctx, data.Length(), func(ctx context.Context, alive func()) error {
		return r.Storage.PutBlob(ctx, id, watchedBytes{data, alive}, options)
	})
	if err != nil || modified == nil {
		return err
	}
	written, err := r.GetMetadata(ctx, id)
	if errors.Is(err, blob.ErrBlobNotFound) {
		return fault.Unavailable.Errorf("%s took %s, and then did not have it", r.target.Where(), id)
	} else if err != nil {
		return err
	}
	*modified = written.Timestamp
	skew := modified.Sub(r.target.now())
	if skew.Abs() <= maxSkew {
		skew = 0
	}
	r.skew.Store(int64(skew))
	return nil
}

func (r *retrying) DeleteBlob(ctx context.Context, id blob.ID) error {
	return r.call(ctx, 0, func(ctx context.Context, _ func()) error { return r.Storage.DeleteBlob(ctx, id) })
}

// ListBlobs visits nothing until it has the whole listing, so that it can try again.
func (r *retrying) ListBlobs(ctx context.Context, prefix blob.ID, visit func(blob.Metadata) error) error {
	var all []blob.Metadata
	err := r.call(ctx, 0, func(ctx context.Context, alive func()) error {
		all = nil
		return r.Storage.ListBlobs(ctx, prefix, func(found blob.Metadata) error {
			alive()
			all = append(all, found)
			return nil
		})
	})
	for _, found := range all {
		if err == nil {
			err = visit(found)
		}
	}
	return err
}

// text is a small blob.
type text string

func (t text) Length() int                        { return len(t) }
func (t text) WriteTo(w io.Writer) (int64, error) { return strings.NewReader(string(t)).WriteTo(w) }

func (t text) Reader() io.ReadSeekCloser {
	return unclosed{io.NewSectionReader(strings.NewReader(string(t)), 0, int64(len(t)))}
}

type unclosed struct{ *io.SectionReader }

func (unclosed) Close() error { return nil }

// buffer is a blob.OutputBuffer.
type buffer struct{ bytes.Buffer }

func (b *buffer) Length() int { return b.Len() }
