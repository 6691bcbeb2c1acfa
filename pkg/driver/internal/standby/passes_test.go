package standby_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
	"github.com/hawser-csi/hawser/test/harness"
)

var inOther = map[string]string{"store": "other"}

func TestAPodsVolumesArePromotedAtOneInstant(t *testing.T) {
	for name, c := range map[string]struct {
		disks
		second harness.Claim
	}{
		"ext4, a filesystem and a raw volume": {disks{fsType: "ext4", mib: 128}, harness.Claim{Block: true}},
		"xfs, two stores":                     {disks{fsType: "xfs", mib: 300}, harness.Claim{Parameters: inOther}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := start(t, c.disks)
			first, second := p.Volume(t, harness.Claim{}), p.Volume(t, c.second)
			writer := harness.Alternate(t, first.Mount(t, p.a), second.Mount(t, p.a))
			p.keep(often, first, second)
			var least uint64
			for range 3 {
				least = writer.Advance(t)
				p.awaitFresh(first)
			}
			promoted := p.Volume(t, p.restoring(first)).Mount(t, p.b)
			writer.Advance(t) // the first promotion has sealed the second standby too
			harness.WantOneInstant(t, least, promoted, p.Volume(t, p.restoring(second)).Mount(t, p.b))
		})
	}
}

func TestAWriterThatIsNeverStillGetsAnInstant(t *testing.T) {
	t.Parallel()
	writeWithoutRest(t, false)
}

// writeWithoutRest checks a pass under writers that keep returning to one block. With needFreeze it waits for a pass
// that froze them. That needs an idle machine: on a busy one, the writers wait for a core while a round proves an instant.
func writeWithoutRest(t *testing.T, needFreeze bool) {
	p := start(t, disks{})
	const size = 8 * harness.MiB
	hot, pod := p.Volume(t, harness.Claim{}).Mount(t, p.a), p.raw(8, 0)
	shell(t, `dd if=/dev/zero of="$1" bs=1M count=8 conv=fsync`, hot.DataPath())
	p.keep(often, hot.Volume, pod.Volume)
	ctx, stop := context.WithCancel(t.Context())
	var writers errgroup.Group
	for _, span := range []int64{4096, 4096, 4096, size, size} {
		writers.Go(func() error {
			_, _, err := writeAtRandom(ctx, hot.DataPath(), span, 0)
			return err
		})
	}
	t.Cleanup(func() { stop(); harness.Must(t, writers.Wait()) })
	blocks := harness.StartSequence(t, pod.DataPath(), size)
	p.awaitFresh(pod.Volume)
	var count uint64
	lastFreeze := func() string { return shell(t, `stat -c %y "$1/frozen"`, p.a.StateDir) }
	harness.Eventually(t, func() error {
		before := lastFreeze()
		count = blocks.Count()
		if p.awaitFresh(pod.Volume); needFreeze && lastFreeze() == before {
			return errors.New("no pass has needed a freeze")
		}
		return nil
	})
	p.seal(pod.Volume)
	blocks.WantOneInstant(t, p.dataOf(pod.Volume.ID), count)
	stop()
	harness.Must(t, writers.Wait())
	blocks.Stop()
	p.unseal(pod.Volume)
	hot.Unmount(t)
	p.awaitFresh(pod.Volume) // no block was left out on the way
	p.wantEqual(hot.Volume)
	p.wantEqual(pod.Volume)
}

