// Package writelog records where an image is written, from the kernel's trace of its loop device.
// It is the source of changes for an image that is in use. Many logs can follow one image, each at its own pace.
//
// A log never guesses. It reports a gap if the kernel dropped events or counted writes that it did not trace,
// if the image was attached or detached other than in Across, or if a process wrote to the file itself,
// as growing the image does. It lives in memory, so none outlasts its process.
package writelog

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
)

// Log is the writes and discards that an image's device has completed. One goroutine at a time may use it.
type Log struct {
	image string
	// closed is guarded by the tracer's setup.
	closed bool

	// The tracer's mutex guards the rest.
	attachment
	written changes.Set
	gap     bool
	// flying counts the writes that were issued and have not completed. It is nil once the log is coarse.
	flying map[changes.Extent]int
	// accounted is what the device's own counters had when the log began, and what the log has seen since.
	accounted int64
	// crossing counts the calls of Across that are under way for the image.
	crossing int
}

// attachment is how an image can be written. It differs after any change to that.
type attachment struct {
	// watch is inotify's number for the file.
	watch int32
	// disk is a name such as loop3, and device its number in the trace. sequence is new for each file that it holds.
	disk, sequence string
	device         uint32
	// changed is the change time of an image that has no device.
	changed unix.Timespec
}

// Follow starts a log of the image at this path, which need not be attached.
// Of a write that is in flight already, the log learns only when it completes.
func Follow(image string) (*Log, error) {
	l := &Log{image: image, flying: map[changes.Extent]int{}}
	l.empty()
	if _, err := l.Recheck(); err != nil {
		l.Close()
		return nil, err
	}
	Take(l)
	return l, nil
}

// Close ends the log. The last one takes the kernel's trace with it.
func (l *Log) Close() {
	_ = shared.change(func() { // a filter that stays too wide does no harm
		l.closed = true
		delete(shared.logs, l)
	})
}

// Across keeps the logs of an image whole while work attaches it or detaches it.
// Nothing may write to a new device until Across has returned.
func Across(image string, work func() error) error {
	shared.mu.Lock()
	logs := slices.DeleteFunc(slices.Collect(maps.Keys(shared.logs)), func(l *Log) bool { return l.image != image })
	shared.mu.Unlock()
	cross := func(step int) {
		for _, l := range logs {
			shared.mu.Lock()
			shared.readNotices()
			l.crossing += step
			shared.mu.Unlock()
		}
	}
	cross(1)
	defer cross(-1)
	err := work()
	for _, l := range logs {
		_, _ = l.Recheck() // a failure is a gap
	}
	return err
}

// Attached reports whether the image had a device at the last Recheck.
func (l *Log) Attached() bool {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	return l.disk != ""
}

// Coarsen readies the log for a long life, and puts back extents that were taken from it. From now on it rounds writes
// out to changes.PatchStep and ignores those in flight, which halves the trace.
func (l *Log) Coarsen(putBack []changes.Extent) {
	_ = shared.change(func() { // if the trace stops, the device's counters show the gap
		earlier := l.written.Extents()
		l.flying = nil
		l.empty()
		for _, e := range slices.Concat(earlier, putBack) {
			l.written.Add(e)
		}
	})
}

func (l *Log) empty() {
	if l.flying != nil {
		l.written = changes.NewSet(changes.BlockSize)
	} else {
		l.written = changes.NewSet(changes.PatchStep)
	}
}

