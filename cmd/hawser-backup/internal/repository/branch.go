package repository

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"

	"github.com/kopia/kopia/fs"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"
	"github.com/kopia/kopia/snapshot/snapshotfs"
)

// A directory may have millions of entries, and kopia's own reader and writer hold all of them in memory.

// eachChild visits the entries of a directory, or the parts of a list. It fails unless it has visited all.
func (s *session) eachChild(ctx context.Context, b branch, visit func(id object.ID, isDirectory bool)) error {
	if index, _ := b.id.IndexObjectID(); !b.isDirectory {
		parts, err := object.LoadIndexObject(ctx, s, index)
		for _, part := range parts {
			visit(part.Object, false)
		}
		return err
	}
	dir, err := s.openObject(ctx, b.id)
	if err != nil {
		return err
	}
	defer dir.Close()
	entries := json.NewDecoder(dir)
	var token json.Token
	for err == nil && token != "entries" {
		token, err = entries.Token()
	}
	if err == nil {
		token, err = entries.Token()
	}
	for err == nil && token == json.Delim('[') && entries.More() {
		var entry struct {
			Type snapshot.EntryType `json:"type"`
			ID   object.ID          `json:"obj"`
		}
		if err = entries.Decode(&entry); err == nil {
			visit(entry.ID, entry.Type == snapshot.EntryTypeDirectory)
		}
	}
	if err == nil {
		_, err = entries.Token() // More does not tell the end of the entries from a failure to read them
	}
	if err == nil {
		_, err = io.Copy(io.Discard, dir) // kopia needs the summary too
	}
	if err != nil {
		return fmt.Errorf("the directory %v: %w", b.id, err)
	}
	return nil
}

// eachOwnContent visits the contents that hold a directory or a list itself, of which a large one has several.
func (s *session) eachOwnContent(ctx context.Context, b branch, visit func(content.ID)) error {
	own := b.id
	if !b.isDirectory {
		own, _ = b.id.IndexObjectID()
	}
	contents, err := object.VerifyObject(ctx, s, own)
	for _, id := range contents {
		visit(id)
	}
	return err
}

// heldEntries is the most entries of one directory that are in memory.
const heldEntries = 2048

// directoryWriter writes one of kopia's directories. A large one is sorted only in runs, which kopia does not mind.
type directoryWriter struct {
	*uploader
	dir *snapshot.DirEntry

	run  snapshotfs.DirManifestBuilder
	held int
	// out has the earlier runs, if there are any.
	object  object.Writer
	out     *bufio.Writer
	summary fs.DirectorySummary
}

func (d *directoryWriter) add(entry *snapshot.DirEntry) (err error) {
	if d.held == heldEntries {
		err = d.writeRun()
	}
	d.run.AddEntry(entry)
	d.held++
	return err
}

func (d *directoryWriter) writeRun() error {
	separator := ","
	if d.object == nil {
		d.object = d.to.NewObjectWriter(d.ctx, object.WriterOptions{
			Prefix: "k", Compressor: compressor, MetadataCompressor: compressor, Splitter: byContent,
		})
		d.out, separator = bufio.NewWriter(d.object), `{"stream":"kopia:directory","entries":[`
		d.summary.TotalDirCount = 1
	}
	run := d.run.Build(d.dir.ModTime, "")
	d.run, d.held = snapshotfs.DirManifestBuilder{}, 0
	d.summary.TotalFileSize += run.Summary.TotalFileSize
	d.summary.TotalFileCount += run.Summary.TotalFileCount
	d.summary.TotalSymlinkCount += run.Summary.TotalSymlinkCount
	d.summary.TotalDirCount += run.Summary.TotalDirCount - 1 // each run counts the directory itself
	d.summary.MaxModTime = max(d.summary.MaxModTime, run.Summary.MaxModTime)
	array, err := json.Marshal(run.Entries)
	if err == nil {
		_, err = fmt.Fprintf(d.out, "%s%s", separator, array[1:len(array)-1])
	}
	return err
}

// finish fills in the directory's own entry.
func (d *directoryWriter) finish() error {
	if d.object == nil {
		return d.writeDirectory(d.dir, &d.run)
	}
	defer d.object.Close()
	if err := d.writeRun(); err != nil {
		return err
	}
	d.dir.DirSummary, d.dir.FileSize = new(d.summary), d.summary.TotalFileSize
	summary, err := json.Marshal(d.summary)
	_, _ = fmt.Fprintf(d.out, `],"summary":%s}`, summary) // Flush returns the error too
	if err = cmp.Or(err, d.out.Flush()); err == nil {
		d.dir.ObjectID, err = d.object.Result()
	}
	return err
}
