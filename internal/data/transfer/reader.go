package transfer

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"io"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// Reader parses a stream. If the sender failed, the Reader's methods return the sender's error.
type Reader struct {
	Header
	// OnData, if set, is told the length of each piece of data.
	OnData func(bytes int64)

	in     *bufio.Reader
	sum    uint32
	buffer []byte
}

// ErrDamaged means that the Reader was given something other than what a Writer writes.
var ErrDamaged = errors.New("the data was damaged on its way")

func damaged(how string) error { return fault.Unavailable.Errorf("%w: %s", ErrDamaged, how) }

// NewReader reads the header.
func NewReader(in io.Reader) (*Reader, error) {
	r := &Reader{in: bufio.NewReaderSize(in, bufferSize)}
	switch kind, payload, err := r.next(); {
	case err != nil:
		return nil, err
	case kind != headerFrame || json.Unmarshal(payload, &r.Header) != nil || r.Size < 0:
		return nil, damaged("the stream has no header")
	case r.Version != Version:
		return nil, fault.Precondition.Errorf("the source speaks version %d, and this release %d; finish the upgrade",
			r.Version, Version)
	}
	return r, nil
}

// Blocks writes a device's data, in order and within its size.
func (r *Reader) Blocks(to io.WriterAt) error {
	var end int64
	return r.each(func(kind frameKind, payload []byte) error {
		offset, data, ok := r.data(kind, payload)
		if !ok || offset < end || offset > r.Size-int64(len(data)) {
			return damaged("the stream is not the blocks of a device")
		}
		end = offset + int64(len(data))
		_, err := to.WriteAt(data, offset)
		return err
	})
}

// Tree passes on a directory and all that is in it.
func (r *Reader) Tree(to tree.Receiver) error {
	depth, roots := 0, 0
	err := r.each(func(kind frameKind, payload []byte) error {
		var e tree.Entry
		switch offset, data, isData := r.data(kind, payload); {
		case isData && depth > 0:
			_, err := to.WriteAt(data, offset)
			return err
		case kind == leaveFrame && depth > 0:
			depth--
			return to.Leave()
		case kind != enterFrame || json.Unmarshal(payload, &e) != nil:
		case depth > 0 || roots == 0 && e.Type() == unix.S_IFDIR:
			depth, roots = depth+1, 1
			return to.Enter(e)
		}
		return damaged("the stream is not a tree")
	})
	if err == nil && (depth > 0 || roots == 0) {
		return damaged("the tree ends early")
	}
	return err
}

func (r *Reader) data(kind frameKind, payload []byte) (offset int64, data []byte, ok bool) {
	if kind != dataFrame || len(payload) < 8 {
		return 0, nil, false
	}
	if r.OnData != nil {
		r.OnData(int64(len(payload) - 8))
	}
	return int64(binary.BigEndian.Uint64(payload)), payload[8:], true
}

func (r *Reader) each(visit func(frameKind, []byte) error) error {
	for {
		kind, payload, err := r.next()
		if err != nil || kind == endFrame {
			return err
		}
		if err := visit(kind, payload); err != nil {
			return err
		}
	}
}

func (r *Reader) next() (frameKind, []byte, error) {
	for {
		kind, payload, err := r.frame()
		if err == nil && kind == failureFrame {
			var failure Failure
			if json.Unmarshal(payload, &failure) != nil {
				return 0, nil, damaged("the sender failed")
			}
			err = failure.Err()
		}
		if err != nil || kind != beatFrame {
			return kind, payload, err
		}
	}
}

func (r *Reader) frame() (frameKind, []byte, error) {
	var start [5]byte
	if _, err := io.ReadFull(r.in, start[:]); err != nil {
		return 0, nil, truncated(err)
	}
	length := int(binary.BigEndian.Uint32(start[1:]))
	if length > maxFrame {
		return 0, nil, damaged("a frame is too long")
	}
	r.buffer = slices.Grow(r.buffer[:0], length+4)[:length+4]
	if _, err := io.ReadFull(r.in, r.buffer); err != nil {
		return 0, nil, truncated(err)
	}
	r.sum = crc32.Update(crc32.Update(r.sum, castagnoli, start[:]), castagnoli, r.buffer[:length])
	if r.sum != binary.BigEndian.Uint32(r.buffer[length:]) {
		return 0, nil, damaged("a frame does not match its checksum")
	}
	return frameKind(start[0]), r.buffer[:length], nil
}

// LastChecksum returns the checksum that ends a stored stream, and which covers all of it.
func LastChecksum(stream io.ReaderAt, size int64) (_ uint32, err error) {
	var sum [crc32.Size]byte
	if size >= crc32.Size {
		_, err = stream.ReadAt(sum[:], size-crc32.Size)
	}
	return binary.BigEndian.Uint32(sum[:]), err
}

func truncated(err error) error {
	return cmp.Or(fault.Of(err), fault.Unavailable).Errorf("the source stopped before its end: %w", err)
}
