package pathstore

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A pass for a standby is a live export in small: most blocks are sent ahead, and the rounds that prove the instant set
// theirs aside. It uses the log of writes even where there are reflinks, since a reflink at every pass would make each
// overwrite a copy. It pauses the writers only if rounds beside them prove nothing for unpausedLimit.
const (
	unpausedLimit = time.Second
	// A pause reads for shortPause, a pauseStep at a time. After maxPauses, one pause lasts as long as it takes.
	shortPause = 40 * time.Millisecond
	pauseStep  = 512 << 10
	maxPauses  = 200
	// smallPatch is not worth sending ahead of the cut.
	smallPatch = 256 << 10
	// A sweep looks at the logs about sweepSteps times, and reads a multiple of sweepStep between two looks.
	sweepSteps, sweepStep = 16, 8 << 20
)

var errTrailBroken = fault.Busy.Errorf("the record of writes was broken during the pass, as it is when a volume " +
	"grows; the next pass compares the copies")

// trail implements backends.Trail.
type trail struct {
	store   *Store
	volumes []string
	logs    []*writelog.Log
	debts   []*debt
	// sinceCut is what was taken from each log after the instant of the last pass.
	sinceCut [][]changes.Extent
}

// debt is what was taken from a log since the instant that a standby holds. Unless it is known, that may be anything.
type debt struct {
	written changes.Set
	known   bool
}

func (d *debt) add(w writelog.Writes) {
	d.known = d.known && !w.Gap
	for _, e := range w.Completed {
		d.written.Add(e)
	}
}

// Follow implements backends.Follower.
func (s StandbyImages) Follow(ctx context.Context, volumes []string) (backends.Trail, error) {
	if err := writelog.Available(); err != nil {
		return nil, fault.Precondition.Errorf("a standby needs the kernel's trace of writes; use a kernel with "+
			"tracefs and CONFIG_BLK_DEV_IO_TRACE that is not locked down, or an LVM thin pool: %w", err)
	}
	t := &trail{store: s.In, volumes: volumes}
	for _, volume := range volumes {
		log, err := within(ctx, s.In, reading, "", func(in openStore) (*writelog.Log, error) {
			e, _, err := in.findImage(volume)
			if err != nil {
				return nil, err
			}
			return in.FollowImage(e.Path)
		})
		if err != nil {
			t.Close()
			return nil, err
		}
		t.logs, t.debts = append(t.logs, log), append(t.debts, &debt{written: changes.NewSet(changes.BlockSize)})
	}
	return t, nil
}

func (t *trail) Close() {
	for _, log := range t.logs {
		log.Close()
	}
}

func (t *trail) Idle() bool {
	for i, d := range t.debts {
		if !d.known || !d.written.Empty() || !t.logs[i].Quiet() {
			return false
		}
	}
	return true
}

func (t *trail) Delivered() {
	for i, written := range t.sinceCut {
		*t.debts[i] = debt{changes.NewSet(changes.BlockSize), true}
		t.debts[i].add(writelog.Writes{Completed: written})
	}
	t.sinceCut = nil
}

func (t *trail) Pass(ctx context.Context, req backends.PassRequest) (time.Time, error) {
	t.sinceCut = nil
	return within(ctx, t.store, reading, "", func(in openStore) (instant time.Time, err error) {
		// A refusal is kept out of the store's history, where it would make the volume's backups rehearse.
		p := standbyPass{&catchUp{history: new(history), began: time.Now()}, in, req}
		for i, volume := range t.volumes {
			image := &imageCopy{log: t.logs[i], debt: t.debts[i]}
			if image.source, err = in.volumeSource(volume); err != nil {
				return instant, err
			}
			if image.from, err = in.openUncached(image.path); err != nil {
				return instant, err
			}
			defer image.from.Close()
			image.fuzzy = false // a standby is one instant, whatever the class accepts of other copies
			p.images = append(p.images, image)
		}
		if instant, err = p.run(ctx); err == nil {
			for _, image := range p.images {
				t.sinceCut = append(t.sinceCut, image.stale)
			}
		}
		return instant, err
	})
}

type standbyPass struct {
	*catchUp
	store openStore
	backends.PassRequest
}

func (p standbyPass) run(ctx context.Context) (instant time.Time, _ error) {
	if _, err := p.recheck(); err != nil {
		return instant, err
	}
	p.look(false)
	for i, image := range p.images {
		// Any later growth, or any other file at the image's path, is a gap.
		if same, err := p.isAsOpened(image); err != nil || !same || image.Size != p.To[i].Size() {
			return instant, errors.Join(errTrailBroken, err)
		}
		if image.stale, image.lost = nil, false; image.debt.known {
			image.stale = changes.Union(changes.BlockSize, image.Size, image.debt.written.Extents())
		}
		if err := p.To[i].Compare(ctx, image.from, !image.debt.known); err != nil {
			return instant, err
		}
	}
	if err := p.sendAhead(ctx); err != nil {
		return instant, err
	}
	return p.finish(ctx)
}

func (p standbyPass) isAsOpened(image *imageCopy) (bool, error) {
	now, err := p.store.top.Lstat(image.path)
	if err != nil {
		return false, err
	}
	var opened unix.Stat_t
	err = unix.Fstat(int(image.from.Fd()), &opened)
	return now.Ino == opened.Ino && now.Size == image.Size, err
}

