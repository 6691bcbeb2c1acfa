package repository

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/snapshot"
	"github.com/kopia/kopia/snapshot/policy"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

const blockSize = changes.BlockSize

var volume = strings.Repeat("v", 24)

// rig is a target whose clock the test moves.
type rig struct {
	*Target
	t     *testing.T
	ahead *time.Duration
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T) rig { return startIn(t, t.TempDir()) }

func startIn(t *testing.T, path string) rig {
	t.Parallel()
	r := rig{t: t, ahead: new(time.Duration), Target: &Target{
		Target: backup.Target{Name: "t", Path: path}, dir: t.TempDir(),
		secrets: map[string]string{passphraseKey: "secret"}, checkpointEvery: time.Millisecond,
	}}
	r.now = func() time.Time { return time.Now().Add(*r.ahead) }
	r.diskNow = r.now
	_, err := r.Prepare(t.Context(), idOf('a'))
	must(t, err)
	return r
}

func idOf(letter rune) backup.ID {
	return backup.ID{Target: "t", Store: "s", Repository: volume, Name: strings.Repeat(string(letter), 24)}
}

func (r rig) store(id backup.ID, base string, header transfer.Header, send func(*transfer.Writer) error) error {
	header.Changes = base != ""
	stream := transfer.Pipe(r.t.Context(), func(_ context.Context, out io.Writer) error {
		return transfer.Write(out, func(to *transfer.Writer) error { return errors.Join(to.Begin(header), send(to)) })
	})
	defer stream.Close()
	request := backup.Request{ID: id, Base: base, Backup: backup.Backup{ID: id.String(), Created: r.now()}}
	return r.Store(r.t.Context(), request, stream)
}

// image holds the 4 KiB blocks that are not zeros.
type image map[int64]string

func (i image) WriteAt(data []byte, offset int64) (int, error) {
	for n := 0; n < len(data); n += blockSize {
		i[offset+int64(n)] = string(data[n : n+blockSize])
	}
	return len(data), nil
}

func (i image) send(to *transfer.Writer) (err error) {
	for _, offset := range slices.Sorted(maps.Keys(i)) {
		if _, err = to.WriteAt([]byte(i[offset]), offset); err != nil {
			break
		}
	}
	return err
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func (r rig) read(id backup.ID, read func(*transfer.Reader) error) error {
	stream := transfer.Pipe(r.t.Context(), func(ctx context.Context, out io.Writer) error {
		return transfer.Write(out, func(to *transfer.Writer) error { return r.Restore(ctx, id, to) })
	})
	defer stream.Close()
	from, err := transfer.NewReader(stream)
	if err != nil {
		return err
	}
	return read(from)
}

func (r rig) want(id backup.ID, want image) {
	r.t.Helper()
	got := image{}
	must(r.t, r.read(id, func(from *transfer.Reader) error { return from.Blocks(got) }))
	if !maps.Equal(got, want) {
		r.t.Fatalf("%v has %d blocks, which differ from the %d that it was given", id, len(got), len(want))
	}
}

func TestChangesAtAnyOffsetOfASparseImageComeBack(t *testing.T) {
	r, random := start(t), rand.New(rand.NewPCG(1, 0))
	const size = 1<<40 + 3*blockSize
	model, base := image{}, ""
	for _, letter := range "abc" {
		changes := image{}
		for i := range 40 { // around the edges of chunks, of segments and of the image
			edge := []int64{0, chunkSize, chunkSize * fanOut, 1 << 39, size}[random.IntN(5)]
			offset := min(max(0, edge+int64(random.IntN(8)-4)*blockSize), size-blockSize)
			changes[offset] = string(noise(byte(letter)+byte(i), blockSize))
			model[offset] = changes[offset]
			if random.IntN(3) == 0 {
				changes[offset] = string(make([]byte, blockSize))
				delete(model, offset)
			}
		}
		must(t, r.store(idOf(letter), base, transfer.Header{Size: size}, changes.send))
		r.want(idOf(letter), model)
		base = idOf(letter).Name
	}
}

func TestBackupIsRefusedIfItsBaseGoesMeanwhile(t *testing.T) {
	r, header := start(t), transfer.Header{Size: 8 * chunkSize}
	must(t, r.store(idOf('a'), "", header, image{}.send))
	err := r.store(idOf('b'), idOf('a').Name, header, func(to *transfer.Writer) error {
		_, err := to.WriteAt(noise(1, 4*chunkSize), 0) // which returns once the upload is under way
		return errors.Join(err, r.Delete(t.Context(), idOf('a')))
	})
	if _, findErr := r.Find(t.Context(), idOf('b')); fault.Of(err) != fault.Busy || fault.Of(findErr) != fault.NotFound {
		t.Errorf("got %v, and then %v", err, findErr)
	}
}

func TestNeitherCheckpointsNorRetentionDeleteABackup(t *testing.T) {
	r := start(t)
	for _, letter := range "abc" {
		data := image{}
		_, _ = data.WriteAt(noise(byte(letter), 4*chunkSize), 0)
		must(t, r.store(idOf(letter), "", transfer.Header{Size: 4 * chunkSize}, data.send))
	}
	none, one := policy.OptionalInt(0), policy.OptionalInt(1)
	keepOne := policy.RetentionPolicy{
		KeepLatest: &one, KeepHourly: &none, KeepDaily: &none, KeepWeekly: &none, KeepMonthly: &none, KeepAnnual: &none,
	}
	must(t, r.withSession(t.Context(), volume, writing, func(ctx context.Context, s *session) error {
		return s.write(ctx, func(ctx context.Context, w repo.DirectRepositoryWriter) error {
			source := snapshot.SourceInfo{Host: client, UserName: client, Path: "/volume"}
			must(t, policy.SetPolicy(ctx, w, source, &policy.Policy{RetentionPolicy: keepOne}))
			_, err := policy.ApplyRetentionPolicy(ctx, w, source, true)
			return err
		})
	}))
	if all, err := r.List(t.Context()); len(all) != 3 || err != nil {
		t.Errorf("%d backups are left, error %v", len(all), err)
	}
}

// files returns the size of the target, and a description that changes when anything in it does.
func (r rig) files() (size int64, all string) {
	must(r.t, filepath.Walk(r.Path, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Name() != reserveEntry+blobSuffix {
			size, all = size+info.Size(), all+fmt.Sprintln(path, info.Size(), info.ModTime())
		}
		return err
	}))
	return size, all
}

