package pathstore

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// filesystem is a store and the other stores on the same filesystem, open for one call.
type filesystem struct {
	*Ledger
	// stores starts with the store that was called.
	stores []openStore
	size   int64
	// reserve is the largest that any of the stores in use asks for.
	reserve int64
	// fewInodes means that pods could soon be unable to make files.
	fewInodes bool
}

func onFilesystem[T any](s openStore, work func(filesystem) (T, error)) (none T, err error) {
	var space unix.Statfs_t
	if err := unix.Fstatfs(s.top.Fd(), &space); err != nil {
		return none, err
	}
	fs := filesystem{Ledger: s.ledger, stores: []openStore{s}, size: int64(space.Blocks) * space.Frsize}
	fs.reserve = s.Reserve.Of(fs.size)
	fs.fewInodes = space.Ffree < min(space.Files/32, 1<<16)
	for _, other := range fs.Ledger.stores {
		if other == s.Store {
			continue
		}
		top, err := tree.OpenDir(other.Where)
		if err != nil { // it has no volumes here
			continue
		}
		defer top.Close()
		if deviceOf(top) != deviceOf(s.top) {
			continue
		}
		fs.stores = append(fs.stores, openStore{other, top})
		// A directory without a marker may only stand where the store's own disk is missing.
		if marked, err := top.Exists(markerFile); marked || err != nil {
			fs.reserve = max(fs.reserve, other.Reserve.Of(fs.size))
		}
	}
	return work(fs)
}

func deviceOf(dir tree.Dir) uint64 {
	var stat unix.Stat_t
	_ = unix.Fstat(dir.Fd(), &stat) // it is open
	return stat.Dev
}

func (fs filesystem) free() (int64, error) {
	var space unix.Statfs_t
	err := unix.Fstatfs(fs.stores[0].top.Fd(), &space)
	return int64(space.Bavail) * space.Frsize, err
}

// promised returns what all volumes would take if they were full and all copies had ended. The caller holds mu.
// Unless it is thorough, it lists a store's records only if they seem to have been changed by another process.
func (fs filesystem) promised(thorough bool) (sum int64, _ error) {
	for _, s := range fs.stores {
		if s.Sizing != AnySize && (thorough || s.changedByOthers()) {
			if err := s.reconcile(); err != nil {
				return 0, err
			}
		}
		sum += s.account.promised
		for handle, bytes := range s.account.admitted {
			if !s.IsTemporary(handle) {
				sum += bytes
			}
		}
	}
	return sum, nil
}

// usage is a measurement of a filesystem.
type usage struct {
	free int64
	// held is the part of what is promised that volumes and copies have taken already, and need not take again.
	held int64
	// borrowed is what deleting the temporary snapshots would free. pinned is what those snapshots share
	// with volumes, which need new blocks to overwrite shared data.
	borrowed, pinned int64

	version int
	at      time.Time
}

// accountCopy is a copy of a store's account without its temporary snapshots, so that the store can be measured
// while other calls go on.
type accountCopy struct {
	openStore
	records  []*record
	admitted map[string]int64
}

// copyAccounts needs its caller to hold mu.
func (fs filesystem) copyAccounts() (all []accountCopy) {
	for _, s := range fs.stores {
		b := accountCopy{s, slices.Collect(maps.Values(s.account.records)), maps.Clone(s.account.admitted)}
		b.records = slices.DeleteFunc(b.records, func(r *record) bool { return s.IsTemporary(r.Handle) })
		maps.DeleteFunc(b.admitted, func(handle string, _ int64) bool { return s.IsTemporary(handle) })
		all = append(all, b)
	}
	return all
}

// heldAtLeast adds up held bytes until there are enough. It counts no shared block, and so reads no snapshot.
// Pods write and discard at any time, so an earlier measurement cannot back a promise. The caller holds mu.
func (fs filesystem) heldAtLeast(ctx context.Context, enough int64) (held int64) {
	for _, b := range fs.copyAccounts() {
		shares := b.sharesBlocks()
		for _, r := range b.records {
			if shares {
				alone, _ := b.measureImage(ctx, r)
				held += alone
			} else {
				held += b.held(r)
			}
			if held >= enough {
				return held
			}
		}
	}
	return held
}

// measure looks at every volume, and at the snapshots that may share its blocks.
func (fs filesystem) measure(ctx context.Context, all []accountCopy) (u usage, err error) {
	before, err := fs.free()
	if err != nil {
		return u, err
	}
	for _, b := range all {
		b.measure(ctx, &u)
	}
	after, err := fs.free()
	u.free, u.at = min(before, after), time.Now() // so that a write or a discard meanwhile errs on the safe side
	return u, cmp.Or(ctx.Err(), err)
}

func (b accountCopy) measure(ctx context.Context, u *usage) {
	for handle, bytes := range b.admitted {
		u.held += min(bytes, b.blocks(ctx, workPath(handle)).Bytes)
	}
	temporary, overlap := b.measureTemporary(ctx, u)
	if !b.sharesBlocks() && !overlap {
		for _, r := range b.records {
			u.held += b.held(r)
		}
		return
	}
	var shared []changes.Extent
	for _, r := range b.records {
		alone, extents := b.measureImage(ctx, r)
		u.held, shared = u.held+alone, append(shared, extents...)
	}
	newest, older := b.snapshotImages()
	images := append(slices.Collect(maps.Values(newest)), older...)
	inSnapshots := b.heldByImages(ctx, images, slices.Concat(shared, temporary))
	// A shared block is paid for once, by the last volume to hold it, unless a snapshot holds it too.
	lasting := changes.Covered(shared, inSnapshots)
	u.held += lasting - changes.Covered(inSnapshots) + b.heldByDirectories()
	u.borrowed += changes.Covered(shared, inSnapshots, temporary) - lasting
}

