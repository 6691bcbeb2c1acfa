package repository

import (
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/secretdir"
	"github.com/hawser-csi/hawser/internal/base/statefile"
)

// A change of passphrase begins a generation, whose backups go to new repositories. Nothing that exists is rewritten,
// since whoever kept an old key file would still have the keys.

const keysDir, changeVersion = "keys", 1

// change is the blob keys/<generation>.<random>. It holds the earlier passphrases, sealed by that generation's.
// No name is written twice, so a late write replaces nothing.
type change struct {
	Version int    `json:"version"`
	Salt    string `json:"salt"`
	Sealed  []byte `json:"sealed"`
}

func (c change) cipher(passphrase string) (cipher.AEAD, error) {
	key, err := stretch(passphrase, c.Salt, keySize)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// changeName leaves alone what else the bucket's owner keeps under keys/.
var changeName = regexp.MustCompile(`^(\d{1,9})\.[A-Z2-7]{26,}$`)

// history has the changes by generation.
type history map[int][]change

func (h history) latest() int { return slices.Max(append(slices.Collect(maps.Keys(h)), 0)) }

func (t *Target) changes(ctx context.Context) (history, error) {
	storage, err := t.storage(ctx, keysDir)
	if err != nil {
		return nil, err
	}
	all := history{}
	return all, storage.ListBlobs(ctx, "", func(entry blob.Metadata) error {
		name := changeName.FindStringSubmatch(string(entry.BlobID))
		if name == nil {
			return nil
		}
		generation, _ := strconv.Atoi(name[1])
		data, err := readText(ctx, storage, entry.BlobID)
		if err != nil {
			return err
		}
		var c change
		if err := statefile.Decode([]byte(data), changeVersion, &c); errors.Is(err, statefile.ErrVersion) &&
			json.Unmarshal([]byte(data), &c) == nil && c.Version > changeVersion {
			return fault.Precondition.Errorf("%s/%s in %s: %w", keysDir, entry.BlobID, t.Where(), err)
		}
		all[generation] = append(all[generation], c) // a damaged one still shows that the generation began
		return nil
	})
}

// unseal returns the passphrases that came before this one, if it is that of these changes.
func unseal(changes []change, passphrase string) (earlier []string, opened bool) {
	for _, c := range changes {
		sealer := c.knownCipher(passphrase)
		if sealer == nil {
			continue
		}
		var held [][]byte // JSON's strings cannot hold every passphrase
		if plain, err := sealer.Open(nil, nil, c.Sealed, nil); err != nil || json.Unmarshal(plain, &held) != nil {
			continue
		}
		for _, one := range held {
			earlier = append(earlier, string(one))
		}
		opened = true
	}
	return earlier, opened
}

// lineage returns these passphrases and all that they replaced, once each.
func lineage(h history, passphrases ...string) (all []string) {
	for _, passphrase := range passphrases {
		if passphrase == "" || slices.Contains(all, passphrase) {
			continue
		}
		var earlier []string
		for generation, opened := h.latest(), false; generation > 0 && !opened; generation-- {
			earlier, opened = unseal(h[generation], passphrase)
		}
		for _, one := range append([]string{passphrase}, earlier...) {
			if !slices.Contains(all, one) {
				all = append(all, one)
			}
		}
	}
	return all
}

// passphrases returns all that may open a repository, starting with the Secret's passphrase.
func (t *Target) passphrases(ctx context.Context) ([]string, error) {
	h, err := t.changes(ctx)
	return lineage(h, append([]string{t.secrets[passphraseKey]}, secretdir.Previous(t.secrets)...)...), err
}

// keyring tells which passphrase belongs to which generation. The repositories tell it too, should keys/ be lost.
type keyring struct {
	*Target
	history
	repositories []string
	// generation is the one that takes new backups.
	generation int
}

// keyring first records the change that the Secret asks for, if the target does not have it yet.
func (t *Target) keyring(ctx context.Context, repositories []string) (keyring, error) {
	k, replaced, err := t.readKeyring(ctx, repositories)
	if err != nil || len(replaced) == 0 {
		return k, err
	}
	return k, k.recordChange(ctx, replaced)
}

// readKeyring also returns the passphrases that the Secret's replaces, if the target does not have that change yet.
func (t *Target) readKeyring(ctx context.Context, repositories []string) (k keyring, replaced []string, err error) {
	k = keyring{Target: t, repositories: repositories}
	if k.history, err = t.changes(ctx); err != nil {
		return k, nil, err
	}
	k.generation = k.latest()
	for _, repository := range repositories {
		k.generation = max(k.generation, placeOf(repository).generation)
	}
	from, older, err := k.unrecorded(ctx)
	if err != nil || from < 0 {
		return k, nil, err
	}
	passphrase, earlier := t.secrets[passphraseKey], lineage(k.history, older...)
	if used, err := k.lastOpened(ctx, passphrase, from-1); err != nil {
		return k, nil, err
	} else if used >= 0 || slices.Contains(earlier, passphrase) {
		return k, nil, fault.Denied.Errorf("%s is older than %s in %s, and takes no new backup; swap the two in the "+
			"Secret, or choose a passphrase that the target has never had", passphraseKey, previousKey, t.Where())
	}
	if from == k.generation {
		k.generation++
	} else if err := k.opens(ctx, passphrase, k.generation); err != nil && !errors.Is(err, errNothingToOpen) {
		return k, nil, k.explainRefusal(err)
	}
	return k, earlier, nil
}

// unrecorded returns the previous passphrases that the Secret's passphrase does not seal yet, and the last generation
// that one of them opens, or -1. It leaves out any that opens nothing, which might be the next passphrase.
func (k keyring) unrecorded(ctx context.Context) (last int, older []string, _ error) {
	last, passphrase := -1, k.secrets[passphraseKey]
	for _, previous := range secretdir.Previous(k.secrets) {
		if sealed, _ := unseal(k.history[k.generation], passphrase); previous == passphrase ||
			slices.Contains(sealed, previous) {
			continue
		}
		generation, err := k.lastOpened(ctx, previous, k.generation)
		if err != nil {
			return -1, nil, err
		} else if generation >= 0 {
			last, older = max(last, generation), append(older, previous)
		}
	}
	return last, older, nil
}

// recordChange writes two copies, since the user may soon have no other copy of the earlier passphrases.
func (k keyring) recordChange(ctx context.Context, earlier []string) error {
	var held [][]byte
	for _, one := range earlier {
		held = append(held, []byte(one))
	}
	c := change{Version: changeVersion, Salt: rand.Text()}
	sealer, err := c.cipher(k.secrets[passphraseKey])
	if err != nil {
		return err
	}
	plain, _ := json.Marshal(held)
	c.Sealed = sealer.Seal(nil, nil, plain, nil)
	k.history[k.generation] = append(k.history[k.generation], c)
	data, _ := json.Marshal(c)
	storage, err := k.storage(ctx, keysDir)
	for range 2 {
		if err == nil {
			name := fmt.Sprint(k.generation, ".", rand.Text())
			err = storage.PutBlob(ctx, blob.ID(name), text(data), blob.PutOptions{})
		}
	}
	return err
}

// lastOpened returns the last generation up to this one that the passphrase opens, or -1.
func (k keyring) lastOpened(ctx context.Context, passphrase string, generation int) (int, error) {
	for ; generation >= 0; generation-- {
		err := k.opens(ctx, passphrase, generation)
		if !errors.Is(err, errPassphrase) && !errors.Is(err, errNothingToOpen) {
			return generation, err
		}
	}
	return -1, nil
}

var errNothingToOpen = errors.New("there is nothing to try the passphrase on")

func (k keyring) opens(ctx context.Context, passphrase string, generation int) error {
	if _, opened := unseal(k.history[generation], passphrase); opened {
		return nil
	}
	own := slices.DeleteFunc(slices.Clone(k.repositories), func(name string) bool {
		return placeOf(name).generation != generation
	})
	err := opensOne(own, func(repository string) error {
		storage, err := k.storage(ctx, dirOf(repository))
		if err == nil {
			_, err = findFormats(ctx, repository, storage, passphrase, false)
		}
		if errors.Is(err, repo.ErrInvalidPassword) {
			return k.locked(repository, err)
		} else if err != nil && fault.Of(err) == "" {
			return k.damaged(repository, err)
		}
		return err
	})
	if errors.Is(err, errNothingToOpen) && len(k.history[generation]) > 0 {
		return errPassphrase
	}
	return err
}

// check fails unless the passphrase is the latest, or the target is new.
// A mistyped passphrase would otherwise go unnoticed until a restore.
func (k keyring) check(ctx context.Context) error {
	err := k.opens(ctx, k.secrets[passphraseKey], k.generation)
	if errors.Is(err, errNothingToOpen) && k.generation == 0 {
		return nil
	}
	return k.explainRefusal(err)
}

func (k keyring) explainRefusal(err error) error {
	if k.generation == 0 || !errors.Is(err, errPassphrase) && !errors.Is(err, errNothingToOpen) {
		return err
	}
	return fault.Denied.Errorf("%w that %s takes since its passphrase was changed; put the latest one in the "+
		"Secret, as %s or, to change it again, as %s (a new Secret takes a minute or two to reach every node)",
		errPassphrase, k.Where(), passphraseKey, previousKey)
}

// maxRefusals bounds the cost of a wrong passphrase. One refusal proves nothing, since that repository may itself
// have been made with a wrong passphrase.
const maxRefusals = 8

// opensOne tries a passphrase on one repository after another, until it opens one.
func opensOne(repositories []string, open func(string) error) (refusal error) {
	refusals := 0
	for _, repository := range repositories {
		switch err := open(repository); {
		case errors.Is(err, errPassphrase) && refusals < maxRefusals:
			refusal, refusals = err, refusals+1
		case !errors.Is(err, errDamaged):
			return err
		}
	}
	return cmp.Or(refusal, errNothingToOpen)
}

// checkPassphrase fails if the Secret opens no repository at all.
func (t *Target) checkPassphrase(ctx context.Context, c catalog) error {
	return opensOne(c.repositories, func(repository string) error {
		return t.withSession(ctx, repository, reading, func(context.Context, *session) error { return nil })
	})
}
