package tree

import (
	"context"
	"os"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Send reads the file or tree name, and gives each directory's entries in the order of their names.
// Entries that vanish meanwhile are left out, but name itself must last.
func (d Dir) Send(ctx context.Context, name string, to Receiver) (Digest, error) {
	s := sender{to: to, steps: newPipeline(ctx), tally: newTally()}
	err := d.walk(ctx, name, visitor{steps: s.steps, enter: s.enter, leave: s.leave})
	if err := s.steps.finish(err); err != nil {
		return Digest{}, err
	}
	_, err = d.Lstat(name)
	return s.digest, err
}

// sender reads small entries ahead, and passes all entries on in order.
type sender struct {
	to    Receiver
	steps *pipeline
	tally
}

// reading is an entry of the source that is open, or whose data is held.
type reading struct {
	stat Stat
	// file is nil unless the entry has data that is still to be read.
	file *os.File
	data held
}

// read describes an entry in full. It returns nil if the entry has gone, or if isDir no longer holds.
func (d Dir) read(name string, isDir bool) (*reading, error) {
	pinned, stat, err := d.Pin(name)
	if err != nil {
		return nil, IgnoreMissing(err)
	}
	defer pinned.Close()
	r, described := &reading{stat: stat}, pinned
	if stat.IsDir() != isDir {
		return nil, nil
	} else if stat.HasData() {
		if r.file, err = OpenPinned(pinned); err != nil {
			return nil, err
		}
		described = r.file
	}
	if err := r.stat.ReadExtras(described); err != nil {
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
func (d Dir) readAhead(ctx context.Context, name string, size int64) (*reading, error) {
	r, err := d.read(name, false)
	if r == nil {
		return nil, err
	}
	defer r.close()
	if r.stat.Size > size || r.stat.extrasSize() > stepWeight {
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
		if r, err = parent.read(name, true); r == nil {
			return false, err
		}
		return true, s.steps.add(step{weight: r.stat.extrasSize(), then: func() error { return s.send(name, r) }})
	}
	next := step{then: func() (err error) {
		if r == nil {
			if r, err = parent.read(name, false); r == nil {
				return err
			}
		}
		defer r.close()
		return s.send(name, r)
	}}
	if size := stat.Size; size <= smallFile && !stat.Linked { // only one of a file's names comes with its data
		next.weight, next.work = size, func(ctx context.Context) (err error) {
			r, err = parent.readAhead(ctx, name, size)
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
