package changes

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
)

// PatchStep is the most that Patch writes at once. It is a backup's chunk, so that whole chunks arrive whole.
const PatchStep = 1 << 20

// nearby is a gap that is quicker to read than to skip with a second request.
const nearby = 64 << 10

var patchBuffers sync.Pool

// A Patcher is an older copy of a device, whose extents are replaced in ascending order.
type Patcher interface {
	io.WriterAt
	// Erase replaces an extent with zeros.
	Erase(Extent) error
}

// Passes is a copy that is patched again and again.
type Passes interface {
	Patcher
	// NextPass lets the extents begin at the device's start again.
	NextPass() error
}

// Patch replaces these joined extents of an older copy with what a file holds now, and reads no long hole.
// The extents begin at multiples of BlockSize, so the file may be open for direct I/O.
func Patch(ctx context.Context, from *os.File, to Patcher, extents ...Extent) error {
	buffer, ok := patchBuffers.Get().(*[PatchStep]byte)
	if !ok {
		buffer = new([PatchStep]byte) // Go puts so large an object at the start of a page
	}
	defer patchBuffers.Put(buffer)
	for len(extents) > 0 {
		n := 1
		for n < len(extents) && extents[n].Offset-extents[n-1].End() <= nearby &&
			extents[n].End()-extents[0].Offset <= PatchStep {
			n++
		}
		patch := patchTogether
		if n == 1 {
			patch = patchInSteps
		}
		if err := patch(ctx, from, to, extents[:n], buffer[:]); err != nil {
			return err
		}
		extents = extents[n:]
	}
	return nil
}

func patchInSteps(ctx context.Context, from *os.File, to Patcher, only []Extent, buffer []byte) (err error) {
	for at, end := only[0].Offset, only[0].End(); at < end && err == nil; {
		piece, next := Between(at, min(end, at-at%PatchStep+PatchStep)), at
		if piece.Length > smallExtent {
			if next = SkipHole(from, at, end); next < end {
				next -= next % PatchStep
			}
		}
		if next > at {
			at, err = next, to.Erase(Between(at, next))
		} else {
			at, err = piece.End(), patchTogether(ctx, from, to, []Extent{piece}, buffer)
		}
	}
	return err
}

// patchTogether reads the extents, and what lies between them, at once.
func patchTogether(ctx context.Context, from *os.File, to Patcher, extents []Extent, buffer []byte) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	span := Between(extents[0].Offset, extents[len(extents)-1].End())
	wholeBlocks := (span.Length + BlockSize - 1) / BlockSize * BlockSize
	if n, err := from.ReadAt(buffer[:wholeBlocks], span.Offset); int64(n) < span.Length {
		return fmt.Errorf("read the image at offset %d: %w", span.Offset, err)
	}
	for _, e := range extents {
		if data := buffer[e.Offset-span.Offset:][:e.Length]; isZeros(data) {
			err = to.Erase(e)
		} else {
			err = Into(to)(e.Offset, data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func isZeros(data []byte) bool {
	for part := range slices.Chunk(data, chunkSize) {
		if !bytes.Equal(part, zeros[:len(part)]) {
			return false
		}
	}
	return true
}

// Sparse is a Patcher that keeps a file's blocks of zeros as holes. The file has its full size already.
type Sparse struct {
	File *os.File
	// Write writes the other blocks to the file.
	Write Sink
}

// Erase implements Patcher.
func (s Sparse) Erase(e Extent) error {
	if e.Length == 0 || SkipHole(s.File, e.Offset, e.End()) == e.End() || Punch(s.File, e) == nil {
		return nil
	}
	for at := e.Offset; at < e.End(); at += chunkSize { // the filesystem has no holes
		if err := s.Write(at, zeros[:min(chunkSize, e.End()-at)]); err != nil {
			return err
		}
	}
	return nil
}

// WriteAt implements Patcher.
func (s Sparse) WriteAt(data []byte, offset int64) (int, error) {
	done := offset
	err := SkipZeros(func(at int64, run []byte) error {
		gap := Between(done, at)
		done = at + int64(len(run))
		return cmp.Or(s.Erase(gap), s.Write(at, run))
	})(offset, data)
	if err != nil {
		return 0, err
	}
	return len(data), s.Erase(Between(done, offset+int64(len(data))))
}
