package repository

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/object"
)

// A file is split into chunks. A large file is a list of segments, each a list of chunks,
// so that neither its holes nor the parts that a backup shares with its base cost time or memory.
const (
	chunkSize   = 1 << 20
	fanOut      = 64
	maxSegments = 1 << 18

	compressor = "zstd-fastest"
	// writers also bounds the packs that wait for a slow target.
	writers = 4
)

// spanOf returns the size of the parts of an object of more than a chunk.
func spanOf(size int64) int64 {
	if size <= chunkSize*fanOut {
		return chunkSize
	}
	span := int64(chunkSize * fanOut)
	for size/span > maxSegments {
		span *= fanOut
	}
	return span
}

// future waits for an object that is being written.
type future func() (object.ID, error)

func known(id object.ID, err error) future { return func() (object.ID, error) { return id, err } }

// uploader writes objects, several at a time. One goroutine calls it.
type uploader struct {
	ctx   context.Context
	to    repo.DirectRepositoryWriter
	slots chan struct{}
	// failed stops the reading of a source whose upload cannot succeed.
	failed context.CancelCauseFunc
	zeros  map[int64]future
	chunks sync.Pool
}

func newUploader(ctx context.Context, to repo.DirectRepositoryWriter) *uploader {
	u := &uploader{to: to, slots: make(chan struct{}, writers), zeros: map[int64]future{}}
	u.ctx, u.failed = context.WithCancelCause(ctx)
	return u
}

func (u *uploader) start(write func() (object.ID, error)) future {
	u.slots <- struct{}{}
	result := sync.OnceValues(write)
	go func() {
		if _, err := result(); err != nil {
			u.failed(err)
		}
		<-u.slots
	}()
	return result
}

func (u *uploader) put(options object.WriterOptions, write func(io.Writer) error) (object.ID, error) {
	options.Compressor, options.MetadataCompressor = compressor, compressor
	w := u.to.NewObjectWriter(u.ctx, options)
	defer w.Close()
	if err := write(w); err != nil {
		return object.EmptyID, err
	}
	return w.Result()
}

func (u *uploader) buffer(size int64) []byte {
	if size == chunkSize {
		if chunk, ok := u.chunks.Get().(*[chunkSize]byte); ok {
			clear(chunk[:])
			return chunk[:]
		}
	}
	return make([]byte, size)
}

// chunk uploads data, which the caller must not use again.
func (u *uploader) chunk(data []byte) future { return u.start(u.chunkWriter(data)) }

func (u *uploader) chunkWriter(data []byte) func() (object.ID, error) {
	return func() (object.ID, error) {
		return u.put(object.WriterOptions{}, func(w io.Writer) error {
			_, err := w.Write(data)
			if len(data) == chunkSize {
				u.chunks.Put((*[chunkSize]byte)(data))
			}
			data = nil // so that the future does not keep it in memory
			return err
		})
	}
}

// list writes what kopia calls an indirect object.
func (u *uploader) list(size int64, parts []future) future {
	return u.start(func() (object.ID, error) {
		span, entries := spanOf(size), make([]object.IndirectObjectEntry, len(parts))
		for i, part := range parts {
			id, err := part()
			if err != nil {
				return id, err
			}
			start := int64(i) * span
			entries[i] = object.IndirectObjectEntry{Start: start, Length: min(span, size-start), Object: id}
		}
		parts = nil
		index, err := u.put(object.WriterOptions{Prefix: "x"}, func(w io.Writer) error {
			return json.NewEncoder(w).Encode(struct {
				Stream  string                       `json:"stream"`
				Entries []object.IndirectObjectEntry `json:"entries"`
			}{"kopia:indirect", entries})
		})
		if err != nil {
			return index, err
		}
		return object.ParseID("I" + index.String())
	})
}

// zero returns an object that is all zeros. It remembers the sizes that recur.
func (u *uploader) zero(size int64) future {
	if u.zeros[size] != nil {
		return u.zeros[size]
	}
	made := u.newFile(size, object.EmptyID).write()
	if size >= chunkSize && size&(size-1) == 0 {
		u.zeros[size] = made
	}
	return made
}

// file is an object, or a part of one, that is given its data in order. The other bytes come from base, or are zeros.
type file struct {
	*uploader
	size int64
	base object.ID
	// data holds a file of up to one chunk. A larger file has parts, of which the last may be open.
	data      []byte
	parts     []future
	open      *file
	baseParts []object.IndirectObjectEntry
}

func (u *uploader) newFile(size int64, base object.ID) *file {
	return &file{uploader: u, size: size, base: base}
}

var errOutOfOrder = errors.New("data came out of order")

func (f *file) WriteAt(data []byte, offset int64) (n int, err error) {
	if offset < 0 || offset > f.size-int64(len(data)) {
		return 0, errOutOfOrder
	} else if f.size <= chunkSize {
		if f.data == nil {
			err = f.load(int64(len(data)) == f.size)
		}
		return copy(f.data[offset:], data), errors.Join(err, context.Cause(f.ctx))
	}
	for span := spanOf(f.size); n < len(data); {
		at := offset + int64(n)
		if err := f.advance(int(at / span)); err != nil {
			return n, err
		}
		if f.open == nil {
			f.open = f.newFile(f.next())
		}
		written, err := f.open.WriteAt(data[n:][:min(int64(len(data)-n), span-at%span)], at%span)
		n += written
		if err != nil {
			return n, err
		}
	}
	return n, nil
}

// load fills a chunk from its base, unless all of the chunk is about to be replaced.
func (f *file) load(replaced bool) error {
	f.data = f.buffer(f.size)
	if replaced || f.base == object.EmptyID {
		return nil
	}
	old, err := f.to.OpenObject(f.ctx, f.base)
	if err != nil {
		return err
	}
	defer old.Close()
	_, err = io.ReadFull(old, f.data)
	return err
}

// next returns the size and the base of the first part that is not finished.
func (f *file) next() (size int64, base object.ID) {
	if f.baseParts != nil {
		base = f.baseParts[len(f.parts)].Object
	}
	span := spanOf(f.size)
	return min(span, f.size-int64(len(f.parts))*span), base
}

func (f *file) count() int { return int((f.size-1)/spanOf(f.size)) + 1 }

// advance finishes the parts before this one.
func (f *file) advance(part int) (err error) {
	if index, ok := f.base.IndexObjectID(); ok && f.baseParts == nil {
		if f.baseParts, err = object.LoadIndexObject(f.ctx, f.to.ContentManager(), index); err != nil {
			return err
		}
	}
	if f.base != object.EmptyID && len(f.baseParts) != f.count() {
		return errors.New("the base backup is split into other parts")
	} else if part < len(f.parts) {
		return errOutOfOrder
	}
	for len(f.parts) < part {
		switch size, base := f.next(); {
		case f.open != nil:
			f.parts, f.open = append(f.parts, f.open.write()), nil
		case base != object.EmptyID:
			f.parts = append(f.parts, known(base, nil))
		default:
			f.parts = append(f.parts, f.zero(size))
		}
	}
	return nil
}

// write ends the file.
func (f *file) write() future {
	if f.size > chunkSize {
		if err := f.advance(f.count()); err != nil {
			return known(object.EmptyID, err)
		}
		return f.list(f.size, f.parts)
	}
	if f.data == nil {
		if err := f.load(false); err != nil {
			return known(object.EmptyID, err)
		}
	}
	return f.chunk(f.data)
}
