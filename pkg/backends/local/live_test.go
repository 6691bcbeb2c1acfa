package local

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// receiver keeps the latest live export of a raw volume in a file.
type receiver struct {
	fixture
	changes.Sparse
	volume, device string
	link           backends.Link
	instant        time.Time
	// sent and patched describe the latest export. afterPass runs after each of its passes but the last.
	sent      int64
	patched   bool
	afterPass func()
}

func startReceiver(t *testing.T, sizeMiB, dataMiB int64) *receiver {
	t.Helper()
	r := &receiver{fixture: storeOn(t, "ext4"), afterPass: func() {}}
	t.Cleanup(func() { must(t, r.Close()) })
	r.volume = r.image(sizeMiB * mib)
	r.attach()
	r.onDevice(`dd if=/dev/urandom of="$1" bs=1M count=` + fmt.Sprint(dataMiB) + ` iflag=fullblock oflag=direct`)
	file, err := os.Create(filepath.Join(harness.Dir(t), "received"))
	must(t, err)
	t.Cleanup(func() { file.Close() })
	r.Sparse = changes.Sparse{File: file, Write: func(offset int64, data []byte) error {
		r.sent += int64(len(data))
		return changes.Into(file)(offset, data)
	}}
	return r
}

func (r *receiver) attach() {
	var source backends.Source
	source, r.link = r.connect(r.volume, backends.Access{Block: true})
	r.device = source.Device
}

func (r *receiver) onDevice(script string) { harness.Shell(r.t, machine.Local, script, r.device) }

func (r *receiver) NextPass() error {
	r.afterPass()
	return nil
}

func (r *receiver) export(ctx context.Context, w backends.Writers) error {
	volume, err := r.Volume(ctx, ref(r.volume))
	must(r.t, cmp.Or(err, r.File.Truncate(volume.Size)))
	r.sent = 0
	instant, err := r.ExportLive(ctx, backends.LiveRequest{
		Volume: r.volume, Size: volume.Size, Writers: w, Series: "test", Since: r.instant,
		Begin: func(_ backends.Shape, patches bool) (changes.Passes, error) {
			r.patched = patches
			return r, nil
		},
	})
	if err == nil {
		r.instant = instant
	}
	return err
}

func (r *receiver) wantCopy() {
	r.t.Helper()
	must(r.t, r.export(r.t.Context(), writers{raw: true}))
	harness.Shell(r.t, machine.Local, `cmp "$1" "$2"`, r.File.Name(), r.file(r.volume))
}

// untraced runs work while this process's trace is switched off.
func untraced(t *testing.T, work func()) {
	t.Helper()
	const set = `unshare -m sh -ec 'mount -t tracefs none "$1"; echo "$3" >"$1/instances/$2/tracing_on"' - "$@"`
	dir, trace := t.TempDir(), harness.TraceOf(t, fmt.Sprint(os.Getpid()))
	harness.Shell(t, machine.Local, set, dir, trace, "0")
	work()
	harness.Shell(t, machine.Local, set, dir, trace, "1")
}

func TestALiveExportSendsWhatChangedOrInDoubtEverything(t *testing.T) {
	r := startReceiver(t, 24, 16)
	if r.wantCopy(); r.patched || r.sent != 16*mib {
		t.Errorf("the first export sent %d bytes", r.sent)
	}
	detach := func() { must(t, r.Disconnect(t.Context(), r.link)) }
	for _, step := range []struct {
		name    string
		act     func()
		sentMiB int64
	}{
		{"nothing", func() {}, 0},
		{"two writes", func() { write(t, r.device, mib+512, "one"); write(t, r.device, 5*mib, "two") }, 2},
		{"a discard", func() { r.onDevice(`blkdiscard -f -o 12M -l 12M "$1"`) }, 0},
		{"an export that failed", func() {
			write(t, r.device, 3*mib, "before")
			if r.export(t.Context(), failingAtTheCut{pauses: new(int)}) == nil {
				t.Error("an export without a pause succeeded")
			}
		}, 1},
		{"a write that was not traced", func() { untraced(t, func() { write(t, r.device, 0, "untraced") }) }, 12},
		{"a write to the file", func() { write(t, r.file(r.volume), 0, "bypass") }, 12},
		{"growth", func() {
			_, err := r.Expand(t.Context(), ref(r.volume), 32*mib)
			must(t, err)
		}, 12},
		{"a new device", func() {
			write(t, r.device, 2*mib, "staged")
			detach()
			r.attach()
			write(t, r.device, 0, "restaged")
		}, 2},
		{"an untraced write before a new device", func() {
			untraced(t, func() { write(t, r.device, 0, "unseen") })
			detach()
			r.attach()
		}, 12},
		{"a write between two devices", func() { detach(); write(t, r.file(r.volume), 0, "between"); r.attach() }, 12},
		{"a restart", func() { must(t, r.Close()); write(t, r.device, 0, "restarted") }, 12},
		{"the loss of the device", detach, 0},
		{"nothing, with no device", func() {}, 0},
		{"a device that came and went", func() { r.attach(); write(t, r.device, 0, "brief"); detach() }, 1},
		{"another process's device", func() {
			must(t, loop.Borrow(r.file(r.volume), func(device string) { write(t, device, 0, "foreign") }))
		}, 12},
	} {
		step.act()
		if r.wantCopy(); r.sent != step.sentMiB*mib || r.patched != (step.sentMiB < 12) {
			t.Errorf("after %s, %d bytes were sent (as a patch: %v), want %d MiB", step.name, r.sent, r.patched, step.sentMiB)
		}
	}
}

