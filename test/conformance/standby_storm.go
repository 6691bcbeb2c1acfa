package conformance

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/harness"
)

const (
	ledgerBlock, ledgerBlocks = 4 * harness.KiB, 512
	faultsPerPromotion        = 4
)

// standbyStorm has one pod with two claims. The pod writes each number to the first and then to the second, and syncs
// each write. So the highest number in a copy says what all of it must hold.
type standbyStorm struct {
	*harness.Driver
	t      *testing.T
	random *rand.Rand
	pods   []*harness.Target
	// synced has, for each number from 1, when both of its writes had been synced.
	synced     []time.Time
	stopWriter func()
}

// StandbyStorm promotes a pod's standbys again and again, among this many faults of its node, the others and the
// controller. Each promotion must hold one instant, and every write that was synced before the reported lag.
// The setup needs a Channel and two or more nodes. Those that can lose power do.
func StandbyStorm(t *testing.T, setup harness.Setup, faults int) {
	setup.Parameters, setup.PeerKeys = with(setup.Parameters, "standbyEvery", "1s"), "replaceStandbyAfter: 2s"
	s := &standbyStorm{Driver: harness.Start(t, setup), t: t, random: rand.New(rand.NewPCG(harness.StormSeed(), 0))}
	s.mount(s.Volume(t, harness.Claim{}), s.Volume(t, harness.Claim{}))
	for _, pod := range s.pods {
		harness.Must(t, pod.Node.Machine.WriteAt(pod.DataPath(), 0, make([]byte, ledgerBlock*ledgerBlocks)))
	}
	s.startWriter()
	defer func() { s.stopWriter() }()
	counts := map[string]int{}
	for done, all := 1, harness.StormKills(faults); done <= all; done++ {
		if done%faultsPerPromotion == faultsPerPromotion-1 || done >= all-1 {
			s.AwaitSet(t, s.volumes()...) // since a volume is safe only from then on
		}
		s.pause()
		if done%faultsPerPromotion == 0 || done == all {
			s.promote()
			counts["promotion"]++
		} else {
			counts[s.fault()]++
		}
	}
	s.stopWriter()
	t.Logf("%d numbers were written, among these faults: %v", len(s.synced), counts)
}

func (s *standbyStorm) pause() { time.Sleep(time.Duration(s.random.IntN(1500)) * time.Millisecond) }

func (s *standbyStorm) volumes() []*harness.Volume {
	return []*harness.Volume{s.pods[0].Volume, s.pods[1].Volume}
}

func (s *standbyStorm) mount(volumes ...*harness.Volume) {
	s.pods = nil
	for _, v := range volumes {
		s.pods = append(s.pods, v.MountIn(s.t, harness.PodWithUID(volumes[0].Name)))
	}
}

func blockOf(n int) (offset int64, data []byte) {
	return int64(n*197%ledgerBlocks) * ledgerBlock, bytes.Repeat(binary.BigEndian.AppendUint64(nil, uint64(n)), ledgerBlock/8)
}

// startWriter writes until it is stopped, or its node loses power.
func (s *standbyStorm) startWriter() {
	var stopped atomic.Bool
	var writer sync.WaitGroup
	s.stopWriter = func() { stopped.Store(true); writer.Wait() }
	writer.Go(func() {
		for !stopped.Load() {
			began := time.Now()
			offset, data := blockOf(len(s.synced) + 1)
			for _, pod := range s.pods {
				if err := pod.Node.Machine.WriteAt(pod.DataPath(), offset, data); err != nil {
					if pod.Node.PowerOff == nil {
						s.t.Errorf("the pod lost a write: %v", err)
					}
					return
				}
			}
			s.synced = append(s.synced, time.Now())
			// The writer rests for as long as it wrote, or it would take all of an emulated processor.
			time.Sleep(max(10*time.Millisecond, time.Since(began)))
		}
	})
}

