package pathstore

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// A copy of images that are not frozen shows one instant only if nothing wrote to them meanwhile.
// Equal change times before and after do not show that by themselves:
//
//   - A write in the same tick of the clock as the one before it leaves the time as it is. So the copy waits a tick.
//   - A write sets the time when it begins, and may land during the copy. So the sources are read a second time.
//     That is needless after a reflink, which waits for such writes.
//   - A clock that steps back may give a file the time that it had. Then the sources are always read a second time.

const (
	// longestTick outlasts the two seconds of the coarsest filesystems.
	longestTick = 10 * time.Second
	// A copy first looks for changes after firstLook bytes, and lookCost more for each entry that it must look at.
	firstLook = 4 << 20
	lookCost  = 64 << 10
)

// copyIfUnchanged returns errSourceChanged unless the copies show the sources at one instant.
// If the sources are frozen, the only writer to detect is a pod that has started since the freeze.
func (s openStore) copyIfUnchanged(
	ctx context.Context, transfers []transfer, options tree.CopyOptions, before tree.Summary, frozen bool,
) error {
	began, err := awaitTick(ctx, s.top, before)
	if err != nil {
		return err
	}
	var written int64
	nextLook, checkRoom := firstLook+lookCost*before.Entries, options.BeforeWrite
	options.BeforeWrite = func(bytes int64) error {
		if written += bytes; written < nextLook {
			return checkRoom(bytes)
		}
		nextLook *= 2
		return cmp.Or(checkRoom(bytes), s.checkStamp(ctx, transfers, before))
	}
	err = s.copyAll(ctx, transfers, options)
	if errors.Is(err, fault.NoSpace) || errors.Is(err, errSourceChanged) {
		return err
	}
	if err == nil && !frozen {
		var ended int64
		ended, err = s.top.Touch(workDir)
		steppedBack := began <= before.Newest || ended < began
		if err == nil && (steppedBack || written > 0) {
			err = s.readAgain(ctx, transfers)
		}
	}
	return cmp.Or(s.checkStamp(ctx, transfers, before), err) // a change explains most failures
}

// awaitTick returns the filesystem's time, once that time is later than the summary's newest change.
func awaitTick(ctx context.Context, top tree.Dir, summary tree.Summary) (now int64, err error) {
	first, err := top.Touch(workDir)
	if err != nil || first > summary.Newest {
		return first, err
	}
	err = poll.Until(ctx, longestTick, "the store's clock to advance", func() (_ bool, err error) {
		now, err = top.Touch(workDir)
		return now != first, err
	})
	return now, err
}

// checkStamp returns errSourceChanged if the sources have changed since they were scanned.
func (s openStore) checkStamp(ctx context.Context, transfers []transfer, before tree.Summary) error {
	return s.withFreshCache(ctx, func(in openStore) error {
		after, err := in.scan(ctx, transfers)
		if err == nil && after.Stamp != before.Stamp {
			return errSourceChanged
		}
		return err
	})
}

// readAgain returns errSourceChanged if a source differs from its copy.
func (s openStore) readAgain(ctx context.Context, transfers []transfer) (err error) {
	for _, t := range transfers {
		copied := t.copyDigest
		if copied.Unread {
			if copied, err = s.digestOf(ctx, t.to); err != nil {
				return err
			}
		}
		found, err := s.digestOf(ctx, t.path)
		if err != nil {
			return err
		}
		if copied.Differs(found) != "" {
			return errSourceChanged
		}
	}
	return nil
}
