package repository

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

const (
	// saveEvery is how much of a read-back is repeated after a kill.
	saveEvery = time.Minute
	// One look through the index finds the contents of this many packs, or fewer if they have too many to hold.
	packsPerLook, chunksPerLook = 64, 100_000
	// dataPerStructure keeps a small limit from being spent on directories and indexes, which every turn reads.
	dataPerStructure = 4
)

// Turn says what one ReadBack may do. It reads at least one pack, if one is due.
type Turn struct {
	// OlderThan is how long after a reading a pack is due again. A pack that has never been read is due at once.
	OlderThan time.Duration
	// It begins no further pack after this many bytes, or after it has read packs for this long.
	Bytes int64
	For   time.Duration
}

// ReadBack reads the packs of a volume's backups that are due, those that have gone unread the longest first. Each is
// read once, however many backups share it. The repositories keep the progress, and a note of each pack with rot.
func (t *Target) ReadBack(ctx context.Context, volume string, turn Turn) (done backup.Reading, err error) {
	repositories, err := t.repositoriesOf(ctx, volume)
	for _, repository := range slices.Backward(repositories) {
		if done.More {
			break
		}
		failure := t.withSession(ctx, repository, reading, func(ctx context.Context, s *session) error {
			if s.repaired || s.lostManifests {
				t.dropSummary(ctx, repository)
			}
			r := readBack{target: t, session: s, turn: turn, done: &done}
			err := r.run(ctx)
			if err == nil && len(r.records) > 0 {
				t.summarize(ctx, s, summaryPatience)
				done.Bytes += r.structureBytes() // which a summary reads again
			}
			return err
		})
		if !errors.Is(failure, errRetired) {
			err = errors.Join(err, ignoreEmpty(failure))
		}
	}
	return done, err
}

// readBack is a turn in one repository.
type readBack struct {
	*session
	target *Target
	turn   Turn
	done   *backup.Reading

	checker *checker
	records []record
	listed  map[blob.ID]blob.Metadata
	ledger  ledger
	// began is by the target's clock, and started is the same instant by this program's.
	began, started time.Time
	// unjudged says that rot has been met since the last walk, so that any backup may be damaged.
	unjudged bool
}

func (r *readBack) run(ctx context.Context) (err error) {
	if r.records, err = r.target.records(ctx, r.session, nil); err != nil || len(r.records) == 0 {
		return err
	}
	// Writing comes first, since data that was read and not recorded would be paid for again at every turn.
	if r.ledger, r.began, err = r.target.updateLedger(ctx, r.session, func(ledger) {}); err != nil {
		return err
	}
	r.started = time.Now()
	r.ledger.forgetFuture(r.began)
	if err := r.walk(ctx); err != nil {
		return err
	}
	failure := r.readPacks(ctx, r.due())
	if r.unjudged { // the notes now show which backups need what has rotted
		err = r.walk(ctx)
	}
	if err = cmp.Or(context.Cause(ctx), err); err != nil {
		return err
	}
	err = r.save(ctx)
	r.done.Backups = append(backupsOf(r.records), r.done.Backups...)
	return cmp.Or(failure, err)
}

// walk checks the backups' structure, and counts all that it may have fetched for that.
func (r *readBack) walk(ctx context.Context) (err error) {
	if r.checker, err = r.findDamage(ctx, r.records); err != nil {
		return err
	}
	r.unjudged = false
	r.listed, err = r.blobs.all(ctx)
	size := r.structureBytes()
	r.turn.Bytes = max(r.turn.Bytes, r.done.Bytes+(1+dataPerStructure)*size)
	r.done.Bytes += size
	return err
}

func (r *readBack) structureBytes() (size int64) {
	for id, found := range r.listed {
		if !startsWithAny(id, string(content.PackBlobIDPrefixRegular)) {
			size += found.Length
		}
	}
	return size
}

