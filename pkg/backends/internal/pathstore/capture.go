package pathstore

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const captureTries = 3

var errSourceChanged = fault.InUse.Errorf("the source was written to during each of %d copies, and cannot be frozen, "+
	"so none was consistent; "+
	"pause its writers, or use a class with allowFuzzyCopy", captureTries)

// source is data to be copied.
type source struct {
	Shape
	path string
	// live means that the source is a volume, which may change.
	live  bool
	fuzzy bool
	// digest is what a snapshot's record says of its data. Snapshots that release 0.1.0 took have none.
	digest *tree.Digest
	packed bool
}

// verify compares a snapshot with what a reader has found in it.
func (from source) verify(found tree.Digest) error {
	if from.digest == nil || from.digest.Differs(found) == "" {
		return nil
	}
	return damagedSnapshot(from, from.digest.Differs(found))
}

func damagedSnapshot(from source, how string) error {
	return fault.Precondition.Errorf("the snapshot's data in %s is damaged: %s; use another snapshot, "+
		"or put the data back with its modification times", from.path, how)
}

type transfer struct {
	source
	to string
	// copyDigest and copyPacked are set once the copy is made.
	copyDigest tree.Digest
	copyPacked bool
	// instant, of the first transfer, is the last pause of the writers. A long copy may come before that.
	instant time.Time
}

func (s openStore) volumeSource(handle string) (source, error) {
	e, err := s.find(handle)
	if err == nil {
		err = e.Usable()
	}
	return source{Shape: e.Shape, path: e.Path, live: true, fuzzy: e.Fuzzy}, err
}

// readingAllOf runs work that reads all of a source. A cache hides changes, so work gets a cache only if
// a change would show afterwards, in a second scan or against a digest.
func (s openStore) readingAllOf(ctx context.Context, from source, work func(openStore) error) error {
	if from.live && !from.fuzzy || from.digest != nil {
		return s.withFreshCache(ctx, work)
	}
	return work(s)
}

// CopiesInPasses implements backends.PassCopier. The snapshot reports a volume that cannot be found.
func (s *Store) CopiesInPasses(ctx context.Context, volume string) bool {
	passes, _ := within(ctx, s, reading, "", func(in openStore) (bool, error) {
		from, err := in.volumeSource(volume)
		return needPasses([]transfer{{source: from}}), err
	})
	return passes
}

// capture makes durable copies that show their sources at one instant.
// The copies go in the handle's work directory, which prepare sets up for each try.
func (s openStore) capture(
	ctx context.Context, handle string, writers backends.Writers, prepare func() error, transfers []transfer,
) error {
	if needPasses(transfers) {
		return s.captureTrees(ctx, handle, writers, prepare, transfers)
	}
	return s.captureWhole(ctx, handle, writers, prepare, transfers)
}

// captureWhole starts afresh if a source changes during its copy.
func (s openStore) captureWhole(
	ctx context.Context, handle string, writers backends.Writers, prepare func() error, transfers []transfer,
) error {
	try := func(in openStore) error {
		if err := in.tryCapture(ctx, handle, writers, transfers); err != nil {
			return err
		}
		return in.syncCopies(transfers)
	}
	for range captureTries {
		if err := prepare(); err != nil {
			return err
		}
		err := s.readingAllOf(ctx, transfers[0].source, try)
		if !errors.Is(err, errSourceChanged) && !errors.Is(err, tree.ErrMoved) {
			return err
		}
		if err := s.top.RemoveAll(ctx, workPath(handle)); err != nil {
			return err
		}
	}
	return errSourceChanged
}

func (s openStore) tryCapture(
	ctx context.Context, handle string, writers backends.Writers, transfers []transfer,
) error {
	first, alone := &transfers[0], len(transfers) == 1
	images := !slices.ContainsFunc(transfers, transfer.isDirectory)
	options, reflinked := tree.CopyOptions{Reflink: true}, s.top.CanReflink(workDir)
	if first.live && images && !reflinked && s.FollowImage != nil {
		if c := s.followInUse(ctx, transfers); c != nil {
			defer c.close()
			return s.precopy(ctx, handle, writers, transfers, c)
		}
	}
	_, inSet := writers.(backends.SetWriters) // which records that an image was taken at one instant
	fuzzy := alone && first.fuzzy && (!inSet || !images)
	work := func() error {
		first.instant = time.Now()
		before, err := s.scan(ctx, transfers)
		if err == nil {
			err = s.admitCopy(ctx, handle, transfers, before.Bytes, reflinked)
		}
		options.BeforeWrite = s.roomWatch(ctx, handle, before.Bytes)
		switch {
		case err != nil:
			return err
		case !first.live, fuzzy:
			return s.copyAll(ctx, transfers, options)
		case alone && images && reflinked:
			if first.copyDigest, err = s.top.Reflink(first.path, first.to); err == nil {
				return nil
			}
		}
		return s.copyIfUnchanged(ctx, transfers, options, before, images && !writers.Raw())
	}
	if !first.live {
		return work()
	}
	return writers.Pause(work)
}

func (s openStore) scan(ctx context.Context, transfers []transfer) (sum tree.Summary, err error) {
	for _, t := range transfers {
		summary, err := s.top.Scan(ctx, t.path)
		if err != nil {
			return sum, err
		}
		sum.Add(summary)
	}
	return sum, nil
}

func (s openStore) copyAll(ctx context.Context, transfers []transfer, options tree.CopyOptions) (err error) {
	for i, t := range transfers {
		if transfers[i].copyDigest, err = s.top.Copy(ctx, t.path, t.to, options); err != nil {
			return err
		}
		if err := t.verify(transfers[i].copyDigest); err != nil {
			return err
		}
	}
	return nil
}

// syncCopies runs after the writers have been thawed, to keep the freeze short.
func (s openStore) syncCopies(transfers []transfer) error {
	for _, t := range transfers {
		if t.Layout == Directory {
			return unix.Syncfs(s.top.Fd()) // far quicker than a sync for each file
		}
		if err := s.top.Sync(t.to); err != nil {
			return err
		}
	}
	return nil
}
