package pathstore

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// Without reflinks, images are copied while their pods run, and then in rounds where the kernel saw writes.
//
// A round begins with a look at the logs, which tells the stale blocks: those whose completed writes the copy lacks.
// It copies them, and looks again. If no write to any of them has completed since the first look, and none is in
// flight, then each was read as it was at that look. The copy holds every write that had completed then, and no other,
// whatever has been written elsewhere since. That is the proof of an instant, and it needs no pause. A frozen
// filesystem gives it in one round. A raw device gives it unless its writer keeps returning to the same blocks.
const (
	// The cut follows a round that took quickRound or less, or maxRounds rounds.
	quickRound = 50 * time.Millisecond
	maxRounds  = 8
	// cutLimit bounds the rounds that prove nothing within one pause, which may hold other volumes frozen.
	cutLimit = time.Second
	// maxPatience bounds the wait for a calmer moment, after a pause that proved nothing.
	maxPatience = 10 * time.Minute
	// Rounds that pause nothing go on until calmRounds have run, for up to calmLimit, since a busy node runs few.
	calmRounds, calmLimit = 200, 30 * time.Second
	// readersAtOnce lets a round keep up with a writer that has many requests in flight.
	readersAtOnce = 8
)

var errNeverStill = fault.InUse.Errorf("the volume rewrites the same blocks faster than they can be read, and " +
	"could not be held still, so no copy was of one instant; stop its writers, or use a class with allowFuzzyCopy")

// imageCopy is an image, and what its copy lacks.
type imageCopy struct {
	source
	from *os.File
	log  *writelog.Log
	// stale is joined, and in whole blocks. lost means that it is all of the image, because the log had a gap.
	stale []changes.Extent
	lost  bool
	// refresh brings the stale blocks to the copy.
	refresh func(context.Context) error
	// debt, if set, is told all that a look takes from the log.
	debt *debt
}

// catchUp is the copies that are to show one instant.
type catchUp struct {
	images  []*imageCopy
	history *history
	began   time.Time
	// looked is the time of the last look. It is zero if that look did not see one instant.
	looked time.Time
	// paused is set while the writers wait for the rounds.
	paused bool
}

// follow starts a log of writes for each source. The caller closes the result even after an error.
func (s openStore) follow(sources ...source) (c *catchUp, err error) {
	c = &catchUp{history: &s.history, began: time.Now()}
	for _, from := range sources {
		image := &imageCopy{source: from}
		if image.log, err = s.FollowImage(from.path); err != nil {
			return c, err
		}
		c.images = append(c.images, image)
		if image.from, err = s.openUncached(from.path); err != nil {
			return c, err
		}
	}
	return c, nil
}

// openUncached bypasses the page cache as the loop device does, since that could only go stale and slow its writes.
func (s openStore) openUncached(image string) (*os.File, error) {
	file, err := s.top.Open(image, os.O_RDONLY|unix.O_DIRECT)
	if errors.Is(err, unix.EINVAL) {
		return s.top.Open(image, os.O_RDONLY)
	}
	return file, err
}

func (c *catchUp) close() {
	for _, image := range c.images {
		if _ = image.from.Close(); image.log != nil {
			image.log.Close()
		}
	}
}

func (i *imageCopy) whole() []changes.Extent { return []changes.Extent{{Length: i.Size}} }

// patch copies the stale blocks in any order, and several at once.
func (i *imageCopy) patch(ctx context.Context, to changes.Patcher) error {
	if len(i.stale) < readersAtOnce {
		return changes.Patch(ctx, i.from, to, i.stale...)
	}
	var readers errgroup.Group
	for share := range slices.Chunk(i.stale, (len(i.stale)+readersAtOnce-1)/readersAtOnce) {
		readers.Go(func() error { return changes.Patch(ctx, i.from, to, share...) })
	}
	return readers.Wait()
}

// look adds the latest writes to the stale blocks. If those have just been copied, it keeps only the ones that were
// being written meanwhile, and reports whether there were none.
func (c *catchUp) look(copied bool) (clean bool) {
	return c.lookAfter(func(*imageCopy) bool { return copied })
}

// lookAfter is look for images of which only some have just been copied.
func (c *catchUp) lookAfter(copied func(*imageCopy) bool) (clean bool) {
	logs := make([]*writelog.Log, len(c.images))
	for i, image := range c.images {
		logs[i] = image.log
	}
	writes, atOnce := writelog.Take(logs...)
	if c.looked = (time.Time{}); atOnce {
		c.looked = time.Now()
	}
	clean = true
	for i, image := range c.images {
		w := writes[i]
		if image.debt != nil {
			image.debt.add(w)
		}
		if copied(image) {
			busy := changes.Union(changes.BlockSize, image.Size, w.Completed, w.InFlight)
			image.stale, image.lost = changes.Common(image.stale, busy), false
		}
		if w.Gap {
			image.stale, image.lost = image.whole(), true
		}
		clean = clean && len(image.stale) == 0
		image.stale = changes.Union(changes.BlockSize, image.Size, image.stale, w.Completed)
	}
	return clean
}

// round returns the instant that the copies show, or zero if they may show none.
func (c *catchUp) round(ctx context.Context) (time.Time, error) {
	if c.paused && slices.ContainsFunc(c.images, func(image *imageCopy) bool { return image.lost }) {
		return time.Time{}, errSourceChanged // writers must not wait for a copy of the whole image
	}
	for _, image := range c.images {
		if err := image.refresh(ctx); err != nil {
			return time.Time{}, err
		}
	}
	if instant := c.looked; c.look(true) {
		return instant, nil
	}
	return time.Time{}, ctx.Err()
}

