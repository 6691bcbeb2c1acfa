package repository

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/url"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/kopia/kopia/fs"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"
	"github.com/kopia/kopia/snapshot/snapshotfs"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// line is a line of a tree's index, which holds all that kopia's directories have no place for.
// A line with no Entry ends a directory.
type line struct {
	Entry *tree.Entry `json:"entry,omitempty"`
	Data  object.ID   `json:"data,omitzero"`
}

// maxDepth limits kopia's own directories, since kopia walks them by recursion. Deeper files are listed at that depth.
const maxDepth = 128

// treeUpload is a tree.Receiver. Its files' objects are written in parallel,
// and a second goroutine lists them in order.
type treeUpload struct {
	*uploader
	// entry is the open entry, unless that is a directory.
	entry *tree.Entry
	file  *file
	// batch has the steps that are not yet in batches. Its small files are written in one goroutine.
	batch   []listerStep
	small   []future
	batches chan []listerStep
	// flushed is kopia's revision, which counts new contents, when it last wrote an index for this upload.
	flushed int64
}

type listerStep func(*lister) error

const (
	// A file of up to smallFile takes less time to write than a goroutine takes to start and to grow its stack.
	smallFile, stepsPerBatch = 16 << 10, 128
	// contentsPerIndex bounds kopia's memory, which is about 500 bytes for each content until it has written an index.
	contentsPerIndex = 100_000
	// byContent splits an object so that the next backup can reuse the parts that have not changed.
	byContent = "DYNAMIC-256K-BUZHASH"
)

func (u *uploader) storeTree(from *transfer.Reader, root *snapshotfs.DirManifestBuilder) (object.ID, error) {
	var length counter
	index, err := u.put(object.WriterOptions{Splitter: byContent}, func(w io.Writer) error {
		out := bufio.NewWriter(io.MultiWriter(w, &length))
		l := &lister{
			uploader: u, index: json.NewEncoder(out), open: []*directoryWriter{{}}, linked: map[int]linkedFile{},
		}
		t, listed := &treeUpload{uploader: u, batches: make(chan []listerStep, writers)}, make(chan struct{})
		go func() {
			defer close(listed)
			for batch := range t.batches {
				for i := 0; i < len(batch) && u.ctx.Err() == nil; i++ {
					if err := batch[i](l); err != nil {
						u.failed(err)
					}
				}
			}
		}()
		err := from.Tree(t)
		t.endBatch()
		close(t.batches)
		<-listed
		for _, files := range l.open[0].run.Build(0, "").Entries {
			root.AddEntry(files)
		}
		return cmp.Or(context.Cause(u.ctx), err, out.Flush())
	})
	root.AddEntry(privateFile(indexName, index, int64(length), 0))
	return index, err
}

type counter int64

func (c *counter) Write(data []byte) (int, error) {
	*c += counter(len(data))
	return len(data), nil
}

func (t *treeUpload) Enter(e tree.Entry) error {
	switch {
	case t.entry != nil:
		return tree.ErrMalformed
	case e.IsDir():
		t.queue(func(l *lister) error { return l.enter(&e) })
		return context.Cause(t.ctx)
	case e.HasData():
		t.file = t.newFile(e.Size, object.EmptyID)
	}
	t.entry = &e
	return context.Cause(t.ctx)
}

func (t *treeUpload) WriteAt(data []byte, offset int64) (int, error) {
	if t.file == nil {
		return 0, tree.ErrMalformed
	}
	return t.file.WriteAt(data, offset)
}

func (t *treeUpload) Leave() error {
	if revision := t.to.ContentManager().Revision(); revision-t.flushed >= contentsPerIndex {
		t.flushed = revision
		if err := t.to.Flush(t.ctx); err != nil {
			return err
		}
		filterIndexes(t.to.ContentReader())
	}
	e, data := t.entry, known(object.EmptyID, nil)
	switch {
	case e == nil:
		t.queue((*lister).leave)
		return nil
	case t.file != nil && t.file.data != nil && e.Size <= smallFile:
		data = t.chunkInBatch(t.file.data)
	case t.file != nil:
		data = t.file.write()
	case e.Type() == unix.S_IFLNK && !e.Again:
		data = t.chunkInBatch(e.Target)
	}
	t.entry, t.file = nil, nil
	t.queue(func(l *lister) error { return l.add(e, data) })
	return nil
}