func (r *readBack) due() []blob.ID {
	limit := r.began.Add(-r.turn.OlderThan).Unix()
	return slices.DeleteFunc(r.checker.usage.oldestFirst(r.ledger.unreadSince(r.listed)), func(pack blob.ID) bool {
		_, exists := r.listed[pack]
		return !exists || r.ledger.Packs[pack] > limit
	})
}

func (r *readBack) readPacks(ctx context.Context, due []blob.ID) (err error) {
	began, saved := time.Now(), time.Now()
	var contents map[blob.ID][]content.Info
	for i, pack := range due {
		if i > 0 && (r.done.Bytes >= r.turn.Bytes || time.Since(began) >= r.turn.For) {
			r.done.More = true
			return nil
		}
		if _, known := contents[pack]; !known {
			if contents, err = r.contentsOf(ctx, due[i:]); err != nil {
				return err
			}
		}
		if err := r.readPack(ctx, pack, contents[pack]); err != nil {
			return err
		}
		r.ledger.Packs[pack] = r.began.Unix()
		if time.Since(saved) >= min(saveEvery, r.target.checkpointEvery) {
			if err := r.save(ctx); err != nil {
				return err
			}
			saved = time.Now()
		}
	}
	return nil
}

// contentsOf returns the contents of the first few packs. It includes deleted ones, which a backup may still need.
func (r *readBack) contentsOf(ctx context.Context, packs []blob.ID) (map[blob.ID][]content.Info, error) {
	found, chunks := map[blob.ID][]content.Info{}, 0
	for _, pack := range packs[:min(len(packs), packsPerLook)] {
		if chunks < chunksPerLook {
			found[pack], chunks = nil, chunks+r.checker.usage[pack].chunks
		}
	}
	all := content.IterateOptions{IncludeDeleted: true}
	return found, r.ContentReader().IterateContents(ctx, all, func(info content.Info) error {
		if others, wanted := found[info.PackBlobID]; wanted {
			found[info.PackBlobID] = append(others, info)
		}
		return ctx.Err()
	})
}

// readPack notes a pack that has rot. A failure of the target ends the context, and so is never taken for rot.
func (r *readBack) readPack(ctx context.Context, pack blob.ID, contents []content.Info) error {
	slices.SortFunc(contents, inPackOrder)
	rotten := false
	err := r.planReads(ctx, dataBatch, func(add queue) (err error) {
		for i := 0; i < len(contents) && err == nil; i++ {
			err = add(step{place: contents[i], run: func(ctx context.Context) error {
				_, err := r.GetContent(ctx, contents[i].ContentID)
				rotten = rotten || err != nil && !contents[i].Deleted // no backup reuses a deleted content
				return context.Cause(ctx)
			}})
		}
		return err
	})
	r.done.Bytes += r.listed[pack].Length
	if err != nil || !rotten {
		return err
	}
	r.suspects[string(pack)], r.unjudged = true, true
	return r.target.withReserve(ctx, func() error { return r.target.note(ctx, r.name, suspectNote+string(pack)) })
}

// save adds the progress to the ledger, which a `verify` may have changed meanwhile, and drops what has gone.
func (r *readBack) save(ctx context.Context) error {
	if !r.unjudged {
		r.checker.dateBy(r.ledger, r.listed, r.records)
	}
	_, _, err := r.target.updateLedger(ctx, r.session, func(stored ledger) {
		stored.forgetFuture(r.began.Add(time.Since(r.started)))
		maps.Copy(stored.Packs, r.ledger.Packs)
		maps.DeleteFunc(stored.Packs, func(pack blob.ID, _ int64) bool { return r.listed[pack].BlobID == "" })
		earlier := maps.Clone(stored.Backups)
		clear(stored.Backups)
		for _, b := range r.records {
			if at := max(earlier[b.top.String()], b.Verified.Unix()); at > 0 {
				stored.Backups[b.top.String()] = at
			}
		}
	})
	return err
}
