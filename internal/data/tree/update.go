package tree

import (
	"cmp"
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// update is one entry of the source, on its way into a Replica.
type update struct {
	Entry
	pinned  *os.File
	state   state
	receipt receipt
	found   facts
	// hidden is an ErrHidesWrites, if reading the entry met one.
	hidden error
}

// vanished reports whether the source's entry has gone. An NFS server keeps no file for the clients that have it open.
// Another file may have the name by then, so that is a failure unless a later pass will look again.
func (p *pass) vanished(err error) bool {
	return errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESTALE) && p.receipts != nil
}

// needsCopy reports whether an entry that is not a directory must be made anew.
func (u *update) needsCopy() bool {
	return u.state < modified || u.state == modified && (!u.HasData() || u.receipt.reflinked)
}

func (p *pass) enter(ctx context.Context, parent Dir, name string) (descend bool, err error) {
	key, u := p.key(name), update{}
	// A pod waits for each entry of the last passes, so one that is current is not even opened.
	stat, err := parent.peek(name)
	if err == nil {
		u.Entry = stat.Entry
		u.receipt, u.state = p.judge(key, stat)
		if u.needsCopy() && !stat.IsDir() && !stat.Linked && len(p.open) > 0 {
			return false, p.copyLater(ctx, parent, name, u)
		} else if u.state != current {
			u.pinned, stat, err = parent.Pin(name)
		}
	}
	if p.vanished(err) {
		p.Changed = true
		return false, nil
	} else if err != nil {
		return false, err
	}
	if u.pinned != nil {
		defer u.pinned.Close()
		u.receipt, u.state = p.judge(key, stat)
	}
	u.Entry, u.found = p.tally.describe(name, stat)
	p.Changed = p.Changed || u.state < doubtful
	switch {
	case u.Again:
		err, u.receipt = p.link(ctx, &u), p.firstNames[stat.Inode]
	case u.IsDir():
		err = p.enterDirectory(ctx, &u)
	default:
		err = p.updateFile(ctx, &u)
	}
	if p.vanished(err) && !u.IsDir() {
		delete(p.receipts, key)
		return false, p.makeRoom(ctx, update{Entry: u.Entry, state: replaced})
	} else if err != nil {
		return false, err
	}
	if p.keep(key, u.receipt); stat.Linked {
		p.firstNames[stat.Inode] = u.receipt
	}
	p.tally.count(stat, u.Entry, u.found)
	return u.IsDir(), nil
}

// copyLater has a worker copy whatever has the name by then, unless that is a directory.
func (p *pass) copyLater(ctx context.Context, parent Dir, name string, u update) error {
	if err := p.makeRoom(ctx, u); err != nil {
		return err
	}
	key, path, dir, here := p.key(name), p.tally.pathOf(name), p.builder.trail.here(), p.builder.placeOf(u.Entry)
	p.keep(key, u.receipt) // or prune would remove the copy
	var stat Stat
	var gone bool
	work := func(ctx context.Context) (err error) {
		if u.pinned, stat, err = parent.Pin(name); err == nil {
			defer u.pinned.Close()
			if u.Entry, gone = stat.Entry, stat.IsDir(); !gone {
				err = p.copyFile(ctx, &u, dir, here)
			}
			u.Xattrs = nil // which the step's weight does not allow for
		}
		if p.vanished(err) {
			gone, err = true, dir.RemoveAll(ctx, name)
		}
		return err
	}
	return p.steps.add(step{weight: u.Size, work: work, then: func() error {
		if gone {
			delete(p.receipts, key)
			return nil
		}
		hidden := u.receipt.hidden
		u.receipt, _ = p.judge(key, stat)
		u.receipt.hidden = hidden
		p.record(&u)
		p.keep(key, u.receipt)
		p.tally.digest.add(path, u.found)
		return nil
	}})
}

