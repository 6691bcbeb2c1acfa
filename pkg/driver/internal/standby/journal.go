package standby

import (
	"cmp"
	"context"
	"errors"
	"io"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// A pass is written to its set's journal and synced. Saving its commit then decides that it counts. From there on it is
// applied as often as it takes, before any other use of the standbys.
//
// A committed journal cannot yield its room, so it does not borrow any: the store admits it like a volume.
const (
	journalPrefix = "journal:"
	journalStep   = 4 << 20
)

// usualJournal is the room that stays admitted for the journal of a set of this size.
func usualJournal(total int64) int64 { return min(total/32/journalStep+1, 256) * journalStep }

// journal is an io.Writer that grows as it is written.
type journal struct {
	*Manager
	ctx        context.Context
	store, set string
	usual      int64

	file    sizedFile
	out     io.WriterAt
	written int64
}

// shrinkJournal is for a set that has fallen idle, whose journal would keep the room of its last pass for good.
func (m *Manager) shrinkJournal(ctx context.Context, members []record) {
	var total int64
	for _, r := range members {
		total += r.Holds.Size
	}
	j := m.journalOf(ctx, members, total)
	j.file, _ = m.openData(ctx, j.store, journalPrefix+j.set) // or the next pass reports why not
	j.close()
}

func (m *Manager) journalOf(ctx context.Context, members []record, total int64) *journal {
	return &journal{Manager: m, ctx: ctx, store: members[0].JournalStore, set: members[0].Set, usual: usualJournal(total)}
}

// record returns once the stream that write makes is durable.
func (j *journal) record(members int, write func(*transfer.Writer) error) (err error) {
	j.file, err = j.openAtLeast(j.ctx, j.store, journalPrefix+j.set, j.usual, func() error { return nil })
	if err != nil {
		return err
	}
	j.out = &changes.WriteBehind{File: j.file.File}
	err = transfer.Write(j, func(to *transfer.Writer) error {
		if err := to.Begin(headerFor(members)); err != nil {
			return err
		}
		return write(to)
	})
	if err != nil {
		j.written = 0 // so that a pass that has failed keeps no room
		return err
	}
	return unix.Fdatasync(int(j.file.File.Fd()))
}

func (j *journal) Write(data []byte) (int, error) {
	if end := j.written + int64(len(data)); end > j.file.size {
		least := (end/journalStep + 1) * journalStep
		size := 2 * least
		err := j.makeRoom(j.ctx, j.store, journalPrefix+j.set, size)
		if errors.Is(err, fault.NoSpace) {
			size, err = least, j.makeRoom(j.ctx, j.store, journalPrefix+j.set, least)
		}
		if err != nil {
			return 0, err
		}
		j.file.size = size
	}
	n, err := j.out.WriteAt(data, j.written)
	j.written += int64(n)
	return n, err
}

// close gives back the room that an earlier, larger pass took, unless the journal is still to be applied.
func (j *journal) close() {
	if j.file.File == nil {
		return
	}
	_ = j.file.Release() // whatever counts is synced
	if _, pending := j.pending(j.set); pending || j.file.size <= max(2*j.usual, 8*j.written) {
		return
	}
	if j.dropData(j.ctx, j.store, journalPrefix+j.set) == nil {
		_ = j.makeRoom(j.ctx, j.store, journalPrefix+j.set, j.usual) // or the next pass asks again
	}
}

// commit is a pass that counts, and may not have been applied.
type commit struct {
	Version      int    `json:"version"`
	JournalStore string `json:"journalStore"`
	// Bytes is the length of the stream in the journal.
	Bytes   int64       `json:"bytes"`
	Members []committed `json:"members"`
}

// committed takes a standby from one instant to the next. From is empty if the standby was written directly.
type committed struct {
	Volume string   `json:"volume"`
	Reader string   `json:"reader"`
	From   string   `json:"from,omitempty"`
	To     contents `json:"to"`
}

// due is false for a standby that has the pass already, or has been dropped since.
func (m *Manager) due(c committed) bool {
	r := m.get(c.Volume)
	return digest(r.Token) == c.Reader && r.Holds.Instant == c.From
}

func (m *Manager) pending(set string) (commit, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	c, ok := m.commits[set]
	return c, ok
}

// saveCommit counts the pass even if it fails, since the file may be there after a restart.
func (m *Manager) saveCommit(set string, c commit) error {
	m.mu.Lock()
	m.commits[set] = c
	m.mu.Unlock()
	return statefile.Save(m.file(commitsFolder, set), c)
}

// forgetCommit syncs, since a first copy's commit that came back could pass a torn standby off as whole.
func (m *Manager) forgetCommit(set string) error {
	path := m.file(commitsFolder, set)
	if err := cmp.Or(statefile.Remove(path), tree.IgnoreMissing(statefile.SyncDir(filepath.Dir(path)))); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.commits, set)
	return nil
}

