package writelog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
)

// drainEvery is soon enough for the kernel's buffers at 400,000 writes a second on each CPU.
const drainEvery = 10 * time.Millisecond

// tracer gives the kernel's events to the logs. A process has one, since each trace instance takes memory on every CPU
// and each user gets few inotify descriptors. While no log exists, it holds neither.
type tracer struct {
	// setup is held through a change to what is traced, which waits for the kernel. It comes before mu.
	setup sync.Mutex
	// watches are those that notices has.
	watches map[int32]bool

	mu       sync.Mutex
	logs     map[*Log]bool
	byDevice map[uint32][]*Log
	// trace is nil while no log has a device, and notices is negative while there is no log.
	trace   *instance
	notices int
	unread  []byte
}

var shared = tracer{logs: map[*Log]bool{}, watches: map[int32]bool{}, notices: -1}

// change alters the logs, and then what is traced.
func (t *tracer) change(alter func()) error {
	t.setup.Lock()
	defer t.setup.Unlock()
	t.mu.Lock()
	alter()
	t.mu.Unlock()
	return t.configure()
}

// configure traces the devices that the logs follow, and nothing else. The caller holds setup.
func (t *tracer) configure() error {
	byDevice, watched := map[uint32][]*Log{}, map[int32]bool{}
	var exact []uint32
	t.mu.Lock()
	for l := range t.logs {
		if watched[l.watch] = true; l.disk == "" {
			continue
		}
		byDevice[l.device] = append(byDevice[l.device], l)
		if l.flying != nil {
			exact = append(exact, l.device)
		}
	}
	t.unwatch(watched)
	trace := t.trace
	if t.byDevice = byDevice; len(byDevice) == 0 {
		t.trace, t.unread = nil, nil
	}
	t.mu.Unlock()
	switch {
	case len(byDevice) == 0 && trace != nil:
		if err := trace.close(); err != nil {
			klog.Background().Error(err, "A trace of writes was left running")
		}
		return nil
	case len(byDevice) == 0:
		return nil
	case trace == nil:
		if err := t.start(); err != nil {
			return err
		}
	}
	return errors.Join(t.trace.enable(completeEvent, slices.Collect(maps.Keys(byDevice))),
		t.trace.enable(issueEvent, exact))
}

func (t *tracer) start() error {
	trace, err := openInstance()
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.trace = trace
	trace.drainer.Go(func() {
		for ; trace.await(); time.Sleep(drainEvery) {
			t.mu.Lock()
			t.drain()
			t.mu.Unlock()
		}
	})
	return nil
}

// drain reads until the kernel has no event left on any CPU. The caller holds mu.
func (t *tracer) drain() {
	for t.trace != nil {
		t.unread = slices.Grow(t.unread, 16<<10)
		n, err := unix.Read(t.trace.pipe, t.unread[len(t.unread):cap(t.unread)])
		if errors.Is(err, unix.EINTR) {
			continue
		} else if n <= 0 {
			t.loseIf(func(l *Log) bool { return l.disk != "" && err != nil && !errors.Is(err, unix.EAGAIN) })
			for l := range t.logs {
				l.drained()
			}
			return
		}
		text := t.unread[:len(t.unread)+n]
		whole := bytes.LastIndexByte(text, '\n') + 1
		for line := range bytes.Lines(text[:whole]) {
			e, lost := parse(line)
			if lost {
				t.loseIf(func(l *Log) bool { return l.disk != "" })
			}
			for _, l := range t.byDevice[e.device] {
				l.note(e)
			}
		}
		t.unread = append(text[:0], text[whole:]...)
	}
}

func (t *tracer) loseIf(affected func(*Log) bool) {
	for l := range t.logs {
		if affected(l) {
			l.lose()
		}
	}
}

// watch asks to be told of writes to the file itself. The loop driver's direct I/O bypasses inotify.
// The caller holds setup.
func (t *tracer) watch(path string, events uint32) (_ int32, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.notices < 0 {
		if t.notices, err = startInotify(); err != nil {
			return 0, err
		}
	}
	watch, err := unix.InotifyAddWatch(t.notices, path, events)
	if err != nil {
		return 0, fmt.Errorf("watch %s (see fs.inotify.max_user_watches): %w", path, err)
	}
	t.watches[int32(watch)] = true
	return int32(watch), nil
}

func startInotify() (int, error) {
	notices, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return -1, fmt.Errorf("start inotify (see fs.inotify.max_user_instances): %w", err)
	}
	return notices, nil
}

func (t *tracer) canWatch() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.notices >= 0 {
		return nil
	}
	notices, err := startInotify()
	if err != nil {
		return err
	}
	return unix.Close(notices)
}

func (t *tracer) unwatch(needed map[int32]bool) {
	for watch := range t.watches {
		if !needed[watch] {
			_, _ = unix.InotifyRmWatch(t.notices, uint32(watch)) // it may have gone with its file
			delete(t.watches, watch)
		}
	}
	if len(t.logs) == 0 && t.notices >= 0 {
		_ = unix.Close(t.notices)
		t.notices = -1
	}
}

// readNotices takes any notice for a gap, except that a device which Across detaches closes its file.
// The caller holds mu.
func (t *tracer) readNotices() {
	const overflow = -1
	var notice [unix.SizeofInotifyEvent]byte // those of a file have no name
	for {
		_, err := unix.Read(t.notices, notice[:])
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		watch, what := int32(binary.NativeEndian.Uint32(notice[:])), binary.NativeEndian.Uint32(notice[4:])
		t.loseIf(func(l *Log) bool {
			excused := l.crossing > 0 && what == unix.IN_CLOSE_WRITE
			return err != nil || watch == overflow || watch == l.watch && !excused
		})
		if err != nil {
			return
		}
	}
}
