package tree

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrMalformed means that a Receiver was given something that no tree could hold.
var ErrMalformed = errors.New("the stream does not describe a tree")

// Builder is the Receiver that makes a tree. Whatever it is given, it makes nothing outside its root.
// The root must be out of other users' reach. Nothing is synced.
//
// Small files are written concurrently, so the error for an entry may come from any later call, up to the last Leave.
type Builder struct {
	options CopyOptions
	top     Dir
	root    string
	trail   *trail
	steps   *pipeline
	// place is the entry that is open, if any.
	place *place
	// That entry is held if a worker is to write it, and is file if it is a regular file that is written as it comes.
	held *held
	file *newFile
	// end is where its data ends.
	end      int64
	linked   map[int]*place
	complete bool
}

// place is a position in the tree. It holds no path, since a deep tree's paths would take too much memory.
type place struct {
	parent *place
	name   string
	// entry is kept until Leave.
	entry *Entry
}

// path starts at the tree's root.
func (p *place) path() string {
	var names []string
	for ; p.parent != nil; p = p.parent {
		names = append(names, p.name)
	}
	slices.Reverse(names)
	return cmp.Or(strings.Join(names, "/"), ".")
}

// explain adds the place's path to an error.
func (p *place) explain(err error) error {
	if err == nil {
		return nil
	}
	return Explain(p.path(), err)
}

// NewBuilder makes its tree's root under this name, which may be an empty directory already.
func (d Dir) NewBuilder(root string, options CopyOptions) *Builder {
	return d.newBuilder(root, options, newPipeline(context.Background()))
}

func (d Dir) newBuilder(root string, options CopyOptions, steps *pipeline) *Builder {
	return &Builder{
		options: options, top: d, root: root, trail: trailFrom(d, steps), steps: steps, linked: map[int]*place{},
	}
}

// Close fails unless the tree is complete. Nothing is written after it has returned.
func (b *Builder) Close() (err error) {
	b.trail.close()
	if b.file != nil {
		b.file.Close()
	}
	if !b.complete {
		err = fmt.Errorf("%w: it ends early", ErrMalformed)
	}
	return b.steps.finish(err)
}

// ValidName reports whether a directory could have an entry of this name.
func ValidName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.ContainsAny(name, "/\x00")
}

// Enter implements Receiver.
func (b *Builder) Enter(e Entry) error {
	here := b.placeOf(e)
	switch {
	case b.complete, e.Again && (b.linked[e.Link] == nil || e.IsDir()):
		return fmt.Errorf("%w: %.100q is out of place", ErrMalformed, e.Name)
	case b.place == nil:
	case !b.place.entry.IsDir() || !ValidName(here.name):
		return fmt.Errorf("%w: %.100q is not a name in a directory", ErrMalformed, e.Name)
	}
	if err := b.create(here); err != nil {
		return here.explain(err)
	}
	if b.place == nil {
		b.removeInheritedACLs()
	}
	return b.moveTo(here)
}

// placeOf returns where an entry of the open directory goes.
func (b *Builder) placeOf(e Entry) *place {
	if b.place == nil {
		return &place{nil, b.root, &e}
	}
	return &place{b.place, string(e.Name), &e}
}

// moveTo opens an entry that exists.
func (b *Builder) moveTo(here *place) error {
	b.place = here
	if e := here.entry; e.IsDir() {
		return b.trail.down(here.name)
	} else if e.Link != 0 && !e.Again {
		b.linked[e.Link] = here
	}
	return nil
}

// moveOut leaves the open entry as it is.
func (b *Builder) moveOut() {
	p := b.place
	b.place, b.held, b.file, b.end, b.complete, p.entry = p.parent, nil, nil, 0, p.parent == nil, nil
}

func (b *Builder) create(p *place) (err error) {
	dir, e := b.trail.here(), p.entry
	switch {
	case e.Again:
		return b.top.Link(b.root+"/"+b.linked[e.Link].path(), dir, p.name)
	case e.IsDir() && p.parent == nil:
		return e.Blame(dir.mkdir(p.name, unix.S_IRWXU))
	case e.IsDir():
		return dir.Make(p.name, *e)
	case e.HasData() && (e.Size > smallFile || p.parent == nil):
		b.file, err = dir.create(p.name, *e)
		return err
	}
	b.held = &held{Entry: *e}
	return nil
}

// removeInheritedACLs clears the root's ACLs, since those of its parent would let in users whom the source does not.
func (b *Builder) removeInheritedACLs() {
	for _, acl := range []string{defaultACL, accessACL} {
		_ = unix.Lremovexattr(procPath(b.top.Fd())+"/"+b.root, acl) // most have none
	}
}

// WriteAt implements Receiver.
func (b *Builder) WriteAt(data []byte, offset int64) (int, error) {
	if b.place == nil || !b.place.entry.HasData() || offset < b.end || offset > b.place.entry.Size-int64(len(data)) {
		return 0, fmt.Errorf("%w: it has data outside any file", ErrMalformed)
	}
	if b.options.BeforeWrite != nil {
		if err := b.options.BeforeWrite(int64(len(data))); err != nil {
			return 0, err
		}
	}
	if b.end = offset + int64(len(data)); b.file != nil {
		n, err := b.file.WriteAt(data, offset)
		return n, b.place.explain(err)
	} else if len(data) == 0 { // which would take memory that no size bounds
		return 0, nil
	}
	return len(data), b.held.keep(offset, data)
}

// Leave applies an entry last, so that a directory's contents inherit nothing from it and do not change its times.
func (b *Builder) Leave() error {
	if b.place == nil {
		return fmt.Errorf("%w: it leaves its root", ErrMalformed)
	}
	err := b.finish(b.place)
	if b.moveOut(); err == nil && b.complete {
		return b.steps.drain()
	}
	return err
}

func (b *Builder) finish(p *place) error {
	dir, e, h := b.trail.here(), *p.entry, b.held
	switch {
	case e.Again:
		return nil
	case e.IsDir():
		apply := func() error { return p.explain(Policy{}.Apply(dir.file, e)) }
		return cmp.Or(b.steps.add(step{weight: e.extrasSize(), then: apply}), b.trail.up())
	case h == nil:
		return p.explain(b.file.finish(nil))
	case e.Link != 0: // the file must exist when its next name comes
		return p.explain(dir.write(p.name, h))
	}
	return b.steps.add(step{
		weight: b.end + e.extrasSize(), work: func(context.Context) error { return p.explain(dir.write(p.name, h)) },
	})
}

// extrasSize returns the memory that Target and Xattrs take.
func (e Entry) extrasSize() int64 {
	size := len(e.Target)
	for _, xattr := range e.Xattrs {
		size += len(xattr.Name) + len(xattr.Value)
	}
	return int64(size)
}