func (t *treeUpload) chunkInBatch(data []byte) future {
	written := sync.OnceValues(t.chunkWriter(data))
	t.small = append(t.small, written)
	return written
}

func (t *treeUpload) queue(next listerStep) {
	if t.batch = append(t.batch, next); len(t.batch) == stepsPerBatch {
		t.endBatch()
	}
}

func (t *treeUpload) endBatch() {
	small := t.small
	written := t.start(func() (id object.ID, err error) {
		for i := 0; i < len(small) && err == nil; i++ {
			id, err = small[i]()
		}
		return id, err
	})
	t.batches <- slices.Insert(t.batch, 0, func(*lister) error {
		_, err := written()
		return err
	})
	t.batch, t.small = nil, nil
}

// lister writes the index, and the directories through which kopia sees the files and keeps their objects.
type lister struct {
	*uploader
	index *json.Encoder
	// open are the directories that the upload is in, and deep counts those beyond maxDepth.
	open      []*directoryWriter
	deep      int
	flattened int
	linked    map[int]linkedFile
}

// linkedFile is the data of a file that has hard links.
type linkedFile struct {
	id   object.ID
	size int64
}

func (l *lister) describe(e *tree.Entry, kind snapshot.EntryType) *snapshot.DirEntry {
	name := cmp.Or(string(e.Name), filesName)
	if !utf8.ValidString(name) {
		name = url.PathEscape(name)
	}
	if l.deep > 0 {
		l.flattened++
		name = fmt.Sprintf("%d-%.50s", l.flattened, name)
	}
	mode := (&tar.Header{Mode: int64(e.Mode &^ unix.S_IFMT)}).FileInfo().Mode() // Go numbers the set-id bits otherwise
	return &snapshot.DirEntry{
		Name: name, Type: kind, Permissions: snapshot.Permissions(mode), UserID: e.UID, GroupID: e.GID,
		FileSize: e.Size + int64(len(e.Target)),
		ModTime:  fs.UTCTimestampFromTime(time.Unix(e.Modified[0], e.Modified[1])),
	}
}

func (l *lister) enter(e *tree.Entry) error {
	if len(l.open) > maxDepth {
		l.deep++
	} else {
		l.open = append(l.open, &directoryWriter{uploader: l.uploader, dir: l.describe(e, snapshot.EntryTypeDirectory)})
	}
	return l.index.Encode(line{Entry: e})
}

func (l *lister) leave() error {
	if l.deep > 0 {
		l.deep--
		return l.index.Encode(line{})
	}
	last := l.open[len(l.open)-1]
	l.open = l.open[:len(l.open)-1]
	if err := last.finish(); err != nil {
		return err
	}
	return cmp.Or(l.open[len(l.open)-1].add(last.dir), l.index.Encode(line{}))
}

func (l *lister) add(e *tree.Entry, data future) error {
	id, err := data()
	if err != nil {
		return err
	}
	listed := l.describe(e, snapshot.EntryTypeFile)
	listed.ObjectID = id
	if e.Type() == unix.S_IFLNK {
		listed.Type = snapshot.EntryTypeSymlink
	}
	if e.Again {
		listed.ObjectID, listed.FileSize = l.linked[e.Link].id, l.linked[e.Link].size
	} else if e.Link != 0 {
		l.linked[e.Link] = linkedFile{id, listed.FileSize}
	}
	if listed.ObjectID != object.EmptyID { // kopia has no special files
		err = l.open[len(l.open)-1].add(listed)
	}
	return cmp.Or(err, l.index.Encode(line{e, id}))
}
