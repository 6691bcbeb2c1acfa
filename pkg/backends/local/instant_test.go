package local

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// mountScripts each mount a kind of filesystem at $1.
var mountScripts = map[string]string{
	"ext4":    `truncate -s 128M "$1.img"; mkfs.ext4 -q "$1.img"; mount -o loop "$1.img" "$1"`,
	"seconds": `truncate -s 128M "$1.img"; mkfs.ext4 -q -I 128 "$1.img" 2>&1; mount -o loop "$1.img" "$1"`,
	"xfs":     `truncate -s 300M "$1.img"; mkfs.xfs -q "$1.img"; mount -o loop "$1.img" "$1"`,
	"oldxfs":  `truncate -s 300M "$1.img"; mkfs.xfs -q -m reflink=0 "$1.img"; mount -o loop "$1.img" "$1"`,
	"btrfs":   `truncate -s 256M "$1.img"; mkfs.btrfs -q "$1.img"; mount -o loop "$1.img" "$1"`,
	"tmpfs":   `mount -t tmpfs store "$1"`,
	"overlay": `mkdir "$1.l" "$1.u" "$1.w"; mount -t overlay -o "lowerdir=$1.l,upperdir=$1.u,workdir=$1.w" store "$1"`,
	"live": `mount -t tmpfs upper "$1"; mkdir "$1/l" "$1/u" "$1/w"
		mount -t overlay -o "lowerdir=$1/l,upperdir=$1/u,workdir=$1/w" store "$1"`,
	"volatile": `mkdir "$1.l" "$1.u" "$1.w"
		mount -t overlay -o "volatile,lowerdir=$1.l,upperdir=$1.u,workdir=$1.w" store "$1"`,
}

func storeOn(t *testing.T, filesystem string) fixture {
	t.Helper()
	dir := filepath.Join(harness.Dir(t), filesystem)
	harness.Shell(t, machine.Local, `mkdir "$1";`+mountScripts[filesystem], dir)
	for range strings.Count(mountScripts[filesystem], "mount -") {
		t.Cleanup(func() { must(t, machine.Local.Unmount(dir)) })
	}
	return openAt(t, "node1", map[string]string{"path": dir})
}

// meanwhile is a context that acts whenever a copy checks it, which a copy does before each entry and each read.
type meanwhile struct {
	context.Context
	act func()
}

func (m meanwhile) Err() error {
	m.act()
	return m.Context.Err()
}

// snapshotWhile returns the directory that holds the snapshot's data.
func (f fixture) snapshotWhile(volume string, act func()) (string, error) {
	handle := f.SnapshotHandle(harness.NewName("snapshot"))
	req := backends.SnapshotRequest{Ref: ref(handle), Volume: volume, Writers: writers{}}
	_, err := f.CreateSnapshot(meanwhile{f.t.Context(), act}, req)
	return f.file(".hawser/snapshots/" + handle + "/0"), err
}

// twoFiles makes a directory volume with the files a and b.
func (f fixture) twoFiles() (volume string, paths []string) {
	volume = f.create(f.request("directory", mib))
	paths = []string{f.file(volume) + "/a", f.file(volume) + "/b"}
	for _, path := range paths {
		must(f.t, os.WriteFile(path, []byte{1, 1}, 0o600))
	}
	return volume, paths
}

func firstBytes(t *testing.T, dir string) (a, b byte) {
	t.Helper()
	inA, errA := os.ReadFile(dir + "/a")
	inB, errB := os.ReadFile(dir + "/b")
	must(t, errors.Join(errA, errB))
	return inA[0], inB[0]
}

// wantOneInstant accepts a refusal, or a copy in which a and b agree.
func wantOneInstant(t *testing.T, dir string, err error) {
	t.Helper()
	if err != nil {
		wantFault(t, err, fault.InUse, "allowFuzzyCopy")
	} else if a, b := firstBytes(t, dir); a != b {
		t.Errorf("the copy is ready with %d and %d, which the source never held together", a, b)
	}
}

// mapped keeps no descriptor open.
func mapped(t *testing.T, path string) []byte {
	t.Helper()
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	data, err := unix.Mmap(int(file.Fd()), 0, 2, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, errors.Join(err, file.Close()))
	return data
}