// The pods of a CronJob may come and go more often than the image can be read.
func TestAVolumeThatIsRestagedDuringEveryPassIsReadOnce(t *testing.T) {
	r := startReceiver(t, 16, 16)
	r.afterPass = func() {
		write(t, r.device, mib, harness.NewName("ending"))
		must(t, r.Disconnect(t.Context(), r.link))
		r.attach()
		write(t, r.device, 3*mib, harness.NewName("begun"))
	}
	if r.wantCopy(); r.sent > 17*mib {
		t.Errorf("%d bytes were sent", r.sent)
	}
}

// failingAtTheCut lets the two flushes of an export pass.
type failingAtTheCut struct {
	writers
	pauses *int
}

func (f failingAtTheCut) Pause(work func() error) error {
	if *f.pauses++; *f.pauses > 2 {
		return errors.Join(work(), errors.New("thawed"))
	}
	return work()
}

func TestALiveExportOutlastsWhatHappensDuringIt(t *testing.T) {
	r := startReceiver(t, 16, 4)
	for name, act := range map[string]func(){
		"many writes":    func() { r.onDevice(`dd if=/dev/urandom of="$1" bs=1M count=12 iflag=fullblock oflag=direct`) },
		"a discard":      func() { r.onDevice(`blkdiscard -f -o 4096 -l 2M "$1"`) },
		"a lost trace":   func() { untraced(t, func() { write(t, r.device, 3*mib, "untraced") }) },
		"a direct write": func() { write(t, r.file(r.volume), 3*mib, "bypass") },
		"a new device": func() {
			must(t, r.Disconnect(t.Context(), r.link))
			wantFault(t, r.Delete(t.Context(), ref(r.volume)), fault.Busy, "being backed up")
			r.attach()
			write(t, r.device, 3*mib, "restaged")
		},
	} {
		t.Log(name)
		r.afterPass = sync.OnceFunc(act)
		r.wantCopy()
	}
	r.afterPass = sync.OnceFunc(func() {
		_, err := r.Expand(t.Context(), ref(r.volume), 20*mib)
		must(t, err)
	})
	wantFault(t, r.export(t.Context(), writers{raw: true}), fault.Busy, "grown")
}

func TestWritesAfterTheCutGoToTheNextExport(t *testing.T) {
	r := startReceiver(t, 4, 4)
	var last string
	must(t, r.export(t.Context(), pauses{
		before: func() { last = harness.NewName("paused"); write(t, r.device, 0, last) },
		after:  func() { write(t, r.device, 0, "later") },
	}))
	wantWritten(t, r.File.Name(), 0, last)
	if r.wantCopy(); r.sent != mib {
		t.Errorf("%d bytes were sent", r.sent)
	}
}

func TestARawVolumeThatNeverRestsIsCopiedAtOneInstant(t *testing.T) {
	r := startReceiver(t, 16, 0)
	writer := harness.StartSequence(t, r.device, 16*mib)
	for range 3 {
		before := writer.Count()
		must(t, r.export(t.Context(), writers{raw: true}))
		writer.WantOneInstant(t, r.File.Name(), before)
	}
	before := writer.Count()
	snapshot, err := r.snapshot(r.volume, writers{raw: true})
	must(t, err)
	writer.WantOneInstant(t, r.file(".hawser/snapshots/"+snapshot+"/0"), before)

	before, clone := writer.Count(), r.request("image", 16*mib)
	clone.Origin.Volume, clone.Writers = r.volume, writers{raw: true}
	writer.WantOneInstant(t, r.file(r.create(clone)), before)
	t.Logf("%d writes", writer.Count())
}

