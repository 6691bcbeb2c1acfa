package promises

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/test/harness"
)

// A writer overwrites blocks in place, in an order that its count fixes, all through a copy without reflinks.
// So the copy must hold exactly the first N writes, for some N.
func TestSnapshotOfARunningVolumeIsOneInstant(t *testing.T) {
	const block, blocks = 4096, 16 << 10
	r, _ := startOnPool(t, "ext4", "2G", "")
	r.Setup.Size = 128 * harness.MiB
	pod := r.Volume(t, harness.Claim{}).Mount(t, r.Node)
	filled := harness.Pattern("old", block*blocks)
	harness.Must(t, r.Node.Machine.WriteAt(pod.DataPath(), 0, filled))
	order := func() func() int {
		random := rand.New(rand.NewPCG(1, 0))
		return func() int { return block * random.IntN(blocks) }
	}
	const mark = "write no"
	record := func(n uint64) []byte { return binary.BigEndian.AppendUint64([]byte(mark), n) }

	var done atomic.Bool
	var synced atomic.Uint64
	var writer errgroup.Group
	writer.Go(func() error {
		file, err := os.OpenFile(pod.DataPath(), os.O_WRONLY|os.O_SYNC, 0)
		for next := order(); err == nil && !done.Load(); synced.Add(1) {
			_, err = file.WriteAt(record(synced.Load()+1), int64(next()))
		}
		return errors.Join(err, file.Close())
	})
	defer func() { done.Store(true); harness.Must(t, writer.Wait()) }()

	for range 3 {
		before := synced.Load()
		taken, err := pod.Volume.Snapshot(t.Context(), "")
		harness.Must(t, err)
		copied := r.Volume(t, harness.Claim{FromSnapshot: taken.GetSnapshotId()}).Mount(t, r.Node)
		got, err := os.ReadFile(copied.DataPath())
		harness.Must(t, err)
		var last uint64
		for at := 0; at < len(got); at += block {
			if string(got[at:][:len(mark)]) == mark {
				last = max(last, binary.BigEndian.Uint64(got[at+len(mark):]))
			}
		}
		want, next := append([]byte(nil), filled...), order()
		for n := range last {
			copy(want[next():], record(n+1))
		}
		if string(got) != string(want) || last < before {
			t.Errorf("the copy is not the instant after write %d; %d were synced before it", last, before)
		}
	}
	if log := r.Node.Log(); strings.Contains(log, "cannot be tracked") {
		t.Error("the volume was frozen for the whole copy")
	}
}