func TestWritesThroughAMappingTearNoCopy(t *testing.T) {
	for _, filesystem := range []string{"ext4", "xfs", "oldxfs", "btrfs", "tmpfs", "overlay", "live", "volatile"} {
		t.Run(filesystem, func(t *testing.T) {
			t.Parallel()
			f := storeOn(t, filesystem)
			volume, paths := f.twoFiles()
			a, b := mapped(t, paths[0]), mapped(t, paths[1])
			defer func() { must(t, errors.Join(unix.Munmap(a), unix.Munmap(b))) }()
			// With a short period the values come back, so that reading twice would not show the writes.
			for _, period := range []byte{2, 3, 4, 5, 7, 250} {
				step := func() { a[0] = a[0]%period + 1; b[0] = a[0] }
				step()
				dir, err := f.snapshotWhile(volume, step)
				wantOneInstant(t, dir, err)
			}

			a[0], b[0] = 7, 7
			dir, err := f.snapshotWhile(volume, func() {})
			if filesystem == "tmpfs" || filesystem == "live" {
				wantFault(t, err, fault.InUse, "writes through a mapping", "allowFuzzyCopy")
				return
			}
			must(t, err)
			if a, b := firstBytes(t, dir); a != 7 || b != 7 {
				t.Errorf("the copy of an idle mapping holds %d and %d, want 7", a, b)
			}
		})
	}
}

// Their writeback would stall them, and would lengthen the time for which the source must be still.
func TestACheckWritesBackNoOtherVolume(t *testing.T) {
	f := storeOn(t, "ext4")
	volume, paths := f.twoFiles()
	neighbour := f.file(f.create(f.request("directory", mib)))
	for range 5 { // since any process may sync the whole machine meanwhile
		unsynced := filepath.Join(neighbour, harness.NewName("file"))
		must(t, os.WriteFile(unsynced, harness.Pattern("data", 8192), 0o600))
		_, err := f.snapshotWhile(volume, func() { must(t, machine.Local.WriteAt(paths[0], 0, []byte{1})) })
		wantFault(t, err, fault.InUse)
		if strings.Contains(harness.Shell(t, machine.Local, `filefrag -v "$1"`, unsynced), "delalloc") {
			return
		}
	}
	t.Error("each refused copy wrote another volume's data back")
}

// On tmpfs, a page that was read first is written with no fault at all.
func TestBriefMappingsTearNoCopy(t *testing.T) {
	f := storeOn(t, "tmpfs")
	volume, paths := f.twoFiles()
	dir, err := f.snapshotWhile(volume, func() {
		for _, path := range paths {
			data := mapped(t, path)
			data[0] = slices.Max(data) + 1
			must(t, unix.Munmap(data))
		}
	})
	wantOneInstant(t, dir, err)
}

func TestAClockThatCountsSecondsHidesNoWrite(t *testing.T) {
	t.Parallel()
	f := storeOn(t, "seconds")
	volume, paths := f.twoFiles()
	for _, period := range []byte{3, 5} {
		value, left := byte(1), 40
		dir, err := f.snapshotWhile(volume, func() {
			if left--; left > 0 {
				value = value%period + 1
				for _, path := range paths {
					must(t, machine.Local.WriteAt(path, 0, []byte{value}))
				}
			}
		})
		wantOneInstant(t, dir, err)
	}
}

func TestFilesFromBeforeAClockSteppedBackAreStillCopied(t *testing.T) {
	f := storeOn(t, "ext4")
	volume, paths := f.twoFiles()
	harness.Shell(t, machine.Local, `umount "$1"; debugfs -w -R "set_inode_field $2/a ctime 20370101" "$1.img" 2>&1
		mount -o loop "$1.img" "$1"; [ "$(stat -c %Z "$1/$2/a")" -gt "$(date +%s)" ]`, f.path, volume)
	must(t, machine.Local.WriteAt(paths[1], 0, []byte{2}))
	dir, err := f.snapshotWhile(volume, func() {})
	must(t, err)
	if a, b := firstBytes(t, dir); a != 1 || b != 2 {
		t.Errorf("the copy holds %d and %d, want 1 and 2", a, b)
	}
}

// stalledWrite begins a direct write of zeros at the start of a file, from memory that is not there until finish.
func stalledWrite(t *testing.T, path string) (finish func()) {
	t.Helper()
	const api, register, missing = 0xc018aa3f, 0xc020aa00, 1 // from linux/userfaultfd.h
	page, err := unix.Mmap(-1, 0, unix.Getpagesize(), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(t, err)
	faults, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC, 0, 0)
	region := [4]uint64{uint64(uintptr(unsafe.Pointer(&page[0]))), uint64(len(page)), missing}
	if errno == 0 {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, faults, api, uintptr(unsafe.Pointer(&[3]uint64{0xaa})))
	}
	if errno == 0 {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, faults, register, uintptr(unsafe.Pointer(&region)))
	}
	if errno != 0 {
		t.Fatalf("userfaultfd: %v", errno)
	}
	file, err := os.OpenFile(path, os.O_WRONLY|unix.O_DIRECT, 0)
	must(t, err)
	written := make(chan error)
	go func() { _, err := file.Write(page); written <- errors.Join(err, file.Close()) }()
	_, err = unix.Read(int(faults), make([]byte, 32)) // returns once the write has stalled
	must(t, err)
	finish = sync.OnceFunc(func() { must(t, errors.Join(unix.Close(int(faults)), <-written, unix.Munmap(page))) })
	t.Cleanup(finish)
	return finish
}

