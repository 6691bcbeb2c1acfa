package harness

import (
	"bytes"
	endian "encoding/binary"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const sequenceBlock = 4 * KiB

// A Sequence writes numbered blocks all over the start of a local device, each once the last is done.
// So the highest number in a copy says what every block must hold, if the copy is of one instant.
type Sequence struct {
	size int64
	done atomic.Uint64
	// Stop waits for the writer, and fails the test if a write has failed. The test's end calls it too.
	Stop func()
}

// StartSequence zeroes the first size bytes of the device, and then keeps writing to them. It rests for
// a fraction of a millisecond between writes: on a starved machine, a writer that never does is as fast as the driver's
// reads, and the driver rightly refuses to copy so small a volume.
func StartSequence(t testing.TB, device string, size int64) *Sequence {
	t.Helper()
	file, err := os.OpenFile(device, os.O_WRONLY|unix.O_DIRECT, 0)
	Must(t, err)
	Must(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_ZERO_RANGE|unix.FALLOC_FL_KEEP_SIZE, 0, size))
	block, err := unix.Mmap(-1, 0, sequenceBlock, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	Must(t, err)
	s := &Sequence{size: size}
	var stopped atomic.Bool
	ended := make(chan error)
	go func() {
		var err error
		for n := uint64(1); err == nil && !stopped.Load(); n++ {
			number(block, n)
			if _, err = file.WriteAt(block, s.offset(n)); err == nil {
				s.done.Store(n)
			}
			time.Sleep(200 * time.Microsecond)
		}
		ended <- errors.Join(err, file.Close(), unix.Munmap(block))
	}()
	s.Stop = sync.OnceFunc(func() { stopped.Store(true); Must(t, <-ended) })
	t.Cleanup(s.Stop)
	return s
}

func number(block []byte, n uint64) {
	for at := 0; at < len(block); at += 512 {
		endian.BigEndian.PutUint64(block[at:], n)
	}
}

func (s *Sequence) offset(n uint64) int64 {
	n *= 0x9e3779b97f4a7c15
	n = (n ^ n>>32) * 0x9e3779b97f4a7c15
	return int64(n>>32) % (s.size / sequenceBlock) * sequenceBlock
}

// Count returns the number of the last write that is done. A copy that begins later has at least that one.
func (s *Sequence) Count() uint64 { return s.done.Load() }

// WantOneInstant ends the test unless the file or device at path holds the first writes and no others,
// and at least this many.
func (s *Sequence) WantOneInstant(t testing.TB, path string, atLeast uint64) {
	t.Helper()
	file, err := os.Open(path)
	Must(t, err)
	defer file.Close()
	got, want := make([]byte, s.size), make([]byte, s.size)
	_, err = file.ReadAt(got, 0)
	Must(t, err)
	var last uint64
	for at := 0; at < len(got); at += sequenceBlock {
		last = max(last, endian.BigEndian.Uint64(got[at:]))
	}
	if last < atLeast || last > s.Count()+1 {
		t.Fatalf("the copy ends with write %d, want one from %d to %d", last, atLeast, s.Count()+1)
	}
	for n := uint64(1); n <= last; n++ {
		number(want[s.offset(n):][:sequenceBlock], n)
	}
	if !bytes.Equal(got, want) {
		t.Fatalf("the copy has write %d, and is not what the device held then", last)
	}
}
