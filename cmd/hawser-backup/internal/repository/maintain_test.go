package repository

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// maintainFor runs six rounds a day, as a server does, and returns their errors.
func (r rig) maintainFor(span time.Duration) (err error) {
	for range span / (4 * time.Hour) {
		err = errors.Join(err, r.Maintain(r.t.Context()))
		*r.ahead += 4 * time.Hour
	}
	return err
}

func (r rig) requestsOfADay() int64 {
	server, counts := r.counting()
	must(r.t, server.maintainFor(day))
	return counts.requests.Load()
}

func TestMaintenanceCostsWhatChangedAndNotTheVolumesSize(t *testing.T) {
	for name, c := range map[string]struct{ size, written int64 }{
		"Small": {1, 1}, "Sparse": {1600, 1}, "Written": {1600, 160},
	} {
		t.Run(name, func(t *testing.T) {
			r, header, base := startInMemory(t), transfer.Header{Size: c.size * chunkSize * fanOut}, ""
			model := image{}
			for segment := range c.written {
				model[segment*chunkSize*fanOut] = fmt.Sprintf("%4096d", segment)
			}
			var busiest int64
			changes := model
			for _, letter := range "abcde" {
				must(t, r.store(idOf(letter), base, header, changes.send))
				busiest, base = max(busiest, r.requestsOfADay()), idOf(letter).Name
				changes = image{0: string(noise(byte(letter), blockSize))}
				if letter != 'e' {
					model[0] = changes[0]
				}
			}
			must(t, r.maintainFor(5*day))
			idle := r.requestsOfADay()
			t.Logf("a day costs up to %d requests, and %d once nothing changes", busiest, idle)
			if busiest > 200 || idle > 30 { // of which 24 are the target's, however many repositories it has
				t.Error("that is too many")
			}
			r.want(idOf('e'), model)
		})
	}
}

// failUpload leaves packs that no index names, and returns them.
func (r rig) failUpload(letter rune) []string {
	return r.added("p*", func() {
		before := len(r.blobs("p*"))
		err := r.store(idOf(letter), "", transfer.Header{Size: 32 * chunkSize}, func(to *transfer.Writer) error {
			_, err := to.WriteAt(noise(byte(letter), 24*chunkSize), 0)
			for err == nil && len(r.blobs("p*")) == before {
				time.Sleep(10 * time.Millisecond)
			}
			return errors.New("the source has failed")
		})
		if err == nil {
			r.t.Fatal("the upload succeeded")
		}
	})
}

func TestASettledRepositoryIsMaintainedAgainWhenItChanges(t *testing.T) {
	for name, change := range map[string]func(r rig, first []string) []string{
		"FailedUpload": func(r rig, _ []string) []string { return r.failUpload('c') },
		"Deletion": func(r rig, first []string) []string {
			must(r.t, r.Delete(r.t.Context(), idOf('a')))
			return first
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, large := startInMemory(t), image{}
			_, _ = large.WriteAt(noise(1, 13*chunkSize), 0)
			first := r.added("p*", func() { must(t, r.store(idOf('a'), "", transfer.Header{Size: 13 * chunkSize}, large.send)) })
			r.backUp('b', chunks(2))
			must(t, r.maintainFor(6*day))
			if r.upkeep(volume).Settled.IsZero() {
				t.Fatal("the repository has not settled")
			}
			r.maintainUntilGone(change(r, first))
			r.want(idOf('b'), chunks(2))
		})
	}
}

// The directory, the tree's index and the list of segments each take several contents.
func TestCollectionKeepsAllPartsOfLargeDirectoriesAndLists(t *testing.T) {
	r, files, sparse := startInMemory(t), folder{}, chunks(1)
	for i := range 2*heldEntries + 1 {
		files[fmt.Sprintf("%0200d", i)] = []byte(fmt.Sprint(i))
	}
	must(t, r.store(idOf('a'), "", transfer.Header{Files: true}, files.send))
	must(t, r.store(idOf('b'), "", transfer.Header{Size: 1 << 40}, sparse.send))
	garbage := r.added("p*", func() { r.backUp('c', chunks(7)) })
	must(t, r.Delete(t.Context(), idOf('c')))
	r.maintainUntilGone(garbage)
	must(t, r.maintainFor(8*day))
	r.wantFolder('a', files)
	r.want(idOf('b'), sparse)
	for _, letter := range "ab" {
		if found, err := r.Find(t.Context(), idOf(letter)); err != nil || found.Damage != "" {
			t.Errorf("%c has the damage %q, error %v", letter, found.Damage, err)
		}
	}
}
