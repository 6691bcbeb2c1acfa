package pathstore

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestSplittingExtentsLosesNoByte(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var all []changes.Extent
		for i, length := range rapid.SliceOfN(rapid.Int64Range(1, 9), 0, 6).Draw(t, "lengths") {
			all = append(all, changes.Extent{Offset: int64(10 * i), Length: length})
		}
		bytes := rapid.Int64Range(1, 40).Draw(t, "bytes")
		head, tail := splitExtents(slices.Clone(all), bytes)
		if changes.Covered(head) != min(bytes, changes.Covered(all)) || len(changes.Common(head, tail)) > 0 ||
			!slices.Equal(changes.Join(slices.Concat(head, tail)), all) {
			t.Fatalf("%v became %v and %v", all, head, tail)
		}
	})
}

func TestASweepLeavesOnlyWhatWasWrittenBehindIt(t *testing.T) {
	const size, write = 3 * sweepStep, `for block in $2; do
		dd if=/dev/urandom of="$1" bs=4k seek=$block count=1 oflag=direct; done`
	path := filepath.Join(harness.Dir(t), "image")
	harness.Shell(t, machine.Local, `truncate -s 24M "$1" "$1.copy"`, path)
	from, err := os.Open(path)
	harness.Must(t, err)
	defer from.Close()
	copied, err := os.OpenFile(path+".copy", os.O_RDWR, 0)
	harness.Must(t, err)
	defer copied.Close()
	harness.Must(t, loop.Borrow(path, func(device string) {
		harness.Shell(t, machine.Local, write, device, "0 2500")
		log, err := writelog.Follow(path)
		harness.Must(t, err)
		defer log.Close()
		image := &imageCopy{source: source{Shape: Shape{Size: size}}, from: from, log: log}
		image.stale = image.whole()
		to := changes.Sparse{File: copied, Write: func(offset int64, data []byte) error {
			if offset == 2500*changes.BlockSize { // which is in the second step
				harness.Shell(t, machine.Local, write, device, "1 2501 5000")
			}
			return changes.Into(copied)(offset, data)
		}}
		waiting := &imageCopy{source: image.source, stale: image.whole()}
		waiting.log, err = writelog.Follow(path)
		harness.Must(t, err)
		defer waiting.log.Close()
		harness.Must(t, (&catchUp{images: []*imageCopy{image, waiting}}).sweep(t.Context(), image, to))
		if !slices.Equal(waiting.stale, image.whole()) {
			t.Errorf("of another image in the set, only %v is still to be sent", waiting.stale)
		}
		want := []changes.Extent{{Offset: 4096, Length: 4096}, {Offset: 2501 * 4096, Length: 4096}}
		if !slices.Equal(image.stale, want) {
			t.Errorf("the sweep left %v, want %v", image.stale, want)
		}
		harness.Must(t, image.patch(t.Context(), to))
		harness.Shell(t, machine.Local, `cmp "$1" "$1.copy"`, path)
	}))
}
