package tree

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Send reads the file or tree name, and gives each directory's entries in the order of their names.
// Entries that vanish meanwhile are left out, but name itself must last.
func (d Dir) Send(ctx context.Context, name string, to Receiver) (Digest, error) {
	return d.send(ctx, name, sender{to: to})
}

// SendSealed is a quicker Send for a tree in which nobody can replace a file, such as a snapshot.
func (d Dir) SendSealed(ctx context.Context, name string, to Receiver) (Digest, error) {
	return d.send(ctx, name, sender{to: to, sealed: true})
}

// SendInUse is Send for a caller that will look for changes afterwards. A write through a mapping that comes after
// a file was read moves the file's change time, or else the result is an ErrHidesWrites.
func (d Dir) SendInUse(ctx context.Context, name string, to Receiver) (Digest, error) {
	m, err := d.prepareMappings()
	if err != nil {
		return Digest{}, err
	} else if m == neverShown || m == untimed {
		return Digest{}, fmt.Errorf("%w; keep the store on a disk", ErrHidesWrites)
	}
	return d.send(ctx, name, sender{to: to, writesBack: m == syncEach})
}

func (d Dir) send(ctx context.Context, name string, s sender) (Digest, error) {
	s.steps, s.tally = newPipeline(ctx), newTally()
	err := d.walk(ctx, name, visitor{steps: s.steps, enter: s.enter, leave: s.leave})
	if err := s.steps.finish(err); err != nil {
		return Digest{}, err
	}
	_, err = d.Lstat(name)
	return s.digest, err
}

// sender reads small entries ahead, and passes all entries on in order.
type sender struct {
	to     Receiver
	sealed bool
	// writesBack cleans the pages of each file before it is read.
	writesBack bool
	steps      *pipeline
	tally
}

// reading is an entry of the source that is open, or whose data is held.
type reading struct {
	stat Stat
	// file is nil unless the entry has data that is still to be read.
	file *os.File
	data pieces
}

// read describes in full an entry that was seen a moment ago.
// It returns nil if the entry has gone, or has become or ceased to be a directory.
func (s *sender) read(parent Dir, name string, seen Stat) (r *reading, err error) {
	r = &reading{stat: seen}
	var pinned *os.File
	if s.sealed && seen.HasData() {
		r.file, err = parent.Open(name, os.O_RDONLY|unix.O_NOATIME)
	} else if pinned, r.stat, err = parent.Pin(name); err == nil {
		defer pinned.Close()
	}
	if err != nil || r.stat.IsDir() != seen.IsDir() {
		return nil, IgnoreMissing(err)
	}
	if r.file == nil && r.stat.HasData() {
		if r.file, err = OpenPinned(pinned); err != nil {
			return nil, err
		}
	}
	if s.writesBack && r.file != nil {
		err = failed("copy", name, writeBack(int(r.file.Fd())))
	}
	if err = cmp.Or(err, r.stat.ReadExtras(cmp.Or(r.file, pinned))); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *reading) close() {
	if r.file != nil {
		r.file.Close()
		r.file = nil
	}
}

// copyData leaves out blocks of zeros as well as holes, since NFS before 4.2 shows no holes.
func (r *reading) copyData(ctx context.Context, to changes.Sink) error {
	if r.file == nil {
		return r.data.replay(to)
	}
	return changes.CopyData(ctx, r.file, r.stat.Size, to)
}

// readAhead returns nil for an entry that would take more memory than its step allows for.
func (s *sender) readAhead(ctx context.Context, parent Dir, name string, seen Stat) (*reading, error) {
	r, err := s.read(parent, name, seen)
	if r == nil {
		return nil, err
	}
	defer r.close()
	if r.stat.Size > seen.Size || r.stat.extrasSize() > stepWeight {
		return nil, nil
	}
	return r, r.copyData(ctx, r.data.keep)
}

func (s *sender) enter(parent Dir, name string) (descend bool, err error) {
	stat, err := parent.peek(name)
	if err != nil {
		return false, IgnoreMissing(err)
	}
	var r *reading
	if stat.IsDir() {
		if r, err = s.read(parent, name, stat); r == nil {
			return false, err
		}
		return true, s.steps.add(step{weight: r.stat.extrasSize(), then: func() error { return s.send(name, r) }})
	}
	next := step{then: func() (err error) {
		if r == nil {
			if r, err = s.read(parent, name, stat); r == nil {
				return err
			}
		}
		defer r.close()
		return s.send(name, r)
	}}
	if stat.Size <= smallFile && !stat.Linked { // only one of a file's names comes with its data
		next.weight, next.work = stat.Size, func(ctx context.Context) (err error) {
			r, err = s.readAhead(ctx, parent, name, stat)
			return err
		}
	}
	return false, s.steps.add(next)
}

// send passes on an entry and its data. It leaves a directory open.
func (s *sender) send(name string, r *reading) error {
	e, found := s.describe(name, r.stat)
	if err := s.to.Enter(e); err != nil {
		return err
	}
	if e.HasData() {
		if err := r.copyData(s.steps.ctx, found.reading(changes.Into(s.to))); err != nil {
			return err
		}
	}
	if s.count(r.stat, e, found); e.IsDir() {
		return nil
	}
	return s.to.Leave()
}

func (s *sender) leave(Dir, string) error {
	s.up()
	return s.to.Leave()
}
