package trim

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// disks are volumes of three steps.
type disks struct {
	count int
	step  time.Duration

	mu      sync.Mutex
	steps   map[string][]int64
	began   map[int]int // by hour
	running int
	crowded bool
}

func (d *disks) Trimmable(store string) (ids []string) {
	for i := range d.count {
		ids = append(ids, fmt.Sprint("v1:", store, ":pvc-", i))
	}
	return ids
}

func (d *disks) Trim(ctx context.Context, id string, offset int64) (mounter.TrimStep, error) {
	if err := operation.Lock(ctx, id); err != nil {
		return mounter.TrimStep{}, err
	}
	d.mu.Lock()
	d.steps[id], d.crowded = append(d.steps[id], offset), d.crowded || d.running > 0
	d.running++
	d.began[time.Now().Hour()]++
	d.mu.Unlock()
	time.Sleep(d.step)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.running--
	return mounter.TrimStep{Next: (offset + 1) % 3, Discarded: 10, Free: 25}, nil
}

func (d *disks) seen(id string) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return fmt.Sprint(d.steps[id])
}

func start(t *testing.T, d *disks, stores ...string) (*Trimmer, func()) {
	d.steps, d.began = map[string][]int64{}, map[int]int{}
	all := []*catalog.Store{{Name: "untrimmed"}}
	for _, name := range stores {
		all = append(all, &catalog.Store{Name: name, TrimEvery: 24 * time.Hour})
	}
	trimmer := New(&operation.Runner{}, d, all, func(string, adminapi.TrimOutcome) {})
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { trimmer.Run(ctx) })
	return trimmer, func() {
		cancel()
		running.Wait()
	}
}

func TestEachVolumeIsTrimmedOnceADayInTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &disks{count: 200, step: time.Second}
		_, stop := start(t, d, "a", "b")
		time.Sleep(48*time.Hour + 10*time.Minute)
		stop()
		for _, id := range append(d.Trimmable("a"), d.Trimmable("b")...) {
			if got := d.seen(id); got != "[0 1 2 0 1 2]" {
				t.Fatalf("%s had the steps %s", id, got)
			}
		}
		if len(d.steps) != 400 || d.crowded || len(d.began) != 24 {
			t.Errorf("%d volumes, in the hours %v; two at once: %t", len(d.steps), d.began, d.crowded)
		}
	})
}

func TestATrimGivesWayAndGoesOnWhereItWas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &disks{count: 1, step: 500 * time.Millisecond}
		trimmer, stop := start(t, d, "a")
		defer stop()
		id := d.Trimmable("a")[0]
		for time.Sleep(time.Millisecond); d.seen(id) == "[]"; {
			time.Sleep(15 * time.Minute)
		}
		if err := trimmer.runner.Run(t.Context(), operation.Spec{Limit: time.Hour}, func(ctx context.Context) error {
			return operation.Lock(ctx, id)
		}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		if d.seen(id) != "[0]" {
			t.Errorf("after a call, the steps were %s", d.seen(id))
		}
		time.Sleep(15 * time.Minute)
		if d.seen(id) != "[0 1 2]" {
			t.Errorf("in the next slot, the steps were %s", d.seen(id))
		}
	})
}

func TestATrimOnRequestWaitsForABusyVolumeButNotForEver(t *testing.T) {
	for held, want := range map[time.Duration]adminapi.Trimmed{
		10 * time.Second: {Outcome: adminapi.TrimDone, Bytes: 25},
		time.Minute:      {Outcome: adminapi.TrimFailed},
	} {
		synctest.Test(t, func(t *testing.T) {
			d := &disks{count: 2}
			trimmer, stop := start(t, d)
			defer stop()
			id := d.Trimmable("untrimmed")[1]
			var call sync.WaitGroup
			defer call.Wait()
			call.Go(func() {
				_ = trimmer.runner.Run(t.Context(), operation.Spec{Name: "Grow", Limit: time.Hour}, func(ctx context.Context) error {
					defer time.Sleep(held)
					return operation.Lock(ctx, id)
				})
			})
			synctest.Wait()
			got, err := trimmer.Now(t.Context(), adminapi.TrimRequest{Volumes: []string{id, "v1:other:absent"}})
			if err != nil || len(got) != 1 || got[0].Volume != id || got[0].Outcome != want.Outcome ||
				got[0].Bytes != want.Bytes || (got[0].Reason == "") != (want.Outcome == adminapi.TrimDone) {
				t.Errorf("with the volume held for %s: %+v, %v", held, got, err)
			}
		})
	}
}