// blocks counts nothing for what is missing, since a copy may not have begun, or may be going.
func (s openStore) blocks(ctx context.Context, path string) tree.Summary {
	scan := s.top.Scan
	if s.mayReflink() {
		scan = s.top.ScanBlocks
	}
	summary, _ := scan(ctx, path)
	return summary
}

// sharesBlocks reports whether the store has a copy that may be a reflink.
func (b accountCopy) sharesBlocks() bool {
	return slices.ContainsFunc(b.records, (*record).isCopy) && b.mayReflink()
}

// mayReflink goes by the filesystem's type, since a trial reflink fails on a full disk.
func (s openStore) mayReflink() bool {
	var space unix.Statfs_t
	_ = unix.Fstatfs(s.top.Fd(), &space) // an unknown type may have reflinks
	return space.Type != unix.EXT4_SUPER_MAGIC && space.Type != unix.TMPFS_MAGIC && space.Type != unix.NFS_SUPER_MAGIC
}

// held returns the space that a volume is known to take. That is zero for a directory without a quota.
func (s openStore) held(r *record) (bytes int64) {
	if r.Project != 0 {
		bytes, _ = r.Project.Used(s.top.Fd())
	} else if r.Layout == Image {
		stat, _ := s.top.Lstat(r.Path) // an image that is lost holds nothing
		bytes = stat.Blocks * 512
	}
	return min(bytes, withIndex(r.Size))
}

// measureImage returns what an image volume holds alone, and the blocks that it shares.
func (s openStore) measureImage(ctx context.Context, r *record) (alone int64, shared []changes.Extent) {
	if r.Layout != Image {
		return 0, nil
	}
	blocks := s.blocks(ctx, r.Path)
	return min(blocks.Bytes, withIndex(r.Size)), blocks.Shared
}

// snapshotImages returns the path of each volume's newest snapshot, and the paths of the other snapshots of images.
// A block that a volume shares with an older snapshot was in the volume all along, so the newest holds it too.
func (b accountCopy) snapshotImages() (newest map[string]string, older []string) {
	newest = map[string]string{}
	newestFirst := func(x, y *record) int { return y.Created.Compare(x.Created) }
	for _, r := range slices.SortedFunc(slices.Values(b.records), newestFirst) {
		for i, m := range r.Members {
			if m.Layout == Image && newest[m.Volume] == "" {
				newest[m.Volume] = memberPath(r.Path, i)
			} else if m.Layout == Image {
				older = append(older, memberPath(r.Path, i))
			}
		}
	}
	return newest, older
}

// heldByImages returns the parts of the blocks that any of the images holds. It stops reading once it has found all.
func (s openStore) heldByImages(ctx context.Context, images []string, blocks []changes.Extent) (held []changes.Extent) {
	blocks = changes.Join(blocks)
	var batch []changes.Extent
	for ; len(images) > 0 && !slices.Equal(held, blocks); images = images[1:] {
		// A comparison takes time for each of the blocks, so it waits for a batch of as many.
		if batch = append(batch, s.blocks(ctx, images[0]).Shared...); len(batch) >= len(blocks) || len(images) == 1 {
			held, batch = changes.Common(blocks, changes.Join(append(batch, held...))), nil
		}
	}
	return held
}

// heldByDirectories leaves out all that directories may share, since to know would take a look at each of their files.
func (b accountCopy) heldByDirectories() (held int64) {
	inSnapshots := map[string]int64{}
	for _, r := range b.records {
		if r.Layout == Directory && !r.isCopy() {
			held += b.held(r)
		}
		for _, m := range r.Members {
			if m.Layout == Directory {
				inSnapshots[m.Volume] = max(inSnapshots[m.Volume], m.Size)
			}
		}
	}
	for _, bytes := range inSnapshots {
		held -= bytes
	}
	return max(0, held)
}

// measurementLife bounds how long a measurement is used again.
const measurementLife = time.Minute

// A question is answered from a measurement, the space that is free now, and what is promised now.
// It also says whether its answer can be trusted if the measurement is an old one.
type question func(u usage, free, promised int64) (bytes int64, trusted bool)

// answer measures the filesystem unless the last measurement will do. It holds no lock while it measures.
func (fs filesystem) answer(ctx context.Context, ask question) (int64, error) {
	free, err := fs.free()
	if err != nil {
		return 0, err
	}
	a := &fs.stores[0].account
	fs.mu.Lock()
	promised, err := fs.promised(false)
	if last := a.measured; err == nil && last != nil && last.version == fs.version &&
		time.Since(last.at) < measurementLife {
		if bytes, trusted := ask(*last, free, promised); trusted {
			fs.mu.Unlock()
			return bytes, nil
		}
	}
	promised, err = fs.promised(true)
	all, version := fs.copyAccounts(), fs.version
	fs.mu.Unlock()
	if err != nil {
		return 0, err
	}
	u, err := fs.measure(ctx, all)
	if err != nil {
		return 0, err
	}
	u.version = version
	fs.mu.Lock()
	a.measured = &u
	fs.mu.Unlock()
	bytes, _ := ask(u, u.free, promised)
	return bytes, nil
}
