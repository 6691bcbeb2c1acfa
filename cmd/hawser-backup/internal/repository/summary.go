package repository

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// Opening a repository costs a scrypt and many requests. So its writers leave a summary of its backups, which List
// uses for as long as the repository's listing is the one that they were checked against.
const (
	summaryBlob, summaryVersion = "hawser.summary", 1
	// saltEntry starts a name in the catalog. The rest is a salt that the summaries share, so one scrypt opens all.
	saltEntry = "salt."
	// summaryPatience is how long a backup or a deletion spends on a summary, before it leaves that to maintenance.
	summaryPatience = 10 * time.Second
	summariesAtOnce = 16
)

// summarized start the names of the blobs on which a list depends.
var summarized = []string{"p", "q", indexPrefix, formatBlob, suspectNote, deletedNote, ledgerBlob}

type summary struct {
	Listing string          `json:"listing"`
	Backups []backup.Backup `json:"backups"`

	// passphrase is the one that seals it.
	passphrase string
}

// matches reports whether there is a summary, and it is current.
func (s *summary) matches(listed map[blob.ID]blob.Metadata) bool {
	return s != nil && s.Listing == fingerprint(listed, summarized...)
}

// fingerprint changes when a blob with one of the prefixes is added, replaced, cut short or lost.
func fingerprint(listed map[blob.ID]blob.Metadata, prefixes ...string) string {
	sum := sha256.New()
	for _, id := range slices.Sorted(maps.Keys(listed)) {
		if startsWithAny(id, prefixes...) {
			fmt.Fprintln(sum, id, listed[id].Length, listed[id].Timestamp.UnixNano())
		}
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}

func startsWithAny(id blob.ID, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(string(id), prefix) })
}

// catchUp lists the repository and then reads its indexes, so that the session knows of all that the listing has.
func (s *session) catchUp(ctx context.Context) (listed map[blob.ID]blob.Metadata, err error) {
	s.blobs.expire()
	if listed, err = s.blobs.all(ctx); err != nil {
		return nil, err
	} else if s.suspects, err = s.blobs.notes(ctx, suspectNote); err != nil {
		return nil, err
	} else if s.deleted, err = s.blobs.notes(ctx, deletedNote); err != nil {
		return nil, err
	}
	return listed, s.Refresh(ctx)
}

// summarize writes a summary if every backup is whole. A failure only makes List slower, and so is not reported.
func (t *Target) summarize(ctx context.Context, s *session, patience time.Duration) {
	if s.shared() {
		return
	}
	// kopia may compact its manifests when it reads them, which must come before the listing.
	_, err := t.records(ctx, s, nil)
	listed, unlisted := s.catchUp(ctx)
	records, unread := t.records(ctx, s, nil)
	storage, unopened := t.storage(ctx, dirOf(s.name)) // a failure of the session's own storage would end it
	if cmp.Or(err, unlisted, unread, unopened) != nil || s.noteBackups(ctx, storage, listed, records) != nil {
		return
	}
	checking, stop := context.WithTimeout(ctx, patience)
	defer stop()
	if !s.vouched.describe(listed, records) && s.check(checking, records) != nil {
		return
	} else if s.lostManifests || slices.ContainsFunc(backupsOf(records), isDamaged) {
		return
	}
	_ = t.writeSummary(ctx, storage, summary{fingerprint(listed, summarized...), backupsOf(records), s.passphrase})
}

// summaryCipher returns an empty summary with the target's salt, whose knownCipher it has derived.
func (t *Target) summaryCipher(ctx context.Context, passphrase string) (sealed change, err error) {
	sealed.Version = summaryVersion
	if sealed.Salt, err = t.salt(ctx); err == nil && sealed.knownCipher(passphrase) == nil {
		err = errPassphrase
	}
	return sealed, err
}

