package standby_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
	"github.com/hawser-csi/hawser/test/harness"
)

// killAt kills a server as soon as a path has such an event.
func killAt(t testing.TB, server *harness.Server, path string, event uint32) {
	t.Helper()
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	harness.Must(t, err)
	notices := os.NewFile(uintptr(fd), "inotify")
	defer notices.Close()
	harness.Must(t, second(unix.InotifyAddWatch(fd, path, event)))
	harness.Must(t, notices.SetReadDeadline(time.Now().Add(time.Minute)))
	harness.Must(t, second(notices.Read(make([]byte, 4096))))
	server.Kill(t)
}

// testKills kills a node at each step of a pass. The standbys' node also loses all that it had not synced, on the
// disk of its stores and on that of its state.
func testKills(t *testing.T, d disks, rounds int) {
	const size = 4 * harness.MiB
	state := diskOf(t, "state")
	mountDisk(t, state, disks{fsType: "ext4", mib: 16})
	p := start(t, d)
	harness.Must(t, os.Symlink(state, p.b.StateDir+"/standbys"))
	first, middle, last := p.raw(4, 0), p.raw(4, 0), p.raw(4, 0)
	set := []*harness.Volume{first.Volume, middle.Volume, last.Volume}
	pairs, blocks := harness.Alternate(t, first, last), harness.StartSequence(t, middle.Path, size)
	p.keep(often, set...)
	p.awaitFresh(first.Volume)
	var replayed int
	for range rounds {
		for _, step := range []struct {
			server *harness.Server
			path   string
			event  uint32
		}{
			{p.b, p.dataOf("journal:"), unix.IN_MODIFY},
			{p.b, state + "/commits", unix.IN_MOVED_TO},
			{p.b, p.dataOf(middle.Volume.ID), unix.IN_MODIFY},
			{p.b, state + "/copies", unix.IN_MOVED_TO},
			{p.b, state + "/commits", unix.IN_DELETE},
			{p.a, p.imageOf(middle.Volume), unix.IN_ACCESS},
			{p.a, diskOf(t, "node1") + "/disk/.hawser/stamps", unix.IN_MOVED_TO},
		} {
			number, count := pairs.Advance(t), blocks.Count()
			p.awaitFresh(first.Volume)
			killAt(t, step.server, step.path, step.event)
			p.a.Link.Refuse() // no later pass may mend the standbys
			if step.server == p.b {
				crash(t, state)
				crash(t, diskOf(t, "node2"))
				left, _ := filepath.Glob(state + "/commits/*.json")
				replayed += len(left)
			}
			step.server.Start(t)
			p.seal(set...)
			blocks.WantOneInstant(t, p.dataOf(middle.Volume.ID), count)
			harness.WantOneInstant(t, number, p.asPod(first.Volume), p.asPod(last.Volume))
			p.a.Link.Mend(t)
			p.unseal(set...)
		}
	}
	t.Logf("%d of %d restarts found a commit", replayed, 5*rounds)
}

func (p *pair) asPod(v *harness.Volume) *harness.Target {
	return &harness.Target{Volume: v, Node: p.b, Path: p.dataOf(v.ID)}
}

func TestASetIsOneInstantAfterAKillAtAnyStep(t *testing.T) {
	t.Parallel()
	testKills(t, disks{fsType: "ext4", mib: 64}, 1)
}

func TestADamagedJournalLeavesNoStandbyThatSeemsWhole(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.raw(8, 1)
	v := pod.Volume
	p.keep(0, v)
	p.scribble(pod, 1, 2)
	// A standby that cannot be synced would do, but a record that cannot be replaced is simpler.
	shell(t, `mv "$1" "$1.aside"; mkdir "$1"`, p.recordOf(v))
	if second(p.on(p.b).PassNow(t.Context(), v.ID)) == nil {
		t.Fatal("the pass has succeeded")
	}
	p.b.Kill(t)
	p.a.Link.Refuse()
	shell(t, `rmdir "$1"; mv "$1.aside" "$1"; echo rot | dd of="$2" bs=1 seek=1500000 conv=notrunc`,
		p.recordOf(v), p.dataOf("journal:"))
	p.b.Start(t)
	if _, err := p.on(p.b).Seal(t.Context(), standby.Seal{Volumes: []string{v.ID}}); err == nil || p.copyOf(v).Whole {
		t.Fatalf("the seal gave %v, and the standby is %+v", err, p.copyOf(v))
	}
	p.a.Link.Mend(t)
	p.pass(v)
	p.wantEqual(v)
}
