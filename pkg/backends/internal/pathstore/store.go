// Package pathstore keeps volumes and their snapshots under one directory, on local disk or in an NFS export.
//
//	<volume>                    a volume's image file or directory
//	standby-<hash>              the image of a standby, or a journal
//	.hawser/store.json          the marker
//	.hawser/records/<handle>    what is known of a volume, snapshot or group
//	.hawser/snapshots/<handle>  the copies that a snapshot or group holds
//	.hawser/places/<hash>       the owner of a directory that is not named after its volume
//	.hawser/stamps/<handle>     how far the standbys of a volume have come
//	.hawser/work/<handle>       data being made or removed
//
// Data is made in the work directory, recorded, and then moved to its place; removal takes the same steps backwards.
// So a volume exists if it has a record and nothing in the work directory, whenever a process was killed.
package pathstore

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/lease"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
)

const (
	metaDir      = ".hawser"
	markerFile   = metaDir + "/store.json"
	recordsDir   = metaDir + "/records"
	snapshotsDir = metaDir + "/snapshots"
	placesDir    = metaDir + "/places"
	stampsDir    = metaDir + "/stamps"
	workDir      = metaDir + "/work"
	// memoFile, in Env.Dir, is this server's copy of the marker.
	// The copy tells a new store from a store whose disk is missing.
	memoFile = "marker.json"
)

// Host is what differs between local disk and NFS.
type Host interface {
	// Enter runs work in the store's top directory. Enter may return an error before work has ended, and must then
	// keep other work from changing the same handle. The handle is empty for work that changes nothing.
	Enter(ctx context.Context, changing string, work func(top tree.Dir) error) error
	// Absent explains why the store has nothing under this handle.
	Absent(handle string) error
	// BeforeDelete returns a fault.InUse if a volume must not be deleted. A snapshot or group comes with no layout.
	BeforeDelete(top tree.Dir, e Entry) error
}

// A Remote is a Host whose top directory caches nothing, so that each look at a file is a request to a server.
type Remote interface {
	// WithFreshCache runs work in a new view of the top directory, whose cache starts empty and keeps what work sees.
	WithFreshCache(ctx context.Context, work func(top tree.Dir) error) error
}

// Sizing says which sizes a store agrees to.
type Sizing int

const (
	// AnySize refuses no size.
	AnySize Sizing = iota
	// FitsFree refuses a volume that could not be filled now.
	FitsFree
	// FitsUnpromised refuses a volume that could not be filled along with all the others.
	FitsUnpromised
)

// Store has the methods of the adapter contract that local disk and NFS share.
type Store struct {
	reserve.Temporaries
	Env  backends.Env
	Host Host
	// Where names the top directory in messages.
	Where string
	// Suffix ends every handle.
	Suffix string
	Sizing Sizing
	// Reserve is not counted as free.
	Reserve reserve.Reserve
	// Lease keeps the store's servers from changing one handle at once.
	// It is nil if every server runs on this kernel, whose file locks then keep them apart.
	Lease func(handle string) lease.Lease
	// FollowImage, if set, starts a log of the writes to the image at this path.
	FollowImage func(path string) (*writelog.Log, error)

	marking sync.Mutex
	// placing covers the check that a chosen directory is free, and its taking.
	placing sync.Mutex
	ledger  *Ledger
	account account
	history history
	// refusals remembers the directories that could not be copied at one instant.
	refusals refusals
}

// intent is what a call means to do, which decides how the call treats a store that has no marker.
type intent int

const (
	reading  intent = iota // finds the store empty
	making                 // writes the marker
	undoing                // finds no unfinished data
	removing               // fails, since the data may be on a disk that is missing
)

// openStore is the store, with its top directory open for one call.
type openStore struct {
	*Store
	top tree.Dir
}

// withFreshCache is for work on a whole tree. The work sees every earlier change, and may miss concurrent changes.
func (s openStore) withFreshCache(ctx context.Context, work func(openStore) error) error {
	if remote, ok := s.Host.(Remote); ok {
		return remote.WithFreshCache(ctx, func(top tree.Dir) error { return work(openStore{s.Store, top}) })
	}
	return work(s)
}

// within runs work after checking the store's marker.
func within[T any](
	ctx context.Context, s *Store, why intent, changing string, work func(openStore) (T, error),
) (T, error) {
	var result, none T
	err := s.Host.Enter(ctx, changing, func(top tree.Dir) (err error) {
		in := openStore{s, top}
		if err = in.checkMarker(why); err == nil {
			result, err = work(in)
		}
		return err
	})
	if err != nil {
		return none, Classify(err)
	}
	return result, nil
}