// A write moves the change time when it begins, and not when it ends.
func TestWritesInFlightTearNoCopy(t *testing.T) {
	f := storeOn(t, "ext4")
	volume, paths := f.twoFiles()
	for _, path := range paths {
		must(t, os.WriteFile(path, bytes.Repeat([]byte{1}, unix.Getpagesize()), 0o600))
	}
	// A direct write over blocks that are on disk shares the file's lock, so nothing waits for it.
	harness.Shell(t, machine.Local, `sync "$@"`, paths...)
	finishA, finishB := stalledWrite(t, paths[0]), stalledWrite(t, paths[1])
	dir, err := f.snapshotWhile(volume, func() {
		if begun, _ := filepath.Glob(f.file(".hawser/work/*/0/*")); len(begun) == 2 {
			finishA()
			finishB()
		}
	})
	must(t, err)
	wantOneInstant(t, dir, nil)
}

func TestARefusalIsRepeatedWithoutACopyUntilTheWriterStops(t *testing.T) {
	t.Parallel()
	f := storeOn(t, "ext4")
	volume, paths := f.twoFiles()
	var copying bool
	writer := func() {
		must(t, machine.Local.WriteAt(paths[0], 0, []byte{1}))
		begun, _ := filepath.Glob(f.file(".hawser/work/*/0"))
		copying = copying || len(begun) > 0
	}
	for try := range 3 {
		copying = false
		_, err := f.snapshotWhile(volume, writer)
		if wantFault(t, err, fault.InUse, "cannot be paused", "no pod"); copying != (try == 0) {
			t.Errorf("whether try %d copied anything is %t", try, copying)
		}
	}
	dir, err := f.snapshotWhile(volume, func() {})
	must(t, err)
	wantOneInstant(t, dir, nil)
}

// pausable is a pod that takes a step whenever a copy checks its context, unless it is paused.
type pausable struct {
	writers
	step func()
	// beforePause is the rest of the system call that the pod is in.
	beforePause      func()
	included, paused bool
	pauses           int
}

func (p *pausable) Pods() backends.Pods { return p }
func (p *pausable) Flush() error        { return nil }
func (p *pausable) Include(pods bool)   { p.included = pods }

func (p *pausable) Pause(work func() error) error {
	if p.paused = p.included; p.paused {
		p.beforePause()
		p.pauses++
	}
	defer func() { p.paused = false }()
	return work()
}

func (f fixture) snapshotBeside(volume string, pod *pausable) (string, error) {
	handle := f.SnapshotHandle(harness.NewName("snapshot"))
	_, err := f.CreateSnapshot(meanwhile{f.t.Context(), func() {
		if !pod.paused {
			pod.step()
		}
	}}, backends.SnapshotRequest{Ref: ref(handle), Volume: volume, Writers: pod})
	return f.file(".hawser/snapshots/" + handle + "/0"), err
}

func TestAPausedPodsMappingsAreCopiedAsTheyAre(t *testing.T) {
	for _, filesystem := range []string{"ext4", "seconds", "xfs", "btrfs", "tmpfs", "overlay", "live"} {
		t.Run(filesystem, func(t *testing.T) {
			t.Parallel()
			f := storeOn(t, filesystem)
			volume, paths := f.twoFiles()
			a, b := mapped(t, paths[0]), mapped(t, paths[1])
			defer func() { must(t, errors.Join(unix.Munmap(a), unix.Munmap(b))) }()
			pod := &pausable{step: func() { a[0] = a[0]%5 + 1; b[0] = a[0] }, beforePause: func() { a[0], b[0] = 8, 9 }}
			dir, err := f.snapshotBeside(volume, pod)
			must(t, err)
			if a, b := firstBytes(t, dir); a != 8 || b != 9 || pod.pauses != 1 {
				t.Errorf("the copy holds %d and %d after %d pauses, want 8 and 9 after one", a, b, pod.pauses)
			}
		})
	}
}