// makeRoom readies the open directory for a new entry.
func (p *pass) makeRoom(ctx context.Context, u update) error {
	p.Changed = true
	if err := p.touch(); err != nil || u.state == absent {
		return err
	}
	return p.builder.trail.here().RemoveAll(ctx, p.builder.placeOf(u.Entry).name)
}

// touch comes before a change to the names in the open directory, which leave then gives its entry again.
// Until then the directory has no default ACL, which new entries would inherit.
func (p *pass) touch() error {
	if len(p.open) == 0 || p.open[len(p.open)-1].touched {
		return nil
	}
	open, dir := &p.open[len(p.open)-1], p.builder.trail.here()
	if open.touched = true; open.state == current { // the source's attributes have not been read
		if err := p.builder.place.entry.ReadExtras(dir.file); err != nil {
			return err
		}
	}
	if open.state >= modified {
		_ = unix.Fremovexattr(dir.Fd(), defaultACL) // most have none
	}
	return nil
}

func (p *pass) enterDirectory(ctx context.Context, u *update) (err error) {
	if u.state != current {
		if err := u.ReadExtras(u.pinned); err != nil {
			return err
		}
	}
	if u.state >= modified {
		err = p.builder.moveTo(p.builder.placeOf(u.Entry))
	} else if err = p.makeRoom(ctx, *u); err == nil {
		p.directories++
		u.receipt.checksum = p.directories
		err = p.builder.Enter(u.Entry)
	}
	p.open = append(p.open, openDirectory{number: u.receipt.checksum, state: u.state})
	return err
}

func (p *pass) leave(ctx context.Context) error {
	open := p.open[len(p.open)-1]
	if open.state == modified {
		if err := p.prune(ctx); err != nil {
			return err
		}
	}
	p.tally.up()
	if p.open = p.open[:len(p.open)-1]; open.state != current || open.touched {
		return p.builder.Leave()
	}
	p.builder.moveOut()
	return p.builder.trail.up()
}

// prune removes from the open directory the entries and the extended attributes that the source no longer has.
func (p *pass) prune(ctx context.Context) error {
	dir := p.builder.trail.here()
	names, err := dir.Names(".")
	for _, name := range names {
		if key := p.key(name); err == nil && p.receipts[key].seen != p.number {
			delete(p.receipts, key)
			err = dir.RemoveAll(ctx, name)
		}
	}
	return cmp.Or(err, p.builder.place.entry.RemoveOtherXattrs(dir.file))
}

// link makes a name a hard link to the copy of the file's first name, unless it is one.
func (p *pass) link(ctx context.Context, u *update) error {
	b := p.builder
	if u.state >= modified {
		first, firstErr := b.top.Lstat(b.root + "/" + b.linked[u.Link].path())
		have, err := b.trail.here().Lstat(string(u.Name))
		if err := cmp.Or(firstErr, err); err != nil || have.Ino == first.Ino {
			return err
		}
	}
	if err := p.makeRoom(ctx, *u); err != nil {
		return err
	} else if err := b.Enter(u.Entry); err != nil {
		return err
	}
	return b.Leave()
}

// updateFile is for an entry of any type but a directory.
func (p *pass) updateFile(ctx context.Context, u *update) (err error) {
	b, r := p.builder, &u.receipt
	here := b.placeOf(u.Entry)
	if u.state == doubtful {
		err = p.readAgain(ctx, u)
	}
	switch {
	case err != nil:
	case u.state >= doubtful:
		u.found.checksum, u.found.crosscheck, u.found.unread = r.checksum, r.crosscheck, r.reflinked
		u.found.size += int64(r.targetSize)
	case !u.needsCopy():
		err = p.patch(ctx, u, here)
	default:
		if err = p.makeRoom(ctx, *u); err == nil {
			err = p.copyFile(ctx, u, b.trail.here(), here)
		}
	}
	if p.record(u); err != nil {
		return err
	}
	err = b.moveTo(here)
	b.moveOut()
	return err
}

