package standby

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// errNoRoom tells a lack of room on the standby's node from one on the volume's.
var errNoRoom = errors.New("the standby's store lacks room")

// volumes are sorted.
func (s Set) volumes() (ids []string) {
	for _, member := range s.Members {
		ids = append(ids, member.Volume)
	}
	slices.Sort(ids)
	return ids
}

func (s Set) check() error {
	volumes := s.volumes()
	n := len(volumes)
	if n == 0 || n > maxMembers || len(slices.Compact(volumes)) < n || s.Source == "" || s.Every < 0 {
		return fault.Invalid.Errorf("a set needs a source, an interval, and 1 to %d different volumes", maxMembers)
	}
	for _, member := range s.Members {
		if storeOf(member.Volume) == "" || member.Size <= 0 || member.Size > memberSpan {
			return fault.Invalid.Errorf("%q is not the id of a volume of %d bytes", member.Volume, member.Size)
		}
	}
	return nil
}

// nameSet leaves its name to a set that has only lost members. A power cut during a change of name would leave the
// others in two sets, with passes of their own.
func (m *Manager) nameSet(volumes []string) (name, journalStore string) {
	first := m.get(volumes[0])
	if first.Set != "" && slices.EqualFunc(m.members(first.Set), volumes, func(r record, id string) bool {
		return r.Volume == id
	}) {
		return first.Set, first.JournalStore
	}
	return digest(volumes...), storeOf(volumes[0])
}