// deepTree has one file below maxDepth, which only its place in kopia's directories keeps from collection.
func deepTree(to *transfer.Writer) (err error) {
	for depth := range 2 * maxDepth {
		err = errors.Join(err, to.Enter(tree.Entry{Name: []byte("d")[:min(depth, 1)], Mode: unix.S_IFDIR | 0o700}))
	}
	err = errors.Join(err, to.Enter(tree.Entry{Name: []byte("file"), Mode: unix.S_IFREG | 0o600, Size: 3 * chunkSize}))
	_, writeErr := to.WriteAt(noise(9, 3*chunkSize), 0)
	for range 2*maxDepth + 1 {
		err = errors.Join(err, to.Leave())
	}
	return errors.Join(err, writeErr)
}

func TestSpaceComesBackAfterKopiasFullMargins(t *testing.T) {
	r, header := start(t), transfer.Header{Size: 200 * chunkSize}
	old, changes := image{}, image{}
	_, _ = old.WriteAt(noise(1, 45*chunkSize), 0)
	_, _ = old.WriteAt(noise(2, chunkSize), 100*chunkSize)
	_, _ = changes.WriteAt(make([]byte, 45*chunkSize), 0)
	must(t, r.store(idOf('a'), "", header, old.send))
	must(t, r.store(idOf('b'), idOf('a').Name, header, changes.send))
	must(t, r.store(idOf('c'), "", transfer.Header{Files: true}, deepTree))
	must(t, r.Delete(t.Context(), idOf('a')))

	// kopia leaves one pack that is partly dead.
	for size := int64(1 << 40); size > 25*chunkSize; *r.ahead += 13 * time.Hour {
		must(t, r.Maintain(t.Context()))
		if size, _ = r.files(); size < 49*chunkSize && *r.ahead < 24*time.Hour || *r.ahead > 7*24*time.Hour {
			t.Fatalf("after %v the target has %d bytes", *r.ahead, size)
		}
	}
	t.Logf("the space came back within %v", *r.ahead)
	_, before := r.files()
	maps.DeleteFunc(old, func(offset int64, _ string) bool { return offset < 45*chunkSize })
	r.want(idOf('b'), old)
	var got bytes.Buffer
	must(t, r.read(idOf('c'), func(from *transfer.Reader) error { return from.Tree(dataOf{&got}) }))
	if !bytes.Equal(got.Bytes(), noise(9, 3*chunkSize)) {
		t.Error("the deep file differs")
	}
	_, err := r.List(t.Context())
	if _, after := r.files(); after != before || err != nil {
		t.Errorf("reading changed the target, error %v", err)
	}
}

type dataOf struct{ io.Writer }

func (dataOf) Enter(tree.Entry) error                      { return nil }
func (dataOf) Leave() error                                { return nil }
func (d dataOf) WriteAt(data []byte, _ int64) (int, error) { return d.Write(data) }

func TestOneServerMaintainsAndAnotherTakesOver(t *testing.T) {
	r := start(t)
	// round has the servers look at the catalog at the same moment, and returns those that won.
	round := func(servers ...string) (winners string) {
		c, err := r.catalog(t.Context())
		must(t, err)
		for _, server := range servers {
			won, err := r.bid(t.Context(), c, volume, server)
			must(t, err)
			if won {
				winners += server
			}
		}
		*r.ahead += 4 * time.Hour
		return winners
	}
	if got := round("b", "c") + "," + round("a", "b", "c") + "," + round("a", "b", "c"); got != ",b,b" {
		t.Errorf("the winners were %q", got)
	}
	*r.ahead += bidLasts
	if got := round("c") + "," + round("b", "c") + "," + round("b", "c"); got != ",c,c" {
		t.Errorf("when b had been away, the winners were %q", got)
	}
	if bids, _ := os.ReadDir(filepath.Join(r.Path, catalogDir)); len(bids) != 4 { // with the entry, the reserve and the shards
		t.Errorf("the catalog has %v", bids)
	}
}

// Release 0.2.0 could make a repository under a mistyped passphrase.
func TestARepositoryUnderAnotherPassphraseHidesNoOther(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	r.secrets[passphraseKey] = "mistyped"
	_, err := r.create(t.Context(), place{volume: strings.Repeat("a", 24)})
	must(t, err)
	must(t, os.WriteFile(filepath.Join(r.Path, catalogDir, strings.Repeat("a", 24)+blobSuffix), nil, 0o600))
	r.secrets[passphraseKey] = "secret"
	if all, err := r.List(t.Context()); len(all) != 1 || fault.Of(err) != fault.Denied {
		t.Errorf("the target lists %v, error %v", all, err)
	}
	_, err = r.Prepare(t.Context(), backup.ID{Repository: strings.Repeat("w", 24)})
	must(t, err)
}
