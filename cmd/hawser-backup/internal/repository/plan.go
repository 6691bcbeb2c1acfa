package repository

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/object"
	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// Reads whose order is known are planned a batch at a time. One batch is fetched while the one before it is used.
const (
	// A batch ends once its contents and its steps take this much memory.
	dataBatch, metadataBatch = 24 << 20, 2 << 20
	stepSize                 = 300
	// A span is one request. Spans are joined over gaps that make up at most 1/gapShare of a batch's bytes.
	maxSpan, gapShare = 2 << 20, 4
	spansAtOnce       = 64
)

// span is a part of a pack that holds contents which are about to be read.
type span struct {
	pack       blob.ID
	start, end int64
	// data is nil if the span cannot be read. Each of its contents is then read alone, and fails or not by itself.
	data func() []byte
}

type spanKey struct{}

// noSpan has a content read alone.
var noSpan = new(span)

// step is work that reads at most one content.
type step struct {
	run func(context.Context) error
	// place is that of the content, and is zero if there is none.
	place content.Info
	// holds is how many bytes run keeps in memory, if they may be many.
	holds int64

	span *span
}

type queue func(step) error

// planReads runs the steps that produce queues, in order and in another goroutine. It fetches their contents
// beforehand, and each step finds its own through its context.
func (s *session) planReads(ctx context.Context, batchBytes int64, produce func(queue) error) error {
	// Steps and spans get the caller's context, since a step may leave a read running when planReads returns.
	group, failed := errgroup.WithContext(ctx)
	batches := make(chan []step)
	group.Go(func() error {
		for batch := range batches {
			for i, next := range batch {
				batch[i] = step{} // so that a span is freed after its last step
				if err := next.run(context.WithValue(ctx, spanKey{}, next.span)); err != nil {
					return err
				}
			}
		}
		return nil
	})
	var batch []step
	var size int64
	send := func() error {
		s.fetchSpans(ctx, batch)
		select {
		case batches <- batch:
			batch, size = nil, 0
			return nil
		case <-failed.Done():
			return context.Cause(failed)
		}
	}
	err := produce(func(next step) error {
		next.span = noSpan
		batch, size = append(batch, next), size+stepSize+next.holds+int64(next.place.PackedLength)
		if size < batchBytes {
			return nil
		}
		return send()
	})
	if err == nil {
		err = send()
	}
	close(batches)
	return cmp.Or(group.Wait(), err)
}

// fetchSpans gives each step its span, and starts to fetch the spans in the order in which they are needed.
func (s *session) fetchSpans(ctx context.Context, batch []step) {
	joinSpans(batch)
	var fetches []func() []byte
	ctx = context.WithValue(ctx, spanKey{}, noSpan)
	for _, next := range batch {
		if part := next.span; part != noSpan && part.data == nil {
			part.data = sync.OnceValue(func() []byte {
				var data buffer
				data.Grow(int(part.end-part.start) + bytes.MinRead)
				if s.blobs.GetBlob(ctx, part.pack, part.start, part.end-part.start, &data) != nil {
					return nil
				}
				return data.Bytes()
			})
			fetches = append(fetches, part.data)
		}
	}
	var next atomic.Int64
	for range min(spansAtOnce, len(fetches)) {
		go func() {
			for i := int(next.Add(1)); i <= len(fetches) && ctx.Err() == nil; i = int(next.Add(1)) {
				fetches[i-1]()
				fetches[i-1] = nil
			}
		}()
	}
}

// joinSpans covers the steps' contents with few spans. It spends its spare bytes on the smallest gaps.
func joinSpans(batch []step) {
	var reads []*step
	var spare int64
	for i := range batch {
		if length := int64(batch[i].place.PackedLength); length > 0 {
			reads, spare = append(reads, &batch[i]), spare+length/gapShare
		}
	}
	slices.SortFunc(reads, func(a, b *step) int { return inPackOrder(a.place, b.place) })
	var gaps []int64
	for i := 1; i < len(reads); i++ {
		if before, after := reads[i-1].place, reads[i].place; before.PackBlobID == after.PackBlobID {
			gaps = append(gaps, max(0, int64(after.PackOffset)-endOf(before)))
		}
	}
	slices.Sort(gaps)
	var widest, spent int64
	for _, gap := range gaps {
		if spent += gap; spent <= spare {
			widest = gap
		}
	}
	last := noSpan
	for _, read := range reads {
		start, end := int64(read.place.PackOffset), endOf(read.place)
		if gap := max(0, start-last.end); last.pack == read.place.PackBlobID && gap <= min(widest, spare) &&
			end-last.start <= maxSpan {
			spare -= gap
		} else {
			last = &span{pack: read.place.PackBlobID, start: start}
		}
		read.span, last.end = last, max(last.end, end)
	}
}

// read returns nil unless the span has these bytes.
func (p *span) read(id blob.ID, offset, length int64) []byte {
	if p == nil || id != p.pack || offset < p.start || offset+length > p.end || p.data() == nil {
		return nil
	}
	return p.data()[offset-p.start:][:length]
}

// placeOf returns the place of an object's first content: its data, or else the list of its parts. The place of
// a missing content is zero, and the read reports it.
func (s *session) placeOf(ctx context.Context, id object.ID) content.Info {
	for inner, isList := id.IndexObjectID(); isList; inner, isList = id.IndexObjectID() {
		id = inner
	}
	contentID, _, _ := id.ContentID()
	if place, err := s.locate(ctx, contentID); err == nil {
		return place
	}
	return content.Info{}
}

// eachPart visits the parts of a list in order. Each visit can read its part's first content without a request.
func (s *session) eachPart(
	ctx context.Context, parts []object.IndirectObjectEntry, visit func(context.Context, object.IndirectObjectEntry) error,
) error {
	return s.planReads(ctx, metadataBatch, func(add queue) (err error) {
		for i := 0; i < len(parts) && err == nil; i++ {
			err = add(step{
				place: s.placeOf(ctx, parts[i].Object), run: func(ctx context.Context) error { return visit(ctx, parts[i]) },
			})
		}
		return err
	})
}

// openObject is kopia's object.Open with planned reads, for an object that is read from its start to its end.
func (s *session) openObject(ctx context.Context, id object.ID) (io.ReadCloser, error) {
	index, isList := id.IndexObjectID()
	if !isList {
		return object.Open(ctx, s, id)
	}
	parts, err := object.LoadIndexObject(ctx, s, index)
	if err != nil {
		return nil, err
	}
	return transfer.Pipe(ctx, func(ctx context.Context, out io.Writer) error {
		return s.eachPart(ctx, parts, func(ctx context.Context, part object.IndirectObjectEntry) error {
			data, err := object.Open(ctx, s, part.Object)
			if err != nil {
				return err
			} else if data.Length() != part.Length {
				return fmt.Errorf("%v has %d bytes and not %d", part.Object, data.Length(), part.Length)
			}
			_, err = io.Copy(out, data)
			return err
		})
	}), nil
}
