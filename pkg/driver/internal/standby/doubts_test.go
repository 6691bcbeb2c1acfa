package standby_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestTheLagIncludesTheTimeForWhichTheKeeperStoodStill(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	v := p.raw(8, 1).Volume
	p.keep(0, v)
	// To a machine that was paused for an hour, the clocks of both controllers seem to leap.
	began := time.Now()
	for _, leap := range []time.Duration{0, time.Hour} {
		for _, boot := range []string{"one controller", "another"} {
			call := map[string]any{"sent": map[string]any{"boot": boot, "uptime": time.Since(began) + leap}}
			harness.Must(t, p.on(p.b).Node.Standby(t.Context(), call, new(standby.Report)))
		}
	}
	if lag := p.copyOf(v).Lag; lag.Round(10*time.Minute) != time.Hour {
		t.Errorf("after a pause of an hour the lag is %v", lag)
	}
	recent := standby.Seal{Volumes: []string{v.ID}, MaxLag: 10 * time.Minute}
	wantFault(t, second(p.on(p.b).Seal(t.Context(), recent)), fault.Precondition, "behind")
	p.pass(v)
	harness.Must(t, second(p.on(p.b).Seal(t.Context(), recent)))
}

func TestASetKeepsItsInstantWhenOneOfItsVolumesIsLost(t *testing.T) {
	t.Parallel()
	p := start(t, disks{fsType: "ext4", mib: 64})
	lost, intact := p.raw(8, 1), p.raw(8, 1)
	a, b := lost.Volume, intact.Volume
	p.keep(0, a, b)
	lost.Unmount(t)
	p.scribble(intact, 2, 1)
	good := p.sum(a)

	harness.Must(t, os.Remove(p.imageOf(a)))
	wantFault(t, p.tryPass(a), fault.Precondition, "missing from its node")
	shell(t, `truncate -s 8M "$1"`, p.imageOf(a)) // ext4 gives it the same inode number
	wantFault(t, p.tryPass(a), fault.Precondition, "not the one that was copied")
	if p.sum(a) != good || !p.copyOf(a).Diverged || !p.copyOf(b).Diverged {
		t.Fatalf("the standbys are %+v and %+v", p.copyOf(a), p.copyOf(b))
	}
	wantFault(t, second(p.on(p.b).Keep(t.Context(), p.setOf(often, b))), fault.Precondition, "last good copy")
	p.seal(a, b)
	p.unseal(a, b)

	harness.Must(t, p.on(p.b).Drop(t.Context(), a.ID, true))
	p.await(b, "following again", func(c standby.Copy) bool { return !c.Diverged })
	p.wantEqual(b)
}

func TestAPassIsNotForgottenWhileAMembersRecordCannotBeRead(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod, other := p.raw(8, 1), p.raw(8, 1).Volume
	v := pod.Volume
	p.keep(0, v, other)
	p.scribble(pod, 1, 2)
	aside := t.TempDir() + "/record"
	shell(t, `mv "$1" "$2"; mkdir "$1"`, p.recordOf(v), aside)
	if second(p.on(p.b).PassNow(t.Context(), v.ID)) == nil {
		t.Fatal("the pass has succeeded")
	}
	p.b.Kill(t)
	p.a.Link.Refuse()
	shell(t, `rmdir "$1"; echo rot >"$1"`, p.recordOf(v))
	p.b.Start(t)
	wantFault(t, second(p.on(p.b).PassNow(t.Context(), other.ID)), fault.Precondition, "restore it")
	p.b.Kill(t)
	shell(t, `mv "$2" "$1"`, p.recordOf(v), aside)
	p.b.Start(t)
	p.seal(v, other)
	p.wantEqual(v)
}

func TestAJournalGivesItsRoomBack(t *testing.T) {
	t.Parallel()
	p := start(t, disks{fsType: "ext4", mib: 96})
	pod := p.raw(32, 0)
	v := pod.Volume
	p.keep(0, v)
	wantUsual := func(when string) {
		t.Helper()
		if size := shell(t, `stat -c %s "$1"`, p.dataOf("journal:")); size != fmt.Sprint(4*harness.MiB) {
			t.Errorf("%s the journal has %s bytes", when, size)
		}
	}
	p.scribble(pod, 0, 10)
	p.pass(v)
	p.pass(v)
	wantUsual("once the volume is idle,")
	p.Volume(t, harness.Claim{Node: p.b, Block: true, Size: 28 * harness.MiB})
	p.scribble(pod, 0, 32)
	wantFault(t, p.tryPass(v), fault.NoSpace, "journal")
	wantUsual("after a pass that had no room,")
}

func TestASetIsReportedAsOneInstantWhileItsRecordsAreSaved(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod, other := p.raw(8, 1), p.raw(8, 1).Volume
	first, last := pod.Volume, other
	if first.ID > last.ID {
		first, last = last, first
	}
	p.keep(0, first, last)
	p.scribble(pod, 1, 1)
	shell(t, `rm "$1"; mkdir "$1"`, p.recordOf(last))
	failure := second(p.on(p.b).PassNow(t.Context(), first.ID))
	if a, b := p.copyOf(first), p.copyOf(last); failure == nil || a.Instant != b.Instant {
		t.Errorf("after the error %v the standbys are %+v and %+v", failure, a, b)
	}
	shell(t, `rmdir "$1"`, p.recordOf(last))
	p.seal(first, last)
}

func TestASetThatLosesAMemberIsNotMadeAnew(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	a, b, gone := p.raw(8, 1).Volume, p.raw(8, 1).Volume, p.raw(8, 1).Volume
	p.keep(0, a, b, gone)
	harness.Must(t, p.on(p.b).Drop(t.Context(), gone.ID, false))
	last := p.recordOf(b)
	shell(t, `rm "$1"; mkdir "$1"`, last)
	_, failure := p.on(p.b).Keep(t.Context(), p.setOf(time.Hour, a, b))
	if failure == nil || p.copyOf(a).Set != p.copyOf(b).Set {
		t.Errorf("after the error %v the standbys are %+v and %+v", failure, p.copyOf(a), p.copyOf(b))
	}
	shell(t, `rmdir "$1"`, last)
}

// A thaw writes to a filesystem, so a pause at each pass would keep the set from ever being idle.
func TestASetInTwoStoresFallsIdle(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	first, other := p.Volume(t, harness.Claim{}), p.Volume(t, harness.Claim{Parameters: inOther})
	first.Mount(t, p.a).Write(t, "first")
	other.Mount(t, p.a).Write(t, "other")
	p.keep(often, first, other)
	for passes, before := 0, ""; p.copyOf(first).Instant != before; passes++ {
		if passes == 20 {
			t.Fatal("each pass finds changes")
		}
		before = p.copyOf(first).Instant
		p.awaitFresh(first)
		p.awaitFresh(first)
	}
	p.wantEqual(first)
	p.wantEqual(other)
}
