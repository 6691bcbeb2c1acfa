package writelog

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/property"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestNoTaskNameMisleadsTheParser(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		task := rapid.StringMatching(`[ ()+0-9a-z:,\n\[]{0,15}`).Draw(t, "task")
		start, count := rapid.Int64Range(0, 1<<50).Draw(t, "start"), rapid.Int64Range(1, math.MaxUint32).Draw(t, "count")
		priority := rapid.SampledFrom([]string{"", "be,0,4 "}).Draw(t, "priority")
		text := fmt.Sprintf("block_rq_issue: 7,3 WS 512 () %d + %d %s[%s]\nblock_rq_complete: 7,3 WS () %[1]d + %[2]d %[3]s[0]\n",
			start, count, priority, task)
		var got []event
		for line := range strings.Lines(text) {
			if e, lost := parse([]byte(line)); lost || e.device != 0 {
				got = append(got, e)
			}
		}
		written := changes.Extent{Offset: start * sector, Length: count * sector}
		if !slices.Equal(got, []event{{written, 7<<minorBits | 3, false}, {written, 7<<minorBits | 3, true}}) {
			t.Fatalf("%q gives %v", text, got)
		}
	})
}

func TestACompletionMayBeReadBeforeItsIssue(t *testing.T) {
	log := &Log{flying: map[changes.Extent]int{}}
	log.empty()
	written := changes.Extent{Length: sector}
	log.note(event{Extent: written, completed: true})
	log.note(event{Extent: written})
	if log.drained(); len(log.flying) > 0 {
		t.Error("the write stays in flight")
	}
	log.note(event{Extent: written, completed: true})
	log.drained()
	if log.note(event{Extent: written}); log.flying[written] != 1 {
		t.Error("the completion of a write from before the log hides the next")
	}
}

func newImage(t *testing.T, dir string) string {
	t.Helper()
	image := filepath.Join(dir, "image")
	harness.Shell(t, machine.Local, `truncate -s 8M "$1"`, image)
	return image
}

func following(t *testing.T, image string, test func(log *Log, device string)) {
	t.Helper()
	harness.Must(t, loop.Borrow(image, func(device string) {
		log, err := Follow(image)
		harness.Must(t, err)
		defer log.Close()
		test(log, device)
	}))
}

func take(t *testing.T, log *Log) Writes {
	t.Helper()
	_, err := log.Recheck()
	harness.Must(t, err)
	all, _ := Take(log)
	return all[0]
}

func TestEveryWriteIsSeenByEachLog(t *testing.T) {
	image := newImage(t, harness.Dir(t))
	following(t, image, func(log *Log, device string) {
		coarse, err := Follow(image)
		harness.Must(t, err)
		defer coarse.Close()
		coarse.Coarsen([]changes.Extent{{Offset: 5 << 20, Length: 1}})
		Sweep()
		harness.Shell(t, machine.Local, `dd if=/dev/urandom of="$1" bs=4k seek=3 count=2 oflag=direct; cat "$1" >/dev/null
			blkdiscard -f -o 1048576 -l 8192 "$1"; blkdiscard -fz -o 2097152 -l 4096 "$1"`, device)
		want := []changes.Extent{{Offset: 12 << 10, Length: 8192}, {Offset: 1 << 20, Length: 8192}, {Offset: 2 << 20, Length: 4096}}
		if got := take(t, log); got.Gap || !slices.Equal(got.Completed, want) || len(got.InFlight) > 0 {
			t.Errorf("got %+v, want %v", got, want)
		}
		if got := take(t, log); got.Gap || len(got.Completed) > 0 {
			t.Errorf("with no write, got %+v", got)
		}
		for range 2 {
			got, ok := coarse.Written()
			if !ok || !slices.Equal(got, []changes.Extent{{Length: 3 << 20}, {Offset: 5 << 20, Length: 1 << 20}}) {
				t.Errorf("the coarse log has %v (%v)", got, ok)
			}
		}
	})
}