func (t *Target) writeSummary(ctx context.Context, storage blob.Storage, s summary) error {
	sealed, err := t.summaryCipher(ctx, s.passphrase)
	if err != nil {
		return err
	}
	plain, _ := json.Marshal(s)
	sealed.Sealed = sealed.knownCipher(s.passphrase).Seal(nil, nil, plain, []byte(summaryBlob))
	data, _ := json.Marshal(sealed)
	return storage.PutBlob(ctx, summaryBlob, text(data), blob.PutOptions{})
}

// dropSummary follows rot, which changes no listing. It leaves a summary that matches no listing, since that still says
// whose the repository is. It ignores a failure, since keys that can only read may restore.
func (t *Target) dropSummary(ctx context.Context, repository string) {
	storage, err := t.storage(ctx, dirOf(repository))
	if err != nil {
		return
	}
	passphrases, _ := t.passphrases(ctx)
	last, _ := t.readSummary(ctx, repository, passphrases)
	if last == nil || t.writeSummary(ctx, storage, summary{Backups: last.Backups, passphrase: last.passphrase}) != nil {
		_ = storage.DeleteBlob(ctx, summaryBlob)
	}
}

// salt returns the first of the target's salts. Servers that began at once may each have made one.
func (t *Target) salt(ctx context.Context) (string, error) {
	catalog, err := t.storage(ctx, catalogDir)
	if err != nil {
		return "", err
	}
	salts, err := blob.ListAllBlobs(ctx, catalog, saltEntry)
	if err != nil {
		return "", err
	} else if len(salts) > 0 {
		return string(slices.Min(blob.IDsFromMetadata(salts))), nil
	}
	salt := saltEntry + rand.Text()
	return salt, catalog.PutBlob(ctx, blob.ID(salt), text(""), blob.PutOptions{})
}

// summaries returns each repository's summary, or nil if it has none that is current. It stops if the target is
// unavailable. Opening a repository will meet any other failure again.
func (t *Target) summaries(ctx context.Context, repositories []string) ([]*summary, error) {
	found := make([]*summary, len(repositories))
	passphrases, err := t.passphrases(ctx)
	if fault.Of(err) == fault.Unavailable {
		return found, err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(summariesAtOnce)
	for i, repository := range repositories {
		group.Go(func() (err error) {
			if found[i], err = t.summaryOf(ctx, repository, passphrases); fault.Of(err) == fault.Unavailable {
				return err
			}
			return nil
		})
	}
	return found, group.Wait()
}

func (t *Target) summaryOf(ctx context.Context, repository string, passphrases []string) (*summary, error) {
	storage, err := t.storage(ctx, dirOf(repository))
	if err != nil {
		return nil, err
	}
	listed, err := blob.ReadBlobMap(ctx, storage)
	if _, exists := listed[summaryBlob]; !exists {
		return nil, err
	}
	s, err := t.readSummary(ctx, repository, passphrases)
	if !s.matches(listed) {
		return nil, err
	}
	for i := range s.Backups {
		t.adopt(&s.Backups[i], repository)
	}
	return s, nil
}

// readSummary returns a repository's summary even if that is out of date, or nil if there is none that can be opened.
func (t *Target) readSummary(ctx context.Context, repository string, passphrases []string) (*summary, error) {
	storage, err := t.storage(ctx, dirOf(repository))
	if err != nil {
		return nil, err
	}
	var sealed change
	data, err := readText(ctx, storage, summaryBlob)
	if err != nil || statefile.Decode([]byte(data), summaryVersion, &sealed) != nil {
		return nil, err
	}
	for _, passphrase := range passphrases {
		s := summary{passphrase: passphrase}
		if sealer := sealed.knownCipher(passphrase); sealer == nil {
			continue
		} else if plain, err := sealer.Open(nil, nil, sealed.Sealed, []byte(summaryBlob)); err == nil &&
			json.Unmarshal(plain, &s) == nil {
			return &s, nil
		}
	}
	return nil, nil
}