// record puts what was found in a file into its receipt, and into the result of the pass.
func (p *pass) record(u *update) {
	r := &u.receipt
	r.checksum, r.crosscheck = u.found.checksum, u.found.crosscheck
	if r.reflinked, r.targetSize = u.found.unread, 0; !u.HasData() {
		r.targetSize = uint16(u.found.size)
	}
	p.Hidden = cmp.Or(u.hidden, p.Hidden)
}

// copyFile makes a new entry of any type but a directory. It changes nothing in the pass, since workers run it.
func (p *pass) copyFile(ctx context.Context, u *update, dir Dir, here *place) error {
	if !u.HasData() {
		if err := u.ReadExtras(u.pinned); err != nil {
			return err
		}
		u.found = factsOf(u.Entry)
		return here.explain(dir.write(here.name, &held{Entry: u.Entry}))
	}
	from, err := p.openSource(u)
	if err != nil {
		return err
	}
	defer from.Close()
	if err := u.ReadExtras(from); err != nil {
		return err
	}
	to, err := dir.create(here.name, u.Entry)
	if err != nil {
		return here.explain(err)
	}
	if here.parent == nil {
		p.builder.removeInheritedACLs()
	}
	shared := p.Options.Reflink && p.mappings != untimed && to.share(from) // a reflink has no checksum to compare
	u.found = factsOf(to.entry)
	if u.found.unread = shared; !shared {
		err = changes.CopyData(ctx, from, u.Size, u.found.reading(func(offset int64, data []byte) error {
			if err := p.beforeWrite(int64(len(data))); err != nil {
				return err
			}
			return here.explain(changes.Into(to)(offset, data))
		}))
	}
	if err != nil {
		return to.finish(err)
	}
	return here.explain(to.finish(nil))
}

func (p *pass) beforeWrite(bytes int64) error {
	if p.Options.BeforeWrite == nil {
		return nil
	}
	p.writing.Lock()
	defer p.writing.Unlock()
	return p.Options.BeforeWrite(bytes)
}

// expose comes before a read. It notes a file whose next write through a mapping may not show in its times.
func (p *pass) expose(file *os.File, u *update) error {
	err := failed("copy", file.Name(), p.mappings.expose(int(file.Fd())))
	hides := errors.Is(err, ErrHidesWrites)
	if u.receipt.hidden = hides || p.mappings == neverShown || p.mappings == untimed; hides {
		u.hidden = err
		return nil
	}
	return err
}

func (p *pass) openSource(u *update) (*os.File, error) {
	file, err := OpenPinned(u.pinned)
	if err != nil {
		return nil, err
	}
	// Even a doubtful file may have a dirty page, from a fault that was under way at the last read.
	if err := p.expose(file, u); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// readAgain finds a doubtful file modified if it no longer has the checksum of its copy.
func (p *pass) readAgain(ctx context.Context, u *update) error {
	file, err := p.openSource(u)
	if err != nil {
		return err
	}
	defer file.Close()
	var found facts
	err = changes.CopyData(ctx, file, u.Size, func(offset int64, data []byte) error {
		found.read(offset, data)
		return nil
	})
	if found.checksum != u.receipt.checksum || found.crosscheck != u.receipt.crosscheck {
		u.state, p.Changed = modified, true
	}
	return err
}

// patch changes a regular file of the copy in place.
func (p *pass) patch(ctx context.Context, u *update, here *place) error {
	if err := u.ReadExtras(u.pinned); err != nil {
		return err
	}
	from, err := p.openSource(u)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := p.builder.trail.here().Open(here.name, os.O_RDWR)
	if err != nil {
		return err
	}
	if err = cmp.Or(u.Blame(to.Truncate(u.Size)), u.RemoveOtherXattrs(to)); err == nil {
		err = changes.Update{From: from, To: to, Size: u.Size, Read: u.found.read, BeforeGrowth: p.beforeWrite}.Apply(ctx)
	}
	if err == nil {
		err = here.explain(Policy{}.Apply(to, u.Entry))
	}
	return cmp.Or(err, to.Close())
}
