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
}

// vanished reports whether the source's entry has gone. An NFS server keeps no file for the clients that have it open.
func vanished(err error) bool { return errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESTALE) }

// look is Pin, but returns no file for an entry that is current. A pod waits for this at every entry of the last passes.
func (p *pass) look(parent Dir, name string, key receiptKey) (*os.File, Stat, error) {
	if _, known := p.receipts[key]; known && len(p.open) > 0 {
		if stat, err := statx(parent.Fd(), name, 0); err == nil {
			if _, state := p.judge(key, stat); state == current {
				return nil, stat, nil
			}
		}
	}
	return parent.Pin(name)
}

func (p *pass) enter(ctx context.Context, parent Dir, name string) (descend bool, err error) {
	key := p.key(name)
	pinned, stat, err := p.look(parent, name, key)
	if vanished(err) {
		p.Changed = true
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer pinned.Close()
	u := update{pinned: pinned}
	u.receipt, u.state = p.judge(key, stat)
	u.Entry, u.found = p.source.describe(name, stat)
	p.Changed = p.Changed || u.state < doubtful
	outer := p.builder.place
	switch {
	case u.Again:
		err, u.receipt = p.link(ctx, &u), p.firstNames[stat.Inode]
	case u.IsDir():
		err = p.enterDirectory(ctx, &u)
	default:
		err = p.updateFile(ctx, &u)
	}
	if vanished(err) && !u.IsDir() {
		if p.builder.place != outer {
			_ = p.builder.file.Close() // it is removed next
			p.builder.moveOut()
		}
		delete(p.receipts, key)
		return false, p.makeRoom(ctx, update{Entry: u.Entry, state: replaced})
	} else if err != nil {
		return false, err
	}
	if p.receipts[key] = u.receipt; stat.Linked {
		p.firstNames[stat.Inode] = u.receipt
	}
	p.source.count(stat, u.Entry, u.found)
	return u.IsDir(), nil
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
		if err := p.builder.place.entry.ReadExtras(dir.file, p.source.buffer); err != nil {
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
		if err := u.ReadExtras(u.pinned, p.source.buffer); err != nil {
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
	if p.open = p.open[:len(p.open)-1]; open.state != current || open.touched {
		return p.source.leave(Dir{}, "")
	}
	p.source.paths = p.source.paths[:len(p.source.paths)-1]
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
	r := &u.receipt
	if u.state == doubtful {
		err = p.readAgain(ctx, u)
	}
	switch {
	case err != nil:
		return err
	case u.state >= doubtful:
		u.found.checksum, u.found.crosscheck, u.found.unread = r.checksum, r.crosscheck, r.reflinked
		u.found.size += int64(r.targetSize)
		err = p.builder.moveTo(p.builder.placeOf(u.Entry))
		p.builder.moveOut()
		return err
	case u.state == modified && u.HasData() && !r.reflinked:
		err = p.patch(ctx, u)
	default:
		p.source.beforeRead = func(file *os.File) error { return p.expose(file, u) }
		if err = p.makeRoom(ctx, *u); err == nil {
			err = p.source.send(ctx, u.pinned, u.Entry, &u.found)
		}
		if err == nil {
			err = p.builder.Leave()
		}
	}
	r.checksum, r.crosscheck = u.found.checksum, u.found.crosscheck
	if r.reflinked, r.targetSize = u.found.unread, 0; !u.HasData() {
		r.targetSize = uint16(u.found.size)
	}
	return err
}

// expose comes before a read. It notes a file whose next write through a mapping may not show in its times.
func (p *pass) expose(file *os.File, u *update) error {
	err := failed("copy", file.Name(), p.mappings.expose(int(file.Fd()), u.Size))
	hides := errors.Is(err, ErrHidesWrites)
	if u.receipt.hidden = hides || p.mappings == neverShown; hides {
		p.Hidden = err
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
func (p *pass) patch(ctx context.Context, u *update) error {
	if err := u.ReadExtras(u.pinned, p.source.buffer); err != nil {
		return err
	}
	from, err := p.openSource(u)
	if err != nil {
		return err
	}
	defer from.Close()
	b, here := p.builder, p.builder.placeOf(u.Entry)
	to, err := b.trail.here().Open(here.name, os.O_RDWR)
	if err != nil {
		return err
	}
	b.file, b.end = to, u.Size
	if err = cmp.Or(b.moveTo(here), u.Blame(to.Truncate(u.Size)), u.RemoveOtherXattrs(to)); err == nil {
		err = changes.Update{
			From: from, To: to, Size: u.Size, Read: u.found.read, BeforeGrowth: p.Options.BeforeWrite,
		}.Apply(ctx)
	}
	if err != nil {
		return err
	}
	return b.Leave()
}