// prove runs rounds until the copies show an instant after this call began. It gives up after the limit, once it has
// run this many rounds or calmLimit has passed.
func (c *catchUp) prove(ctx context.Context, limit time.Duration, rounds int) (time.Time, error) {
	c.look(false)
	began := time.Now()
	for round := 0; ; round++ {
		if took := time.Since(began); round >= 2 && took >= limit && (round >= rounds || took >= calmLimit) {
			return time.Time{}, errNeverStill
		}
		if instant, err := c.round(ctx); err != nil || !instant.IsZero() {
			return instant, err
		}
	}
}

// recheck reports whether the logs have followed every device of the images. If not, the next look finds a gap.
func (c *catchUp) recheck() (whole bool, _ error) {
	whole = true
	for _, image := range c.images {
		ok, err := image.log.Recheck()
		if err != nil {
			return false, err
		}
		whole = whole && ok
	}
	return whole, nil
}

// converge leaves little for the pause to copy, and keeps it so until the other members of a set are ready.
func (c *catchUp) converge(ctx context.Context, writers backends.Writers) error {
	if err := backends.Flush(writers); err != nil {
		return err
	}
	for round := 1; ; round++ {
		if _, err := c.recheck(); err != nil {
			return err
		}
		began := time.Now()
		c.look(false)
		switch _, err := c.round(ctx); {
		case err != nil:
			return err
		case time.Since(began) > quickRound && round < maxRounds:
		case backends.CutNow(writers):
			return nil
		case !poll.Sleep(ctx, quickRound-time.Since(began)):
			return ctx.Err()
		}
	}
}

// cut brings the copies to one instant within a pause of the writers. The blocks that it leaves stale have been
// written since. It pauses a second time only if the first pause proved nothing, and then pauses the pods if it can.
// If that fails too, a volume that is copied alone may find its instant later, with no pause.
func (c *catchUp) cut(ctx context.Context, writers backends.Writers) (instant time.Time, err error) {
	pods, withPods := backends.PodsOf(writers), false
	defer pods.Include(false)
	for range captureTries {
		if instant, err = c.tryCut(ctx, writers); errors.Is(err, errSourceChanged) {
			continue
		} else if !errors.Is(err, errNeverStill) {
			return instant, err
		}
		if !withPods && canPause(pods) {
			withPods = true
			pods.Include(true)
			continue
		}
		calm, calmErr := c.awaitCalm(ctx)
		if errors.Is(calmErr, errNeverStill) {
			break
		} else if calmErr == nil && c.alone(writers) { // no other volume needs the instant to be within a pause
			instant, err = calm, c.confirm()
		}
		if calmErr != nil || err == nil {
			return instant, calmErr
		}
	}
	if errors.Is(err, errNeverStill) {
		c.history.noteRefusal(c.images[0].path)
	}
	return instant, err
}

// canPause does not mind writes that are under way, since the logs show them.
func canPause(pods backends.Pods) bool {
	err := pods.Flush()
	return err == nil || errors.Is(err, backends.ErrWritesPending)
}

func (c *catchUp) tryCut(ctx context.Context, writers backends.Writers) (instant time.Time, _ error) {
	if err := c.converge(ctx, writers); err != nil {
		return instant, err
	}
	fuzzy := c.alone(writers) && c.images[0].fuzzy
	err := writers.Pause(func() (err error) {
		c.paused = true
		defer func() { c.paused = false }()
		if instant, err = c.prove(ctx, cutLimit, 0); fuzzy && errors.Is(err, errNeverStill) {
			instant, err = time.Now(), nil
		}
		return err
	})
	if err != nil {
		return instant, err
	}
	return instant, c.confirm()
}

func (c *catchUp) alone(writers backends.Writers) bool {
	_, inSet := writers.(backends.SetWriters)
	return len(c.images) == 1 && !inSet
}

// confirm follows a proof. It returns errSourceChanged if a log turns out to have had a gap.
func (c *catchUp) confirm() error {
	whole, err := c.recheck()
	if err == nil && !whole {
		return errSourceChanged
	}
	return err
}

// awaitCalm is the more patient, the more work a refusal would waste.
func (c *catchUp) awaitCalm(ctx context.Context) (time.Time, error) {
	return c.prove(ctx, min(max(time.Since(c.began)/2, cutLimit), maxPatience), calmRounds)
}

// rehearse comes before any copying. After a recent refusal, it refuses again unless rounds that keep nothing
// prove an instant several times over, so that a retry costs only reads of what is being written.
func (c *catchUp) rehearse(ctx context.Context) error {
	const proofs = 3
	if !c.history.wasRefused(c.images[0].path) {
		return nil
	}
	for _, image := range c.images {
		image.refresh = func(ctx context.Context) error { return image.patch(ctx, nowhere{}) }
	}
	for range proofs {
		if !poll.Sleep(ctx, quickRound) { // writes gather, as they do before a real cut
			return ctx.Err()
		} else if _, err := c.prove(ctx, cutLimit, calmRounds); err != nil {
			return err
		}
	}
	return nil
}

type nowhere struct{}

func (nowhere) WriteAt(data []byte, _ int64) (int, error) { return len(data), nil }
func (nowhere) Erase(changes.Extent) error                { return nil }
