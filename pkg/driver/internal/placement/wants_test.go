package placement

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

const volume = "v1:disk:a"

// disk has one volume, until that is lost.
type disk struct {
	backends.Store
	backends.Follower
	lost bool
}

func (d *disk) Followed(context.Context, string) (backends.Followed, error) {
	if d.lost {
		return backends.Followed{}, fault.NotFound.Errorf("no such volume")
	}
	return backends.Followed{Size: 1}, nil
}

// wanting returns a function that starts a node which has the volume, again and again.
func wanting(t *testing.T) (d *disk, start func() *Wants) {
	d, dir := &disk{}, t.TempDir()
	stores := &catalog.Catalog{Stores: []*catalog.Store{{Name: "disk", Adapter: d}}}
	start = func() *Wants { return LoadWants(dir, stores, func(string) []string { return nil }) }
	if err := start().Note(t.Context(), volume, time.Second, backends.Claim{}, ""); err != nil {
		t.Fatal(err)
	}
	return d, start
}

func TestOnlyAControllerThatKnowsThePlaceChangesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, start := wanting(t)
		w := start()
		move := func(from, to string, want bool) {
			t.Helper()
			answer, err := w.Answer(t.Context(), Question{Moves: []Move{{volume, Place{Node: from}, Place{Node: to}}}})
			if moved := err == nil && !answer.Refused; moved != want {
				t.Fatalf("from %q to %q: %+v, error %v", from, to, answer, err)
			}
		}
		move("", "b", true)
		move("", "c", false)
		w = start()
		move("c", "c", false)
		move("b", "b", true) // after which this controller deletes the standby on c
		move("b", "c", false)
		time.Sleep(holdFor)
		move("b", "c", true)
		d.lost = true
		move("c", "c", false)
	})
}

func TestADeletionIsRecordedOnlyIfTheDataWasThere(t *testing.T) {
	for name, c := range map[string]struct {
		// first is the outcome of an earlier attempt. The data is gone afterwards.
		first    error
		recorded bool
	}{
		"deleted":                     {nil, true},
		"cut short, and then retried": {fault.Unavailable, true},
		"refused, and then lost":      {fault.InUse, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			d, start := wanting(t)
			if err := start().Delete(t.Context(), volume, func() error { return c.first }); !errors.Is(err, c.first) {
				t.Fatal(err)
			}
			d.lost = true
			if err := start().Delete(t.Context(), volume, func() error { return nil }); err != nil {
				t.Fatal(err)
			}
			if want, _ := start().get(volume); want.deleted() != c.recorded {
				t.Errorf("%s: the record is %+v", name, want)
			}
			if time.Sleep(keepDeleted + time.Second); len(start().all()) > 0 {
				t.Errorf("%s: the record stays", name)
			}
		})
	}
}
