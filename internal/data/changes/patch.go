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

// Patch replaces the extents of an older copy with what a file holds now, and reads no long hole.
// The extents begin at multiples of BlockSize, so the file may be open for direct I/O.
func (s Source) Patch(ctx context.Context, from *os.File, to Patcher) error {
	buffer, ok := patchBuffers.Get().(*[PatchStep]byte)
	if !ok {
		buffer = new([PatchStep]byte) // Go puts so large an object at the start of a page
	}
	defer patchBuffers.Put(buffer)
	return s(func(e Extent) (err error) {
		for at := e.Offset; at < e.End() && err == nil; {
			piece := Between(at, min(e.End(), at-at%PatchStep+PatchStep))
			if piece.Length > smallExtent {
				next := SkipHole(from, at, e.End())
				if next < e.End() {
					next -= next % PatchStep
				}
				if next > at {
					at, err = next, to.Erase(Between(at, next))
					continue
				}
			}
			at, err = piece.End(), cmp.Or(ctx.Err(), patchPiece(from, piece, buffer[:], to))
		}
		return err
	})
}

func patchPiece(from *os.File, piece Extent, buffer []byte, to Patcher) error {
	wholeBlocks := (piece.Length + BlockSize - 1) / BlockSize * BlockSize
	if n, err := from.ReadAt(buffer[:wholeBlocks], piece.Offset); int64(n) < piece.Length {
		return fmt.Errorf("read the image at offset %d: %w", piece.Offset, err)
	}
	for part := range slices.Chunk(buffer[:piece.Length], chunkSize) {
		if !bytes.Equal(part, zeros[:len(part)]) {
			return Into(to)(piece.Offset, buffer[:piece.Length])
		}
	}
	return to.Erase(piece)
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
