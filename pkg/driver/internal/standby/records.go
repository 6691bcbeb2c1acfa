package standby

import (
	"errors"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// version is that of the stored formats, and of the request for a pass.
const version = 1

// folder is a kind of file in the state directory.
type folder string

const (
	recordsFolder folder = "copies"
	commitsFolder folder = "commits"
	readersFolder folder = "readers"
)

// record is what a node knows of a standby that it keeps.
type record struct {
	Version int    `json:"version"`
	Volume  string `json:"volume"`
	Set     string `json:"set"`
	// JournalStore has the set's journal.
	JournalStore string        `json:"journalStore"`
	Source       string        `json:"source"`
	Every        time.Duration `json:"every"`
	// Token shows the volume's node which standby asks. It is of no use without a peer's certificate.
	Token    string `json:"token"`
	Admitted int64  `json:"admitted"`
	// Holds is zero unless the standby is whole.
	Holds      contents `json:"holds,omitzero"`
	Diverged   bool     `json:"diverged,omitempty"`
	Ahead      bool     `json:"ahead,omitempty"`
	Sealed     bool     `json:"sealed,omitempty"`
	PromotedTo string   `json:"promotedTo,omitempty"`

	// problem is why the last pass failed. unreadable is why nothing else is known of the standby.
	problem, unreadable error
	// unsaved means that idle passes have advanced Holds.AsOf.
	unsaved bool
	// sealedAt is when the seal was last asked for, or else when the driver started.
	sealedAt time.Time
}

// contents describes the instant that a standby holds.
type contents struct {
	backends.Followed
	Instant string `json:"instant"`
	// AsOf is no later than the last time at which the volume was known to be as it was at the instant.
	AsOf moment `json:"asOf"`
	// Compared is when a comparison with the volume last reached the end. The next goes on at CompareFrom.
	Compared    time.Time `json:"compared"`
	CompareFrom int64     `json:"compareFrom,omitempty"`
}

func (r record) whole() bool { return r.Holds.Instant != "" }

// take notes what a standby now holds, which ends a divergence.
func (r *record) take(holds contents) { r.Holds, r.Diverged, r.Ahead = holds, false, false }

func (r record) describe(at moment) Copy {
	c := Copy{
		Volume: r.Volume, Set: r.Set, Source: r.Source, Every: r.Every,
		Size: max(r.Admitted, r.Holds.Size), Whole: r.whole(), Instant: r.Holds.Instant, Stamp: r.Holds.Stamp,
		Sealed: r.Sealed, PromotedTo: r.PromotedTo, Diverged: r.Diverged, Ahead: r.Ahead,
	}
	if r.Token != "" {
		c.Reader = digest(r.Token)
	}
	if r.Sealed {
		c.SealedFor = time.Since(r.sealedAt)
	}
	if c.Whole {
		c.Lag, c.LagInDoubt = r.Holds.AsOf.age(at)
	}
	if problem := errors.Join(r.unreadable, r.problem); problem != nil {
		c.Problem, c.NoRoom = problem.Error(), errors.Is(problem, errNoRoom)
	}
	return c
}

func (m *Manager) file(in folder, name string) string {
	return filepath.Join(m.StateDir, "standbys", string(in), url.PathEscape(name)+".json")
}

// loadAll gives each file of a folder to found, with the reason if the file cannot be read.
func loadAll[T any](m *Manager, in folder, found func(name string, value T, err error)) error {
	paths, err := statefile.List(filepath.Dir(m.file(in, "")))
	for _, path := range paths {
		name, _ := url.PathUnescape(strings.TrimSuffix(filepath.Base(path), ".json"))
		var value, none T
		if err := statefile.Load(path, version, &value); err != nil {
			err = fault.Precondition.Errorf("%s cannot be read; restore it, or delete the standby: %w", path, err)
			found(name, none, err)
		} else {
			found(name, value, nil)
		}
	}
	return err
}

// get returns a record with only the Volume if there is none.
func (m *Manager) get(volume string) record {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.records[volume]
	r.Volume = volume
	return r
}

// update changes a record durably. A record has one writer: the worker of its set, or whoever holds that set.
func (m *Manager) update(volume string, change func(*record)) error {
	r := m.get(volume)
	r.Version, r.unsaved = version, false
	change(&r)
	if err := statefile.Save(m.file(recordsFolder, volume), r); err != nil {
		return err
	}
	m.remember(r)
	return nil
}

func (m *Manager) remember(r record) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.records[r.Volume] = r
}

// where returns the records that match, by volume.
func (m *Manager) where(match func(record) bool) (found []record) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.records {
		if match(r) {
			found = append(found, r)
		}
	}
	slices.SortFunc(found, func(a, b record) int { return strings.Compare(a.Volume, b.Volume) })
	return found
}

func (m *Manager) members(set string) []record {
	return m.where(func(r record) bool { return r.Set == set })
}

// around returns the records of these volumes, and of the others in their sets.
func (m *Manager) around(volumes []string) []record {
	sets := map[string]bool{}
	for _, volume := range volumes {
		sets[m.get(volume).Set] = true
	}
	return m.where(func(r record) bool { return r.Set != "" && sets[r.Set] || slices.Contains(volumes, r.Volume) })
}