// The write has set its file's times before the first pass, and lands only after the last pass before the pause.
func TestAWriteThatOutlastsThePassesIsCopied(t *testing.T) {
	f := storeOn(t, "ext4")
	volume, paths := f.twoFiles()
	must(t, os.WriteFile(paths[0], bytes.Repeat([]byte{1}, unix.Getpagesize()), 0o600))
	harness.Shell(t, machine.Local, `sync "$1"`, paths[0])
	pod := &pausable{beforePause: stalledWrite(t, paths[0])}
	pod.step = func() { must(t, machine.Local.WriteAt(paths[1], 0, []byte{1})) }
	dir, err := f.snapshotBeside(volume, pod)
	must(t, err)
	if a, _ := firstBytes(t, dir); a != 0 {
		t.Error("the copy lacks a write that ended before the pause")
	}
}

func TestAWriterThatThePauseMissesTearsNoCopy(t *testing.T) {
	f := storeOn(t, "ext4")
	volume, paths := f.twoFiles()
	must(t, os.WriteFile(f.file(volume)+"/slow to read", harness.Pattern("data", 24*mib), 0o600))
	var done atomic.Bool
	var outsider errgroup.Group
	outsider.Go(func() error {
		a, errA := os.OpenFile(paths[0], os.O_WRONLY, 0)
		b, errB := os.OpenFile(paths[1], os.O_WRONLY, 0)
		for n := byte(2); errA == nil && errB == nil && !done.Load(); n++ {
			_, errA = a.WriteAt([]byte{n}, 0)
			_, errB = b.WriteAt([]byte{n}, 0)
		}
		return errors.Join(errA, errB, a.Close(), b.Close())
	})
	defer func() { done.Store(true); must(t, outsider.Wait()) }()
	for range 20 { // since a writer that the machine starves lets a copy through
		dir, err := f.snapshotBeside(volume, &pausable{step: func() {}, beforePause: func() {}})
		if err != nil {
			wantFault(t, err, fault.InUse, "other than its pods")
			idle := &pausable{step: func() {}, beforePause: func() {}}
			_, err = f.snapshotBeside(volume, idle)
			if wantFault(t, err, fault.InUse); idle.pauses > 0 {
				t.Error("the pod was paused again at once")
			}
			return
		} else if a, b := firstBytes(t, dir); a-b > 1 {
			t.Fatalf("the copy is ready with %d and %d", a, b)
		}
		must(t, os.RemoveAll(dir))
	}
	t.Error("no copy was refused")
}

// Pods may start while their volumes are copied, so an image can be written through a device that is not traced.
func TestAGroupSeesWritesToAnImageThatWasIdle(t *testing.T) {
	f := storeOn(t, "ext4")
	volumes := []string{f.image(mib), f.image(mib)}
	device, _ := f.connect(volumes[0], backends.Access{})
	late := pauses{after: func() {}, before: sync.OnceFunc(func() {
		write(t, f.file(volumes[1]), 0, "first")
		write(t, device.Device, 0, "second")
	})}
	group, err := f.CreateGroup(t.Context(), backends.GroupRequest{Ref: ref(f.GroupHandle("group")), Volumes: volumes, Writers: late})
	must(t, err)
	wantWritten(t, f.file(f.restore("image", group.Snapshots[0].Handle, mib)), 0, "second")
	wantWritten(t, f.file(f.restore("image", group.Snapshots[1].Handle, mib)), 0, "first")
}

// stuck is a pod whose pause runs out before the copy can use it, as when its node cannot write out its cache.
type stuck struct{ *pausable }

func (s stuck) Pause(work func() error) error {
	if !s.included {
		return work()
	}
	s.pauses++
	time.Sleep(backends.PodPauseLimit/2 + time.Millisecond)
	return fault.Unavailable.Errorf("timed out")
}

// Pauses that follow each other closely would fail the pod's liveness probe.
func TestALongPauseInVainIsNotRepeated(t *testing.T) {
	t.Parallel()
	f := storeOn(t, "ext4")
	volume, paths := f.twoFiles()
	pod := stuck{&pausable{}}
	writing := meanwhile{t.Context(), func() { must(t, machine.Local.WriteAt(paths[0], 0, []byte{1})) }}
	req := backends.SnapshotRequest{Ref: ref(f.SnapshotHandle("stuck")), Volume: volume, Writers: pod}
	_, err := f.CreateSnapshot(writing, req)
	if wantFault(t, err, fault.InUse, "timed out"); pod.pauses != 1 {
		t.Errorf("the pod was paused %d times", pod.pauses)
	}
}
