package repository

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/kopia/kopia/fs"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/snapshot"
	"github.com/kopia/kopia/snapshot/snapshotfs"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// startInMemory suits tests that write thousands of blobs, each of which is synced.
func startInMemory(t *testing.T) rig {
	r := startOnDisk(t, `mount -t tmpfs target "$1"`)
	r.dir, r.checkpointEvery = r.Path+"/server", day
	return r
}

// traffic counts the requests that a bucket would get, and the bytes that they fetch.
type traffic struct{ requests, fetched atomic.Int64 }

// watched calls before ahead of each request, which fails if before does.
type watched struct {
	blob.Storage
	before func(verb string, id blob.ID) error
	*traffic
}

func (w watched) do(verb string, id blob.ID, request func() error) error {
	w.requests.Add(1)
	if err := w.before(verb, id); err != nil {
		return err
	}
	return request()
}

func (w watched) GetBlob(ctx context.Context, id blob.ID, offset, length int64, to blob.OutputBuffer) error {
	defer func() { w.fetched.Add(int64(to.Length())) }()
	return w.do("get", id, func() error { return w.Storage.GetBlob(ctx, id, offset, length, to) })
}

func (w watched) GetMetadata(ctx context.Context, id blob.ID) (blob.Metadata, error) {
	w.requests.Add(1)
	return w.Storage.GetMetadata(ctx, id)
}

func (w watched) ListBlobs(ctx context.Context, prefix blob.ID, visit func(blob.Metadata) error) error {
	return w.do("list", prefix, func() error { return w.Storage.ListBlobs(ctx, prefix, visit) })
}

func (w watched) PutBlob(ctx context.Context, id blob.ID, data blob.Bytes, options blob.PutOptions) error {
	return w.do("put", id, func() error { return w.Storage.PutBlob(ctx, id, data, options) })
}

func (w watched) DeleteBlob(ctx context.Context, id blob.ID) error {
	return w.do("delete", id, func() error { return w.Storage.DeleteBlob(ctx, id) })
}

// watching returns the same server, with its requests watched.
func (r rig) watching(before func(verb string, id blob.ID) error) (rig, *traffic) {
	counts, server := new(traffic), r.wrongBy(0)
	server.dir = r.dir
	server.intercept = func(storage blob.Storage) blob.Storage { return watched{storage, before, counts} }
	return server, counts
}

func (r rig) counting() (rig, *traffic) {
	return r.watching(func(string, blob.ID) error { return nil })
}

// folder is one directory of files, by name.
type folder map[string][]byte

func (f folder) send(to *transfer.Writer) error {
	err := to.Enter(tree.Entry{Mode: unix.S_IFDIR | 0o700})
	for _, name := range slices.Sorted(maps.Keys(f)) {
		err = errors.Join(err, to.Enter(tree.Entry{Name: []byte(name), Mode: unix.S_IFREG | 0o600, Size: int64(len(f[name]))}))
		_, writeErr := to.WriteAt(f[name], 0)
		err = errors.Join(err, writeErr, to.Leave())
	}
	return errors.Join(err, to.Leave())
}

// wantFolder returns the size of the files.
func (r rig) wantFolder(letter rune, want folder) int64 {
	r.t.Helper()
	var got, all bytes.Buffer
	must(r.t, r.read(idOf(letter), func(from *transfer.Reader) error { return from.Tree(dataOf{&got}) }))
	for _, name := range slices.Sorted(maps.Keys(want)) {
		all.Write(want[name])
	}
	if !bytes.Equal(got.Bytes(), all.Bytes()) {
		r.t.Fatalf("the files of %c differ", letter)
	}
	return int64(all.Len())
}

func wantCheap(t *testing.T, counts *traffic, data, requests int64) {
	t.Helper()
	t.Logf("%d requests fetched %.2f times the data", counts.requests.Load(), float64(counts.fetched.Load())/float64(data))
	if counts.fetched.Load() > data*3/2 || counts.requests.Load() > requests {
		t.Errorf("that is more than 1.5 times, or than %d requests", requests)
	}
}

func TestARestoreOfFilesFetchesLittleMoreThanItsData(t *testing.T) {
	for name, c := range map[string]struct {
		backups, added, keepOneIn int
		requests                  int64
	}{"Renamed": {1, 3000, 1, 2000}, "Added": {6, 100, 1, 150}, "MostlyDeleted": {1, 900, 6, 200}} {
		t.Run(name, func(t *testing.T) {
			r, random, files := startInMemory(t), rand.NewChaCha8([32]byte{}), folder{}
			for i := range c.backups {
				for range c.added {
					data := make([]byte, 16<<10)
					_, _ = random.Read(data)
					files[fmt.Sprint(random.Uint64())] = data
				}
				must(t, r.store(idOf('a'+rune(i)), "", transfer.Header{Files: true}, files.send))
			}
			renamed := folder{}
			for i, name := range slices.Sorted(maps.Keys(files)) {
				if i%c.keepOneIn == 0 {
					renamed[fmt.Sprint(random.Uint64())] = files[name]
				}
			}
			must(t, r.store(idOf('z'), "", transfer.Header{Files: true}, renamed.send))
			server, counts := r.counting()
			wantCheap(t, counts, server.wantFolder('z', renamed), c.requests)
		})
	}
}

func TestARestoreOfAnImageFetchesLittleMoreThanItsData(t *testing.T) {
	r, model, base := startInMemory(t), image{}, ""
	const segments = 200
	for round, letter := range "abcd" { // each rewrites a part of what the one before it wrote
		changes, data := image{}, noise(byte(round), segments*32<<10)
		for i := 0; i < segments; i += 5 << round {
			_, _ = changes.WriteAt(data[i*32<<10:][:32<<10], int64(i)*chunkSize*fanOut)
		}
		maps.Copy(model, changes)
		must(t, r.store(idOf(letter), base, transfer.Header{Size: segments * chunkSize * fanOut}, changes.send))
		base = idOf(letter).Name
	}
	server, counts := r.counting()
	server.want(idOf('d'), model)
	wantCheap(t, counts, int64(len(model))*blockSize, 130)
}

func TestKopiaReadsADirectoryThatWasWrittenInRuns(t *testing.T) {
	r, files := startInMemory(t), folder{}
	for i := range 2*heldEntries + 1 {
		files[fmt.Sprintf("%0200d", i)] = []byte{byte(i%7 + 1)}
	}
	must(t, r.store(idOf('a'), "", transfer.Header{Files: true}, files.send))
	must(t, r.withSession(t.Context(), volume, reading, func(ctx context.Context, s *session) error {
		saved, err := snapshot.ListSnapshots(ctx, s, snapshot.SourceInfo{Host: client, UserName: client, Path: "/volume"})
		must(t, err)
		dir, err := snapshotfs.GetNestedEntry(ctx, snapshotfs.EntryFromDirEntry(s, saved[0].RootEntry), []string{filesName})
		must(t, err)
		entries, err := fs.GetAllEntries(ctx, dir.(fs.Directory))
		if counted := saved[0].RootEntry.DirSummary.TotalFileCount; len(entries) != len(files) || int(counted) != len(files)+1 {
			t.Errorf("kopia sees %d files and counts %d, with the index", len(entries), counted)
		}
		return err
	}))
	r.wantFolder('a', files)
}
