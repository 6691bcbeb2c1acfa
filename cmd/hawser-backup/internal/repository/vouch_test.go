package repository

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/test/harness"
)

// flipUnseen is flip, and leaves the listing as it was.
func flipUnseen(file string) error {
	info, err := os.Stat(file)
	if err != nil {
		return err
	}
	return errors.Join(flip(file), os.Chtimes(file, info.ModTime(), info.ModTime()))
}

// listsOf makes a backup, and returns the file of the pack that holds its lists.
func (r rig) listsOf(letter rune, data image) string {
	packs := r.added("q*", func() { r.backUp(letter, data) })
	first, firstErr := os.Stat(packs[0])
	second, err := os.Stat(packs[1])
	must(r.t, errors.Join(firstErr, err))
	if second.ModTime().Before(first.ModTime()) { // the manifest comes last
		return packs[1]
	}
	return packs[0]
}

func TestABackupReadsNoListOfAnEarlierOne(t *testing.T) {
	r := startInMemory(t)
	earlier := r.listsOf('a', chunks(1, 2))
	server, _ := r.watching(func(verb string, id blob.ID) error {
		if id != "" && strings.Contains(earlier, "/"+string(id)+blobSuffix) {
			t.Errorf("the second backup asked for %s of %s", verb, id)
		}
		return nil
	})
	_, err := server.Prepare(t.Context(), idOf('b'))
	must(t, errors.Join(err, server.store(idOf('b'), "", small, chunks(1, 3).send)))
	r.wantSummarized()
}

func TestRotUnderACurrentSummaryCostsOneTry(t *testing.T) {
	r, data := startInMemory(t), chunks(1, 2)
	must(t, flipUnseen(r.listsOf('a', data)))
	if err := r.store(idOf('b'), "", small, data.send); fault.Of(err) != fault.Busy {
		t.Fatalf("a backup that reuses a rotten list gave %v", err)
	}
	must(t, r.store(idOf('b'), "", small, data.send))
	r.want(idOf('b'), data)
}

func TestKeysThatRotUnderACurrentSummaryCostOneTry(t *testing.T) {
	r, data := startInMemory(t), chunks(1, 2)
	other := idOf('a') // whose repository shows that the passphrase is right
	other.Repository = strings.Repeat("w", 24)
	_, err := r.Prepare(t.Context(), other)
	must(t, err)
	r.backUp('a', data)
	each(t, append(r.blobs(formatBlob), r.blobs(spareFormat+"*")...), flipUnseen)
	_, err = r.Prepare(t.Context(), idOf('b'))
	if must(t, err); r.store(idOf('b'), "", small, data.send) == nil {
		t.Fatal("a backup was made without the keys")
	}
	_, err = r.Prepare(t.Context(), idOf('b'))
	must(t, errors.Join(err, r.store(idOf('b'), "", small, data.send)))
	r.want(idOf('b'), data)
}

func TestAPackThatIsLostDuringABackupIsInNoSummary(t *testing.T) {
	r := startInMemory(t)
	packs := r.added("p*", func() { r.backUp('a', chunks(1, 2, 3, 4)) })
	server, _ := r.watching(func(_ string, id blob.ID) error {
		if startsWithAny(id, savingNote) {
			_ = os.Remove(packs[0]) // the note is deleted later too
		}
		return nil
	})
	must(t, server.store(idOf('b'), "", small, chunks(5, 6, 7, 8).send))
	r.wantListed("Ab")
}

// BenchmarkManyBackups works in this process, with the tests' cheap scrypt and a directory as the target.
// Each backup changes one chunk of an image of 100 GiB, and no maintenance comes between them.
func BenchmarkManyBackups(b *testing.B) {
	for _, count := range []int{20, 200} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			ctx, counts, ahead := b.Context(), &traffic{}, time.Duration(0)
			t := &Target{
				Target: backup.Target{Name: "t", Path: b.TempDir()}, dir: b.TempDir(), checkpointEvery: day,
				secrets: map[string]string{passphraseKey: "secret"}, now: func() time.Time { return time.Now().Add(ahead) },
				intercept: func(s blob.Storage) blob.Storage {
					return watched{s, func(string, blob.ID) error { return nil }, counts}
				},
			}
			t.diskNow = t.now
			nth := func(n int) (id backup.ID) {
				id = idOf('a')
				id.Name = fmt.Sprintf("%c%c", 'a'+n/26, 'a'+n%26) + id.Name[2:]
				return id
			}
			backUp := func(n int) error {
				stream := transfer.Pipe(ctx, func(_ context.Context, out io.Writer) error {
					return transfer.Write(out, func(to *transfer.Writer) error {
						err := to.Begin(transfer.Header{Size: 100 << 30, Changes: n > 0})
						_, _ = to.WriteAt(noise(byte(n), chunkSize), int64(n)*100*chunkSize) // Write returns its failure
						return err
					})
				})
				defer stream.Close()
				_, err := t.Prepare(ctx, nth(n))
				described := backup.Backup{ID: nth(n).String(), Created: t.now()}
				return errors.Join(err, t.Store(ctx, backup.Request{ID: nth(n), Base: nth(max(0, n-1)).Name, Backup: described}, stream))
			}
			for n := range count {
				harness.Must(b, backUp(n))
			}
			measure := func(name string, work func() error) {
				before := counts.requests.Load()
				b.ReportMetric(harness.Timed(b, work), name+"-ms")
				b.ReportMetric(float64(counts.requests.Load()-before), name+"-requests")
			}
			b.ReportMetric(0, "ns/op")
			measure("backup", func() error { return backUp(count) })
			measure("list", func() error { _, err := t.List(ctx); return err })
			measure("restore", func() error {
				return transfer.Write(io.Discard, func(to *transfer.Writer) error { return t.Restore(ctx, nth(1), to) })
			})
			measure("delete", func() error { return t.Delete(ctx, nth(0)) })
			ahead = 2 * day
			measure("maintenance", func() error { return t.maintain(ctx, volume) })
		})
	}
}
