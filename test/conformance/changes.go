package conformance

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/test/harness"
)

const page = 4 * harness.KiB

// deltaRebuildsSnapshot does what a backup tool does: a full copy of one snapshot from its
// allocated ranges, and then an incremental one from the delta to the next.
func deltaRebuildsSnapshot(t *testing.T, r rig) {
	d := r.start(t)
	block := cmp.Or(r.TrackedBlock, page)
	r.claim.Size = max(d.Setup.Size, 32*block) // in fewer blocks, reporting them all would be within the limit
	target := d.Volume(t, r.claim).Mount(t, d.Node)
	s := scribbler{target, rand.New(rand.NewPCG(harness.StormSeed(), 0)), block, nil}
	backup := readWhole(t, target) // which is noise where an encrypted volume was never written
	old := s.scribble(t, 24, 0)
	baseID := snapshot(t, target.Volume)
	discards := 2
	if r.encrypted {
		discards = 0
	}
	changed := s.scribble(t, 5, discards)
	nextID := snapshot(t, target.Volume)
	s.scribble(t, 5, 0)
	base, next := readWhole(t, r.restore(t, d, baseID).Mount(t, d.Node)), readWhole(t, r.restore(t, d, nextID).Mount(t, d.Node))

	allocated, err := d.Controller.GetMetadataAllocated(t.Context(), &csi.GetMetadataAllocatedRequest{SnapshotId: baseID, Secrets: d.Setup.Secrets})
	harness.Must(t, err)
	if r.encrypted {
		old += 2 * max(block, harness.MiB) // its ends were made blank
	}
	wantRebuilt(t, backup, base, collect(t, allocated.Recv), 2*old)

	delta := func(from int64, perMessage int32) []*csi.BlockMetadata {
		stream, err := d.Controller.GetMetadataDelta(t.Context(), &csi.GetMetadataDeltaRequest{
			BaseSnapshotId: baseID, TargetSnapshotId: nextID, StartingOffset: from, MaxResults: perMessage, Secrets: d.Setup.Secrets,
		})
		harness.Must(t, err)
		return collect(t, stream.Recv)
	}
	ranges := delta(0, 0)
	wantRebuilt(t, backup, next, ranges, 2*changed)
	resumed := append(ranges[:1], delta(ranges[0].GetByteOffset()+ranges[0].GetSizeBytes(), 1)...)
	wantRebuilt(t, base, next, resumed, 2*changed)
}

// A scribbler changes a raw block volume at random.
type scribbler struct {
	target  *harness.Target
	random  *rand.Rand
	block   int64
	written []int64
}

// scribble makes writes, and discards of earlier ones. It returns the bytes of the backend's blocks that it touched.
func (s *scribbler) scribble(t *testing.T, writes, discards int) int64 {
	t.Helper()
	const longest = 256 * harness.KiB
	node, path := s.target.Node.Machine, s.target.Path
	touched := map[int64]bool{}
	touch := func(offset, length int64) {
		for block := offset / s.block; block*s.block < offset+length; block++ {
			touched[block] = true
		}
	}
	for range discards {
		offset := s.written[s.random.IntN(len(s.written))]
		harness.Must(t, node.Discard(path, offset, longest))
		touch(offset, longest)
	}
	for range writes {
		offset, length := page*s.random.Int64N((s.target.Volume.Capacity-longest)/page), 1+s.random.IntN(longest)
		harness.Must(t, node.WriteAt(path, offset, harness.Pattern(fmt.Sprint(offset), length)))
		touch(offset, int64(length))
		s.written = append(s.written, offset)
	}
	return int64(len(touched)) * s.block
}

func readWhole(t *testing.T, target *harness.Target) (data []byte) {
	t.Helper()
	const chunk = 4 * harness.MiB
	for offset := int64(0); offset < target.Volume.Capacity; offset += chunk {
		part, err := target.Node.Machine.ReadAt(target.Path, offset, int(min(chunk, target.Volume.Capacity-offset)))
		harness.Must(t, err)
		data = append(data, part...)
	}
	return data
}

func collect[Message interface{ GetBlockMetadata() []*csi.BlockMetadata }](t *testing.T, receive func() (Message, error)) (ranges []*csi.BlockMetadata) {
	t.Helper()
	for {
		message, err := receive()
		if errors.Is(err, io.EOF) {
			return ranges
		}
		harness.Must(t, err)
		ranges = append(ranges, message.GetBlockMetadata()...)
	}
}

// wantRebuilt copies the ranges from want into backup, which must make the two the same.
func wantRebuilt(t *testing.T, backup, want []byte, ranges []*csi.BlockMetadata, limit int64) {
	t.Helper()
	var end, total int64
	for _, r := range ranges {
		if r.GetByteOffset() < end || r.GetSizeBytes() <= 0 {
			t.Fatalf("range %v is empty, or starts before the end of the last at %d", r, end)
		}
		end = r.GetByteOffset() + r.GetSizeBytes()
		total += int64(copy(backup[r.GetByteOffset():end], want[r.GetByteOffset():end]))
	}
	if !bytes.Equal(backup, want) {
		t.Fatalf("copying the %d reported ranges does not give the snapshot", len(ranges))
	}
	if total > limit {
		t.Errorf("the ranges have %d bytes, want at most %d", total, limit)
	}
}
