package repository

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/encryption"
	"github.com/kopia/kopia/repo/format"
	"golang.org/x/crypto/scrypt"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

const (
	// formatBlob holds a repository's keys, sealed by a passphrase. spareFormat starts the name of a copy of it.
	formatBlob, spareFormat = format.KopiaRepositoryBlobID, "hawser.keys-"
	keySize                 = 32
)

func isFormat(id blob.ID) bool { return id == formatBlob || strings.HasPrefix(string(id), spareFormat) }

// spareOf starts the names of a format's spares, and so shows whether one is whole.
func spareOf(data text) blob.ID {
	sum := sha256.Sum256([]byte(data))
	return blob.ID(fmt.Sprintf("%s%x", spareFormat, sum[:12]))
}

func isSpareOf(id blob.ID, data text) bool {
	return strings.HasPrefix(string(id), string(spareOf(data)))
}

// scryptCost is what kopia sets for a guess at the passphrase.
var scryptCost = 1 << 16

func stretch(passphrase, salt string, size int) ([]byte, error) {
	return scrypt.Key([]byte(passphrase), []byte(salt), scryptCost, 8, 1, size)
}

// contentFormat takes the two keys end to end. Without them, kopia makes random ones.
func contentFormat(keys []byte) *format.ContentFormat {
	f := &format.ContentFormat{
		Hash: "BLAKE3-256-128", Encryption: encryption.DefaultAlgorithm,
		MutableParameters: format.MutableParameters{Version: format.FormatVersion3},
	}
	if keys != nil {
		f.MasterKey, f.HMACSecret = keys[:keySize], keys[keySize:]
	}
	return f
}

// holding returns a storage in memory that has this format blob, or none.
func holding(data *bytes.Buffer) *overlay {
	staged := newOverlay(nil)
	staged.change(formatBlob, data)
	staged.change(format.KopiaBlobCfgBlobID, nil)
	return staged
}

func newFormat(ctx context.Context, keys []byte, passphrase string) (text, error) {
	staged := holding(nil)
	err := repo.Initialize(ctx, staged, &repo.NewRepositoryOptions{
		BlockFormat: *contentFormat(keys), ObjectFormat: format.ObjectFormat{Splitter: "FIXED-1M"},
	}, passphrase)
	return text(staged.changes()[formatBlob].String()), err
}

// replaceFormat leaves out kopia's blob of retention settings, which is optional and fits only one format blob.
func replaceFormat(ctx context.Context, storage blob.Storage, data text) error {
	if err := storage.DeleteBlob(ctx, format.KopiaBlobCfgBlobID); err != nil {
		return err
	}
	return storage.PutBlob(ctx, formatBlob, data, blob.PutOptions{})
}

// readText returns nothing for a blob that is missing or cannot be read.
func readText(ctx context.Context, storage blob.Storage, id blob.ID) (text, error) {
	var data buffer
	err := storage.GetBlob(ctx, id, 0, -1, &data)
	if errors.Is(err, blob.ErrBlobNotFound) || errors.Is(err, errUnreadable) {
		return "", nil
	}
	return text(data.String()), err
}

// keepFormat ends a backup. Random keys cannot be found again, so it replaces the spare in case that has been lost,
// has rotted or is about to expire. The name is new, so that no late deletion can take it.
func (t *Target) keepFormat(ctx context.Context, s *session, used text) error {
	if now, err := readText(ctx, s.blobs, formatBlob); err != nil {
		return err
	} else if used == "" || now != "" && now != used {
		return fault.Unavailable.Errorf("%s of %s in %s changed during the backup",
			formatBlob, dirOf(s.name), t.Where())
	}
	spare := string(spareOf(used))
	older, err := s.blobs.notes(ctx, spare)
	if err == nil {
		err = s.blobs.PutBlob(ctx, blob.ID(spare+"."+rand.Text()), used, blob.PutOptions{})
	}
	if err != nil {
		return err
	}
	return s.blobs.deleteNotes(ctx, spare, older)
}

