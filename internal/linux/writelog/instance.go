package writelog

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

const (
	sector         = 512
	minorBits      = 20
	instancePrefix = "hawser-"

	issueEvent, completeEvent = "block_rq_issue", "block_rq_complete"
	// maxListed devices fit into a filter, which the kernel limits to a page.
	maxListed = 200
)

// instance is a trace of its own in tracefs.
type instance struct {
	dir                 string
	tracefs, pipe, stop int
	drainer             sync.WaitGroup
	// When memory is closed, even by a kill, the kernel stops the trace and frees its buffers.
	memory int
	// filters are those of the events that are enabled.
	filters map[string]string
}

// mountTracefs returns a mount that is in no mount table, and its directory of instances.
func mountTracefs() (mount int, instances string, err error) {
	config, err := unix.Fsopen("tracefs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, "", fmt.Errorf("open tracefs: %w", err)
	}
	defer unix.Close(config)
	if err = unix.FsconfigCreate(config); err == nil {
		mount, err = unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	}
	if err != nil {
		return -1, "", fmt.Errorf("mount tracefs: %w", err)
	}
	return mount, fmt.Sprintf("/proc/self/fd/%d/instances/", mount), nil
}

// Available fails if this process cannot have a Log.
func Available() error {
	mount, instances, err := mountTracefs()
	if err != nil {
		return err
	}
	defer unix.Close(mount)
	if _, err = os.ReadFile(instances + "../events/block/" + completeEvent + "/filter"); err != nil {
		return err
	}
	return shared.canWatch()
}

// locked runs work under a lock on the directory of instances, which all the drivers of a host share.
func locked(instances string, how int, work func() error) error {
	dir, err := os.Open(instances)
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := unix.Flock(int(dir.Fd()), how); err != nil {
		return err
	}
	return work()
}

// Sweep ends the traces of processes that were killed. The kernel refuses to end a trace that is being read,
// and the lock spares one that is about to be read.
func Sweep() {
	mount, instances, err := mountTracefs()
	if err != nil {
		return
	}
	defer unix.Close(mount)
	_ = locked(instances, unix.LOCK_EX, func() error {
		left, _ := filepath.Glob(instances + instancePrefix + "*")
		for _, instance := range left {
			_ = unix.Rmdir(instance)
		}
		return nil
	})
}

func openInstance() (_ *instance, err error) {
	i := &instance{pipe: -1, stop: -1, memory: -1, filters: map[string]string{}}
	if i.tracefs, i.dir, err = mountTracefs(); err != nil {
		return nil, err
	}
	i.dir += instancePrefix + strings.ToLower(rand.Text()[:8])
	err = locked(filepath.Dir(i.dir), unix.LOCK_SH, func() (err error) {
		if err = unix.Mkdir(i.dir, 0o700); err == nil {
			i.pipe, err = unix.Open(i.dir+"/trace_pipe", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		}
		return err
	})
	if err == nil {
		i.memory, err = unix.Open(i.dir+"/free_buffer", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	}
	if err == nil {
		i.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	// The clock must agree between CPUs, so that a write's completion is read after its issue.
	// An instance inherits the host's options. Without overwrite, the kernel would drop events and not say so.
	for _, setting := range [][2]string{
		{"trace_clock", "mono"}, {"buffer_size_kb", "1024"}, {"buffer_percent", "0"}, {"options/context-info", "0"},
		{"options/overwrite", "1"}, {"options/disable_on_free", "1"}, {"tracing_on", "1"},
	} {
		if err == nil {
			err = i.set(setting[0], setting[1])
		}
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start a trace: %w", err), i.close())
	}
	return i, nil
}

func (i *instance) set(file, value string) error {
	return os.WriteFile(i.dir+"/"+file, []byte(value), 0)
}

// enable traces an event for the writes to these loop devices. The kernel swaps a filter without losing an event.
func (i *instance) enable(event string, devices []uint32) (err error) {
	filter, dir := filterOf(devices), "events/block/"+event
	switch filter {
	case i.filters[event]:
	case "":
		err = i.set(dir+"/enable", "0")
	default:
		if err = i.set(dir+"/filter", filter); err == nil {
			err = i.set(dir+"/enable", "1")
		}
	}
	if i.filters[event] = filter; err != nil {
		i.filters[event] = "unknown"
	}
	return err
}

func filterOf(devices []uint32) string {
	if len(devices) == 0 {
		return ""
	}
	slices.Sort(devices)
	terms := []string{fmt.Sprintf("dev >= %d && dev <= %d", devices[0], devices[len(devices)-1])}
	if len(devices) <= maxListed {
		terms = nil
		for _, device := range slices.Compact(devices) {
			terms = append(terms, fmt.Sprint("dev == ", device))
		}
	}
	return "(" + strings.Join(terms, " || ") + `) && nr_sector > 0 && !(rwbs ~ "R*")`
}

// await sleeps until there are events to read, and returns false once the instance is being closed.
func (i *instance) await() bool {
	files := []unix.PollFd{{Fd: int32(i.stop), Events: unix.POLLIN}, {Fd: int32(i.pipe), Events: unix.POLLIN}}
	_, _ = unix.Poll(files, -1) // a read reports what is wrong
	return files[0].Revents == 0
}

func (i *instance) close() error {
	_, _ = unix.Write(i.stop, []byte{1, 7: 0})
	i.drainer.Wait()
	_, _, _ = unix.Close(i.stop), unix.Close(i.memory), unix.Close(i.pipe)
	defer unix.Close(i.tracefs)
	// A child that is being started holds copies of the descriptors for a moment.
	return poll.While(context.Background(), time.Second, unix.EBUSY, func() error {
		// A sweep may come first. The lock lets it finish, since the kernel would otherwise answer ENODEV.
		return locked(filepath.Dir(i.dir), unix.LOCK_SH, func() error { return tree.IgnoreMissing(unix.Rmdir(i.dir)) })
	})
}

// event is the issue or the completion of a write. Its device is zero if a line held no event.
type event struct {
	changes.Extent
	device    uint32
	completed bool
}

// parse reads lines such as these. The last field of the first is a task's name, whose 15 bytes can hold line breaks,
// and are too few to pass for any of the three.
//
//	block_rq_issue: 7,3 WS 8192 () 2048 + 16 [postgres]
//	block_rq_complete: 7,3 WS () 2048 + 16 [0]
//	CPU:1 [LOST 20 EVENTS]
func parse(line []byte) (e event, lost bool) {
	rest, completed := bytes.CutPrefix(line, []byte(completeEvent+": "))
	rest, issued := bytes.CutPrefix(rest, []byte(issueEvent+": "))
	if !completed && !issued {
		return event{}, bytes.Contains(line, []byte(" [LOST ")) && bytes.Contains(line, []byte("EVENTS]")) &&
			bytes.HasPrefix(line, []byte("CPU:"))
	}
	number := func(before string, bits int) int64 {
		var digits []byte
		digits, rest, _ = bytes.Cut(rest, []byte(before))
		n, err := strconv.ParseUint(string(digits), 10, bits)
		lost = lost || err != nil
		return int64(n)
	}
	major, minor := number(",", 32-minorBits), number(" ", minorBits)
	_, rest, _ = bytes.Cut(rest, []byte(" () "))
	start, count := number(" + ", 53), number(" ", 32)
	if lost || count == 0 {
		return event{}, lost
	}
	written := changes.Extent{Offset: start * sector, Length: count * sector}
	return event{written, uint32(major<<minorBits | minor), completed}, false
}
