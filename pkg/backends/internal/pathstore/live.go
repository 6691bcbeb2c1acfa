package pathstore

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A live export sends an image in passes at the receiver's pace, while the passes shrink. The rounds that lead to
// the cut must be quick, so they set their blocks aside on this node. Those blocks are the last pass.
const (
	// smallPass is not worth sending ahead of the cut.
	smallPass = 8 << 20
	// maxGaps is how often one export reads the whole image again.
	maxGaps = 3
)

var errGap = fault.InUse.Errorf("the record of the volume's writes was broken %d times during the backup, as it is "+
	"when its image is written directly, or the driver is starved of CPU; try again when that has ended", maxGaps)

// ExportsLive implements backends.LiveExporter. It tries a log, since a snapshot is better than no backup.
func (s *Store) ExportsLive(ctx context.Context, volume string) bool {
	live, _ := within(ctx, s, reading, "", func(in openStore) (bool, error) {
		from, err := in.volumeSource(volume)
		if err != nil || from.Layout != Image || s.FollowImage == nil || in.top.CanReflink(".") {
			return false, err
		}
		c, err := in.follow(from)
		c.close()
		if err = cmp.Or(err, writelog.Available()); err != nil {
			klog.FromContext(ctx).Error(err, "Writes cannot be tracked, so the backup needs a full copy of the volume")
		}
		return err == nil, nil
	})
	return live
}

// ExportLive implements backends.LiveExporter.
func (s *Store) ExportLive(ctx context.Context, req backends.LiveRequest) (time.Time, error) {
	defer s.history.beginExport(req.Volume)()
	return within(ctx, s, reading, "", func(in openStore) (none time.Time, _ error) {
		from, err := in.volumeSource(req.Volume)
		if err != nil {
			return none, err
		}
		c, err := in.follow(from)
		defer c.close()
		if err != nil {
			return none, err
		}
		e := liveExport{store: in, req: req, catchUp: c, image: c.images[0]}
		instant, err := e.run(ctx)
		if err == nil {
			e.image.log.Coarsen(e.image.stale)
			s.history.keep(exported{req.Volume, req.Series, instant.UnixNano()}, e.image.log)
			e.image.log = nil
		}
		return instant, err
	})
}

type liveExport struct {
	*catchUp
	store openStore
	req   backends.LiveRequest
	image *imageCopy
	to    changes.Passes
}

func (e *liveExport) run(ctx context.Context) (instant time.Time, err error) {
	if err := e.begin(ctx); err != nil {
		return instant, err
	}
	for range maxGaps {
		if err = e.sendAhead(ctx); err == nil {
			instant, err = e.finish(ctx)
		}
		if !errors.Is(err, errGap) && !errors.Is(err, errSourceChanged) {
			return instant, err
		}
		klog.FromContext(ctx).Info("The record of writes was broken, so all of the volume is read again")
		if _, err := e.recheck(); err != nil {
			return instant, err
		}
		e.look(false)
		e.image.stale = e.image.whole()
	}
	return instant, errGap
}

// begin finds the first pass. The export's own log runs already, so no write falls between it and the earlier log.
func (e *liveExport) begin(ctx context.Context) error {
	if err := e.rehearse(ctx); err != nil {
		return err
	}
	if err := backends.Flush(e.req.Writers); err != nil {
		return err
	}
	summary, err := e.store.top.Scan(ctx, e.image.path)
	if err != nil {
		return err
	}
	e.look(false)
	written, known := e.history.writtenSince(exported{e.req.Volume, e.req.Series, e.req.Since.UnixNano()})
	if known = known && !e.image.lost; known {
		e.image.stale = written
	} else {
		e.image.stale = e.image.whole()
	}
	if !known && !e.req.Since.IsZero() {
		klog.FromContext(ctx).Info("The writes since the last backup are not all known, so all of the volume is read",
			"volume", e.req.Volume)
	}
	e.to, err = e.req.Begin(backends.Shape{SectorSize: e.image.SectorSize, Bytes: summary.Bytes}, known)
	return err
}

// checkSource fails if the volume is no longer the file, of the size, that the export began with.
func (e *liveExport) checkSource() error {
	now, err := e.store.find(e.req.Volume)
	if err != nil {
		return err
	}
	var opened unix.Stat_t
	if err := cmp.Or(now.Usable(), unix.Fstat(int(e.image.from.Fd()), &opened)); err != nil {
		return err
	}
	if now.Inode != opened.Ino || now.Size != e.req.Size || e.image.Size != e.req.Size {
		return fault.Busy.Errorf("the volume has grown or been replaced during its backup")
	}
	return nil
}

// sendAhead sends whole chunks, so that the receiver needs none of their old data.
func (e *liveExport) sendAhead(ctx context.Context) error {
	for pass, last := 0, int64(math.MaxInt64); pass < maxRounds; pass++ {
		chunks := changes.Union(changes.PatchStep, e.image.Size, e.image.stale)
		bytes := changes.Covered(chunks)
		if pass > 0 && (bytes <= smallPass || bytes > last-last/4) {
			break
		} else if pass > 0 {
			last = bytes
		}
		if err := e.checkSource(); err != nil {
			return err
		}
		if err := changes.Patch(ctx, e.image.from, e.to, chunks...); err != nil {
			return err
		}
		if _, err := e.recheck(); err != nil {
			return err
		}
		// A block that was being written as it was read stays stale, even if it was only sent with its chunk.
		e.image.stale = chunks
		if e.look(true); e.image.lost {
			return cmp.Or(e.to.NextPass(), errGap)
		} else if err := e.to.NextPass(); err != nil {
			return err
		}
	}
	return nil
}

// finish cuts, and sends the last pass.
func (e *liveExport) finish(ctx context.Context) (instant time.Time, _ error) {
	ctx, kept, err := e.store.setAside(ctx, e.image.Size, changes.Covered(e.image.stale))
	if err != nil {
		return instant, err
	}
	defer kept.close()
	e.image.refresh = func(ctx context.Context) error {
		if e.image.lost {
			return errGap
		}
		kept.note(e.image.stale)
		return e.image.patch(ctx, kept)
	}
	if instant, err = e.cut(ctx, e.req.Writers); err == nil {
		err = e.checkSource()
	}
	if err == nil {
		err = changes.Patch(ctx, kept.File, e.to, changes.Join(kept.extents)...)
	}
	// Blocks that were given up read as zeros, but only after the context has ended.
	return instant, cmp.Or(context.Cause(ctx), err)
}