var errNoFormat = errors.New("the repository has no " + formatBlob + ", no copy of it, and no index that can be read")

// repairBlobs rewrites an unreadable format blob, and removes unreadable indexes.
func (s *session) repairBlobs(ctx context.Context) error {
	all, err := findFormats(ctx, s.name, s.blobs, s.passphrase, true)
	if err != nil {
		return err
	}
	found := all[min(s.keySet, len(all)-1)]
	s.keySets, s.locked = len(all), found.besideLocked
	if s.shared() && !s.blobs.IsReadOnly() {
		return errShared
	} else if found.data != "" {
		if err := replaceFormat(ctx, s.blobs, found.data); err != nil {
			return err
		}
	}
	s.repaired = s.repaired || len(found.unreadable) > 0
	return blob.DeleteMultiple(ctx, s.blobs, blob.IDsFromMetadata(found.unreadable), 1)
}

// candidate is a set of keys that a passphrase gives.
type candidate struct {
	// data is the format blob to write, and is empty for the one that is in place.
	data text
	// These tell apart the repositories that share a directory. Derived keys have no uniqueID.
	key      string
	uniqueID []byte
	// proven means that the keys open an index. unreadable are the indexes that they do not open.
	proven     bool
	unreadable []blob.Metadata
	// besideLocked means that those may belong to a spare which the passphrase does not open.
	besideLocked bool
}

// findFormats finds a repository's keys: in its format blob, in a spare, or as layout 1 derived them. A damaged
// format looks like a wrong passphrase, and wrong keys look like damaged indexes, so an index decides between them.
// Unless it is thorough, a format blob that opens is enough. It returns several only for a shared directory.
func findFormats(
	ctx context.Context, repository string, storage blob.Storage, passphrase string, thorough bool,
) ([]candidate, error) {
	spares, err := blob.ListAllBlobs(ctx, storage, spareFormat)
	if err != nil {
		return nil, err
	}
	var opened []candidate
	var refused, locked []text
	for _, id := range append([]blob.ID{formatBlob}, blob.IDsFromMetadata(spares)...) {
		data, err := readText(ctx, storage, id)
		if err != nil {
			return nil, err
		} else if id != formatBlob && !isSpareOf(id, data) {
			continue
		} else if len(refused) > 0 && refused[0] == data && len(spares) == 1 { // the format blob is whole
			return nil, repo.ErrInvalidPassword
		}
		c, source := candidate{}, storage
		if id != formatBlob {
			c.data, source = data, holding(bytes.NewBufferString(string(data)))
		}
		keys, err := format.NewManager(ctx, source, "", time.Hour, passphrase, time.Now)
		switch {
		case errors.Is(err, repo.ErrInvalidPassword):
			refused = append(refused, data)
			if id != formatBlob {
				locked = append(locked, data)
			}
		case fault.Of(err) != "", err == nil && id == formatBlob && !thorough:
			return []candidate{c}, err
		case err == nil:
			c.uniqueID = keys.UniqueID()
			rivalled := slices.ContainsFunc(spares, func(b blob.Metadata) bool { return !isSpareOf(b.BlobID, data) })
			if err := c.try(ctx, storage, keys); err != nil {
				return nil, err
			} else if c.proven || id == formatBlob || !rivalled { // of two rivals, create may have chosen either
				opened = append(opened, c)
			}
		}
	}
	if i := slices.IndexFunc(opened, func(c candidate) bool { return c.proven && len(c.unreadable) == 0 }); i >= 0 {
		return opened[i : i+1], nil
	}
	derived, err := deriveFormat(ctx, repository, storage, passphrase)
	proven := provenOnce(append(slices.Clone(opened), derived), locked)
	hasIndexes := slices.ContainsFunc(derived.unreadable, func(b blob.Metadata) bool { return b.Length > 0 })
	switch {
	case err != nil || len(proven) > 0:
		return proven, err
	case len(refused) > 0 && (hasIndexes || len(opened) == 0):
		return nil, repo.ErrInvalidPassword
	case len(opened) > 0:
		return opened[:1], nil
	case hasIndexes:
		return nil, errors.Join(errNoFormat, repo.ErrInvalidPassword)
	}
	return nil, errNoFormat
}

