package tree

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrMalformed means that a Receiver was given something that no tree could hold.
var ErrMalformed = errors.New("the stream does not describe a tree")

// Builder is the Receiver that makes a tree. Whatever it is given, it makes nothing outside its root.
// The root must be out of other users' reach. Nothing is synced.
type Builder struct {
	options CopyOptions
	top     Dir
	root    string
	trail   *trail
	// place is the entry that is open, if any.
	place *place
	// file is that entry if it is a new regular file, and end is where its data ends.
	file     *os.File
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

// NewBuilder makes its tree's root under this name, which may be an empty directory already.
func (d Dir) NewBuilder(root string, options CopyOptions) *Builder {
	return &Builder{options: options, top: d, root: root, trail: trailFrom(d), linked: map[int]*place{}}
}

// Close fails unless the tree is complete.
func (b *Builder) Close() error {
	b.trail.close()
	if b.file != nil {
		b.file.Close()
	}
	if !b.complete {
		return fmt.Errorf("%w: it ends early", ErrMalformed)
	}
	return nil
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
		return Explain(here.path(), err)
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
	b.place, b.file, b.complete, p.entry = p.parent, nil, p.parent == nil, nil
}

func (b *Builder) create(p *place) (err error) {
	dir, e := b.trail.here(), p.entry
	switch {
	case e.Again:
		return b.top.Link(b.root+"/"+b.linked[e.Link].path(), dir, p.name)
	case e.IsDir() && p.parent == nil:
		return e.Blame(dir.mkdir(p.name, unix.S_IRWXU))
	case e.HasData():
		b.end = 0
		b.file, err = dir.Open(p.name, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
		return e.Blame(err)
	}
	return dir.Make(p.name, *e)
}

// removeInheritedACLs clears the root's ACLs, since those of its parent would let in users whom the source does not.
func (b *Builder) removeInheritedACLs() {
	for _, acl := range []string{defaultACL, accessACL} {
		_ = unix.Lremovexattr(procPath(b.top.Fd())+"/"+b.root, acl) // most have none
	}
}

// share reflinks source into the open file, if that is allowed and works. It returns the size that the file will have.
func (b *Builder) share(source *os.File) (size int64, shared bool) {
	if b.options.Reflink && reflink(source, b.file) == nil {
		b.end, _ = b.file.Seek(0, io.SeekEnd)
		b.place.entry.Size, shared = b.end, true
	}
	return b.place.entry.Size, shared
}

// WriteAt implements Receiver.
func (b *Builder) WriteAt(data []byte, offset int64) (int, error) {
	if b.file == nil || offset < b.end || offset > b.place.entry.Size-int64(len(data)) {
		return 0, fmt.Errorf("%w: it has data outside any file", ErrMalformed)
	}
	if b.options.BeforeWrite != nil {
		if err := b.options.BeforeWrite(int64(len(data))); err != nil {
			return 0, err
		}
	}
	b.end = offset + int64(len(data))
	n, err := b.file.WriteAt(data, offset)
	if errors.Is(err, unix.EFBIG) {
		err = Explain(b.place.path(), b.place.entry.Blame(err))
	}
	return n, err
}

// Leave applies an entry last, so that a directory's contents inherit nothing from it and do not change its times.
func (b *Builder) Leave() error {
	p := b.place
	if p == nil {
		return fmt.Errorf("%w: it leaves its root", ErrMalformed)
	}
	err := b.finish(p.name, *p.entry)
	if b.moveOut(); err != nil {
		return Explain(p.path(), err)
	}
	return nil
}

func (b *Builder) finish(name string, e Entry) (err error) {
	file := b.file
	switch {
	case e.Again:
		return nil
	case e.IsDir():
		err = b.trail.up()
	case file != nil && b.end < e.Size:
		err = e.Blame(file.Truncate(e.Size))
	}
	if err == nil && file == nil {
		file, err = b.trail.here().Open(name, unix.O_PATH|unix.O_NOFOLLOW)
	}
	if err == nil {
		err = Policy{}.Apply(file, e)
	}
	return cmp.Or(err, file.Close())
}
