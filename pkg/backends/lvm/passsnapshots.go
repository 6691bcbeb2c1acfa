package lvm

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/linux/devmapper"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
)

// passSnapshot is a snapshot that a trail has taken. It is open from its first use until it is discarded.
type passSnapshot struct {
	key string
	opened
}

// passSnapshots are those that the store's trails hold. A sweep removes all others from the pool.
type passSnapshots struct {
	mu   sync.Mutex
	held map[string]*passSnapshot
	// watched means that a goroutine makes them yield, and unswept that the pool may have one that is not held.
	watched, unswept bool
}

// passMarker exists once the store has taken such a snapshot, so that a later start knows to sweep.
func (s *store) passMarker() string { return filepath.Join(s.env.Dir, "pass-snapshots.v1") }

func (s *store) passPrefix() string { return passKind + s.env.Owner() + "-" }

func (s *store) holds(snapshot *passSnapshot) bool {
	s.passes.mu.Lock()
	defer s.passes.mu.Unlock()
	return snapshot != nil && s.passes.held[snapshot.key] != nil
}

// takeForPass needs only free room, which the snapshot borrows.
func (in inventory) takeForPass(ctx context.Context, source volume) (*passSnapshot, error) {
	if _, err := in.spare(source.Size); err != nil {
		return nil, err
	}
	if _, err := os.Stat(in.passMarker()); err != nil {
		if err := statefile.Write(in.passMarker(), nil); err != nil {
			return nil, err
		}
	}
	taken := &passSnapshot{key: in.passPrefix() + strings.ToLower(rand.Text()[:12])}
	err := in.create(ctx, taken.key, "--snapshot", in.path(source.Name))
	in.passes.mu.Lock()
	defer in.passes.mu.Unlock()
	if err != nil {
		in.passes.unswept = true
		return nil, err
	}
	if in.passes.held[taken.key] = taken; !in.passes.watched {
		in.passes.watched = true
		go in.watchRoom()
	}
	return taken, nil
}

func (s *store) openForPass(ctx context.Context, snapshot *passSnapshot) (opened, error) {
	if snapshot.File != nil {
		return snapshot.opened, nil
	}
	err := s.applyAndWait(ctx, func(in inventory) error {
		v, exists := in.lookup(snapshot.key)
		if !exists {
			return fault.Busy.Errorf("the pass's snapshot has been removed")
		}
		o, err := in.open(ctx, v, os.O_RDONLY|unix.O_DIRECT)
		s.passes.mu.Lock()
		defer s.passes.mu.Unlock()
		if snapshot.opened = o; s.passes.held[snapshot.key] == nil {
			_ = o.Close() // it has yielded meanwhile, which the pass's first read shows
		}
		return err
	})
	return snapshot.opened, err
}

// discard closes a snapshot, also under a pass that is reading it, and leaves it to the next sweep.
func (s *store) discard(snapshot *passSnapshot) {
	s.passes.mu.Lock()
	defer s.passes.mu.Unlock()
	if snapshot != nil && s.passes.held[snapshot.key] != nil {
		delete(s.passes.held, snapshot.key)
		s.passes.unswept, _ = true, snapshot.Close() // it was only read
	}
}

func (in inventory) sweep(ctx context.Context) error {
	in.passes.mu.Lock()
	doomed := slices.DeleteFunc(slices.Clone(in.thin), func(v volume) bool {
		return !strings.HasPrefix(v.handle(), in.passPrefix()) || in.passes.held[v.handle()] != nil
	})
	found := len(doomed)
	doomed = slices.DeleteFunc(doomed, func(v volume) bool { return v.Open == yes }) // as it was a moment ago
	in.passes.unswept = len(doomed) < found
	in.passes.mu.Unlock()
	err := in.remove(ctx, doomed...)
	if err != nil {
		in.noteUnswept()
	}
	return err
}

func (s *store) noteUnswept() {
	s.passes.mu.Lock()
	defer s.passes.mu.Unlock()
	s.passes.unswept = true
}

// sweepIfNeeded starts no program unless a snapshot has been discarded.
func (s *store) sweepIfNeeded(ctx context.Context) error {
	s.passes.mu.Lock()
	needed := s.passes.unswept
	s.passes.mu.Unlock()
	if !needed {
		return nil
	}
	return s.apply(ctx, func(in inventory) error { return in.sweep(ctx) })
}

func (s *store) sweepAndLog() {
	if err := s.sweepIfNeeded(context.Background()); err != nil {
		klog.Background().V(2).Info("The snapshot of a standby's pass stays until the next try", "err", err)
	}
}

// watchRoom removes the snapshots before the pool is full, and ends when there are none.
// While nothing is written to the pool it asks lvm only now and then.
func (s *store) watchRoom() {
	const tick, longestRest = time.Second, time.Minute
	var data sysfs.Device
	var checked time.Time
	var lasts time.Duration
	for writes := ""; s.stillWatched(); time.Sleep(tick) {
		if mapping := s.mapperName(s.pool) + "_tdata"; data.MapName() != mapping {
			data = devmapper.Named(mapping)
		}
		now, rested := writesOf(data), time.Since(checked)
		if rested < lasts || rested < longestRest && (data == "" || now != "" && now == writes) {
			continue
		}
		var err error
		writes, checked = now, time.Now()
		if lasts, err = s.CheckRoom(context.Background(), nil); errors.Is(err, fault.NoSpace) {
			s.yield()
		}
	}
}

func (s *store) stillWatched() bool {
	s.passes.mu.Lock()
	defer s.passes.mu.Unlock()
	s.passes.watched = len(s.passes.held) > 0
	return s.passes.watched
}

func (s *store) yield() {
	s.passes.mu.Lock()
	all := slices.Collect(maps.Values(s.passes.held))
	s.passes.mu.Unlock()
	for _, snapshot := range all {
		s.discard(snapshot)
	}
	s.sweepAndLog()
}
