package tree

import (
	"encoding/binary"
	"hash/crc32"
	"hash/fnv"
	"slices"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Digest is a checksum of a file or tree. A snapshot's record stores it, so that a restore can detect damage.
type Digest struct {
	// Shape covers names, types and sizes.
	Shape uint64 `json:"shape,string"`
	// Contents covers the data. Reflinked data is Unread, and Times, of modification, is then compared instead.
	Contents uint64 `json:"contents,string"`
	Times    uint64 `json:"times,string"`
	Unread   bool   `json:"unread,omitempty"`
}

// Differs says how a tree has changed by the time of a later digest, or returns nothing if it has not.
func (s Digest) Differs(later Digest) string {
	switch unread := s.Unread || later.Unread; {
	case s.Shape != later.Shape:
		return "a file is missing, new or of another size"
	case !unread && s.Contents != later.Contents:
		return "the data does not match its checksum"
	case unread && s.Times != later.Times:
		return "a file was modified"
	}
	return ""
}

// DigestOfFile returns the digest that a reflink of the file name would have.
func (d Dir) DigestOfFile(name string) (digest Digest, err error) {
	stat, err := d.Stat(name)
	f := factsOf(stat.Entry)
	f.unread = true
	digest.add(0, f)
	return digest, err
}

// facts are what a digest takes from one entry.
type facts struct {
	kind, checksum uint32
	// crosscheck is a CRC of another polynomial, for a Replica. A record that ends in its own CRC can change
	// without changing that CRC of its file.
	crosscheck     uint32
	size, modified int64
	unread         bool
}

func factsOf(e Entry) facts {
	f := facts{kind: e.Type()}
	if e.HasData() {
		f.size, f.modified = e.Size, e.Modified[0]*1e9+e.Modified[1]
	} else {
		f.size, f.checksum = int64(len(e.Target)), crc32.Checksum(e.Target, castagnoli)
	}
	return f
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// read takes the blocks that are not zeros one by one, so that the sum does not depend on where the holes are.
func (f *facts) read(offset int64, data []byte) {
	for block := range slices.Chunk(data, changes.BlockSize) {
		f.checksum = crc32.Update(f.checksum^uint32(offset/changes.BlockSize), castagnoli, block)
		f.crosscheck = crc32.Update(f.crosscheck^uint32(offset/changes.BlockSize), crc32.IEEETable, block)
		offset += changes.BlockSize
	}
}

// reading returns a sink that reads the data on its way to another.
func (f *facts) reading(to changes.Sink) changes.Sink {
	return func(offset int64, data []byte) error {
		f.read(offset, data)
		return to(offset, data)
	}
}

// tally numbers the hard links of a tree that is being read, and adds up its digest.
type tally struct {
	// paths has a hash of the path of each directory that is open.
	paths  []uint64
	linked map[Inode]linked
	digest Digest
}

// linked is a file that has hard links.
type linked struct {
	number int
	facts
}

func newTally() tally { return tally{linked: map[Inode]linked{}} }

// describe gives an entry its name and its place among the hard links.
func (t *tally) describe(name string, stat Stat) (Entry, facts) {
	e, found := stat.Entry, factsOf(stat.Entry)
	if e.Name = nil; len(t.paths) > 0 {
		e.Name = []byte(name)
	}
	if first, ok := t.linked[stat.Inode]; ok && stat.Linked {
		e.Link, e.Again, found = first.number, true, first.facts
		e.Target, e.Xattrs = nil, nil
	} else if stat.Linked {
		e.Link = len(t.linked) + 1
	}
	return e, found
}

// pathOf returns the hash of the path of an entry in the open directory.
func (t *tally) pathOf(name string) uint64 {
	if len(t.paths) == 0 {
		return 0
	}
	return mix(t.paths[len(t.paths)-1], name)
}

// count adds an entry that has been read to the digest. A directory is then open until up.
func (t *tally) count(stat Stat, e Entry, found facts) {
	path := t.pathOf(string(e.Name))
	t.digest.add(path, found)
	if e.IsDir() {
		t.paths = append(t.paths, path)
	} else if stat.Linked {
		t.linked[stat.Inode] = linked{e.Link, found}
	}
}

func (t *tally) up() { t.paths = t.paths[:len(t.paths)-1] }

// add does not depend on the order of the entries.
func (s *Digest) add(path uint64, f facts) {
	s.Shape += mix(path, "", int64(f.kind), f.size)
	s.Contents += mix(path, "", int64(f.checksum))
	s.Times += mix(path, "", f.modified)
	s.Unread = s.Unread || f.unread
}

func mix(seed uint64, name string, numbers ...int64) uint64 {
	data := append(binary.LittleEndian.AppendUint64(nil, seed), name...)
	for _, number := range numbers {
		data = binary.LittleEndian.AppendUint64(data, uint64(number))
	}
	sum := fnv.New64a()
	sum.Write(data)
	return sum.Sum64()
}
