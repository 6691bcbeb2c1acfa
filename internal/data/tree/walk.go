package tree

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrMoved means that a directory was moved while a walk was inside it.
var ErrMoved = errors.New("a directory was moved meanwhile")

// keptOpen is how many levels of a trail keep their descriptors. Deeper ones are found again through "..".
const keptOpen = 64

// trail is the stack of directories that a walk is in. At any depth, it needs few descriptors and no path.
// A directory stays open for the steps that were added while the trail was in it.
type trail struct {
	levels []level
	steps  *pipeline
}

type level struct {
	dir Dir
	// closed is the directory's identity while dir is not open.
	closed *Inode
}

func trailFrom(top Dir, steps *pipeline) *trail { return &trail{[]level{{dir: top}}, steps} }

func (t *trail) here() Dir { return t.levels[len(t.levels)-1].dir }

func (t *trail) down(name string) error {
	last := &t.levels[len(t.levels)-1]
	dir, err := last.dir.Sub(name)
	if err != nil {
		return err
	}
	if len(t.levels) > keptOpen {
		last.closed = new(last.dir.inode())
		err = cmp.Or(t.steps.drain(), last.dir.Close())
	}
	t.levels = append(t.levels, level{dir: dir})
	return err
}

func (t *trail) up() error {
	dir := t.here()
	defer t.release(dir)
	t.levels = t.levels[:len(t.levels)-1]
	last := &t.levels[len(t.levels)-1]
	if last.closed == nil {
		return nil
	}
	parent, err := OpenDir(procPath(dir.Fd()) + "/..")
	if err != nil {
		return err
	}
	if parent.inode() != *last.closed { // the new parent may lie outside the tree
		return errors.Join(ErrMoved, parent.Close())
	}
	*last = level{dir: parent}
	return nil
}

// close leaves the top open.
func (t *trail) close() {
	for _, l := range t.levels[1:] {
		if l.closed == nil {
			t.release(l.dir)
		}
	}
	t.levels = t.levels[:1]
}

func (t *trail) release(dir Dir) {
	_ = t.steps.add(step{weight: releaseWeight, release: dir}) // the pipeline keeps its failure
}

func (d Dir) inode() Inode {
	stat, _ := statx(d.Fd(), "", unix.AT_EMPTY_PATH) // zeros match no directory
	return stat.Inode
}

// visitor is told of each entry by its parent and its name there.
type visitor struct {
	// enter reports whether the entry is a directory to go into.
	enter func(parent Dir, name string) (bool, error)
	// concurrent has workers call enter for the entries that were listed as something other than a directory.
	// The walk goes into none of those, even if it has been replaced by a directory since.
	concurrent bool
	// leaving or leave, if set, follows each enter that returned true, even if the directory has gone meanwhile.
	// leaving comes before the next enter. leave waits for the steps that were added before it.
	leaving func() error
	leave   func(parent Dir, name string) error
	// steps is set by a visitor that adds steps of its own, and which must then finish the pipeline.
	steps *pipeline
}

// walker does not recurse, since a pod chooses the depth.
type walker struct {
	visitor
	trail  *trail
	frames []frame
}

// frame is a directory that a walk is in.
type frame struct {
	name string
	todo []listed
}

// walk visits name and all that is in it.
func (d Dir) walk(ctx context.Context, name string, v visitor) (err error) {
	if v.steps == nil {
		v.steps = newPipeline(ctx)
		defer func() { err = v.steps.finish(err) }()
	}
	w := walker{v, trailFrom(d, v.steps), []frame{{todo: []listed{{name: name, mayBeDir: true}}}}}
	defer w.trail.close()
	for err == nil {
		top := &w.frames[len(w.frames)-1]
		switch err = cmp.Or(ctx.Err(), v.steps.err()); {
		case err != nil:
		case len(top.todo) > 0:
			next := top.todo[0]
			top.todo = top.todo[1:]
			err = w.visit(next)
		case len(w.frames) == 1:
			return nil
		default:
			w.frames = w.frames[:len(w.frames)-1]
			if err = w.trail.up(); err == nil {
				err = w.left(top.name)
			}
		}
	}
	return err
}

func (w *walker) visit(entry listed) error {
	parent, name, enter := w.trail.here(), entry.name, w.enter
	if w.concurrent && !entry.mayBeDir {
		return w.steps.add(step{work: func(context.Context) error {
			_, err := enter(parent, name)
			return err
		}})
	}
	if descend, err := enter(parent, name); err != nil || !descend {
		return err
	}
	switch err := w.trail.down(name); {
	case errors.Is(err, os.ErrNotExist), errors.Is(err, unix.ELOOP), errors.Is(err, unix.ENOTDIR): // gone or replaced
		return cmp.Or(w.steps.err(), w.left(name))
	case err != nil:
		return err
	}
	entries, err := w.trail.here().list()
	w.frames = append(w.frames, frame{name, entries})
	return IgnoreMissing(err)
}

func (w *walker) left(name string) error {
	if w.leaving != nil {
		return w.leaving()
	} else if w.leave == nil {
		return nil
	}
	parent := w.trail.here()
	return w.steps.add(step{then: func() error { return w.leave(parent, name) }})
}

// listed is a name in a directory.
type listed struct {
	name     string
	mayBeDir bool
}

// List returns the names in a newly opened directory, sorted.
// It leaves out the views of their own snapshots that NetApp and ZFS servers show there.
func (d Dir) List() ([]string, error) {
	entries, err := d.list()
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.name
	}
	return names, err
}

// list sorts, so that copies of one tree are read in one order, however their files came to be made.
func (d Dir) list() (entries []listed, err error) {
	const atOnce = 1024
	for err == nil {
		var some []os.DirEntry
		some, err = d.file.ReadDir(atOnce)
		for _, entry := range some {
			if !d.isSnapshotView(entry.Name()) {
				entries = append(entries, listed{entry.Name(), entry.IsDir()})
			}
		}
	}
	slices.SortFunc(entries, func(a, b listed) int { return strings.Compare(a.name, b.name) })
	if errors.Is(err, io.EOF) {
		return entries, nil
	}
	return entries, err
}

func (d Dir) isSnapshotView(name string) bool {
	if name != ".snapshot" && name != ".zfs" {
		return false
	}
	var stat unix.Statx_t
	err := unix.Statx(d.Fd(), name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, 0, &stat)
	return err == nil && stat.Attributes&(unix.STATX_ATTR_AUTOMOUNT|unix.STATX_ATTR_MOUNT_ROOT) != 0
}
