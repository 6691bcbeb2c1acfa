package repository

import (
	"context"
	"slices"
	"sync"

	"github.com/kopia/kopia/repo/blob"
)

const (
	windowSize = 1 << 20
	windows    = 16
	// A read of up to smallRead is served from windows.
	smallRead = 128 << 10
)

// readAhead saves a request for each small file, since files lie in a pack in about the order in which they are read.
type readAhead struct {
	blob.Storage

	mu sync.Mutex
	// held are in the order of their last use.
	held []*window
}

type window struct {
	blob  blob.ID
	start int64
	data  func() ([]byte, error)
}

func (r *readAhead) GetBlob(ctx context.Context, id blob.ID, offset, length int64, to blob.OutputBuffer) error {
	if length <= 0 || length > smallRead {
		return r.Storage.GetBlob(ctx, id, offset, length, to)
	}
	to.Reset()
	for end := offset + length; offset < end; {
		start := offset - offset%windowSize
		data, err := r.window(ctx, id, start).data()
		if err != nil {
			return err
		} else if offset-start >= int64(len(data)) {
			return blob.ErrInvalidRange
		}
		n, err := to.Write(data[offset-start : min(end-start, int64(len(data)))])
		if offset += int64(n); err != nil {
			return err
		}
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
		w = &window{id, start, sync.OnceValues(func() ([]byte, error) {
			pack, err := r.GetMetadata(ctx, id)
			var data buffer
			if err == nil && start < pack.Length {
				err = r.Storage.GetBlob(ctx, id, start, min(windowSize, pack.Length-start), &data)
			}
			return data.Bytes(), err
		})}
		r.held = slices.Delete(r.held, 0, max(0, len(r.held)-windows+1))
	}
	r.held = append(r.held, w)
	return w
}
