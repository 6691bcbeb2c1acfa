package standby

import (
	"context"
	"encoding/binary"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
)

// The volume's node asks about a window at a time. The answer is the offset past the window at which the standby next
// holds data, and a sum of each block in the window, in eight bytes each. Holes that both sides have are skipped.
const (
	window            = 2 << 20
	comparisonsAtOnce = 4
)

// windows start at a page, as direct I/O demands, since Go puts so large an object there.
var windows = sync.Pool{New: func() any { return new([window]byte) }}

func blocksIn(bytes int64) int64 { return (bytes + changes.BlockSize - 1) / changes.BlockSize }

func answerSums(to io.Writer, standby sizedFile, asked changes.Extent) error {
	if asked.Length > window {
		return fault.Unavailable.Errorf("the volume's node asked about %d bytes at once", asked.Length)
	}
	buffer, _ := windows.Get().(*[window]byte)
	defer windows.Put(buffer)
	if err := changes.ReadPadded(standby.File, buffer[:asked.Length], asked.Offset); err != nil {
		return err
	}
	_ = unix.Fadvise(int(standby.File.Fd()), asked.Offset, asked.Length, unix.FADV_DONTNEED) // only advice
	next := changes.SkipHole(standby.File, asked.End(), standby.size)
	return binary.Write(to, binary.BigEndian, append([]uint64{uint64(next)}, changes.Sums(buffer[:asked.Length])...))
}

// target implements backends.PassTarget.
type target struct {
	shifted
	*sender
	size int64
	// part is compared even if the volume's changes are known.
	part        changes.Extent
	comparedAll bool
}

func (t *target) Size() int64 { return t.size }

func (t *target) Compare(ctx context.Context, from *os.File, all bool) (err error) {
	at, end := t.part.Offset, min(t.part.End(), t.size)
	if t.comparedAll = all; all {
		at, end = 0, t.size
	}
	// The standby has only zeros from at to theirs.
	for theirs := at; at < end && err == nil; at += window {
		if at = min(changes.SkipHole(from, at, end), max(at, theirs)); at < end {
			theirs, err = t.compareWindow(ctx, from, changes.Between(at, min(at+window, end)), theirs)
		}
	}
	// A comparison may take hours, so a pass waits for its turn only after the last.
	if err == nil && int(t.compared.Add(1)) == len(t.volumes) {
		err = t.patching.Acquire(ctx, 1)
		t.hasTurn = err == nil
	}
	return err
}

func (t *target) compareWindow(ctx context.Context, from *os.File, e changes.Extent, theirs int64) (int64, error) {
	t.asking.Lock()
	defer t.asking.Unlock()
	if err := t.comparing.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer t.comparing.Release(1)
	answer := []uint64{uint64(theirs)}
	asks := theirs < e.End()
	if asks { // the standby reads while this node does
		if err := t.stream.Ask(t.place(e)); err != nil {
			return 0, err
		}
	}
	buffer, _ := windows.Get().(*[window]byte)
	defer windows.Put(buffer)
	if n, err := from.ReadAt(buffer[:blocksIn(e.Length)*changes.BlockSize], e.Offset); int64(n) < e.Length {
		return 0, err
	}
	if asks {
		answer = make([]uint64, 1+blocksIn(e.Length))
		if err := binary.Read(t.session, binary.BigEndian, answer); err != nil {
			return 0, err
		}
	}
	for _, run := range changes.Mismatched(buffer[:e.Length], e.Offset, answer[1:]) {
		var err error
		if run.Zero {
			err = t.Erase(run.Extent)
		} else {
			_, err = t.WriteAt(buffer[run.Offset-e.Offset:][:run.Length], run.Offset)
		}
		if err != nil {
			return 0, err
		}
	}
	return int64(answer[0]), nil
}