// settle applies the pass that a kill or a failure has left committed, if there is one.
func (m *Manager) settle(ctx context.Context, set string) error {
	c, ok := m.pending(set)
	if !ok {
		return nil
	}
	for _, member := range c.Members {
		if err := m.get(member.Volume).unreadable; err != nil { // its standby may hold a part of the pass
			return err
		}
	}
	if !slices.ContainsFunc(c.Members, m.due) {
		return m.forgetCommit(set)
	}
	if err := m.saveCommit(set, c); err != nil {
		return err
	}
	log, err := m.openData(ctx, c.JournalStore, journalPrefix+set)
	if fault.Of(err) == fault.NotFound {
		return m.abandon(ctx, set, c, err)
	} else if err != nil {
		return err
	}
	defer func() { _ = log.Release() }() // it is only read
	files := make([]sizedFile, len(c.Members))
	for i, member := range c.Members {
		if !m.due(member) {
			continue
		}
		if files[i], err = m.openData(ctx, storeOf(member.Volume), member.Volume); fault.Of(err) == fault.NotFound {
			files[i], err = sizedFile{}, m.markTorn(member.Volume)
		} else if err == nil {
			defer func() { _ = files[i].Release() }() // apply syncs it
		}
		if err != nil {
			return err
		}
	}
	return m.apply(ctx, set, c, log, files)
}

// apply leaves out the members that have no file.
func (m *Manager) apply(ctx context.Context, set string, c commit, log sizedFile, files []sizedFile) error {
	parts := make(spread, len(files))
	for i, file := range files {
		if parts[i].size = c.Members[i].To.Size; file.File != nil {
			parts[i].Patcher = patcherOf(file)
		}
	}
	from := &journalReader{ctx: ctx, from: io.NewSectionReader(log.File, 0, c.Bytes)}
	var read outcome
	stream, err := transfer.NewReader(from)
	if err == nil {
		read, err = parts.read(stream, nil)
	}
	switch {
	case from.err != nil:
		return from.err
	case fault.Of(err) == fault.Unavailable, err == nil && read.Instant != c.Members[0].To.Instant:
		return m.abandon(ctx, set, c, cmp.Or(err, errors.New("the journal holds another pass")))
	case errors.Is(err, unix.ENOSPC):
		return fault.NoSpace.Errorf("%w: %w", errNoRoom, err)
	}
	for i := 0; i < len(files) && err == nil; i++ {
		if files[i].File == nil {
			continue
		} else if err = syncData(files[i]); err == nil {
			err = m.update(c.Members[i].Volume, func(r *record) { r.take(c.Members[i].To) })
		}
	}
	if err != nil {
		return err
	}
	return m.forgetCommit(set)
}

// abandon gives up a pass whose journal is lost or damaged. Its standbys may hold a part of it, so they are not whole.
func (m *Manager) abandon(ctx context.Context, set string, c commit, cause error) error {
	klog.FromContext(ctx).Error(cause, "The journal of a pass is damaged, so its standbys must be compared again")
	for _, member := range c.Members {
		if !m.due(member) {
			continue
		} else if err := m.markTorn(member.Volume); err != nil {
			return err
		}
	}
	if err := m.forgetCommit(set); err != nil {
		return err
	}
	return fault.Busy.Errorf("the journal of the last pass is damaged: %v", cause)
}

// journalReader tells a failure to read, which may pass, from a journal that is damaged.
type journalReader struct {
	ctx  context.Context
	from io.Reader
	err  error
}

func (r *journalReader) Read(data []byte) (int, error) {
	n, err := r.from.Read(data)
	if err = cmp.Or(r.ctx.Err(), err); !errors.Is(err, io.EOF) {
		r.err = cmp.Or(r.err, err)
	}
	return n, err
}

func patcherOf(file sizedFile) changes.Patcher {
	return changes.Sparse{File: file.File, Write: changes.Into(&changes.WriteBehind{File: file.File, Uncached: true})}
}

// syncData also empties the cache, so that a comparison reads the disk, and a promoted volume has no stale pages.
func syncData(file sizedFile) error {
	err := file.File.Sync()
	_ = unix.Fadvise(int(file.File.Fd()), 0, 0, unix.FADV_DONTNEED) // only advice
	return err
}
