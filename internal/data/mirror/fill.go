package mirror

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// filling is the copy of one file's or device's data.
type filling struct {
	*Receiver
	file   *os.File
	path   string
	source tree.Stat
	// oldSize is the size up to which the file may have data from an earlier pass.
	oldSize int64

	// oldSums are what Memory had of the file, and sums what it is to have. sums is nil if it is to have nothing.
	oldSums, sums windowSums

	// xattrs are the source's, and changed means that the source has changed since it was listed.
	xattrs  []tree.Xattr
	changed atomic.Bool
}

// fill gives a file or device the source's data.
func (r *Receiver) fill(ctx context.Context, file *os.File, path string, source tree.Stat) (*filling, error) {
	f := &filling{Receiver: r, file: file, path: path, source: source}
	if r.Memory != nil && !r.device && source.Size >= windowSize { // a device has no change time
		f.oldSums, f.sums = r.Memory.take(file), windowSums{}
	}
	var err error
	if f.oldSize, err = file.Seek(0, io.SeekEnd); err == nil && !r.device && f.oldSize != source.Size {
		err = source.Blame(file.Truncate(source.Size))
	}
	if err != nil {
		return nil, err
	}
	var group sync.WaitGroup
	for from := int64(segmentSize); from < source.Size; from += segmentSize {
		r.spawn(ctx, &group, path, func() error { return f.segment(from) })
	}
	err = f.segment(0)
	group.Wait()
	return f, errors.Join(err, context.Cause(ctx))
}

// segment copies segmentSize bytes, and skips the ranges that are holes in both volumes.
func (f *filling) segment(offset int64) error {
	end := min(offset+segmentSize, f.source.Size)
	for {
		length := min(windowSize, end-offset)
		answer, err := f.window(offset, length)
		if err != nil || !f.device && !unchanged(f.source, answer.Self) {
			f.changed.Store(true)
		}
		if err == nil && len(answer.Runs) > 0 {
			err = f.ledger.add(check{path: f.path, runs: answer.Runs, digest: answer.Digest})
		}
		if err != nil {
			return err
		}
		if offset == 0 {
			f.xattrs = answer.Self.Xattrs
		}
		f.done.Add(min(length, f.source.Allocated))
		if offset += length; offset < end {
			offset = max(offset, min(answer.Next, changes.SkipHole(f.file, offset, end)))
		}
		if offset >= end {
			return nil
		}
	}
}

func (f *filling) window(offset, length int64) (answer reply, err error) {
	c := <-f.idle
	defer func() { f.idle <- c }()
	question := request{Verb: read, Path: f.path, Offset: offset, Length: length}
	if question.Sums, err = f.sumsAt(offset, c.window[:length]); err != nil {
		return answer, err
	}
	if answer, err = c.ask(question); err != nil {
		return answer, err
	}
	remember := f.sums != nil && length == windowSize
	for _, r := range answer.Runs {
		if r.Offset < offset || r.Length < 0 || r.Length > offset+length-r.Offset {
			err = errors.New("the old volume sent what was not asked for")
		} else if r.Zero {
			err = changes.Erase(f.file, r.Extent)
		} else if _, err = io.ReadFull(c.in, c.window[:r.Length]); err == nil {
			_, err = f.file.WriteAt(c.window[:r.Length], r.Offset)
		}
		if err != nil {
			f.fail(err) // before another worker takes the connection, which has unread data
			return answer, err
		}
		f.copied.Add(r.Length)
		if remember {
			patchSums(question.Sums[(r.Offset-offset)/changes.BlockSize:], r, c.window)
		}
	}
	if remember {
		f.Memory.note(f.sums, offset, question.Sums)
	}
	return answer, nil
}

// sumsAt returns the checksums of what the file has in a window.
func (f *filling) sumsAt(offset int64, window []byte) ([]uint64, error) {
	if known := f.oldSums[offset]; known != nil && len(window) == windowSize {
		return known, nil
	} else if offset >= f.oldSize {
		return make([]uint64, len(window)/changes.BlockSize), nil
	}
	err := changes.ReadPadded(f.file, window, offset)
	return changes.Sums(window), err
}

// patchSums is given the sums from the run's first block on, and a buffer that starts with the run's data.
func patchSums(sums []uint64, r changes.Run, data []byte) {
	if r.Zero {
		clear(sums[:r.Length/changes.BlockSize])
	} else {
		copy(sums, changes.Sums(data[:r.Length]))
	}
}
