package repository

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/object"
	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// readsAhead is how many chunks are fetched or waiting at once.
const readsAhead = 16

// Restore reads a backup back. kopia authenticates each chunk as it decrypts it.
func (t *Target) Restore(ctx context.Context, id backup.ID, to *transfer.Writer) error {
	return t.read(ctx, id, to, true)
}

// Verify is Restore, and also checks what only stock kopia would read.
func (t *Target) Verify(ctx context.Context, id backup.ID, to *transfer.Writer) error {
	return t.read(ctx, id, to, false)
}

// read leaves a note of any rot that made it fail, so that the next backup will not reuse the rotten content.
func (t *Target) read(ctx context.Context, id backup.ID, to *transfer.Writer, onlyToRestore bool) error {
	var rotten *content.ID
	repository, err := t.holder(ctx, id)
	if err != nil {
		return err
	}
	err = t.withSession(ctx, repository, reading, func(ctx context.Context, s *session) error {
		defer func() { rotten = s.rotten.Load() }()
		r, err := t.record(ctx, s, id.Name)
		if err != nil {
			return err
		}
		c := newChecker(s)
		if onlyToRestore {
			c.zeros, c.ignoreDirectories = r.Zeros, true
		}
		if err := c.damageOf(ctx, r.top); err != nil {
			return err
		}
		return s.download(ctx, r, to)
	})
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
	group, ctx := errgroup.WithContext(ctx)
	d := download{ctx, s, to, r.Zeros, make(chan func() error, readsAhead)}
	group.Go(func() error {
		defer close(d.steps)
		if r.Files {
			return d.tree(r.Root)
		}
		return d.object(r.Root, 0, r.Header.Size)
	})
	group.Go(func() error {
		for step := range d.steps {
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	})
	return group.Wait()
}

// download fetches chunks in parallel, and queues the steps that pass them on in order.
type download struct {
	ctx   context.Context
	from  *session
	to    tree.Receiver
	zeros []object.ID
	steps chan func() error
}

func (d download) queue(step func() error) error {
	select {
	case d.steps <- step:
		return nil
	case <-d.ctx.Done():
		return d.ctx.Err()
	}
}

func (d download) object(id object.ID, offset, size int64) error {
	index, isList := id.IndexObjectID()
	switch {
	case size == 0 || slices.Contains(d.zeros, id):
		return nil
	case !isList:
		return d.chunk(id, offset, size)
	}
	parts, err := object.LoadIndexObject(d.ctx, d.from, index)
	for _, part := range parts {
		size -= part.Length
		if err == nil {
			err = d.object(part.Object, offset+part.Start, part.Length)
		}
	}
	if err == nil && size != 0 {
		return fmt.Errorf("the parts of %v do not make its size", id)
	}
	return err
}

func (d download) chunk(id object.ID, offset, size int64) error {
	contentID, _, _ := id.ContentID()
	fetch := sync.OnceValues(func() ([]byte, error) { return d.from.GetContent(d.ctx, contentID) })
	go func() { _, _ = fetch() }()
	return d.queue(func() error {
		data, err := fetch()
		if err != nil {
			return err
		} else if int64(len(data)) != size {
			return fmt.Errorf("%v has %d bytes and not %d", id, len(data), size)
		}
		return changes.SkipZeros(changes.Into(d.to))(offset, data)
	})
}

func (d download) tree(id object.ID) error {
	index, err := object.Open(d.ctx, d.from, id)
	if err != nil {
		return err
	}
	defer index.Close()
	for lines := json.NewDecoder(index); err == nil; {
		var l line
		if err = lines.Decode(&l); errors.Is(err, io.EOF) && lines.InputOffset()+1 == index.Length() {
			return nil
		} else if err == nil {
			err = d.line(l)
		}
	}
	return err
}

func (d download) line(l line) error {
	e := l.Entry
	if e == nil {
		return d.queue(d.to.Leave)
	}
	err := d.queue(func() error { return d.to.Enter(*e) })
	if err == nil && e.HasData() {
		err = d.object(l.Data, 0, e.Size)
	}
	if err != nil || e.IsDir() {
		return err
	}
	return d.queue(d.to.Leave)
}