// The writer adds a record, and then points to it from a block that the round is about to read.
func TestARoundThatReadsALaterWriteDoesNotCount(t *testing.T) {
	r := startReceiver(t, 4, 0)
	var count, left int64
	step := func() {
		if left--; left >= 0 {
			count++
			write(t, r.device, count*256*harness.KiB, "record")
			must(t, machine.Local.WriteAt(r.device, 0, []byte{byte(count)}))
		}
	}
	w := pauses{writers: writers{raw: true}, before: func() { left = 2; step() }, after: func() { left = 0 }}
	req := backends.SnapshotRequest{Ref: ref(r.SnapshotHandle("pointed")), Volume: r.volume, Writers: w}
	_, err := r.CreateSnapshot(meanwhile{t.Context(), step}, req)
	must(t, err)
	copied := r.file(".hawser/snapshots/" + req.Handle + "/0")
	harness.WantData(t, machine.Local, copied, 0, []byte{byte(count)})
	wantWritten(t, copied, count*256*harness.KiB, "record")
}

// restless also acts when a copy waits.
type restless struct{ meanwhile }

func (r restless) Done() <-chan struct{} {
	r.act()
	return r.Context.Done()
}

func TestARefusedRawVolumeIsNotCopiedAgainUntilItIsCalmer(t *testing.T) {
	r := startReceiver(t, 8, 8)
	rewrite := func() { write(t, r.device, 0, harness.NewName("again")) }
	_, err := r.snapshotWhile(r.volume, rewrite)
	wantFault(t, err, fault.InUse, "faster than they can be read")
	wantFault(t, r.export(restless{meanwhile{t.Context(), rewrite}}, writers{raw: true}), fault.InUse, "faster than")
	if r.sent > 0 {
		t.Errorf("the retry sent %d bytes", r.sent)
	}
	r.wantCopy()
}

// stoppable is a pod that rewrites a block whenever it is not paused.
type stoppable struct {
	writers
	included, paused bool
}

func (s *stoppable) Pods() backends.Pods { return s }
func (s *stoppable) Flush() error        { return nil }
func (s *stoppable) Include(pods bool)   { s.included = pods }

func (s *stoppable) Pause(work func() error) error {
	s.paused = s.included
	defer func() { s.paused = false }()
	return work()
}

func TestThePodOfARawVolumeIsPausedIfRoundsProveNothing(t *testing.T) {
	r, pod := startReceiver(t, 1, 1), &stoppable{writers: writers{raw: true}}
	var last, atThePause string
	req := backends.SnapshotRequest{Ref: ref(r.SnapshotHandle("paused")), Volume: r.volume, Writers: pod}
	_, err := r.CreateSnapshot(meanwhile{t.Context(), func() {
		if pod.paused {
			atThePause = last
		} else {
			last = harness.NewName("again")
			write(t, r.device, 0, last)
		}
	}}, req)
	must(t, err)
	wantWritten(t, r.file(".hawser/snapshots/"+req.Handle+"/0"), 0, atThePause)
}

func TestBlocksThatAreSetAsideCostNoPodItsRoom(t *testing.T) {
	r := startReceiver(t, 80, 8)
	leaveFree := func(mib int) {
		harness.Shell(t, machine.Local, `fallocate -l $(($(stat -f -c '%a * %S' "$1") - $2 * 1048576)) "$1/log"`,
			r.path, fmt.Sprint(mib))
	}
	var count int
	var ended bool
	r.afterPass = func() { write(t, r.device, 0, harness.NewName("aside")) }
	err := r.export(t.Context(), pauses{before: func() {}, after: func() {
		if count++; count < 3 {
			return
		}
		leaveFree(8)
		harness.Eventually(t, func() error {
			_, err := machine.Local.Shell(`for fd in /proc/$1/fd/*; do
				case $(readlink $fd) in "$2"/#*) [ -s $fd ] || exit 0; esac; done; exit 1`, fmt.Sprint(os.Getpid()), r.path)
			return err
		})
		ended = true
	}})
	if wantFault(t, err, fault.NoSpace, "pods need the room"); !ended {
		t.Error("the export ended before its cut")
	}
	r.wantCopy() // through memory
}

func TestAGapDoesNotHaveTheWholeImageCopiedInAPause(t *testing.T) {
	r := startReceiver(t, 16, 16)
	var count, reads int
	var paused bool
	w := pauses{after: func() { paused = false }, before: func() {
		if count++; count == 2 { // the first pause is a flush
			untraced(t, func() { write(t, r.device, 3*mib, "untraced") })
		}
		paused = true
	}}
	req := backends.SnapshotRequest{Ref: ref(r.SnapshotHandle("gap")), Volume: r.volume, Writers: w}
	_, err := r.CreateSnapshot(meanwhile{t.Context(), func() {
		if paused {
			reads++
		}
	}}, req)
	must(t, err)
	wantWritten(t, r.file(".hawser/snapshots/"+req.Handle+"/0"), 3*mib, "untraced")
	if reads >= 16 {
		t.Errorf("the pauses held %d reads", reads)
	}
}
