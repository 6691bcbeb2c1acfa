package placement

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

const (
	wantVersion = 1
	// keepDeleted is how long a standby's node may be away and still learn that the volume has been deleted.
	keepDeleted = 7 * 24 * time.Hour
)

// Want is a node's record of one of its volumes that is to have a standby, or was made of one.
type Want struct {
	Version int            `json:"version"`
	Volume  string         `json:"volume"`
	Size    int64          `json:"size,omitempty"`
	Every   time.Duration  `json:"every,omitempty"`
	Claim   backends.Claim `json:"claim,omitzero"`
	Place   Place          `json:"place,omitzero"`
	// Deleting is set while a volume that was seen to exist is being deleted, and Deleted once it has been.
	Deleting bool      `json:"deleting,omitempty"`
	Deleted  time.Time `json:"deleted,omitzero"`
	// Pods are the UIDs of the pods that have the volume published. They are not stored.
	Pods []string `json:"pods,omitempty"`
}

// Place is where a controller has decided that a volume's standby belongs.
type Place struct {
	Node string `json:"node,omitempty"`
	// OneOff is the same for the volumes of one KeepStandbys, and empty if the controller chose the node.
	OneOff string `json:"oneOff,omitempty"`
}

func (w Want) deleted() bool { return !w.Deleted.IsZero() }

// Wants is a node's records. A nil Wants has none, and keeps none.
type Wants struct {
	dir     string
	catalog *catalog.Catalog
	podsOf  func(volume string) []string

	// changing is held across writes to the disk, and guards heldUntil. mu is not, so that a list never waits.
	changing  sync.Mutex
	heldUntil map[string]time.Time
	mu        sync.Mutex
	byVolume  map[string]Want
}

// LoadWants skips a record that cannot be read. Its volume's standby stays, and its next stage writes a new record.
func LoadWants(stateDir string, c *catalog.Catalog, podsOf func(volume string) []string) *Wants {
	w := &Wants{
		dir: filepath.Join(stateDir, "wants"), catalog: c, podsOf: podsOf,
		byVolume: map[string]Want{}, heldUntil: map[string]time.Time{},
	}
	files, err := statefile.List(w.dir)
	for _, file := range files {
		var want Want
		if failure := statefile.Load(file, wantVersion, &want); failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", file, failure))
		} else {
			w.byVolume[want.Volume] = want
		}
	}
	if err = errors.Join(err, w.expire()); err != nil {
		klog.ErrorS(err, "Some volumes may get no standby until they are staged again")
	}
	return w
}

func (w *Wants) file(volume string) string {
	sum := sha256.Sum256([]byte(volume))
	return filepath.Join(w.dir, hex.EncodeToString(sum[:16])+".json")
}

func (w *Wants) get(volume string) (want Want, known bool) {
	if w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		want, known = w.byVolume[volume]
	}
	return want, known
}

func (w *Wants) all() []Want {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.SortedFunc(maps.Values(w.byVolume), func(a, b Want) int { return strings.Compare(a.Volume, b.Volume) })
}

// edit changes a volume's record, or starts a new one.
func (w *Wants) edit(volume string, change func(*Want)) error {
	w.changing.Lock()
	defer w.changing.Unlock()
	want, _ := w.get(volume)
	want.Volume = volume
	change(&want)
	return w.save(want)
}

func (w *Wants) save(want Want) error {
	want.Version = wantVersion
	if err := statefile.Save(w.file(want.Volume), want); err != nil {
		return fmt.Errorf("write to the state directory: %w", err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.byVolume[want.Volume] = want
	return nil
}

func (w *Wants) forget(volume string) error {
	w.changing.Lock()
	defer w.changing.Unlock()
	if err := statefile.Remove(w.file(volume)); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.byVolume, volume)
	delete(w.heldUntil, volume)
	return nil
}

func (w *Wants) expire() (err error) {
	for _, want := range w.all() {
		if want.deleted() && time.Since(want.Deleted) > keepDeleted {
			err = errors.Join(err, w.forget(want.Volume))
		}
	}
	return err
}

// sizeOf fails unless the node has the volume's data.
func (w *Wants) sizeOf(ctx context.Context, volume string) (int64, error) {
	s, handle, err := w.catalog.Resolve(ctx, csiid.Volume, volume)
	if err != nil {
		return 0, err
	}
	follower, err := catalog.Ability[backends.Follower](s, "have standbys")
	if err != nil {
		return 0, err
	}
	followed, err := follower.Followed(ctx, handle)
	return followed.Size, err
}

// Note records a volume that has been made or staged. A volume whose class asks for no standby is recorded only if it
// was made of one, so that the controller can tell when that standby has done its job.
func (w *Wants) Note(ctx context.Context, volume string, every time.Duration, claim backends.Claim, source string) error {
	want, known := w.get(volume)
	if w == nil || every == 0 && csiid.KindOf(source) != csiid.Standby ||
		known && want.Every == every && !want.Deleting && !want.deleted() {
		return nil
	}
	size, err := w.sizeOf(ctx, volume)
	if err != nil {
		return err
	}
	return w.edit(volume, func(want *Want) {
		*want = Want{Volume: volume, Size: size, Every: every, Claim: claim, Place: want.Place}
	})
}

// Grown records a volume's new size.
func (w *Wants) Grown(volume string, size int64) error {
	if want, known := w.get(volume); !known || want.Size >= size {
		return nil
	}
	return w.edit(volume, func(want *Want) { want.Size = size })
}

// Delete runs remove, and records the deletion if the volume's data was there before. Only that record lets a
// controller delete a whole standby: the standby of a volume that was lost with its disk is the last copy.
func (w *Wants) Delete(ctx context.Context, volume string, remove func() error) error {
	want, known := w.get(volume)
	if !known || want.deleted() {
		return remove()
	}
	_, lost := w.sizeOf(ctx, volume)
	switch {
	case fault.Transient(lost):
		return lost
	case lost != nil && !want.Deleting:
		if err := remove(); err != nil {
			return err
		}
		return w.forget(volume)
	}
	// A full disk must not refuse a deletion. Without this mark, a kill can only leave the standby behind.
	_ = w.edit(volume, func(want *Want) { want.Deleting = true })
	if err := remove(); err != nil {
		if !fault.Transient(err) && !want.Deleting {
			_ = w.edit(volume, func(want *Want) { want.Deleting = false })
		}
		return err
	}
	return errors.Join(w.edit(volume, func(want *Want) { *want = Want{Volume: volume, Deleted: time.Now()} }), w.expire())
}
