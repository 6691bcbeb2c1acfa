package pathstore

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/changes"
)

// asideInMemory is how much a store that can spare no room sets aside in memory.
const asideInMemory = 32 << 20

// aside holds some blocks of an image at their own offsets. Its file has no name, so not even a kill leaves it behind.
type aside struct {
	changes.Sparse
	// extents are those that it holds. The first joined of them are joined.
	extents []changes.Extent
	joined  int
	close   func()
}

// setAside makes room for about this many bytes of an image. The room is borrowed, as a temporary snapshot's is:
// when pods need it, the context ends, and then the blocks are dropped.
func (s openStore) setAside(ctx context.Context, size, bytes int64) (context.Context, *aside, error) {
	file, watch, err := s.borrowFile(ctx, bytes)
	borrowed := err == nil
	if !borrowed {
		file, watch, err = memoryFile(err)
	}
	if err != nil {
		return ctx, nil, err
	}
	if err := file.Truncate(size); err != nil {
		return ctx, nil, errors.Join(err, file.Close())
	}
	ctx, end := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	if borrowed {
		watcher.Go(func() {
			end(s.awaitShortage(ctx))
			_ = file.Truncate(0) // the export may be stuck behind a slow target, or else closes the file soon
		})
	}
	return ctx, &aside{Sparse: sparseCopy(file, file, watch), close: func() {
		end(nil)
		watcher.Wait()
		file.Close()
	}}, nil
}

func (s openStore) borrowFile(ctx context.Context, bytes int64) (*os.File, func(int64) error, error) {
	const step = 1 << 20
	if err := s.checkSpare(ctx, bytes+smallPass, 0); err != nil {
		return nil, nil, err
	}
	file, err := s.top.Open(".", os.O_RDWR|unix.O_TMPFILE)
	var unchecked int64
	return file, func(bytes int64) error {
		if unchecked += bytes; unchecked < step {
			return nil
		}
		unchecked = 0
		return s.checkSpare(ctx, step, 0)
	}, err
}

// memoryFile stands in for a file that the store has refused, until it is full.
func memoryFile(refusal error) (*os.File, func(int64) error, error) {
	fd, err := unix.MemfdCreate("hawser-aside", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, nil, errors.Join(refusal, err)
	}
	var held int64
	return os.NewFile(uintptr(fd), "memory"), func(bytes int64) error {
		if held += bytes; held > asideInMemory {
			return fmt.Errorf("over %d MiB were written during the backup, and cannot be set aside: %w",
				asideInMemory>>20, refusal)
		}
		return nil
	}, nil
}

// awaitShortage returns once borrowed room must be given back, or the context ends.
func (s *Store) awaitShortage(ctx context.Context) error {
	for {
		pause, err := s.CheckRoom(ctx, nil)
		if errors.Is(err, fault.NoSpace) {
			return fmt.Errorf("pods need the room of the blocks that the backup had set aside: %w", err)
		} else if !poll.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}

// note adds extents that are about to be written.
func (a *aside) note(extents []changes.Extent) {
	if a.extents = append(a.extents, extents...); len(a.extents) > 2*a.joined+1024 {
		a.extents = changes.Join(a.extents)
		a.joined = len(a.extents)
	}
}
