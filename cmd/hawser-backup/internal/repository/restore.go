package repository

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/object"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// readsAhead is how many chunks are decoded or waiting at once.
const readsAhead = 16

// Restore reads a backup back. kopia authenticates each chunk as it decrypts it.
func (t *Target) Restore(ctx context.Context, id backup.ID, to *transfer.Writer) error {
	return t.read(ctx, id, to, true)
}

// ErrUnrecorded comes from a Verify that has found the backup whole, and cannot write to the target.
var ErrUnrecorded = errors.New("`list` will not show this verification, since it could not be recorded")

// Verify is Restore, and also checks what only stock kopia would read. It records its success in the target.
func (t *Target) Verify(ctx context.Context, id backup.ID, to *transfer.Writer) error {
	return t.read(ctx, id, to, false)
}

// read leaves a note of any rot that made it fail, so that the next backup will not reuse the rotten content.
func (t *Target) read(ctx context.Context, id backup.ID, to *transfer.Writer, onlyToRestore bool) error {
	var rotten *content.ID
	repaired := false
	repository, err := t.holder(ctx, id)
	if err != nil {
		return err
	}
	err = t.withSession(ctx, repository, reading, func(ctx context.Context, s *session) error {
		defer func() { rotten, repaired = s.rotten.Load(), s.repaired }()
		r, err := t.record(ctx, s, id.Name)
		if err != nil {
			return err
		}
		c, began := newChecker(s), time.Now()
		if onlyToRestore {
			c.zeros, c.ignoreDirectories = r.Zeros, true
		}
		if err := c.damageOf(ctx, r.top); err != nil {
			return err
		}
		if err := s.download(ctx, r, to); err != nil || onlyToRestore {
			return err
		} else if err := t.recordVerified(ctx, s, r, time.Since(began)); err != nil {
			return fmt.Errorf("%w: %w", ErrUnrecorded, err)
		}
		t.summarize(ctx, s, summaryPatience)
		return nil
	})
	if err != nil && repaired {
		t.dropSummary(ctx, repository)
	}
	if rotten == nil || !errors.Is(err, errDamaged) {
		return err
	}
	note := func() error { return t.note(ctx, repository, suspectNote+rotten.String()) }
	if failure := t.withReserve(ctx, note); failure != nil {
		return fmt.Errorf("%w; later backups may reuse that data until `hawser-backup verify` can write there: %w",
			err, failure)
	}
	return err
}

func (s *session) download(ctx context.Context, r record, to *transfer.Writer) error {
	if err := to.Begin(r.Header); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	d := &download{from: s, to: to, zeros: r.Zeros}
	err := s.planReads(ctx, dataBatch, func(plan queue) error {
		if d.plan = plan; r.Files {
			return d.tree(ctx, r.Root)
		}
		return d.object(ctx, r.Root, 0, r.Header.Size)
	})
	if err != nil {
		return err
	}
	return d.passOn(0)
}

// download has three stages, each in the order of the stream. It reads the lists and plans the reads of their chunks,
// decodes the chunks in parallel as they arrive, and passes them on.
type download struct {
	from  *session
	to    tree.Receiver
	zeros []object.ID
	plan  queue
	// outputs wait to be passed on, while their chunks are decoded. Only the plan's steps add to them.
	outputs []func() error
}

func (d *download) output(output func() error) error {
	d.outputs = append(d.outputs, output)
	return d.passOn(readsAhead)
}

// passOn runs all outputs but the last few.
func (d *download) passOn(keep int) (err error) {
	for len(d.outputs) > keep && err == nil {
		err = d.outputs[0]()
		d.outputs = slices.Delete(d.outputs, 0, 1)
	}
	return err
}

func isList(id object.ID) bool {
	_, is := id.IndexObjectID()
	return is
}

func (d *download) object(ctx context.Context, id object.ID, offset, size int64) error {
	if size == 0 || slices.Contains(d.zeros, id) {
		return nil
	} else if !isList(id) {
		return d.chunk(ctx, id, offset, size)
	}
	index, _ := id.IndexObjectID()
	parts, err := object.LoadIndexObject(ctx, d.from, index)
	if err != nil {
		return err
	}
	for _, part := range parts {
		size -= part.Length
	}
	if size != 0 {
		return fmt.Errorf("the parts of %v do not make its size", id)
	}
	visit := func(ctx context.Context, part object.IndirectObjectEntry) error {
		return d.object(ctx, part.Object, offset+part.Start, part.Length)
	}
	parts = slices.DeleteFunc(parts, func(p object.IndirectObjectEntry) bool { return slices.Contains(d.zeros, p.Object) })
	if len(parts) > 1 && isList(parts[0].Object) {
		return d.from.eachPart(ctx, parts, visit)
	}
	for i := 0; i < len(parts) && err == nil; i++ {
		err = visit(ctx, parts[i])
	}
	return err
}

func (d *download) chunk(ctx context.Context, id object.ID, offset, size int64) error {
	contentID, _, _ := id.ContentID()
	place, err := d.from.locate(ctx, contentID)
	if err != nil {
		return err
	}
	return d.plan(step{place: place, run: func(ctx context.Context) error {
		fetch := sync.OnceValues(func() ([]byte, error) { return d.from.readLocated(ctx, contentID) })
		if size > smallFile {
			go func() { _, _ = fetch() }()
		}
		return d.output(func() error {
			data, err := fetch()
			if err != nil {
				return err
			} else if int64(len(data)) != size {
				return fmt.Errorf("%v has %d bytes and not %d", id, len(data), size)
			}
			return changes.SkipZeros(changes.Into(d.to))(offset, data)
		})
	}})
}

func (d *download) tree(ctx context.Context, id object.ID) error {
	index, err := d.from.openObject(ctx, id)
	if err != nil {
		return err
	}
	defer index.Close()
	return d.from.planReads(ctx, metadataBatch, func(add queue) error {
		for lines := json.NewDecoder(index); ; {
			var l line
			start := lines.InputOffset()
			if err := lines.Decode(&l); err == io.EOF { // not errors.Is, since a failed request may wrap it
				return nil
			} else if err != nil {
				return err
			}
			length := lines.InputOffset() - start
			next := step{holds: length, run: func(ctx context.Context) error { return d.line(ctx, l, length) }}
			if isList(l.Data) && !slices.Contains(d.zeros, l.Data) {
				next.place = d.from.placeOf(ctx, l.Data)
			}
			if err := add(next); err != nil {
				return err
			}
		}
	})
}

func (d *download) line(ctx context.Context, l line, length int64) error {
	leave := step{run: func(context.Context) error { return d.output(d.to.Leave) }}
	e := l.Entry
	if e == nil {
		return d.plan(leave)
	}
	err := d.plan(step{holds: length, run: func(context.Context) error {
		return d.output(func() error { return d.to.Enter(*e) })
	}})
	if err == nil && e.HasData() {
		err = d.object(ctx, l.Data, 0, e.Size)
	}
	if err != nil || e.IsDir() {
		return err
	}
	return d.plan(leave)
}
