package mirror

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/tree"
)

// fillDirectory gives a directory the source's entries. It returns the source's directory, for the caller to apply.
func (r *Receiver) fillDirectory(ctx context.Context, dir string) (tree.Entry, error) {
	self, changed, err := r.prune(ctx, dir)
	if err != nil {
		return self, err
	}
	var group sync.WaitGroup
	for _, source := range changed {
		path := dir + "/" + string(source.Name)
		r.spawn(ctx, &group, path, func() error { return r.copyEntry(ctx, path, source) })
	}
	group.Wait()
	return self, context.Cause(ctx)
}

// prune removes from a directory each entry that the source lacks, or has with another type.
// It returns the source's directory, and those of its entries that have no receipt.
func (r *Receiver) prune(ctx context.Context, path string) (self tree.Entry, changed []tree.Stat, err error) {
	listing, err := r.ask(request{Verb: list, Path: path})
	if err != nil {
		return self, nil, err
	}
	dir, names, err := r.list(path)
	if err != nil {
		return self, nil, err
	}
	defer dir.Close()
	sources, current := listing.Entries, make([]bool, len(listing.Entries))
	for _, name := range names {
		if path == "." && name == r.Receipts {
			continue
		}
		have, err := dir.Stat(name)
		i, wanted := slices.BinarySearchFunc(sources, have.Name, func(source tree.Stat, name []byte) int {
			return bytes.Compare(source.Name, name)
		})
		switch {
		case err != nil:
		case !wanted || have.Type() != sources[i].Type():
			err = dir.RemoveAll(ctx, name)
		case !have.Linked && !sources[i].Linked:
			current[i] = r.ledger.has(sources[i], have)
		}
		if err != nil {
			return self, nil, err
		}
	}
	changed = sources[:0] // a second listing would double the memory that a large directory takes
	for i, source := range sources {
		if !tree.ValidName(string(source.Name)) {
			return self, nil, fmt.Errorf("the old volume lists the name %q", source.Name)
		} else if current[i] {
			r.done.Add(source.Allocated)
		} else {
			changed = append(changed, source)
		}
	}
	return listing.Self.Entry, changed, nil
}

// pruneTree frees, ahead of a pass, the space that the source has freed below a directory.
// A pass prunes each directory only as it gets there, so it may need room for a renamed file under both names.
func (r *Receiver) pruneTree(ctx context.Context, dir string) error {
	_, changed, err := r.prune(ctx, dir)
	if errors.Is(err, errGone) {
		return nil
	}
	for i := 0; err == nil && i < len(changed); i++ {
		if source, path := changed[i], dir+"/"+string(changed[i].Name); source.IsDir() {
			err = r.pruneTree(ctx, path)
		} else {
			err = r.removeIfLarger(path, source)
		}
		err = tree.IgnoreMissing(err)
	}
	return err
}

func (r *Receiver) removeIfLarger(path string, source tree.Stat) error {
	if have, err := r.top.Stat(path); err != nil || have.Allocated <= source.Allocated {
		return err
	}
	return r.top.Unlink(path)
}

func (r *Receiver) copyEntry(ctx context.Context, path string, source tree.Stat) error {
	if source.IsDir() {
		return r.copyDirectory(ctx, path, source)
	} else if !source.Linked {
		return r.copyFile(ctx, path, source)
	}
	first, err := r.links.copyOnce(source.Inode, func() (string, error) { return path, r.copyFile(ctx, path, source) })
	if err != nil || first == path {
		return err
	}
	return r.link(first, path)
}

func (r *Receiver) copyDirectory(ctx context.Context, path string, source tree.Stat) error {
	if err := r.top.Make(path, source.Entry); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	if err := r.makeWritable(path); err != nil {
		return err
	}
	self, err := r.fillDirectory(ctx, path)
	if err != nil {
		return err
	}
	r.done.Add(source.Allocated)
	return r.applyAt(path, self)
}

