package repository

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

var monthly = Turn{OlderThan: 24 * day, Bytes: 1 << 40, For: time.Hour}

// startWithPacks makes the backups a, b and c, a day apart. Each shares the chunks of the last, and adds a pack.
func startWithPacks(t *testing.T) (r rig, packs []string) {
	r = start(t)
	r.checkpointEvery = time.Hour
	for i, letter := range "abc" {
		packs = append(packs, r.added("p*", func() { r.backUp(letter, chunks([]byte{1, 2, 3}[:i+1]...)) })...)
		*r.ahead += day
	}
	if len(packs) != 3 {
		t.Fatalf("the packs are %v", packs)
	}
	return r, packs
}

// rot changes a pack's chunk of noise. The first pack also has a chunk of zeros, which may come before it.
func rot(pack string) error {
	data, err := os.ReadFile(pack)
	if err != nil {
		return err
	}
	data[len(data)/2] ^= 1
	return os.WriteFile(pack, data, 0o600)
}

func (r rig) readBack(turn Turn) backup.Reading {
	r.t.Helper()
	done, err := r.ReadBack(r.t.Context(), volume, turn)
	must(r.t, err)
	return done
}

// wantVerified takes for each backup, oldest first, how many days ago it was verified, or -1 for never.
// It asks a server that has no files of its own, as one in a new cluster.
func (r rig) wantVerified(want ...int) []backup.Backup {
	r.t.Helper()
	all, err := r.wrongBy(0).List(r.t.Context())
	slices.SortFunc(all, func(a, b backup.Backup) int { return strings.Compare(a.ID, b.ID) })
	var got []int
	for _, b := range all {
		if got = append(got, -1); !b.Verified.IsZero() {
			got[len(got)-1] = int(r.now().Sub(b.Verified) / day)
		}
	}
	if !slices.Equal(got, want) || err != nil {
		r.t.Fatalf("the backups were verified %v days ago, error %v; want %v", got, err, want)
	}
	return all
}

func TestAReadBackReadsSharedDataOnceAndAgainWhenItIsDue(t *testing.T) {
	r, packs := startWithPacks(t)
	newest := r.wantVerified(-1, -1, -1)[2]
	if age := r.now().Sub(newest.UnreadSince); age < 3*day || age > 4*day {
		t.Errorf("the newest backup's oldest data is %v old", age)
	}
	first, again := r.readBack(monthly), r.readBack(monthly)
	if data := first.Bytes - again.Bytes; data < 3*60<<10 || data > newest.RepositoryBytes || first.More {
		t.Errorf("it read %d bytes of data, of %d", data, newest.RepositoryBytes)
	}
	r.wantVerified(0, 0, 0)

	// No backup gets old, but the data that they share does.
	*r.ahead += 20 * day
	r.backUp('d', chunks(1, 2, 3, 4))
	must(t, errors.Join(r.Delete(t.Context(), idOf('a')), r.Delete(t.Context(), idOf('b')), rot(packs[0])))
	r.readBack(monthly)
	r.wantVerified(20, 20)
	r.wantListed("cd")
	*r.ahead += 5 * day
	if found := r.readBack(monthly).Backups; len(found) != 2 || found[0].Damage == "" || found[1].Damage == "" {
		t.Errorf("the reading gave %+v", found)
	}
	r.wantListed("CD")
	r.wantVerified(25, 25)

	r.backUp('e', chunks(1, 2, 3, 4))
	r.want(idOf('e'), chunks(1, 2, 3, 4))
	r.wantListed("cde")
	r.readBack(monthly)
	r.wantVerified(0, 5, 5)
}

func TestRotDamagesOnlyTheBackupsThatNeedIt(t *testing.T) {
	r, packs := startWithPacks(t)
	r.checkpointEvery = 0
	must(t, rot(packs[1]))
	r.readBack(monthly)
	r.wantListed("BCa")
	r.wantVerified(0, -1, -1)
}

func TestAReadBackGoesOnWhereALimitOrAKillStoppedIt(t *testing.T) {
	r, packs := startWithPacks(t)
	if done := r.readBack(Turn{OlderThan: day, Bytes: 1}); !done.More {
		t.Errorf("a turn for one byte gave %+v", done)
	}
	r.wantVerified(0, -1, -1)

	killed := r.wrongBy(0)
	ctx, kill := context.WithCancel(t.Context())
	defer kill()
	before, _ := os.ReadFile(r.blobs(ledgerBlob)[0])
	killed.checkpointEvery, killed.diskNow = 0, func() time.Time {
		if now, _ := os.ReadFile(r.blobs(ledgerBlob)[0]); !bytes.Equal(now, before) {
			kill()
		}
		return r.now()
	}
	if _, err := killed.ReadBack(ctx, volume, monthly); err == nil {
		t.Error("the kill came too late")
	}
	r.wantVerified(0, 0, -1)

	must(t, errors.Join(rot(packs[0]), rot(packs[1]))) // which shows if they are read again
	if done := r.readBack(Turn{OlderThan: day, Bytes: 1}); done.More {
		t.Errorf("the last turn gave %+v", done)
	}
	r.wantVerified(0, 0, 0)
	r.wantListed("abc")
}

func TestATargetThatFailsDuringAReadBackIsNotDamaged(t *testing.T) {
	r, packs := startWithPacks(t)
	failing := r.wrongBy(0)
	failing.diskNow = func() time.Time { // at the first write, a pack stops answering
		if _, err := os.Stat(packs[1] + ".away"); err != nil {
			must(t, errors.Join(os.Rename(packs[1], packs[1]+".away"), os.Symlink(packs[1], packs[1])))
		}
		return r.now()
	}
	if _, err := failing.ReadBack(t.Context(), volume, monthly); fault.Of(err) != fault.Unavailable {
		t.Errorf("got %v", err)
	}
	must(t, os.Rename(packs[1]+".away", packs[1]))
	if notes := r.blobs(suspectNote + "*"); len(notes) > 0 {
		t.Errorf("it left %v", notes)
	}
	r.wantVerified(-1, -1, -1)
}

func TestAVerifyCountsForItsBackupAndNotForOneThatTakesItsName(t *testing.T) {
	r, _ := startWithPacks(t)
	must(t, transfer.Write(io.Discard, func(to *transfer.Writer) error {
		return r.wrongBy(400*day).Verify(t.Context(), idOf('b'), to)
	}))
	*r.ahead += day
	r.wantVerified(-1, 1, -1)
	r.backUp('b', chunks(9))
	r.wantVerified(-1, -1, -1)
}

func TestALedgerThatIsForgedOrFromTheFutureVouchesForNothing(t *testing.T) {
	r, packs := startWithPacks(t)
	r.readBack(monthly)
	file := r.blobs(ledgerBlob)[0]
	signed, err := os.ReadFile(file)
	must(t, errors.Join(err, os.WriteFile(file, append(signed, ' '), 0o600)))
	r.wantVerified(-1, -1, -1)

	*r.ahead += 400 * day
	r.readBack(monthly)
	*r.ahead -= 400 * day
	must(t, rot(packs[2]))
	r.readBack(monthly)
	r.wantListed("Cab")
	r.wantVerified(0, 0, -1)
}
