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

// repairBlobs follows a failure to open a repository. It rewrites an unreadable format blob, and removes unreadable
// indexes.
func repairBlobs(ctx context.Context, repository string, storage blob.Storage, passphrase string) error {
	found, err := findFormat(ctx, repository, storage, passphrase, true)
	if err == nil && found.data != "" {
		err = replaceFormat(ctx, storage, found.data)
	}
	if err != nil {
		return err
	}
	return blob.DeleteMultiple(ctx, storage, blob.IDsFromMetadata(found.unreadable), 1)
}

// candidate is a set of keys that a passphrase gives.
type candidate struct {
	// data is the format blob to write, and is empty for the one that is in place.
	data text
	// proven means that the keys open an index. unreadable are the indexes that they do not open.
	proven     bool
	unreadable []blob.Metadata
}

// findFormat finds a repository's keys: in its format blob, in a spare, or as layout 1 derived them. A damaged
// format looks like a wrong passphrase, and wrong keys look like damaged indexes, so an index decides between them.
// Unless it is thorough, a format blob that opens is enough.
func findFormat(
	ctx context.Context, repository string, storage blob.Storage, passphrase string, thorough bool,
) (candidate, error) {
	spares, err := blob.ListAllBlobs(ctx, storage, spareFormat)
	if err != nil {
		return candidate{}, err
	}
	var opened []candidate
	var refused []text
	for _, id := range append([]blob.ID{formatBlob}, blob.IDsFromMetadata(spares)...) {
		data, err := readText(ctx, storage, id)
		if err != nil {
			return candidate{}, err
		} else if id != formatBlob && !isSpareOf(id, data) {
			continue
		} else if len(refused) > 0 && refused[0] == data && len(spares) == 1 { // the format blob is whole
			return candidate{}, repo.ErrInvalidPassword
		}
		c, source := candidate{}, storage
		if id != formatBlob {
			c.data, source = data, holding(bytes.NewBufferString(string(data)))
		}
		keys, err := format.NewManager(ctx, source, "", time.Hour, passphrase, time.Now)
		switch {
		case errors.Is(err, repo.ErrInvalidPassword):
			refused = append(refused, data)
		case fault.Of(err) != "", err == nil && id == formatBlob && !thorough:
			return c, err
		case err == nil:
			rivalled := slices.ContainsFunc(spares, func(b blob.Metadata) bool { return !isSpareOf(b.BlobID, data) })
			if c.proven, c.unreadable, err = tryIndexes(ctx, storage, keys); err != nil {
				return c, err
			} else if c.proven || id == formatBlob || !rivalled { // of two rivals, create may have chosen either
				opened = append(opened, c)
			}
		}
	}
	if proven := slices.DeleteFunc(slices.Clone(opened), func(c candidate) bool { return !c.proven }); len(proven) > 0 {
		return sparingOthers(proven), nil
	}
	derived, err := deriveFormat(ctx, repository, storage, passphrase)
	hasIndexes := slices.ContainsFunc(derived.unreadable, func(b blob.Metadata) bool { return b.Length > 0 })
	switch {
	case err != nil || derived.proven:
		return derived, err
	case len(refused) > 0 && (hasIndexes || len(opened) == 0):
		return candidate{}, repo.ErrInvalidPassword
	case len(opened) > 0:
		return opened[0], nil
	case hasIndexes:
		return candidate{}, errors.Join(errNoFormat, repo.ErrInvalidPassword)
	}
	return candidate{}, errNoFormat
}

// sparingOthers returns the first candidate, and counts no index as unreadable that another opens.
func sparingOthers(proven []candidate) candidate {
	first := proven[0]
	for _, other := range proven[1:] {
		first.unreadable = slices.DeleteFunc(first.unreadable, func(b blob.Metadata) bool {
			return !slices.Contains(blob.IDsFromMetadata(other.unreadable), b.BlobID)
		})
	}
	return first
}

// deriveFormat tries the keys of layout 1, which came from the passphrase and the repository's name.
func deriveFormat(
	ctx context.Context, repository string, storage blob.Storage, passphrase string,
) (c candidate, _ error) {
	keys, err := stretch(passphrase, dirOf(repository), 2*keySize)
	crypter, unusable := format.NewFormattingOptionsProvider(contentFormat(keys), nil)
	if err = cmp.Or(err, unusable); err == nil {
		c.proven, c.unreadable, err = tryIndexes(ctx, storage, crypter)
	}
	if err == nil && c.proven {
		c.data, err = newFormat(ctx, keys, passphrase)
	}
	return c, err
}

// indexBlobName matches the markers of epochs (e), new indexes (n), and those compacted from one epoch (s) or from a
// range (r). Its number is the last epoch of each.
var indexBlobName = regexp.MustCompile(`^x([ensr])(?:\d+_)??(\d+)(?:_[^_]*)?$`)

// tryIndexes reports whether the keys open any index, and returns the indexes that the keys do not open.
func tryIndexes(
	ctx context.Context, storage blob.Storage, crypter format.Provider,
) (opened bool, unreadable []blob.Metadata, err error) {
	all, err := blob.ListAllBlobs(ctx, storage, indexPrefix)
	for _, b := range all {
		var data buffer
		if name := indexBlobName.FindStringSubmatch(string(b.BlobID)); name == nil || name[1] == "e" {
			continue
		} else if err := storage.GetBlob(ctx, b.BlobID, 0, -1, &data); err != nil && !errors.Is(err, errUnreadable) {
			return false, nil, err
		}
		encrypted := firstArgument(crypter.Encryptor().Decrypt)
		encrypted.Slices = [][]byte{data.Bytes()}
		if _, err := content.ParseIndexBlob(b.BlobID, encrypted, crypter); err != nil {
			unreadable = append(unreadable, b)
		} else {
			opened = true
		}
	}
	return opened, unreadable, err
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