func TestPassesCostWhatChanged(t *testing.T) {
	t.Parallel()
	p := start(t, disks{fsType: "xfs", mib: 300})
	pod := p.raw(32, 24)
	v := pod.Volume
	p.keep(often, v)
	if used := shell(t, `du -m "$1" | cut -f1`, p.dataOf(v.ID)); used != "24" && used != "25" {
		t.Errorf("the standby of 24 MiB of data takes %s MiB", used)
	}
	// The volume's node reads its image directly, and writes to the standby's socket.
	step := func(what string, readMiB, sentMiB int64, change func()) {
		t.Helper()
		read, sent := p.counter(p.a, "read_bytes"), p.counter(p.a, "wchar")
		change()
		p.awaitFresh(v)
		read, sent = p.counter(p.a, "read_bytes")-read, p.counter(p.a, "wchar")-sent
		if p.wantEqual(v); read > readMiB*harness.MiB || sent > sentMiB*harness.MiB {
			t.Errorf("after %s the node read %d KiB and wrote %d", what, read>>10, sent>>10)
		}
	}
	step("a write", 4, 4, func() { p.scribble(pod, 3, 1) })
	step("a discard", 2, 1, func() { shell(t, `blkdiscard -f -o 8MiB -l 4MiB "$1"`, pod.Path) })
	step("a snapshot", 2, 1, func() {
		taken, err := v.Snapshot(t.Context(), "")
		harness.Must(t, err)
		harness.Must(t, p.DeleteSnapshot(t.Context(), taken.GetSnapshotId()))
	})
	step("a new pod", 4, 4, func() {
		pod.Unmount(t)
		pod = v.Mount(t, p.a)
		p.scribble(pod, 5, 1)
	})
	step("a restart of the standby's node", 4, 4, func() {
		p.b.Kill(t)
		p.scribble(pod, 7, 1)
		p.b.Start(t)
	})
	p.b.Kill(t)
	p.a.Kill(t)
	p.scribble(pod, 30, 1)
	shell(t, `blkdiscard -f -l 1MiB "$1"`, pod.Path)
	p.a.Start(t)
	step("the loss of the record of changes", 64, 2, func() { p.b.Start(t) })

	instant, before := p.copyOf(v).Instant, ""
	for range 3 {
		io := fmt.Sprint(p.counter(p.a, "read_bytes"), p.counter(p.a, "write_bytes"),
			p.counter(p.b, "read_bytes"), p.counter(p.b, "write_bytes"))
		if before != "" && io != before || p.copyOf(v).Instant != instant {
			t.Errorf("an idle volume took the nodes' I/O from %s to %s", before, io)
		}
		before = io
		p.awaitFresh(v)
	}
}

func TestAStandbyIsComparedNowAndThen(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	v := p.raw(300, 1).Volume
	p.keep(often, v)
	p.b.Stop(t)
	shell(t, `for at in 5 290000000; do echo rot | dd of="$1" bs=1 seek=$at conv=notrunc; done`, p.dataOf(v.ID))
	text, err := os.ReadFile(p.recordOf(v))
	harness.Must(t, err)
	text = regexp.MustCompile(`"compared":"\d+`).ReplaceAll(text, []byte(`"compared":"2001`))
	harness.Must(t, os.WriteFile(p.recordOf(v), text, 0o600))
	p.b.Start(t)
	for range 2 { // a pass compares only a part
		p.awaitFresh(v)
	}
	p.wantEqual(v)
	if text, _ = os.ReadFile(p.recordOf(v)); strings.Contains(string(text), `"compared":"2001`) {
		t.Errorf("the comparison has not ended: %s", text)
	}
}

func TestAStandbyIsAdmittedLikeAVolume(t *testing.T) {
	t.Parallel()
	p := start(t, disks{fsType: "ext4", mib: 64})
	pod, large := p.raw(16, 1), p.Volume(t, harness.Claim{Size: 20 * harness.MiB})
	v := pod.Volume
	neighbour := p.Volume(t, harness.Claim{Node: p.b, Block: true, Size: 20 * harness.MiB})
	wantFault(t, second(p.on(p.b).Keep(t.Context(), p.setOf(often, v, large))), fault.NoSpace, "lacks room")
	if left := shell(t, `ls "$1/disk"`, diskOf(t, "node2")); strings.Contains(left, "standby") {
		t.Errorf("the refused set left %s", left)
	}
	harness.Must(t, large.Delete(t.Context()))
	p.keep(0, v)
	_, err := p.Create(harness.Once(t.Context()), harness.Claim{Node: p.b})
	harness.WantCode(t, err, codes.ResourceExhausted)

	// The journal would need room that the neighbour was promised.
	before := p.sum(v)
	p.scribble(pod, 0, 16)
	wantFault(t, p.tryPass(v), fault.NoSpace, "journal")
	filler := neighbour.Mount(t, p.b)
	p.scribble(filler, 0, 20)
	if kept := p.copyOf(v); !kept.Whole || !kept.NoRoom || p.sum(v) != before {
		t.Errorf("after a pass that had no room, the standby is %+v", kept)
	}
	filler.Unmount(t)
	harness.Must(t, neighbour.Delete(t.Context()))
	p.pass(v)
	p.wantEqual(v)
}