// change is within for work that changes a handle, which is leased or locked, and accounted for.
// The context that work gets ends if the lease is lost.
func change[T any](
	ctx context.Context, s *Store, why intent, handle string, work func(context.Context, openStore) (T, error),
) (result T, err error) {
	err = s.withLease(ctx, why, handle, func(ctx context.Context) (err error) {
		result, err = within(ctx, s, why, handle, func(in openStore) (none T, _ error) {
			unlock, err := in.lock(handle)
			if err != nil {
				return none, err
			}
			defer unlock()
			defer in.track(handle)()
			return work(ctx, in)
		})
		return err
	})
	return result, err
}

// Classify gives a kind to the failure of a system call in a store.
func Classify(err error) error {
	if fault.Of(err) != "" {
		return err
	}
	errno, _ := errors.AsType[unix.Errno](err)
	switch errno {
	case unix.ENOSPC, unix.EDQUOT:
		return fault.NoSpace.Errorf("%w", err)
	case unix.EFBIG:
		return fault.OutOfRange.Errorf("the store's filesystem cannot hold a file of this size: %w", err)
	case unix.ELOOP:
		return fault.Precondition.Errorf("a symlink is in the way, and none is followed: %w", err)
	case unix.EXDEV, unix.EBUSY:
		return fault.InUse.Errorf("something is mounted inside the store; unmount it: %w", err)
	case unix.EACCES, unix.EPERM, unix.EROFS:
		return fault.Precondition.Errorf("the store must be writable by root (on NFS, "+
			"export it rw and no_root_squash): %w", err)
	default:
		return err
	}
}

// Ping checks that the store's directory is there and has the marker that it had before.
func (s *Store) Ping(ctx context.Context, _ backends.Secrets) error {
	_, err := s.marked(ctx)
	return err
}

// marked is Ping, and also reports whether anything was ever made in the store.
func (s *Store) marked(ctx context.Context) (bool, error) {
	return within(ctx, s, reading, "", func(in openStore) (bool, error) { return in.top.Exists(markerFile) })
}

type marker struct {
	versioned
	ID string `json:"id"`
}

func (s openStore) checkMarker(why intent) error {
	s.marking.Lock()
	defer s.marking.Unlock()
	memo, err := s.readMemo()
	if err != nil {
		return err
	}
	var found marker
	if err := tree.IgnoreMissing(load(s.top, markerFile, &found)); err != nil {
		return err
	}
	switch {
	case memo.ID != "" && found.ID != memo.ID:
		return fault.Precondition.Errorf("%s does not hold the marker %s that it had: "+
			"mount the right disk or export there, or remove %s to start afresh",
			s.Where, markerFile, s.memoPath())
	case found.ID == "" && why == removing:
		return fault.Precondition.Errorf("%s has no marker %s: mount the right disk or export there",
			s.Where, markerFile)
	case found.ID == "" && why == making:
		if found, err = s.mark(); err != nil {
			return err
		}
	}
	if found.ID == memo.ID {
		return nil
	}
	return statefile.Save(s.memoPath(), found)
}

func (s openStore) mark() (marker, error) {
	for _, dir := range []string{recordsDir, snapshotsDir, placesDir, workDir} {
		if err := s.top.MkdirAll(dir, 0o700); err != nil {
			return marker{}, err
		}
	}
	m := marker{versioned{formatVersion}, rand.Text()}
	draft := markerFile + "." + m.ID
	if err := save(s.top, draft, &m); err != nil {
		return marker{}, err
	}
	// Unlike a rename, a link never replaces the marker that another controller has just made.
	err := unix.Linkat(s.top.Fd(), draft, s.top.Fd(), markerFile, 0)
	if errors.Is(err, unix.EEXIST) {
		err = load(s.top, markerFile, &m)
	} else if err != nil { // a filesystem without hard links
		err = s.top.Rename(draft, markerFile)
	}
	if err := errors.Join(err, s.top.RemoveFile(draft), s.top.Sync(metaDir)); err != nil {
		return marker{}, err
	}
	return m, s.top.Sync(".")
}

func (s *Store) memoPath() string { return filepath.Join(s.Env.Dir, memoFile) }

// readMemo returns the marker that this server has seen, if it has seen one.
func (s *Store) readMemo() (memo marker, err error) {
	data, err := os.ReadFile(s.memoPath())
	if err != nil {
		return memo, tree.IgnoreMissing(err)
	}
	err = decode(memoFile, data, &memo)
	return memo, err
}
