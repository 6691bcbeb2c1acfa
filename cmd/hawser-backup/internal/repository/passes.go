package repository

import (
	"encoding/json"
	"errors"
	"time"

	"github.com/kopia/kopia/repo/object"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// passes is an image whose every pass is the base of the next. No snapshot refers to the earlier passes,
// so maintenance frees the chunks that a later one replaced.
type passes struct{ *file }

// NextPass implements changes.Passes.
func (p *passes) NextPass() error {
	id, err := p.write()()
	p.file = p.newFile(p.size, id)
	return err
}

// storePasses stores an image that was sent while it was in use, and completes its record from the stream's cut.
func (u *uploader) storePasses(from *transfer.Reader, base record, r *record) (object.ID, error) {
	if from.Changes && !base.Created.Equal(from.Since) { // two tries of one backup hold different instants
		return object.EmptyID, errors.New("the base backup is of another instant")
	}
	image := &passes{u.newFile(from.Size, base.Root)}
	cut, err := from.Passes(image)
	if err != nil {
		return object.EmptyID, err
	}
	r.Header.Head, r.Header.Bytes, r.Header.Live, r.Header.Since = cut.Head, from.Bytes, false, time.Time{}
	if err := json.Unmarshal(cut.Description, &r.Backup); err != nil {
		return object.EmptyID, err
	}
	return image.write()()
}

// Erase is WriteAt for zeros. It takes no time for the parts that it covers whole.
func (f *file) Erase(e changes.Extent) (err error) {
	if f.size <= chunkSize {
		if f.data == nil {
			err = f.load(e.Length == f.size)
		}
		clear(f.data[e.Offset:e.End()])
		return err
	}
	for at, span := e.Offset, spanOf(f.size); at < e.End() && err == nil; at += span - at%span {
		if err := f.advance(int(at / span)); err != nil {
			return err
		}
		part := changes.Extent{Offset: at % span, Length: min(e.End()-at, span-at%span)}
		if size, base := f.next(); f.open == nil && part.Length == size {
			f.parts = append(f.parts, f.zero(size))
			continue
		} else if f.open == nil {
			f.open = f.newFile(size, base)
		}
		err = f.open.Erase(part)
	}
	return err
}
