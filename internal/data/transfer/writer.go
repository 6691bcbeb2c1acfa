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
	"sync"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// BeatEvery is how often a busy sender writes a heartbeat, to show that it is alive.
const BeatEvery = 10 * time.Second

// ErrEntryTooLarge means that no Reader would accept an entry.
var ErrEntryTooLarge = errors.New("more extended attributes than a stream can hold")

// Writer makes a stream. It is a tree.Receiver, and its WriteAt also takes a device's blocks, in order.
type Writer struct {
	// OnBegin and OnData, if set, are told of the header and of the length of each piece of data.
	OnBegin func(Header)
	OnData  func(bytes int64)

	mu  sync.Mutex
	out *bufio.Writer
	sum uint32
}

// Write gives send a Writer, and ends the stream with send's result. It returns that result too.
func Write(out io.Writer, send func(*Writer) error) error {
	w := &Writer{out: bufio.NewWriterSize(out, bufferSize)}
	stop := make(chan struct{})
	var beats sync.WaitGroup
	beats.Go(func() { w.beat(stop) })
	err := flight.Guard(func() error { return send(w) })
	close(stop)
	beats.Wait()
	if err != nil {
		_ = w.document(failureFrame, FailureOf(err)) // the reader may be what failed
	} else {
		err = w.frame(endFrame)
	}
	return cmp.Or(err, w.flush())
}

func (w *Writer) beat(stop <-chan struct{}) {
	for tick := time.Tick(BeatEvery); ; {
		select {
		case <-stop:
			return
		case <-tick:
			_ = cmp.Or(w.frame(beatFrame), w.flush()) // the next write fails too
		}
	}
}

// Begin writes the header, which must come first.
func (w *Writer) Begin(header Header) error {
	header.Version = Version
	if w.OnBegin != nil {
		w.OnBegin(header)
	}
	return cmp.Or(w.document(headerFrame, header), w.flush())
}

// Enter implements tree.Receiver.
func (w *Writer) Enter(e tree.Entry) error {
	text, err := json.Marshal(e)
	if err != nil {
		return err
	} else if len(text) > maxFrame {
		return fault.Precondition.Errorf("%q has %w; remove some", e.Name, ErrEntryTooLarge)
	}
	return w.frame(enterFrame, text)
}

// Leave implements tree.Receiver.
func (w *Writer) Leave() error { return w.frame(leaveFrame) }

// WriteAt implements tree.Receiver.
func (w *Writer) WriteAt(data []byte, offset int64) (n int, err error) {
	for part := range slices.Chunk(data, maxData) {
		if err := w.frame(dataFrame, binary.BigEndian.AppendUint64(nil, uint64(offset)+uint64(n)), part); err != nil {
			return n, err
		}
		n += len(part)
		if w.OnData != nil {
			w.OnData(int64(len(part)))
		}
	}
	return n, nil
}

func (w *Writer) document(kind frameKind, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return w.frame(kind, text)
}

func (w *Writer) frame(kind frameKind, parts ...[]byte) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	length := 0
	for _, part := range parts {
		length += len(part)
	}
	put := func(part []byte) {
		w.sum = crc32.Update(w.sum, castagnoli, part)
		_, _ = w.out.Write(part) // a bufio.Writer returns the error again at the next write
	}
	put(binary.BigEndian.AppendUint32([]byte{byte(kind)}, uint32(length)))
	for _, part := range parts {
		put(part)
	}
	_, err := w.out.Write(binary.BigEndian.AppendUint32(nil, w.sum))
	return err
}

func (w *Writer) flush() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.out.Flush()
}
