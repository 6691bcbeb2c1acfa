package repository

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
)

// kopia opens only a storage that a config file names. This storage type takes the real storage from the context,
// so that no key is written to a file.
const storageType = "hawser"

type storageKey struct{}

func init() {
	blob.AddSupportedStorage(storageType, struct{}{},
		func(ctx context.Context, _ *struct{}, _ bool) (blob.Storage, error) {
			if storage, ok := ctx.Value(storageKey{}).(blob.Storage); ok {
				return storage, nil
			}
			return nil, errors.New("the context has no storage")
		})
}

// access is what a session is for.
type access int

const (
	reading access = iota
	writing
	maintaining
)

// The user and the host of every snapshot and session.
const client = "hawser"

// configFile returns the target's own file, since kopia locks the file during maintenance.
func (t *Target) configFile() (string, error) {
	file := filepath.Join(t.dir, "kopia-"+t.Name+".json")
	if _, err := os.Stat(file); err == nil {
		return file, nil
	}
	return file, statefile.Save(file, repo.LocalConfig{
		Storage:       &blob.ConnectionInfo{Type: storageType, Config: struct{}{}},
		ClientOptions: repo.ClientOptions{Hostname: client, Username: client},
	})
}

// session is an open repository.
type session struct {
	repo.DirectRepository
	// name is the repository's, and passphrase is the one that opened it.
	name, passphrase string
	blobs            *blobListing
	// now is kopia's clock, to which shift is added.
	now   func() time.Time
	shift atomic.Int64

	// suspects are the contents that readers have noted. rotten is one that this session could not read.
	suspects      map[string]bool
	rotten        atomic.Pointer[content.ID]
	lostManifests bool
	// deleted are the names of the backups whose deletion is only noted.
	deleted map[string]bool
	// repaired says that the session has set aside indexes that it could not read.
	repaired bool
	vouched  vouched
	sharing
}

func (s *session) begin(ctx context.Context, mode access) (err error) {
	filterIndexes(s.ContentReader())
	if s.suspects, err = s.blobs.notes(ctx, suspectNote); err != nil {
		return err
	} else if s.deleted, err = s.blobs.notes(ctx, deletedNote); err != nil {
		return err
	} else if err := s.discardLostManifests(ctx); err != nil || mode == reading {
		return err
	}
	return s.finishDeletes(ctx)
}

func (s *session) write(ctx context.Context, work func(context.Context, repo.DirectRepositoryWriter) error) error {
	return repo.DirectWriteSession(ctx, s.DirectRepository, repo.WriteSessionOptions{}, work)
}

// shifted runs work with kopia's clock moved.
func (s *session) shifted(by time.Duration, work func() error) error {
	s.shift.Add(int64(by))
	defer s.shift.Add(-int64(by))
	return work()
}

// withSession runs work in a repository. A repository that the target does not have is a fault.NotFound.
//
// The first failure of the storage ends the session and is its result. kopia would hide some failures,
// and retry others for ever.
func (t *Target) withSession(
	ctx context.Context, repository string, mode access, work func(context.Context, *session) error,
) error {
	for keySet := 0; ; keySet++ {
		if err := t.withKeySet(ctx, repository, keySet, mode, work); !errors.Is(err, errMoreKeys) {
			return err
		}
	}
}