// Recheck looks at how the image is attached, and follows the device that it has now. It reports whether the log is
// free of gaps since the last Take. What any Take returned is complete only if the next Recheck finds no gap.
func (l *Log) Recheck() (whole bool, err error) {
	now, events, err := l.findAttachment() // before the lock, since a dead disk must stall no other image's log
	shared.setup.Lock()
	defer shared.setup.Unlock()
	if l.closed {
		return false, os.ErrClosed
	} else if err == nil {
		now.watch, err = shared.watch(l.image, events)
	}
	if err != nil {
		now = attachment{}
	}
	before, expected := l.moveTo(now)
	moved := err != nil || now != before
	if moved {
		err = errors.Join(err, shared.configure())
	}
	if expected && now.disk != "" { // the change time shows any write that the device took before it was traced
		var stat unix.Stat_t
		expected = unix.Stat(l.image, &stat) == nil && stat.Ctim == before.changed
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	shared.drain()
	shared.readNotices()
	if err != nil {
		l.attachment = attachment{}
	}
	if moved && (err != nil || !expected) {
		l.lose()
		l.accounted = l.counted()
	} else if moved && now.disk == "" {
		clear(l.flying) // they are those of the next image to have the device
	}
	return !l.gap, err
}

// moveTo sets the log's attachment. It reports whether the same file has gained or lost its device within Across.
func (l *Log) moveTo(now attachment) (before attachment, expected bool) {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	before = l.attachment
	expected = l.crossing > 0 && now.watch == before.watch && (now.disk == "") != (before.disk == "")
	if expected {
		update([]*Log{l}) // a device keeps its counters when it is detached
	}
	if l.attachment, shared.logs[l] = now, true; expected {
		l.accounted = l.counted()
	}
	return before, expected
}

// findAttachment also returns the inotify events that mean a write behind the device.
func (l *Log) findAttachment() (found attachment, events uint32, err error) {
	devices, err := loop.Find(l.image)
	if err != nil {
		return found, 0, err
	} else if len(devices) > 1 {
		return found, 0, fmt.Errorf("the image is attached to all of %q", devices)
	}
	var stat unix.Stat_t
	events = unix.IN_MODIFY | unix.IN_CLOSE_WRITE
	if len(devices) == 0 {
		err = unix.Stat(l.image, &stat)
		found.changed = stat.Ctim
	} else {
		err = unix.Stat(devices[0], &stat)
		found.disk, found.device = filepath.Base(devices[0]), unix.Major(stat.Rdev)<<minorBits|unix.Minor(stat.Rdev)
		found.sequence = sysfs.Read("/sys/block", found.disk, "diskseq") // from Linux 5.15
		if sysfs.Int("/sys/block", found.disk, "loop/dio") == 0 {
			events = unix.IN_CLOSE_WRITE // the device's own writes may be notified
		}
	}
	return found, events, err
}

func (l *Log) lose() {
	l.gap = true
	l.empty()
	clear(l.flying)
}

// note may get a completion before its issue, since the kernel looks at one CPU's events after another's.
func (l *Log) note(e event) {
	step := 1
	if e.completed {
		step, l.accounted = -1, l.accounted+e.Length/sector
		l.written.Add(e.Extent)
	}
	if l.flying == nil {
		return
	} else if l.flying[e.Extent] += step; l.flying[e.Extent] == 0 {
		delete(l.flying, e.Extent)
	}
}

// drained follows the last event on every CPU. A completion that still has no issue is older than the log.
func (l *Log) drained() {
	maps.DeleteFunc(l.flying, func(_ changes.Extent, count int) bool { return count < 0 })
}

// counted returns the sectors written and discarded, by the device's own statistics.
func (l *Log) counted() (sectors int64) {
	const writtenField, discardedField = 6, 13
	if l.disk == "" {
		return 0
	}
	for i, field := range strings.Fields(sysfs.Read("/sys/block", l.disk, "stat")) {
		if i == writtenField || i == discardedField {
			n, _ := strconv.ParseInt(field, 10, 64)
			sectors += n
		}
	}
	return sectors
}

// update reads the trace, and holds it against the devices' counters. The caller holds the tracer's mutex.
// It reports whether it saw a moment at which the devices had completed no write that the logs lack. Without that,
// one CPU's event may be late, although a write that depends on it has been read from another CPU.
func update(logs []*Log) (settled bool) {
	const tries = 4
	defer shared.readNotices()
	shared.drain()
	sectors := make([]int64, len(logs))
	for range tries {
		settled = true
		for i, l := range logs {
			sectors[i] = l.counted()
			settled = settled && sectors[i] <= l.accounted
		}
		if settled {
			break
		}
		shared.drain() // the kernel traces a request before it counts it
		for i, l := range logs {
			if sectors[i] > l.accounted {
				l.lose()
				l.accounted = l.counted()
			}
		}
	}
	return settled
}

// Writes are what a log has seen since its last Take. The extents are joined.
type Writes struct {
	// Gap means that any part of the image may have been written.
	Gap bool
	// Completed covers the writes that have completed. The kernel traces that before it tells the writer.
	Completed []changes.Extent
	// InFlight covers those that may be changing the file now.
	// The kernel traces a write's issue before the loop driver gets it.
	InFlight []changes.Extent
}

// Take empties the logs. If it reports atOnce, the completed writes are those of one instant, in all of the logs:
// none of them was issued after a write that is left out had completed.
func Take(logs ...*Log) (all []Writes, atOnce bool) {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	atOnce = update(logs)
	for _, l := range logs {
		all = append(all, Writes{l.gap, l.written.Extents(), changes.Join(slices.Collect(maps.Keys(l.flying)))})
		l.gap = false
		l.empty()
	}
	return all, atOnce
}

// Written returns what was written since the last Take, and leaves it in the log. It is not ok if that is in doubt.
func (l *Log) Written() (written []changes.Extent, ok bool) {
	if _, err := l.Recheck(); err != nil {
		return nil, false
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	update([]*Log{l})
	return l.written.Extents(), !l.gap
}
