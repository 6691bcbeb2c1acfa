package pathstore

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A directory cannot be frozen, so it is copied in passes, and the copy counts only once a pass finds no change.
// Pausing its pods is what lets such a pass happen. The proof does not rest on the pause, so it also covers a pod that
// starts meanwhile, a process of the node, and asynchronous I/O.
const (
	// The passes before the pause end with one that took quickPass or less, or gained little, or after maxPasses.
	quickPass = 50 * time.Millisecond
	maxPasses = 8
	// A cut catches up, and then looks for changes. A write that was under way may take one more pass of each kind.
	cutPasses = 4
	cutTries  = 3
	// asyncWrite is how long a write may take that nothing can wait for: AIO, io_uring, or one inside an NFS server.
	asyncWrite = 3 * time.Second
	// longestWrite is how long any write may take. After that time the kernel reports a task as hung.
	longestWrite = 2 * time.Minute
)

var (
	errKeptChanging = fault.InUse.Errorf("something other than its pods kept writing to it")
	errSlowPass     = fault.InUse.Errorf("a pass over its changes takes too long for the %v that pods may be paused",
		backends.PodPauseLimit)
)

// needPasses reports whether a source is a directory that may be in use.
func needPasses(transfers []transfer) bool {
	return transfers[0].live && slices.ContainsFunc(transfers, transfer.isDirectory)
}

// treeCapture is the capture of live sources among which is a directory. An image is a tree of one file.
type treeCapture struct {
	openStore
	writers   backends.Writers
	pods      backends.Pods
	transfers []transfer
	replicas  []*tree.Replica
	// images means that a source is an image, and raw that one is a raw block volume in use.
	remote, inSet, images, raw bool

	// busy means that a source that cannot be frozen has changed.
	busy bool
	// unpausable is why the pods cannot be paused, as of the last flush.
	unpausable error
	// drained is the store's time before the last flush that waited for the pods' writes.
	drained int64
	// last is what the last pass found, and took is how long it took.
	last found
	took time.Duration
	// firstTook is how long the first pass took.
	firstTook time.Duration
	// paused is the time for which the pods may have been paused for cuts that failed.
	paused time.Duration
}

// found is what a pass found in all the sources.
type found struct {
	tree.PassResult
	// unfrozen means that the change is in a source that cannot be frozen.
	unfrozen bool
}

// captureTrees is capture for the sources that needPasses selects.
func (s openStore) captureTrees(
	ctx context.Context, handle string, writers backends.Writers, prepare func() error, transfers []transfer,
) error {
	c := &treeCapture{openStore: s, writers: writers, pods: backends.PodsOf(writers), transfers: transfers}
	_, c.remote = s.Host.(Remote)
	_, c.inSet = writers.(backends.SetWriters)
	fuzzy := len(transfers) == 1 && transfers[0].fuzzy
	if !fuzzy || c.inSet {
		err := c.run(ctx, handle, prepare)
		if !fuzzy || !errors.Is(err, fault.InUse) {
			return err
		}
		_ = writers.Pause(func() error { return err }) // which makes the set mixed
		if err := s.top.RemoveAll(ctx, workPath(handle)); err != nil {
			return err
		}
	}
	return s.captureWhole(ctx, handle, writers, prepare, transfers)
}

func (c *treeCapture) run(ctx context.Context, handle string, prepare func() error) error {
	transfers := c.transfers
	c.images = slices.ContainsFunc(transfers, transfer.isImage)
	c.raw = c.images && c.writers.Raw()
	if err := c.refuseAgain(ctx); err != nil {
		return err
	}
	if err := prepare(); err != nil {
		return err
	}
	// A set has only one cut, which a pack that fails would use up.
	err := c.copyAll(ctx, handle, (c.remote || c.IsTemporary(handle)) && !c.inSet && kindOf(handle) == snapshotKind)
	if errors.Is(err, errSourceChanged) {
		err = c.copyAll(ctx, handle, false)
	}
	if err != nil {
		return err
	} else if transfers[0].copyPacked {
		c.refusals.forget(transfers)
		return nil
	}
	if err := c.finish(ctx); err != nil {
		return err
	}
	c.refusals.forget(transfers)
	for i, replica := range c.replicas {
		transfers[i].copyDigest = replica.Digest()
	}
	return c.syncCopies(transfers[slices.IndexFunc(transfers, transfer.isDirectory):]) // which syncs the filesystem
}