func TestAWriteIsInFlightUntilItCompletes(t *testing.T) {
	dir := filepath.Join(harness.Dir(t), "disk")
	harness.Shell(t, machine.Local, `mkdir "$1"; truncate -s 32M "$1.img"; mkfs.ext4 -q "$1.img"; mount -o loop "$1.img" "$1"`, dir)
	defer func() { harness.Must(t, machine.Local.Unmount(dir)) }()
	want := []changes.Extent{{Offset: 4096, Length: 4096}}
	following(t, newImage(t, dir), func(log *Log, device string) {
		_, err := fsfreeze.Freeze(dir) // the loop driver's write waits for the thaw
		harness.Must(t, err)
		var writer sync.WaitGroup
		writer.Go(func() {
			_, _ = machine.Local.Shell(`dd if=/dev/zero of="$1" bs=4k seek=1 count=1 oflag=direct`, device)
		})
		thaw := func() { _, _ = fsfreeze.Thaw(dir); writer.Wait() }
		defer thaw()
		for range 2 {
			harness.Eventually(t, func() error {
				if got, _ := Take(log); !slices.Equal(got[0].InFlight, want) || len(got[0].Completed) > 0 {
					return fmt.Errorf("got %+v", got)
				}
				return nil
			})
		}
		thaw()
		if got := take(t, log); len(got.InFlight) > 0 || !slices.Equal(got.Completed, want) {
			t.Errorf("after the thaw, got %+v", got)
		}
	})
}

func TestAnyDoubtIsAGap(t *testing.T) {
	image := newImage(t, harness.Dir(t))
	shell := func(script string, args ...string) { harness.Shell(t, machine.Local, script, args...) }
	const write = `dd if=/dev/zero of="$1" bs=512 count="$2" oflag=direct conv=notrunc`
	following(t, image, func(log *Log, device string) {
		for name, act := range map[string]func(){
			"a write that was not traced": func() {
				harness.Must(t, shared.trace.set("tracing_on", "0"))
				shell(write, device, "1")
				harness.Must(t, shared.trace.set("tracing_on", "1"))
			},
			"a full buffer": func() {
				harness.Must(t, shared.trace.set("buffer_size_kb", "4"))
				shared.mu.Lock()
				defer shared.mu.Unlock()
				shell(`taskset -c 0 `+write, device, "500")
				log.accounted += 1 << 20 // the kernel's own notice must be enough
			},
			"a write to the file": func() { shell(write, image, "1") },
			"a hole in the file":  func() { shell(`fallocate -p -l 4096 "$1"`, image) },
			"growth":              func() { shell(`truncate -s +1M "$1"`, image) },
		} {
			act()
			if _, ok := log.Written(); ok || !take(t, log).Gap {
				t.Errorf("%s leaves no gap", name)
			}
			shared.mu.Lock()
			log.accounted = log.counted()
			shared.mu.Unlock()
			if take(t, log).Gap {
				t.Errorf("the gap of %s does not end", name)
			}
		}
	})
}

func TestAttachingAndDetachingAreGaps(t *testing.T) {
	image := newImage(t, harness.Dir(t))
	log, err := Follow(image)
	harness.Must(t, err)
	defer log.Close()
	if take(t, log).Gap {
		t.Error("an idle image has a gap")
	}
	harness.Must(t, loop.Borrow(image, func(device string) {
		if !take(t, log).Gap || !log.Attached() {
			t.Error("the device was not noticed")
		}
		harness.Must(t, machine.Local.WriteAt(device, 0, make([]byte, os.Getpagesize())))
		if got := take(t, log); got.Gap || len(got.Completed) != 1 {
			t.Errorf("from the new device, got %+v", got)
		}
	}))
	harness.Eventually(t, func() error {
		if devices, err := loop.Find(image); err != nil || len(devices) > 0 {
			return fmt.Errorf("the image is on %q, error %w", devices, err)
		}
		return nil
	})
	if !take(t, log).Gap {
		t.Error("the loss of the device was not noticed")
	}
}

func TestAcrossExcusesNoWriteThatCameBeforeTheTrace(t *testing.T) {
	image := newImage(t, harness.Dir(t))
	harness.Shell(t, machine.Local, `sleep 0.02`) // so that a write gets a later change time
	log, err := Follow(image)
	harness.Must(t, err)
	defer log.Close()
	harness.Must(t, loop.Borrow(image, func(device string) {
		harness.Shell(t, machine.Local, `dd if=/dev/urandom of="$1" bs=4k count=1 oflag=direct`, device)
		harness.Must(t, Across(image, func() error { return nil }))
		if !take(t, log).Gap {
			t.Error("the write leaves no gap")
		}
	}))
}

// The drivers of one host share its instances, and each sweeps them when it starts.
func TestASweepSparesALogThatIsBeginningOrEnding(t *testing.T) {
	image := newImage(t, harness.Dir(t))
	var done atomic.Bool
	var sweeper sync.WaitGroup
	sweeper.Go(func() {
		for !done.Load() {
			Sweep()
		}
	})
	defer func() { done.Store(true); sweeper.Wait() }()
	harness.Must(t, loop.Borrow(image, func(string) {
		for range 8 {
			log, err := Follow(image)
			harness.Must(t, err)
			log.Close()
		}
	}))
}