// copyFile copies an entry of any type but a directory.
func (r *Receiver) copyFile(ctx context.Context, path string, source tree.Stat) error {
	have, err := r.top.Stat(path)
	if err == nil {
		// Names that were hard links may be separate files in the source by now. Only one of them keeps the inode.
		usable := !have.Linked || r.links.reserve(have.Inode, source.Inode)
		if usable && r.ledger.has(source, have) {
			r.done.Add(source.Allocated)
			return nil
		} else if !usable || !source.HasData() {
			err = r.top.Unlink(path)
		}
	}
	if tree.IgnoreMissing(err) != nil {
		return err
	}
	write := r.writeSpecial
	if source.HasData() {
		write = r.writeRegular
	}
	switch changed, err := write(ctx, path, source); {
	case err != nil:
		return err
	case !changed:
		return r.ledger.add(check{path: path, source: &source})
	case r.Final:
		return errChanging
	}
	return nil
}

// writeRegular and writeSpecial report whether the source has changed since it was listed.
func (r *Receiver) writeRegular(ctx context.Context, path string, source tree.Stat) (changed bool, err error) {
	if err := r.makeWritable(path); err != nil {
		return false, err
	}
	file, err := r.top.Open(path, os.O_RDWR|os.O_CREATE)
	if err != nil {
		return false, source.Blame(err)
	}
	defer file.Close()
	filled, err := r.fill(ctx, file, path, source)
	if err != nil {
		return false, err
	}
	source.Xattrs = filled.xattrs
	if err = r.apply(file, source.Entry); err == nil && len(filled.sums) > 0 {
		err = r.Memory.keep(file, filled.sums)
	}
	return filled.changed.Load(), err
}

func (r *Receiver) writeSpecial(_ context.Context, path string, source tree.Stat) (changed bool, err error) {
	answer, err := r.ask(request{Verb: read, Path: path})
	if err != nil {
		return false, err
	} else if answer.Self.Type() != source.Type() {
		return false, errGone
	}
	source.Target, source.Xattrs = answer.Self.Target, answer.Self.Xattrs
	if err := r.top.Make(path, source.Entry); err != nil {
		return false, err
	}
	return !unchanged(source, answer.Self), r.applyAt(path, source.Entry)
}

func (r *Receiver) link(first, path string) error {
	original, err := r.top.Stat(first)
	if err != nil {
		return err
	}
	if have, err := r.top.Stat(path); err == nil && have.Inode == original.Inode {
		return nil
	}
	if err := tree.IgnoreMissing(r.top.Unlink(path)); err != nil {
		return err
	}
	return r.top.Link(first, r.top, path)
}

func (r *Receiver) applyAt(path string, e tree.Entry) error {
	file, _, err := r.top.Pin(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return r.apply(file, e)
}

func (r *Receiver) apply(file *os.File, e tree.Entry) error {
	if r.AllowOwnerLoss && e.IsDir() && !r.Final {
		e.Mode |= unix.S_IRWXU // so that a later pass, which is not root there, can remove the directory's entries
	}
	if err := e.RemoveOtherXattrs(file); err != nil {
		return err
	}
	return r.Apply(file, e)
}

// makeWritable lets a user who is not root change an entry that an earlier pass made read-only.
func (r *Receiver) makeWritable(path string) error {
	if !r.AllowOwnerLoss {
		return nil
	}
	return tree.IgnoreMissing(r.top.Chmod(path, unix.S_IRWXU))
}

// hardLinks tracks the files that have several names, in either volume.
type hardLinks struct {
	mu sync.Mutex
	// copies has the copy of each such inode of the source, which returns the path that it was made at.
	copies map[tree.Inode]func() (string, error)
	// sources has, for each such inode of the new volume, the source's inode that it is reserved for.
	sources map[tree.Inode]tree.Inode
}

// copyOnce runs the first copy that it is given for an inode. Every caller waits for that copy's result.
func (h *hardLinks) copyOnce(source tree.Inode, copyFile func() (string, error)) (path string, err error) {
	h.mu.Lock()
	if h.copies[source] == nil {
		h.copies[source] = sync.OnceValues(copyFile)
	}
	first := h.copies[source]
	h.mu.Unlock()
	return first()
}

// reserve reports whether an inode of the new volume may hold this inode of the source.
func (h *hardLinks) reserve(target, source tree.Inode) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sources[target] = cmp.Or(h.sources[target], source)
	return h.sources[target] == source
}
