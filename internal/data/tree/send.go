package tree

import (
	"context"
	"hash/crc32"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Send reads the file or tree name. Entries that vanish meanwhile are left out, but name itself must last.
func (d Dir) Send(ctx context.Context, name string, to Receiver) (Digest, error) {
	s := sender{to: to, linked: map[Inode]linked{}, buffer: make([]byte, XattrMax)}
	enter := func(parent Dir, name string) (bool, error) { return s.enter(ctx, parent, name) }
	v := visitor{enter: enter, leave: s.leave}
	if _, local := to.(*Builder); !local { // a Builder may reflink files, and so read no data
		v.expect = Dir.readAhead
	}
	if err := d.walk(ctx, name, v); err != nil {
		return Digest{}, err
	}
	_, err := d.Lstat(name)
	return s.digest, err
}

type sender struct {
	to Receiver
	// paths has a hash of the path of each directory that the walk is in.
	paths  []uint64
	linked map[Inode]linked
	buffer []byte
	digest Digest
	// beforeRead, if set, is given each regular file.
	beforeRead func(*os.File) error
}

// linked is a file that has hard links.
type linked struct {
	number int
	facts
}

func (s *sender) enter(ctx context.Context, parent Dir, name string) (descend bool, err error) {
	pinned, stat, err := parent.Pin(name)
	if err != nil {
		return false, IgnoreMissing(err)
	}
	defer pinned.Close()
	e, found := s.describe(name, stat)
	if e.Again {
		err = s.to.Enter(e)
	} else {
		err = s.send(ctx, pinned, e, &found)
	}
	if err != nil {
		return false, err
	}
	if s.count(stat, e, found); e.IsDir() {
		return true, nil
	}
	return false, s.to.Leave()
}

// describe gives an entry its name and its place among the hard links.
func (s *sender) describe(name string, stat Stat) (Entry, facts) {
	e, found := stat.Entry, factsOf(stat.Entry)
	if len(s.paths) > 0 {
		e.Name = []byte(name)
	}
	if first, ok := s.linked[stat.Inode]; ok && stat.Linked {
		e.Link, e.Again, found = first.number, true, first.facts
	} else if stat.Linked {
		e.Link = len(s.linked) + 1
	}
	return e, found
}

// count adds an entry that has been sent to the digest.
func (s *sender) count(stat Stat, e Entry, found facts) {
	var path uint64
	if depth := len(s.paths); depth > 0 {
		path = mix(s.paths[depth-1], string(e.Name))
	}
	s.digest.add(path, found)
	if e.IsDir() {
		s.paths = append(s.paths, path)
	} else if stat.Linked {
		s.linked[stat.Inode] = linked{e.Link, found}
	}
}

func (s *sender) leave(Dir, string) error {
	s.paths = s.paths[:len(s.paths)-1]
	return s.to.Leave()
}

const maxReadAhead = 256 << 10

// readAhead has the kernel fetch a small file in the background. A snapshot's files are not in the page cache,
// and each would cost a wait for the disk. The read that follows reports any failure.
func (d Dir) readAhead(name string) {
	_, _ = onFiles(func(fd int, size int64) error {
		if size > maxReadAhead {
			return nil
		}
		return unix.Fadvise(fd, 0, size, unix.FADV_WILLNEED)
	})(d, name)
}

// send passes on an entry and its data.
func (s *sender) send(ctx context.Context, pinned *os.File, e Entry, found *facts) error {
	if err := e.ReadExtras(pinned, s.buffer); err != nil {
		return err
	}
	if !e.HasData() {
		found.size, found.checksum = int64(len(e.Target)), crc32.Checksum(e.Target, castagnoli)
		return s.to.Enter(e)
	}
	file, err := OpenPinned(pinned)
	if err != nil {
		return err
	}
	defer file.Close()
	if s.beforeRead != nil {
		if err := s.beforeRead(file); err != nil {
			return err
		}
	}
	if err := s.to.Enter(e); err != nil {
		return err
	}
	if builder, ok := s.to.(*Builder); ok {
		if found.size, found.unread = builder.share(file); found.unread {
			return nil
		}
	}
	// Blocks of zeros are left out as well as holes, since NFS before 4.2 shows no holes.
	return changes.CopyData(ctx, file, e.Size, func(offset int64, data []byte) error {
		found.read(offset, data)
		_, err := s.to.WriteAt(data, offset)
		return err
	})
}
