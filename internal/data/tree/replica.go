package tree

import (
	"context"
	"errors"
	"hash/maphash"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Replica is a copy of a file or tree that is in use. Each pass copies what has changed since the one before.
//
// A pass that finds no change shows that the copy is what the source was when that pass began. Equal change times
// do not show that by themselves:
//
//   - A write in the same tick of the clock as the one before it leaves the time as it is. So an entry counts as
//     changed until a pass has read it that began in a later tick. A clock that steps back makes every entry count so.
//   - So does a write to a mapped page that is dirty already. So a file's pages are cleaned before it is read.
//   - A write sets the time when it begins, and may land after the read. So a file is read again in each pass,
//     until it has been read after that write must have landed. A reflink waits for such writes by itself.
//   - A page fault sets the time before it makes the page writable, and a reflink does not wait for that.
//     So a file that was reflinked soon after a change is reflinked once more.
//
// A Replica keeps under 100 bytes of memory for each entry. It is of no use after a pass has failed.
type Replica struct {
	From, To string
	Options  CopyOptions

	seed     maphash.Seed
	receipts map[receiptKey]receipt
	// passes has the times of each pass. Those before trusted ran by a clock that has stepped back since.
	passes  []PassTimes
	trusted int
	// directories counts the directories that have been made.
	directories uint32
	// interrupted means that the last pass lost its way, and so may have left any directory unfinished.
	interrupted bool
	// digest is that of the last pass.
	digest Digest
}

// PassTimes are times by the filesystem's clock, in nanoseconds.
type PassTimes struct {
	// Clock is read just before the pass.
	Clock int64
	// Landed is a time such that every write that began before it has ended. It is zero if none is known.
	Landed int64
	// Faulted is such a time for page faults. A pass counts a reflink that it makes again as a change,
	// so Faulted is zero for one that is to find none.
	Faulted int64
}

// LongestFault is how long a page fault may take after it has set its file's times.
const LongestFault = 3 * time.Second

// PassResult is what a pass found.
type PassResult struct {
	Changed bool
	// Newest is the latest change time.
	Newest int64
	// Hidden is an ErrHidesWrites if a write during the pass, or since the last, may have gone unseen.
	Hidden error
}

// receiptKey is a hash of a name and of the number of its directory in the copy. A directory that is made again gets
// a new number, so that the receipts of what it held match nothing.
type receiptKey uint64

// receipt stands for an entry of the copy, and says what the source's entry was when it was read.
type receipt struct {
	// stamp is a hash of the inode, its size and times. file is one of the type and, but for a directory, the inode.
	stamp uint64
	file  uint32
	// checksum and crosscheck are those of facts. A directory's checksum is its number.
	checksum, crosscheck uint32
	// read is the pass that last read the entry, and seen the pass that last found it.
	read, seen uint32
	// targetSize is the length of a symlink.
	targetSize uint16
	reflinked  bool
	// hidden means that the file can change without its times.
	hidden bool
}

// state is what a receipt says of an entry as it is now.
type state int

const (
	absent   state = iota // the copy has no such entry
	replaced              // the copy has another file by that name
	modified
	doubtful // the times are the same, but the data may not be
	current
)

// pass is the visitor of one pass.
type pass struct {
	*Replica
	PassResult
	tally    tally
	number   uint32
	mappings mappings
	steps    *pipeline
	builder  *Builder
	open     []openDirectory
	// writing is held while a worker calls Options.BeforeWrite.
	writing sync.Mutex
	// lost is why the walk lost its way, if it did.
	lost error
	// firstNames has the receipts of the files that have hard links, which all their names share.
	firstNames map[Inode]receipt
}

// openDirectory is a directory that the pass is in.
type openDirectory struct {
	number uint32
	state
	// touched means that the pass has changed the directory's names, and so its times.
	touched bool
}

// Pass brings the copy up to date. From and To are names in top.
func (r *Replica) Pass(ctx context.Context, top Dir, times PassTimes) (PassResult, error) {
	if r.receipts == nil {
		r.seed, r.receipts = maphash.MakeSeed(), map[receiptKey]receipt{}
	} else if times.Clock < r.passes[len(r.passes)-1].Clock {
		r.trusted = len(r.passes)
	}
	m, err := top.prepareMappings()
	if err != nil {
		return PassResult{}, err
	}
	r.passes = append(r.passes, times)
	p := r.newPass(ctx, top, m)
	err = p.run(ctx)
	r.interrupted = p.lost != nil
	// Only the digest shows an entry that vanished before the pass could look at it.
	p.Changed = p.Changed || r.interrupted || p.tally.digest != r.digest
	r.digest = p.tally.digest
	return p.PassResult, err
}

// newPass returns the pass whose times are the last in passes.
func (r *Replica) newPass(ctx context.Context, top Dir, m mappings) *pass {
	steps := newPipeline(ctx)
	return &pass{
		Replica: r, tally: newTally(), number: uint32(len(r.passes) - 1), mappings: m, steps: steps,
		builder: top.newBuilder(r.To, r.Options, steps), firstNames: map[Inode]receipt{},
	}
}

func (p *pass) run(ctx context.Context) error {
	top := p.builder.top
	err := top.walk(ctx, p.From, visitor{
		steps:   p.steps,
		enter:   func(parent Dir, name string) (bool, error) { return p.enter(ctx, parent, name) },
		leaving: func() error { return p.leave(ctx) },
	})
	if errors.Is(err, ErrMoved) || errors.Is(err, unix.ESTALE) { // the files that were begun still need their receipts
		p.lost, err = err, nil
	}
	p.builder.trail.close()
	if err := p.steps.finish(err); err != nil {
		return err
	}
	_, err = top.Lstat(p.From)
	return err
}

// Digest returns the digest of the copy, after a pass that found no change.
func (r *Replica) Digest() Digest { return r.digest }

// keep stores a receipt, unless no pass will follow.
func (p *pass) keep(key receiptKey, r receipt) {
	if p.receipts != nil {
		p.receipts[key] = r
	}
}

func (p *pass) key(name string) receiptKey {
	if len(p.open) == 0 {
		return 0
	}
	type entry struct {
		directory uint32
		name      string
	}
	return receiptKey(maphash.Comparable(p.seed, entry{p.open[len(p.open)-1].number, name}))
}

// judge returns the receipt that the entry has earned if it is current, and otherwise the one to fill in.
func (p *pass) judge(key receiptKey, stat Stat) (receipt, state) {
	changed := stat.Changed[0]*1e9 + stat.Changed[1]
	p.Newest = max(p.Newest, changed)
	old, known := p.receipts[key]
	r := old
	if r.file = stat.Type(); !stat.IsDir() {
		r.file = uint32(maphash.Comparable(p.seed, [2]uint64{stat.Inode.Number, uint64(stat.Type())}))
	}
	r.stamp = mix(stat.Inode.Number, "", changed, stat.Size, stat.Modified[0], stat.Modified[1])
	r.read, r.seen = p.number, p.number
	read, future := p.passes[old.read], changed > p.passes[p.number].Clock
	switch {
	case !known:
		return r, absent
	case r.file != old.file:
		return r, replaced
	case r.stamp != old.stamp, int(old.read) < p.trusted, changed >= read.Clock && !future,
		p.interrupted && stat.IsDir():
		return r, modified
	case old.reflinked && !future && changed > read.Clock-LongestFault.Nanoseconds() &&
		changed < p.passes[p.number].Faulted:
		return r, modified
	case stat.Type() != unix.S_IFREG, old.reflinked:
	case old.hidden, changed >= read.Landed && (!future || read.Landed == 0):
		return r, doubtful
	}
	r.read = old.read
	return r, current
}