// copyAll is the first pass, or the whole capture if it packs the source.
func (c *treeCapture) copyAll(ctx context.Context, handle string, mayPack bool) error {
	if c.remote {
		c.flush()
	}
	clock, err := c.top.Touch(workDir)
	if err != nil {
		return err
	}
	return c.withFreshCache(ctx, func(in openStore) error {
		before, err := in.scan(ctx, c.transfers)
		if err == nil {
			err = in.admitCopy(ctx, handle, c.transfers, before.Bytes, in.top.CanReflink(workDir))
		}
		if err != nil {
			return err
		}
		// The cache has what the scan saw. That may lack a second change in the same tick, which no later look would show.
		stale := c.remote && before.Newest >= clock
		if mayPack && !stale && c.suitsPacking(before, clock) {
			return c.pack(ctx, in, handle, before)
		}
		options := tree.CopyOptions{Reflink: true, BeforeWrite: c.roomWatch(ctx, handle, before.Bytes)}
		for _, t := range c.transfers {
			c.replicas = append(c.replicas, &tree.Replica{From: t.path, To: t.to, Options: options})
		}
		if stale {
			err = c.pass(ctx, before.Newest, verifying)
		} else {
			err = c.passIn(ctx, in, before.Newest, verifying)
		}
		if err != nil {
			return err
		}
		c.firstTook = c.took
		// This saves a vain second read of a directory that is plainly in use.
		c.busy = !c.images && c.last.Newest > before.Newest
		return nil
	})
}

// finish makes a cut that counts, or refuses.
func (c *treeCapture) finish(ctx context.Context) (err error) {
	if !c.busy && !c.inSet { // a set has only one cut, so it cannot try one without the pause first
		if err = c.cut(ctx, false); !c.mayRetry(ctx, err) {
			return err
		}
		c.busy = true
	}
	for try := range cutTries {
		// A probe that failed during the last pause must succeed before the next.
		if c.paused > 0 && !poll.Sleep(ctx, 2*c.paused) {
			return ctx.Err()
		}
		if err = c.converge(ctx); err != nil {
			return err
		}
		// An idle member of a set is paused only in case it wakes, which is not worth a pause that might run out.
		pause := c.unpausable == nil && (c.busy || c.took < backends.PodPauseLimit/2)
		if pause && c.took > 2*backends.PodPauseLimit { // a pass is quicker once the pods are paused
			err = errSlowPass
			break
		}
		began := time.Now()
		if err = c.cut(ctx, pause); !c.mayRetry(ctx, err) {
			return err
		}
		if c.busy = true; pause { // the pods also wait for their nodes' flushes, before the passes
			c.paused += min(time.Since(began), backends.PodPauseLimit)
		}
		// A set's first pause may have been spent on waiting for other members.
		if c.paused > backends.PodPauseLimit/2 && (try > 0 || !c.inSet) {
			break
		}
	}
	return c.refuse(err)
}

// pauseError is a failure of the pause, and not of the copy.
type pauseError struct{ error }

func (e pauseError) Unwrap() error { return e.error }

func (c *treeCapture) mayRetry(ctx context.Context, err error) bool {
	_, pauseFailed := errors.AsType[pauseError](err)
	return ctx.Err() == nil && (pauseFailed || errors.Is(err, errKeptChanging) || errors.Is(err, tree.ErrHidesWrites))
}

// flush also learns whether the pods can be paused.
func (c *treeCapture) flush() {
	began, clockErr := c.top.Touch(workDir)
	if c.unpausable = c.pods.Flush(); errors.Is(c.unpausable, backends.ErrWritesPending) {
		c.unpausable = nil // the cut will have more to read
	} else if c.unpausable == nil && clockErr == nil {
		c.drained = began
	}
}

// converge runs passes until little is left for the cut, and the other members of a set are ready too.
func (c *treeCapture) converge(ctx context.Context) error {
	if c.images {
		if err := backends.Flush(c.writers); err != nil {
			return err
		}
	}
	var flushed time.Time
	// The time between flushes grows, since each pauses the pods for a moment and a set may wait for hours.
	for passes, between := 1, asyncWrite; ; passes++ {
		if passes == 1 || c.took > quickPass && time.Since(flushed) > between && c.unpausable == nil {
			c.flush()
			flushed, between = time.Now(), between+between/4
		}
		before := c.took
		if err := c.pass(ctx, c.last.Newest, converging); err != nil {
			return err
		}
		c.busy = c.busy || c.last.unfrozen
		little := c.took <= quickPass || passes >= maxPasses || passes > 2 && c.took > before*3/4
		if (little || c.unpausable != nil) && backends.CutNow(c.writers) {
			return nil
		}
	}
}