func (m *Manager) keep(ctx context.Context, set Set) error {
	if err := set.check(); err != nil {
		return err
	}
	volumes := set.volumes()
	name, journalStore := m.nameSet(volumes)
	// A repeated call must not interrupt a pass.
	if !slices.ContainsFunc(set.Members, func(member Member) bool {
		r := m.get(member.Volume)
		return r.Set != name || r.Source != set.Source || r.Every != set.Every || r.Sealed ||
			max(r.Admitted, r.Holds.Size) < member.Size
	}) {
		return nil
	}
	return m.hold(ctx, "KeepStandbys", volumes, func(ctx context.Context, before []record) (err error) {
		for _, r := range before {
			if r.Sealed {
				return errSealed(r)
			} else if r.Diverged && r.Set != name {
				return errDiverged(r)
			}
		}
		if err := operation.Lock(ctx, lockOf(journalPrefix+name)); err != nil {
			return err
		}
		defer func() {
			err = errors.Join(err, m.tidy(ctx, append(before, record{Set: name, JournalStore: journalStore})))
		}()
		if err := m.admitAll(ctx, set, journalStore, name); err != nil {
			return err
		}
		for _, member := range set.Members {
			err := m.update(member.Volume, func(r *record) {
				r.Set, r.JournalStore, r.Source, r.Every = name, journalStore, set.Source, set.Every
				if r.Admitted = max(r.Admitted, member.Size); r.Token == "" {
					r.Token = rand.Text()
				}
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// admitAll makes room for a set and its journal. If it fails, it removes the standbys that it has made.
func (m *Manager) admitAll(ctx context.Context, set Set, journalStore, name string) (err error) {
	var total int64
	for _, member := range set.Members {
		if len(m.around([]string{member.Volume})) == 0 {
			defer func() {
				if err != nil { // one that stays is listed as a stray after a restart
					_ = m.dropData(context.WithoutCancel(ctx), storeOf(member.Volume), member.Volume)
				}
			}()
		}
		file, err := m.admit(ctx, member.Volume, member.Size)
		if err == nil {
			err = file.Release()
		}
		if total += member.Size; err != nil {
			return err
		}
	}
	return m.makeRoom(ctx, journalStore, journalPrefix+name, usualJournal(total))
}

func (m *Manager) makeRoom(ctx context.Context, store, name string, size int64) error {
	keeper, err := m.keeper(store)
	if err != nil {
		return err
	}
	if err = keeper.KeepStandby(ctx, name, size); errors.Is(err, fault.NoSpace) {
		return fmt.Errorf("%w for %s: %w", errNoRoom, name, err)
	}
	return err
}

func (m *Manager) dropData(ctx context.Context, store, name string) error {
	keeper, err := m.keeper(store)
	if err != nil {
		return err
	}
	return keeper.DropStandby(ctx, name)
}

// sizedFile is an open standby or journal.
type sizedFile struct {
	backends.StandbyFile
	size int64
}

func (m *Manager) openData(ctx context.Context, store, name string) (file sizedFile, err error) {
	keeper, err := m.keeper(store)
	if err != nil {
		return file, err
	}
	if file.StandbyFile, err = keeper.OpenStandby(ctx, name); err != nil {
		return file, err
	}
	if file.size, err = file.File.Seek(0, io.SeekEnd); err != nil {
		return file, errors.Join(err, file.Release())
	}
	return file, nil
}

// openAtLeast makes or grows what it opens, unless that has this size. It replaces data that is lost, once lost has
// succeeded.
func (m *Manager) openAtLeast(
	ctx context.Context, store, name string, size int64, lost func() error,
) (sizedFile, error) {
	file, err := m.openData(ctx, store, name)
	switch {
	case err == nil && file.size >= size:
		return file, nil
	case err == nil:
		err = file.Release()
	case fault.Of(err) == fault.NotFound:
		if err = lost(); err == nil {
			err = m.dropData(ctx, store, name)
		}
	}
	if err == nil {
		err = m.makeRoom(ctx, store, name, size)
	}
	if err != nil {
		return sizedFile{}, err
	}
	return m.openData(ctx, store, name)
}

// admit opens a standby of at least this size.
func (m *Manager) admit(ctx context.Context, volume string, size int64) (sizedFile, error) {
	return m.openAtLeast(ctx, storeOf(volume), volume, size, func() error { return m.markTorn(volume) })
}

// markTorn records that a standby holds no instant.
func (m *Manager) markTorn(volume string) error {
	if !m.get(volume).whole() {
		return nil
	}
	return m.update(volume, func(r *record) { r.take(contents{}) })
}

func (m *Manager) drop(ctx context.Context, req drop) error {
	if storeOf(req.Volume) == "" {
		return fault.Invalid.Errorf("%q is not the id of a volume", req.Volume)
	}
	// The first check spares the pass of a standby that stays.
	if err := req.check(m.get(req.Volume)); err != nil {
		return err
	}
	if m.get(req.Volume).unreadable != nil { // nothing says which journal is its own
		defer m.findStrays(ctx)
	}
	return m.run(ctx, "DropStandby", []string{req.Volume}, func(ctx context.Context, members []record) error {
		if err := req.check(m.get(req.Volume)); err != nil {
			return err
		}
		if err := m.abandonPromotion(ctx, m.get(req.Volume)); err != nil {
			return err
		}
		// The data goes first, so that a kill leaves a record for the controller to see.
		if err := m.markTorn(req.Volume); err != nil {
			return err
		}
		if err := m.dropData(ctx, storeOf(req.Volume), req.Volume); err != nil {
			return err
		}
		if err := statefile.Remove(m.file(recordsFolder, req.Volume)); err != nil {
			return err
		}
		m.mu.Lock()
		delete(m.records, req.Volume)
		m.mu.Unlock()
		return m.tidy(ctx, members)
	})
}

func (d drop) check(r record) error {
	switch {
	case d.EvenSealed:
		return nil
	case r.Sealed:
		return errSealed(r)
	case r.Diverged:
		return errDiverged(r)
	}
	return r.unreadable
}

func errDiverged(r record) error {
	return fault.Precondition.Errorf("the standby of %s may be the last good copy, "+
		"since a volume of its set is missing, older or another", r.Volume)
}

// tidy removes the journals of those of the records' sets that have no members now.
func (m *Manager) tidy(ctx context.Context, former []record) (err error) {
	for _, r := range former {
		if r.Set != "" {
			err = errors.Join(err, m.dropUnusedJournal(context.WithoutCancel(ctx), r.JournalStore, r.Set))
		}
	}
	return err
}

func (m *Manager) dropUnusedJournal(ctx context.Context, store, set string) error {
	used := func() bool {
		return len(m.where(func(r record) bool { return r.Set == set || r.unreadable != nil })) > 0
	}
	if used() {
		return nil
	} else if err := operation.Lock(ctx, lockOf(journalPrefix+set)); err != nil || used() {
		return err
	}
	if err := m.forgetCommit(set); err != nil {
		return err
	}
	return m.dropData(ctx, store, journalPrefix+set)
}