// provenOnce returns the first proven candidate for each set of keys.
func provenOnce(all []candidate, locked []text) (proven []candidate) {
	isForeign := func(spare text) bool { // `kopia repository change-password` locks the repository's own spare
		parsed, err := format.ParseKopiaRepositoryJSON([]byte(spare))
		return err == nil && !slices.ContainsFunc(all, func(c candidate) bool {
			return bytes.Equal(c.uniqueID, parsed.UniqueID)
		})
	}
	for _, c := range all {
		if c.proven && !slices.ContainsFunc(proven, func(other candidate) bool { return other.key == c.key }) {
			c.besideLocked = len(c.unreadable) > 0 && slices.ContainsFunc(locked, isForeign)
			proven = append(proven, c)
		}
	}
	return proven
}

// deriveFormat tries the keys of layout 1, which came from the passphrase and the repository's name.
func deriveFormat(
	ctx context.Context, repository string, storage blob.Storage, passphrase string,
) (c candidate, _ error) {
	keys, err := stretch(passphrase, dirOf(repository), 2*keySize)
	crypter, unusable := format.NewFormattingOptionsProvider(contentFormat(keys), nil)
	if err = cmp.Or(err, unusable); err == nil {
		err = c.try(ctx, storage, crypter)
	}
	if err == nil && c.proven {
		c.data, err = newFormat(ctx, keys, passphrase)
	}
	return c, err
}

// indexBlobName matches the markers of epochs (e), new indexes (n), and those compacted from one epoch (s) or from a
// range (r). Its number is the last epoch of each.
var indexBlobName = regexp.MustCompile(`^x([ensr])(?:\d+_)??(\d+)(?:_[^_]*)?$`)

// try tries the keys on every index.
func (c *candidate) try(ctx context.Context, storage blob.Storage, crypter format.Provider) error {
	c.key = string(crypter.GetMasterKey())
	all, err := blob.ListAllBlobs(ctx, storage, indexPrefix)
	for _, b := range all {
		var data buffer
		if name := indexBlobName.FindStringSubmatch(string(b.BlobID)); name == nil || name[1] == "e" {
			continue
		} else if err := storage.GetBlob(ctx, b.BlobID, 0, -1, &data); err != nil && !errors.Is(err, errUnreadable) {
			return err
		}
		encrypted := firstArgument(crypter.Encryptor().Decrypt)
		encrypted.Slices = [][]byte{data.Bytes()}
		if _, err := content.ParseIndexBlob(b.BlobID, encrypted, crypter); err != nil {
			c.unreadable = append(c.unreadable, b)
		} else {
			c.proven = true
		}
	}
	return err
}

// firstArgument returns the zero of a type that kopia's functions take and its packages do not export.
func firstArgument[A, B, C any](func(A, B, C) error) (zero A) { return zero }

// repairEpoch puts back the marker of the current epoch. Without the marker, kopia would start from the first
// epoch again, overlook the later indexes, and write new indexes where the compacted ones hide them.
func repairEpoch(ctx context.Context, storage blob.Storage) error {
	const compactedAfter = 2 // kopia compacts an epoch only when this many more have begun
	marked, reached := 0, 0
	err := storage.ListBlobs(ctx, indexPrefix, func(b blob.Metadata) error {
		if name := indexBlobName.FindStringSubmatch(string(b.BlobID)); name != nil {
			switch epoch, _ := strconv.Atoi(name[2]); name[1] {
			case "e":
				marked = max(marked, epoch)
			case "n":
				reached = max(reached, epoch)
			default:
				reached = max(reached, epoch+compactedAfter)
			}
		}
		return nil
	})
	if err != nil || marked >= reached {
		return err
	}
	return storage.PutBlob(ctx, blob.ID(fmt.Sprint("xe", reached)), text("epoch-marker"), blob.PutOptions{})
}
