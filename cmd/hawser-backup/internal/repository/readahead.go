package repository

import (
	"bytes"
	"context"
	"slices"
	"sync"

	"github.com/kopia/kopia/repo/blob"
)

const (
	windowSize = 1 << 20
	// windows has room for both ends of each chunk that is being read.
	windows = 2 * readsAhead
)

// readAhead saves a request for each content. It answers planned reads from their spans.
type readAhead struct {
	blob.Storage
	// guess keeps windows of the packs for other reads, which suits a caller that reads a pack at a time.
	// A restore does not, and would fetch each window many times.
	guess bool

	mu sync.Mutex
	// held are the cached windows, least recently used first.
	held []*window
}

type window struct {
	blob  blob.ID
	start int64
	pack  func() (blob.Metadata, error)
	data  func() ([]byte, error)
}

func (r *readAhead) GetBlob(ctx context.Context, id blob.ID, offset, length int64, to blob.OutputBuffer) error {
	to.Reset()
	planned, _ := ctx.Value(spanKey{}).(*span)
	if data := planned.read(id, offset, length); data != nil {
		_, err := to.Write(data)
		return err
	} else if planned != nil || !r.guess || length <= 0 {
		return r.Storage.GetBlob(ctx, id, offset, length, to)
	}
	for end := offset + length; offset < end; {
		start := offset - offset%windowSize
		data, err := r.window(ctx, id, start).data()
		if err != nil {
			return err
		} else if offset-start >= int64(len(data)) {
			return blob.ErrInvalidRange
		}
		n, err := to.Write(data[offset-start : min(end-start, int64(len(data)))])
		if err != nil {
			return err
		}
		offset += int64(n)
	}
	return nil
}

func (r *readAhead) window(ctx context.Context, id blob.ID, start int64) (w *window) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.held, func(w *window) bool { return w.blob == id && w.start == start }); i >= 0 {
		w = r.held[i]
		r.held = slices.Delete(r.held, i, i+1)
	} else {
		w = r.newWindow(ctx, id, start)
		r.held = slices.Delete(r.held, 0, max(0, len(r.held)-windows+1))
	}
	r.held = append(r.held, w)
	return w
}

func (r *readAhead) newWindow(ctx context.Context, id blob.ID, start int64) *window {
	w := &window{blob: id, start: start}
	w.pack = sync.OnceValues(func() (blob.Metadata, error) { return r.GetMetadata(ctx, id) })
	if i := slices.IndexFunc(r.held, func(w *window) bool { return w.blob == id }); i >= 0 {
		w.pack = r.held[i].pack
	}
	w.data = sync.OnceValues(func() ([]byte, error) {
		pack, err := w.pack()
		if err != nil || start >= pack.Length {
			return nil, err
		}
		var data buffer
		length := min(windowSize, pack.Length-start)
		data.Grow(int(length) + bytes.MinRead)
		err = r.Storage.GetBlob(ctx, id, start, length, &data)
		return data.Bytes(), err
	})
	return w
}