func (t *Target) withKeySet(
	ctx context.Context, repository string, keySet int, mode access, work func(context.Context, *session) error,
) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	target, err := t.storage(ctx, dirOf(repository))
	if err != nil {
		return err
	}
	target.failed, target.writer = abort, mode != reading
	var storage blob.Storage = &readAhead{Storage: target, guess: mode != reading}
	if mode == reading {
		storage = newOverlay(storage)
	}
	s := &session{name: repository, blobs: &blobListing{Storage: storage}, now: t.now, sharing: sharing{keySet: keySet}}
	if mode == writing {
		// The times in an index decide which entry wins and when it is collected, so a writer goes by the target's
		// clock. It reads that clock from the marker with which kopia begins to write.
		s.now = func() time.Time { return t.now().Add(time.Duration(target.skew.Load())) }
	}
	if err = t.open(ctx, s); err == nil {
		defer s.Close(ctx)
		err = s.begin(ctx, mode)
	}
	if err == nil {
		err = work(ctx, s)
	}
	switch {
	case ctx.Err() != nil:
		return t.explain(context.Cause(ctx))
	case errors.Is(err, repo.ErrInvalidPassword):
		return t.locked(repository, err)
	case errors.Is(err, errShared):
		return fault.Precondition.Errorf("%s in %s %w, and so frees no space; its backups still restore, "+
			"and you can remove that directory and its entry in %s/ once you need none of them",
			dirOf(repository), t.Where(), err, catalogDir)
	case errors.Is(err, errNoFormat):
		return t.explainMissing(ctx, repository)
	case err != nil && fault.Of(err) == "": // the storage and the stream give their own failures a kind
		return t.damaged(repository, err)
	}
	return err
}

// open tries the passphrase, and then the earlier ones.
func (t *Target) open(ctx context.Context, s *session) error {
	if err := repairEpoch(ctx, s.blobs); err != nil {
		return err
	}
	s.passphrase = t.secrets[passphraseKey]
	refusal := t.unlock(ctx, s)
	if !errors.Is(refusal, repo.ErrInvalidPassword) {
		return refusal
	}
	all, err := t.passphrases(ctx)
	if err != nil {
		return err
	}
	for _, s.passphrase = range all[1:] {
		if err := t.unlock(ctx, s); !errors.Is(err, repo.ErrInvalidPassword) {
			return err
		}
	}
	return refusal
}

func (t *Target) unlock(ctx context.Context, s *session) error {
	file, err := t.configFile()
	if err != nil {
		return fault.Unavailable.Errorf("%w", err)
	}
	ctx = context.WithValue(ctx, storageKey{}, s.blobs)
	options := &repo.Options{
		TimeNowFunc:          func() time.Time { return s.now().Add(time.Duration(s.shift.Load())) },
		DisableRepositoryLog: true, DoNotWaitForUpgrade: true,
	}
	opened, err := repo.Open(ctx, file, s.passphrase, options)
	doubted := err == nil && s.hasOtherKeys(ctx)
	if doubted {
		_ = opened.Close(ctx)
	}
	if err != nil || doubted {
		if err = s.repairBlobs(ctx); err == nil {
			opened, err = repo.Open(ctx, file, s.passphrase, options)
		}
	}
	direct, ok := opened.(repo.DirectRepository)
	if err == nil && !ok {
		return errors.New("kopia did not open the repository directly")
	}
	s.DirectRepository = direct
	return err
}

var (
	errDamaged    = errors.New("is damaged")
	errPassphrase = errors.New("the passphrase does not open the backups")
)

// locked explains a repository that no passphrase opens. Its backups are not damaged, and nothing may delete them.
func (t *Target) locked(repository string, cause error) error {
	if errors.Is(cause, errNoFormat) {
		return fault.Denied.Errorf("%w in %s, or else nothing is left of %s, since %w; "+
			"put their passphrase in the Secret, or remove that directory",
			errPassphrase, t.Where(), dirOf(repository), errNoFormat)
	}
	return fault.Denied.Errorf("%w in %s; put their passphrase in the Secret, as %s or %s",
		errPassphrase, t.Where(), passphraseKey, previousKey)
}

func (t *Target) damaged(repository string, cause error) error {
	return fault.Precondition.Errorf("%s in %s %w; use another backup, or put its files back: %w",
		dirOf(repository), t.Where(), errDamaged, cause)
}

// ignoreEmpty drops the error that says that nothing is left of a repository.
func ignoreEmpty(err error) error {
	if errors.Is(err, errDamaged) && errors.Is(err, errNoFormat) {
		return nil
	}
	return err
}

// note leaves an empty blob in a repository.
func (t *Target) note(ctx context.Context, repository, name string) error {
	storage, err := t.storage(ctx, dirOf(repository))
	if err != nil {
		return err
	}
	return storage.PutBlob(ctx, blob.ID(name), text(""), blob.PutOptions{})
}
