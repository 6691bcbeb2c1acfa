package repository

import (
	"context"
	"errors"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
)

// If a lost repository is put back after a backup has made a new one of its name, the two share a directory. To each,
// the other's indexes look rotten and its packs unused. So nothing writes there, and a reader opens one after the other.

var (
	errShared = errors.New("holds two repositories, since a lost one was put back")
	// errMoreKeys has withSession run its work again, in the directory's next repository.
	errMoreKeys = errors.New("the directory has another repository")
)

// sharing is what a session knows of the other repositories in its directory.
type sharing struct {
	// keySet is the session's own place among the keySets that its passphrase opens.
	keySet, keySets int
	// locked says that another passphrase opens a further one.
	locked bool
}

func (s sharing) shared() bool { return s.keySets > 1 || s.locked }

// others is the result of work that has to search the directory's other repositories too.
func (s sharing) others() error {
	if s.keySet+1 < s.keySets {
		return errMoreKeys
	} else if s.locked {
		return repo.ErrInvalidPassword
	}
	return nil
}

// hasOtherKeys reports a spare of another format. kopia may not notice the indexes that go with it, since it overlooks
// those of an epoch that has been compacted.
func (s *session) hasOtherKeys(ctx context.Context) bool {
	spares, _ := s.blobs.notes(ctx, spareFormat) // a failure of the storage ends the session
	used, _ := readText(ctx, s.blobs, formatBlob)
	for name := range spares {
		if !isSpareOf(blob.ID(spareFormat+name), used) {
			return true
		}
	}
	return false
}