func TestAStandbyGrowsWithItsVolume(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.raw(8, 1)
	v := pod.Volume
	p.keep(often, v)
	harness.Must(t, second(v.Expand(t.Context(), 24*harness.MiB)))
	harness.Must(t, pod.Expand(t.Context(), 24*harness.MiB))
	p.scribble(pod, 10, 14) // more than the journal has
	p.awaitFresh(v)
	if p.wantEqual(v); p.copyOf(v).Size != 24*harness.MiB {
		t.Errorf("the standby is %+v", p.copyOf(v))
	}
	// A pod's claims change.
	other := p.raw(8, 1).Volume
	p.keep(often, v, other)
	if a, b := p.copyOf(v), p.copyOf(other); a.Set != b.Set || p.seal(v, other)[0].Instant != p.copyOf(other).Instant {
		t.Errorf("the set is %+v and %+v", a, b)
	}
	p.wantEqual(other)
}

func TestAVolumeThatHasGoneBackNeverOverwritesItsStandby(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.raw(8, 1)
	v, store := pod.Volume, diskOf(t, "node1")+"/disk"
	p.keep(0, v)
	stamps := shell(t, `cat "$1"/.hawser/stamps/*`, store)
	p.scribble(pod, 2, 1)
	pod.Unmount(t)
	p.pass(v)
	good := p.sum(v)
	shell(t, `cp -a "$1/.hawser/stamps" "$1.stamps"`, store)
	wantRefusal := func(text string) {
		t.Helper()
		wantFault(t, p.tryPass(v), fault.Precondition, text)
		p.b.Restart(t)
		if kept := p.copyOf(v); !kept.Diverged || !kept.Whole || p.sum(v) != good {
			t.Fatalf("the standby is %+v", kept)
		}
		wantFault(t, p.on(p.b).Drop(t.Context(), v.ID, false), fault.Precondition, "last good copy")
	}

	p.a.Kill(t)
	shell(t, `echo "$2" >"$(echo "$1"/.hawser/stamps/*)"`, store, stamps)
	p.a.Start(t)
	wantRefusal("older than its standby")
	shell(t, `mv "$1.stamps"/* "$1/.hawser/stamps"; rmdir "$1.stamps"`, store) // the right disk is back
	if p.pass(v); p.copyOf(v).Diverged {
		t.Error("the standby still refuses the right disk")
	}
	shell(t, `truncate -s 8M "$1.new"; mv "$1.new" "$1"`, p.imageOf(v))
	wantRefusal("not the one that was copied")
	harness.Must(t, v.Delete(t.Context()))
	wantRefusal("missing from its node")
	p.Volume(t, v.Claim)
	wantRefusal("not the one that was copied")
}

func TestOnlyWhatTheControllerAllowedIsRead(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.raw(8, 1)
	v := pod.Volume
	_, err := harness.CallPeer(t.Context(), harness.DialPeer(t, p.b.Listen, p.Issue(harness.PeerName)), "Standby", "", "")
	harness.WantCode(t, err, codes.PermissionDenied)
	wantRefused := func() {
		t.Helper()
		wantFault(t, second(p.on(p.b).PassNow(t.Context(), v.ID)), fault.Unavailable, "has not allowed")
	}
	harness.Must(t, second(p.on(p.b).Keep(t.Context(), p.setOf(0, v))))
	harness.Must(t, p.on(p.a).Allow(t.Context(), v.ID, []string{"another standby"}))
	wantRefused()
	wantFault(t, second(p.on(p.b).Seal(t.Context(), standby.Seal{Volumes: []string{v.ID}})), fault.Precondition, "no whole")
	p.keep(0, v)
	harness.Must(t, p.on(p.a).Allow(t.Context(), v.ID, nil))
	wantRefused()
	wantFault(t, second(p.on(p.b).Keep(t.Context(), p.setOf(-time.Second, v))), fault.Invalid, "a set needs")
	wantFault(t, second(p.on(p.b).Keep(t.Context(), p.setOf(0, v, v))), fault.Invalid, "different volumes")
}

func TestAStandbyThatLostItsDataOrItsRecordIsNotWhole(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.raw(8, 2)
	v := pod.Volume
	p.keep(0, v)
	harness.Must(t, os.Remove(p.dataOf(v.ID)))
	p.scribble(pod, 4, 1)
	p.pass(v)
	p.wantEqual(v)

	p.b.Kill(t)
	harness.Must(t, os.RemoveAll(p.b.StateDir+"/standbys"))
	p.b.Start(t)
	p.await(v, "listed without a record", func(c standby.Copy) bool { return c.Volume == v.ID && !c.Whole })
	_, err := p.Create(harness.Once(t.Context()), p.restoring(v))
	harness.WantCode(t, err, codes.NotFound)
	p.keep(0, v)
	p.wantEqual(v)
}
