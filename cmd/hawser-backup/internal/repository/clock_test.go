package repository

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/data/transfer"
)

const day = 24 * time.Hour

// wrongBy returns another server of the same target, whose clock is wrong.
func (r rig) wrongBy(offset time.Duration) rig {
	other := *r.Target
	other.dir, other.now = r.t.TempDir(), func() time.Time { return r.now().Add(offset) }
	return rig{Target: &other, t: r.t, ahead: r.ahead}
}

func TestAMaintainerWithAWrongClockLeavesAnUploadAlone(t *testing.T) {
	r, data := start(t), image{}
	r.checkpointEvery = time.Hour
	dir := t.TempDir()
	_, _ = data.WriteAt(noise(1, 32*chunkSize), 0)
	var refusal error
	err := r.store(idOf('a'), "", transfer.Header{Size: 32 * chunkSize}, func(to *transfer.Writer) error {
		err := data.send(to)
		for err == nil && len(r.blobs("p*")) == 0 {
			time.Sleep(10 * time.Millisecond)
		}
		for round := range time.Duration(3) { // the first is a bid, and the second deletes no pack
			maintainer := r.wrongBy(5*day + round*25*time.Hour)
			maintainer.dir = dir
			refusal = maintainer.Maintain(t.Context())
		}
		return err
	})
	must(t, err)
	r.want(idOf('a'), data)
	if refusal == nil || !strings.Contains(refusal.Error(), "clock") || strings.Contains(refusal.Error(), "damaged") {
		t.Errorf("the maintainer said %v", refusal)
	}
}

func TestABackupIsDeletedWhateverTheClocks(t *testing.T) {
	r := start(t)
	r.wrongBy(365*day).backUp('a', chunks(1))
	r.backUp('b', chunks(2))
	*r.ahead = 365 * day // the target's clock too
	r.backUp('c', chunks(3))
	*r.ahead = 0
	must(t, errors.Join(r.Delete(t.Context(), idOf('a')), r.wrongBy(-day).Delete(t.Context(), idOf('b')),
		r.Delete(t.Context(), idOf('c'))))
	r.wantListed("")
}

// kopia prefers the latest entry of a chunk, even if that says that the chunk has been collected.
func TestAServerWhoseClockIsBehindSendsACollectedChunkAgain(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	r.backUp('k', chunks(2)) // which keeps the repository
	must(t, r.Delete(t.Context(), idOf('a')))
	for range 5 {
		*r.ahead += 25 * time.Hour
		must(t, r.maintain(t.Context(), volume))
	}
	r.wrongBy(-30*day).backUp('b', chunks(1))
	r.want(idOf('b'), chunks(1))
}