// fault strikes the controller, the pod's node or the standbys', and mends it.
func (s *standbyStorm) fault() (name string) {
	source := s.pods[0].Node
	victims := []*harness.Server{s.Controller, source}
	all, _ := s.AskStandbys(s.t.Context(), adminapi.ListStandbys, harness.StandbyRequest(s.volumes()...))
	if len(all.Copies) > 0 {
		victims = append(victims, s.NodeNamed(all.Copies[0].Node), s.NodeNamed(all.Copies[0].Node))
	}
	victim, kind := victims[s.random.IntN(len(victims))], s.random.IntN(3)
	name = cmp.Or(map[*harness.Server]string{s.Controller: "the controller", source: "the pod's node"}[victim],
		"the standby's node")
	switch {
	case kind > 0 && victim.PowerOff != nil:
		victim.CutPower(s.t)
		if victim != source {
			victim.RestorePower(s.t)
		} else {
			s.stopWriter()
			victim.RestorePower(s.t)
			s.mount(s.volumes()...)
			s.startWriter()
		}
		return name + " loses power"
	case kind == 1 && victim.Link != nil:
		victim.Link.Swallow()
		time.Sleep(time.Duration(s.random.IntN(8000)) * time.Millisecond)
		victim.Link.Mend(s.t)
		return name + " is cut off"
	case kind == 2:
		harness.Must(s.t, victim.Process().Signal(syscall.SIGSTOP))
		s.pause()
		harness.Must(s.t, victim.Process().Signal(syscall.SIGCONT))
		return name + " hangs"
	}
	victim.Kill(s.t)
	s.pause()
	victim.Start(s.t)
	return name + " is killed"
}

// promote loses the pod's node, and runs the pod on its standbys. The old node then returns.
func (s *standbyStorm) promote() {
	t, oldPods, old := s.t, s.pods, s.volumes()
	lost := oldPods[0].Node
	if lost.PowerOff != nil {
		lost.CutPower(t)
	} else {
		lost.Kill(t)
	}
	s.stopWriter()
	var sealed adminapi.Standbys
	harness.Eventually(t, func() (err error) {
		sealed, err = s.AskStandbys(t.Context(), adminapi.SealStandbys, harness.StandbyRequest(old...))
		return err
	})
	heir := s.NodeNamed(sealed.Copies[0].Node)
	s.mount(s.Volume(t, old[0].FromStandby(heir)), s.Volume(t, old[1].FromStandby(heir)))
	first, second := s.lastIn(s.pods[0]), s.lastIn(s.pods[1])
	var promised int
	for _, c := range sealed.Copies {
		before, _ := slices.BinarySearchFunc(s.synced, c.Instant, time.Time.Compare)
		promised = max(promised, before)
	}
	if first != second && first != second+1 || second < promised || first > len(s.synced)+1 {
		t.Fatalf("the standbys end with %d and %d; %d were synced before their instant, and %d in all: %+v",
			first, second, promised, len(s.synced), sealed)
	}
	t.Logf("promoted on %s with a lag of %v, and %d of %d numbers", heir.Name, sealed.Copies[0].Lag, second, len(s.synced))
	s.synced = s.synced[:min(second, len(s.synced))]
	s.startWriter()
	if lost.PowerOff != nil {
		lost.RestorePower(t)
	} else {
		lost.Start(t)
	}
	for _, pod := range oldPods {
		pod.Unmount(t)
		harness.Must(t, pod.Volume.Delete(t.Context()))
	}
}

// lastIn returns the highest number in a volume, which must hold just the writes up to that.
func (s *standbyStorm) lastIn(pod *harness.Target) (last int) {
	got, err := pod.Node.Machine.ReadAt(pod.DataPath(), 0, ledgerBlock*ledgerBlocks)
	harness.Must(s.t, err)
	for block := range slices.Chunk(got, ledgerBlock) {
		last = max(last, int(binary.BigEndian.Uint32(block[4:])))
	}
	want := make([]byte, len(got))
	for n := max(1, last-ledgerBlocks); n <= last; n++ {
		offset, data := blockOf(n)
		copy(want[offset:], data)
	}
	if !bytes.Equal(got, want) {
		s.t.Fatalf("the standby has write %d, and is not what its volume held then", last)
	}
	return last
}
