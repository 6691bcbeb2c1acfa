package promises

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/test/harness"
)

func (r rig) capacity() int64 {
	r.t.Helper()
	reply, err := r.Controller.GetCapacity(r.once, &csi.GetCapacityRequest{})
	harness.Must(r.t, err)
	return reply.GetAvailableCapacity()
}

// overwrite writes every step-th block of 64 KiB of a raw volume, from the first-th on.
func overwrite(target *harness.Target, first, step int64) error {
	const block = 64 * harness.KiB
	device, err := os.OpenFile(target.Path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	data := harness.Pattern(harness.NewName("fill"), block)
	for at := first * block; at < target.Volume.Capacity && err == nil; at += step * block {
		_, err = device.WriteAt(data, at)
	}
	return errors.Join(err, device.Sync(), device.Close())
}

// pool is the model of a store: whatever it has admitted must take any write.
type pool struct {
	rig
	random    *rand.Rand
	volumes   []*harness.Target
	snapshots []*csi.Snapshot
	outcomes  map[codes.Code]int
}

// judge holds an answer to the capacity that was advertised just before it.
func (p *pool) judge(what string, need, capacity int64, err error) bool {
	p.t.Helper()
	p.outcomes[status.Code(err)]++
	// xfs frees what a delete left a moment later, so only a wide miss is an error on that side.
	if err == nil && need > capacity+32*harness.MiB || err != nil && (need <= capacity || status.Code(err) != codes.ResourceExhausted) {
		p.t.Fatalf("%s of %d bytes with a capacity of %d: got %v", what, need, capacity, err)
	}
	return err == nil
}

func (p *pool) create(claim harness.Claim) {
	claim.Block = true
	capacity := p.capacity()
	if v, err := p.Create(p.once, claim); p.judge("a volume", claim.Size, capacity, err) {
		p.volumes = append(p.volumes, v.Mount(p.t, p.Node))
	}
}

func (p *pool) step() {
	size := (1 + p.random.Int64N(40)) * harness.MiB
	if len(p.volumes) == 0 {
		p.create(harness.Claim{Size: size})
		return
	}
	i := p.random.IntN(len(p.volumes))
	target, v := p.volumes[i], p.volumes[i].Volume
	switch choice := p.random.IntN(16); {
	case choice < 2:
		p.create(harness.Claim{Size: size})
	case choice < 5:
		p.create(harness.Claim{Size: v.Capacity, FromVolume: v.ID})
	case choice < 7 && len(p.snapshots) > 0:
		from := p.snapshots[p.random.IntN(len(p.snapshots))]
		p.create(harness.Claim{Size: from.GetSizeBytes(), FromSnapshot: from.GetSnapshotId()})
	case choice < 10:
		capacity := p.capacity()
		snapshot, err := v.Snapshot(p.once, "")
		if err == nil { // it may need less than its size
			p.snapshots = append(p.snapshots, snapshot)
		} else {
			p.judge("a snapshot", v.Capacity+harness.MiB, capacity, err)
		}
	case choice < 11:
		capacity := p.capacity()
		if _, err := v.Expand(p.once, v.Capacity+size); p.judge("growth", size, capacity, err) {
			harness.Must(p.t, target.Expand(p.once, v.Capacity))
		}
	case choice < 12:
		target.Unmount(p.t)
		harness.Must(p.t, v.Delete(p.once))
		p.volumes = slices.Delete(p.volumes, i, i+1)
	default:
		harness.Must(p.t, overwrite(target, 0, 1+p.random.Int64N(2)))
	}
}

func TestWithoutOvercommitEveryVolumeCanBeOverwritten(t *testing.T) {
	for _, fsType := range []string{"ext4", "xfs"} {
		for seed := range uint64(2) {
			t.Run(fmt.Sprint(fsType, seed), func(t *testing.T) {
				r, _ := startOnPool(t, fsType, "320M", "overcommit: false")
				p := pool{rig: r, random: rand.New(rand.NewPCG(seed, 0)), outcomes: map[codes.Code]int{}}
				for range 80 {
					p.step()
				}
				if rest := p.capacity(); rest > 0 {
					p.create(harness.Claim{Size: rest})
				}
				if p.outcomes[codes.ResourceExhausted] == 0 || len(p.snapshots) == 0 {
					t.Fatalf("the pool never filled, or has no snapshot: %v", p.outcomes)
				}
				for first := range int64(2) {
					for _, target := range p.volumes {
						harness.Must(t, overwrite(target, first, 2))
					}
				}
			})
		}
	}
}

func TestClonesOfAFullVolumeFitAsOftenAsItsSizeDoes(t *testing.T) {
	r, _ := startOnPool(t, "xfs", "320M", "overcommit: false")
	claim := harness.Claim{Block: true, Size: r.capacity()/3&^(harness.MiB-1) - harness.MiB}
	full := r.Volume(t, claim).Mount(t, r.Node)
	harness.Must(t, overwrite(full, 0, 1))
	claim.FromVolume = full.Volume.ID
	r.Volume(t, claim)
	r.Volume(t, claim)
	_, err := r.Create(r.once, claim)
	harness.WantCode(t, err, codes.ResourceExhausted, "not promised")
}

func TestACopyThatCannotFitWritesNothing(t *testing.T) {
	for _, layout := range []string{"image", "directory"} {
		t.Run(layout, func(t *testing.T) {
			r, _ := startOnPool(t, "ext4", "64M", "overcommit: true")
			claim := harness.Claim{Size: 36 * harness.MiB, Block: layout == "image", Parameters: map[string]string{"layout": layout}}
			full := r.Volume(t, claim).Mount(t, r.Node)
			r.shell(`head -c 36M /dev/urandom >"$1"; sync "$1"`, full.DataPath())
			stop := r.trace("-e", "trace=pwrite64")
			_, err := full.Volume.Snapshot(r.once, "")
			harness.WantCode(t, err, codes.ResourceExhausted)
			if calls := stop(); strings.Contains(calls, "pwrite64(") {
				t.Errorf("it wrote: %.200s", calls)
			}
		})
	}
}