// cut runs the last passes inside the writers' pause, which includes the pods if pause is set.
func (c *treeCapture) cut(ctx context.Context, pause bool) error {
	var stirred, ran bool
	var passErr error
	c.pods.Include(pause)
	defer c.pods.Include(false)
	err := c.writers.Pause(func() error {
		c.transfers[0].instant, ran = time.Now(), true
		limited := ctx
		if pause && c.busy {
			var cancel context.CancelFunc
			limited, cancel = context.WithTimeout(ctx, backends.PodPauseLimit)
			defer cancel()
		}
		if stirred, passErr = c.lastPasses(limited, pause); ctx.Err() == nil && limited.Err() != nil {
			passErr = pauseError{errSlowPass}
		}
		if errors.Is(passErr, errKeptChanging) && !c.inSet { // the pause's own error would say why
			return nil
		}
		return passErr
	})
	switch {
	case pause && err != nil && errors.Is(passErr, errKeptChanging) && !c.inSet:
	case passErr != nil, err == nil:
		return passErr
	case !pause:
		return err
	case ran && !stirred && !c.images: // the pause turned out to be needless
		return nil
	}
	return pauseError{err}
}

// lastPasses returns once a pass has found no change. It reports whether the result depends on the pods' pause.
// Without that pause, only what is frozen may have changed. The copy then shows the moment when the cut began.
func (c *treeCapture) lastPasses(ctx context.Context, paused bool) (stirred bool, err error) {
	if c.remote && !paused {
		c.flush()
	}
	// A pass can show something only if the one before it began after the last change.
	after, purpose := c.last.Newest, verifying
	if paused {
		after, purpose = math.MaxInt64, catchingUp
	}
	for i := range cutPasses {
		hidden := c.last.Hidden
		if err := c.pass(ctx, after, purpose); err != nil {
			return true, err
		}
		hidden, after, purpose = cmp.Or(hidden, c.last.Hidden), c.last.Newest, verifying
		switch stirred = stirred || c.last.unfrozen || hidden != nil; {
		case hidden != nil && !paused:
			return true, hidden
		// The other members of a set may have been thawed by now, so a later state of this one would not match theirs.
		case stirred && !paused, c.inSet && i > 0 && c.last.unfrozen:
			return true, errKeptChanging
		case !c.last.Changed:
			return stirred, nil
		}
	}
	return true, errKeptChanging
}

// passPurpose says which reflinks a pass makes again, of those that a page fault may have outlasted.
type passPurpose int

const (
	verifying  passPurpose = iota // none
	converging                    // those whose faults must have ended by now
	catchingUp                    // all, since the pods have just been paused
)

// pass begins once the store's clock has passed the time after, or has ticked.
func (c *treeCapture) pass(ctx context.Context, after int64, purpose passPurpose) error {
	return c.withFreshCache(ctx, func(in openStore) error { return c.passIn(ctx, in, after, purpose) })
}

func (c *treeCapture) passIn(ctx context.Context, in openStore, after int64, purpose passPurpose) error {
	clock, err := awaitTick(ctx, in.top, tree.Summary{Newest: after})
	if err != nil {
		return err
	}
	began, times := time.Now(), tree.PassTimes{Clock: clock, Landed: c.landed(clock)}
	switch purpose {
	case converging:
		times.Faulted = clock - tree.LongestFault.Nanoseconds()
	case catchingUp:
		times.Faulted = clock
	}
	c.last = found{}
	for i, replica := range c.replicas {
		result, err := replica.Pass(ctx, in.top, times)
		if err != nil {
			return err
		}
		c.last.Changed, c.last.Hidden = c.last.Changed || result.Changed, cmp.Or(c.last.Hidden, result.Hidden)
		c.last.Newest = max(c.last.Newest, result.Newest)
		c.last.unfrozen = c.last.unfrozen || result.Changed && (c.transfers[i].isDirectory() || c.raw)
	}
	if c.took = time.Since(began); c.remote { // no later sync reaches this mount's cache
		return unix.Syncfs(in.top.Fd())
	}
	return nil
}

// landed returns a time such that the writes that began before it have ended.
func (c *treeCapture) landed(clock int64) int64 {
	switch {
	case c.remote:
		return clock - asyncWrite.Nanoseconds()
	case c.unpausable != nil:
		return clock - longestWrite.Nanoseconds()
	case c.drained != 0:
		return min(c.drained, clock) - asyncWrite.Nanoseconds()
	}
	return 0
}