// sendAhead sends at the network's pace, while that leaves less and less.
func (p standbyPass) sendAhead(ctx context.Context) error {
	p.look(false)
	for round, last := 0, int64(math.MaxInt64); round < maxRounds; round++ {
		if slices.ContainsFunc(p.images, func(image *imageCopy) bool { return image.lost }) {
			return errTrailBroken
		}
		bytes := p.backlog()
		if bytes <= smallPatch || bytes > last-last/4 {
			break
		}
		last = bytes
		for i, image := range p.images {
			if err := p.sweep(ctx, image, p.To[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// sweep sends an image's stale blocks in ascending steps, and looks at the logs after each. A block that is written
// before its step is then sent once, which halves what a random writer leaves for the next round.
func (c *catchUp) sweep(ctx context.Context, image *imageCopy, to changes.Patcher) error {
	step := (changes.Covered(image.stale)/sweepSteps/sweepStep + 1) * sweepStep
	for at, more := int64(0), len(image.stale) > 0; more; {
		if image.lost {
			return errTrailBroken
		}
		behind := changes.Common(image.stale, []changes.Extent{{Length: at}})
		ahead := changes.Common(image.stale, []changes.Extent{changes.Between(at, image.Size)})
		image.stale, ahead = splitExtents(ahead, step)
		at, more = image.stale[len(image.stale)-1].End(), len(ahead) > 0
		if err := image.patch(ctx, to); err != nil {
			return err
		}
		c.lookAfter(func(other *imageCopy) bool { return other == image })
		image.stale = changes.Union(changes.BlockSize, image.Size, behind, image.stale, ahead)
	}
	return nil
}

// finish cuts, and sends the blocks of the last rounds.
func (p standbyPass) finish(ctx context.Context) (instant time.Time, err error) {
	kept := make([]*aside, len(p.images))
	for i, image := range p.images {
		if ctx, kept[i], err = p.store.setAside(ctx, image.Size, changes.Covered(image.stale)); err != nil {
			return instant, err
		}
		defer kept[i].close()
		image.refresh = func(ctx context.Context) error {
			if image.lost {
				return errTrailBroken
			}
			kept[i].note(image.stale)
			return image.patch(ctx, kept[i])
		}
	}
	instant, err = p.findInstant(ctx)
	if errors.Is(err, errSourceChanged) {
		err = errTrailBroken
	}
	for i := 0; i < len(kept) && err == nil; i++ {
		err = changes.Patch(ctx, kept[i].File, p.To[i], changes.Join(kept[i].extents)...)
	}
	if ctx.Err() != nil { // blocks that were given up read as zeros
		err = context.Cause(ctx)
	}
	return instant, err
}

// findInstant returns a time before the instant, since the look that sees an instant is timed only after it.
func (p standbyPass) findInstant(ctx context.Context) (before time.Time, err error) {
	if _, inSet := p.Writers.(backends.SetWriters); !inSet {
		before = time.Now()
		if _, err = p.prove(ctx, unpausedLimit, 0); err == nil {
			return before, p.confirm()
		} else if !errors.Is(err, errNeverStill) {
			return before, err
		}
		if before, err = p.cutInShortPauses(ctx); !errors.Is(err, errNeverStill) {
			return before, err
		}
	}
	before = time.Now()
	_, err = p.cut(ctx, p.Writers)
	return before, err
}

// cutInShortPauses slows down writers that are as fast as the reads, so that none of their writes waits for the whole
// backlog. The pauses grow only while they gain nothing.
func (p standbyPass) cutInShortPauses(ctx context.Context) (before time.Time, _ error) {
	pods := backends.PodsOf(p.Writers)
	pods.Include(p.Writers.Raw() && canPause(pods))
	defer pods.Include(false)
	limit, last := shortPause, int64(math.MaxInt64)
	for pauses := 0; pauses < maxPauses && limit < cutLimit; pauses++ {
		var proved bool
		before = time.Now()
		err := p.Writers.Pause(func() (err error) {
			for end := time.Now().Add(limit); err == nil && !proved && time.Now().Before(end); {
				proved, err = p.roundUntil(ctx, end)
			}
			return err
		})
		if err != nil {
			return before, err
		} else if proved {
			return before, p.confirm()
		}
		left := p.backlog()
		if left >= last {
			limit += limit / 4
		}
		last = left
	}
	return before, errNeverStill
}

func (p standbyPass) backlog() (bytes int64) {
	for _, image := range p.images {
		bytes += changes.Covered(image.stale)
	}
	return bytes
}

// roundUntil is a round that leaves stale what it has no time for. It reports whether it has proved an instant.
func (p standbyPass) roundUntil(ctx context.Context, end time.Time) (proved bool, _ error) {
	p.look(false)
	proved = !p.looked.IsZero()
	rest := make([][]changes.Extent, len(p.images))
	for i, image := range p.images {
		if image.lost {
			return false, errTrailBroken
		}
		var copied []changes.Extent
		for rest[i] = image.stale; len(rest[i]) > 0 && time.Now().Before(end); {
			image.stale, rest[i] = splitExtents(rest[i], pauseStep)
			if err := image.refresh(ctx); err != nil {
				return false, err
			}
			copied = append(copied, image.stale...)
		}
		image.stale, proved = changes.Join(copied), proved && len(rest[i]) == 0
	}
	proved = p.look(true) && proved
	for i, image := range p.images {
		image.stale = changes.Union(changes.BlockSize, image.Size, image.stale, rest[i])
	}
	return proved, nil
}

// splitExtents parts a list after so many bytes, and may change it.
func splitExtents(all []changes.Extent, bytes int64) (head, tail []changes.Extent) {
	for len(all) > 0 && bytes > 0 {
		part := changes.Extent{Offset: all[0].Offset, Length: min(all[0].Length, bytes)}
		head, bytes = append(head, part), bytes-part.Length
		if all[0] = changes.Between(part.End(), all[0].End()); all[0].Length == 0 {
			all = all[1:]
		}
	}
	return head, all
}
