package repository

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kopia/kopia/repo/format"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

func (r rig) holds(passphrase, previous string) {
	r.secrets[passphraseKey], r.secrets[previousKey] = passphrase, previous
}

// changed has the backup a under the passphrase "secret", and b under "second".
func changed(t *testing.T) rig {
	r := start(t)
	r.backUp('a', chunks(1))
	r.holds("second", "secret")
	r.backUp('b', chunks(1, 2))
	return r
}

func (r rig) glob(pattern string) []string {
	files, err := filepath.Glob(filepath.Join(r.Path, pattern))
	must(r.t, err)
	return files
}

// wantRefused checks that neither the rig's volume nor a new one can be backed up, and that nothing is written.
func (r rig) wantRefused(words string) {
	r.t.Helper()
	_, before := r.files()
	for _, volume := range []string{volume, strings.Repeat("w", 24)} {
		_, err := r.Prepare(r.t.Context(), backup.ID{Repository: volume})
		if fault.Of(err) != fault.Denied || !strings.Contains(err.Error(), words) {
			r.t.Errorf("got %v, want %q", err, words)
		}
	}
	if _, after := r.files(); after != before {
		r.t.Error("a refused backup changed the target")
	}
}

// wantLocked checks that a backup cannot be reached, and that nothing takes it for damaged, deleted or unused.
func (r rig) wantLocked(letter rune) {
	r.t.Helper()
	ctx, id := r.t.Context(), idOf(letter)
	checked, unchecked := r.Check(ctx, []backup.ID{id})
	_, notFound := r.Find(ctx, id)
	unread := r.read(id, func(from *transfer.Reader) error { return from.Blocks(image{}) })
	for i, err := range []error{unchecked, notFound, unread, r.Delete(ctx, id)} {
		if fault.Of(err) != fault.Denied || len(checked) > 0 {
			r.t.Errorf("call %d gave %v, and the check %+v", i, err, checked)
		}
	}
	for range 12 {
		_ = r.Maintain(ctx) // which reports the repository that it cannot open
		*r.ahead += 25 * time.Hour
	}
}

func (r rig) keysOf(repository, passphrase string) ([]byte, error) {
	storage, err := r.storage(r.t.Context(), dirOf(repository))
	must(r.t, err)
	found, err := format.NewManager(r.t.Context(), storage, "", 0, passphrase, time.Now)
	if err != nil {
		return nil, err
	}
	return found.GetMasterKey(), nil
}

func TestTheOldPassphraseOpensOnlyTheOldBackups(t *testing.T) {
	r := changed(t)
	r.wantListed("ab")
	old, err := r.keysOf(volume, "secret")
	must(t, err)
	later, err := r.keysOf(volume+".1.0", "second")
	if _, refusal := r.keysOf(volume+".1.0", "secret"); err != nil || refusal == nil || bytes.Equal(old, later) {
		t.Errorf("the later repository gave %v and %v; the same keys: %v", err, refusal, bytes.Equal(old, later))
	}

	r.holds("secret", "") // as does a node that has not seen the new Secret yet
	r.want(idOf('a'), chunks(1))
	r.wantRefused("since its passphrase was changed")
	if err := r.store(idOf('c'), "", small, chunks(3).send); fault.Of(err) != fault.Denied {
		t.Errorf("a backup that was prepared before the change gave %v", err)
	}
	if all, err := r.List(t.Context()); len(all) != 1 || all[0].Damage != "" || fault.Of(err) != fault.Denied {
		t.Errorf("the target lists %+v, error %v", all, err)
	}
	r.wantLocked('b')

	r.holds("second", "secret")
	r.want(idOf('a'), chunks(1))
	r.want(idOf('b'), chunks(1, 2))
}

func TestABackupThatWasPreparedBeforeAnotherVolumeSawTheChangeIsRefused(t *testing.T) {
	r := start(t)
	r.holds("second", "secret")
	_, err := r.Prepare(t.Context(), backup.ID{Repository: strings.Repeat("w", 24)})
	must(t, err)
	if err := r.store(idOf('a'), "", small, chunks(1).send); fault.Of(err) != fault.Unavailable {
		t.Errorf("got %v", err)
	}
}

func TestABackupWhoseSecretChangedAfterItWasPreparedIsRefused(t *testing.T) {
	r := start(t)
	r.holds("second", "secret")
	if err := r.store(idOf('a'), "", small, chunks(1).send); fault.Of(err) != fault.Unavailable {
		t.Errorf("got %v", err)
	}
	r.wantListed("")
}

func TestTwoChangesWithNoBackupBetweenThem(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	r.holds("third", "second")
	r.wantRefused("as passphrase or previousPassphrase")
	delete(r.secrets, previousKey)
	r.secrets["previous-passphrase"] = "second\r\nsecret"
	r.backUp('b', chunks(2))
	r.backUp('c', chunks(3))
	r.holds("third", "")
	r.wantListed("abc")
	if records := r.glob(keysDir + "/*" + blobSuffix); len(records) != 2 {
		t.Errorf("one change left %q", records)
	}
	r.holds("second", "secret") // a node that is one Secret behind
	r.wantRefused("since its passphrase was changed")
	r.wantLocked('b')
}

func TestOtherFilesUnderKeysAreNoChange(t *testing.T) {
	r := start(t)
	must(t, os.Mkdir(filepath.Join(r.Path, keysDir), 0o700))
	must(t, os.WriteFile(filepath.Join(r.Path, keysDir, "2026.pem"+blobSuffix), []byte("other"), 0o600))
	r.backUp('a', chunks(1))
	r.want(idOf('a'), chunks(1))
}

func TestTheLatestPassphraseAloneOpensEveryBackup(t *testing.T) {
	r := changed(t)
	r.holds("second", "")
	r.wantListed("ab")
	r.holds("third\xff", "second")
	r.backUp('c', chunks(3))
	r.holds("fourth", "third\xff")
	r.backUp('d', chunks(4))
	r.holds("fourth", "")
	r.wantListed("abcd")
	r.want(idOf('a'), chunks(1))
	r.want(idOf('c'), chunks(3))
	found, err := r.Prepare(t.Context(), idOf('a'))
	if len(found) != 4 || err != nil {
		t.Errorf("a repeated request finds %+v, error %v", found, err)
	}
	checked, err := r.Check(t.Context(), []backup.ID{idOf('b'), idOf('z')})
	if err != nil || checked[0].Repository != dirOf(volume+".1.0") || checked[0].Damage != "" || checked[1].Damage == "" {
		t.Errorf("the check gave %+v, error %v", checked, err)
	}
	must(t, errors.Join(r.Delete(t.Context(), idOf('a')), r.Delete(t.Context(), idOf('a')), r.Delete(t.Context(), idOf('c'))))
	r.wantListed("bd")
}

func TestChangesToABaseUnderTheOldPassphraseAreRefused(t *testing.T) {
	r := changed(t)
	if err := r.store(idOf('c'), idOf('a').Name, small, chunks(3).send); fault.Of(err) != fault.Busy {
		t.Errorf("got %v", err)
	}
}

func TestMistakesInTheSecretWriteNothing(t *testing.T) {
	for name, c := range map[string]struct{ passphrase, previous, words string }{
		"Swapped":                {"secret", "second", "swap the two"},
		"Mistyped":               {"secnod", "", "since its passphrase was changed"},
		"MistypedBesideTheOld":   {"secnod", "secret", "since its passphrase was changed"},
		"NextBesideAMistypedOne": {"third", "secnod", "since its passphrase was changed"},
	} {
		for _, lost := range []string{"Nothing", keysDir} {
			t.Run(name+"Without"+lost, func(t *testing.T) {
				r := changed(t)
				must(t, os.RemoveAll(filepath.Join(r.Path, lost)))
				r.holds(c.passphrase, c.previous)
				r.wantRefused(c.words)
				r.holds("second", "secret")
				r.wantListed("ab")
			})
		}
	}
}

func TestANewPassphraseNeedsTheOldOne(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	for _, previous := range []string{"", "secert"} {
		r.holds("second", previous)
		r.wantRefused("as passphrase or previousPassphrase")
		r.wantLocked('a')
	}
	r.holds("secret", "")
	r.want(idOf('a'), chunks(1))
}

func TestTheNextPassphraseIsNeverSealedByTheCurrentOne(t *testing.T) {
	r := changed(t)
	r.holds("second", "third") // swapped before the change
	r.backUp('c', chunks(3))
	r.holds("third", "second")
	r.backUp('d', chunks(4))
	r.holds("second", "")
	r.want(idOf('c'), chunks(3))
	r.wantLocked('d')
}

func TestALostRecordOfAChangeIsWrittenAgain(t *testing.T) {
	r := changed(t)
	r.holds("second", "")
	each(t, r.glob(keysDir + "/1.*")[:1], flip)
	r.wantListed("ab")
	each(t, r.glob(keysDir+"/1.*"), halve)
	r.backUp('c', chunks(3))
	must(t, r.Delete(t.Context(), idOf('b')))
	r.wantLocked('a')
	r.holds("second", "secret")
	must(t, r.prepare())
	r.holds("second", "")
	r.wantListed("ac")
}

func TestAChangeToAPassphraseThatNobodyHasCanBeUndone(t *testing.T) {
	r := changed(t)
	for _, pattern := range []string{"keys/1.*", "volumes/*.1.*", "catalog/*.1.*"} { // as the docs say
		each(t, r.glob(pattern), os.RemoveAll)
	}
	r.holds("third", "secret")
	r.backUp('c', chunks(3))
	r.wantListed("ac")
}

func TestAChangeOutlastsTheRepositoriesBeforeIt(t *testing.T) {
	r := changed(t)
	r.holds("second", "")
	must(t, r.Delete(t.Context(), idOf('a')))
	for range 6 {
		*r.ahead += 25 * time.Hour
		must(t, r.Maintain(t.Context()))
	}
	if left := r.glob(dirOf(volume)); len(left) > 0 {
		t.Errorf("%q is left", left)
	}
	r.want(idOf('b'), chunks(1, 2))
	r.holds("secret", "")
	r.wantRefused("since its passphrase was changed")
}

// Servers hold any Secrets in any order, and back up either of two volumes.
func TestNoOrderOfSecretsLosesABackupOrOpensALaterOne(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, random := start(t), rand.New(rand.NewPCG(seed, 0))
			all, used, under := []string{"secret", "second", "third", "fourth"}, []string{"secret"}, map[backup.ID]int{}
			for _, letter := range "abcdefghijklmnopqrstuvwx" {
				passphrase, id := all[random.IntN(4)], idOf(letter)
				id.Repository = strings.Repeat(string("vw"[random.IntN(2)]), 24)
				r.holds(passphrase, all[random.IntN(4)]+"\n"+all[random.IntN(4)])
				if _, err := r.Prepare(t.Context(), id); fault.Of(err) == fault.Denied && passphrase != used[len(used)-1] {
					continue
				} else if must(t, err); !slices.Contains(used, passphrase) {
					used = append(used, passphrase)
				}
				must(t, r.store(id, "", small, chunks().send))
				under[id] = len(used) - 1
			}
			for _, passphrase := range all {
				r.holds(passphrase, "")
				for id, generation := range under {
					_, err := r.Find(t.Context(), id)
					if opens := slices.Index(used, passphrase) >= generation; opens && err != nil ||
						!opens && fault.Of(err) != fault.Denied {
						t.Errorf("of %q, %s gave %v for a backup under %s", used, passphrase, err, used[generation])
					}
				}
			}
			if len(used) < 2 {
				t.Error("the passphrase never changed")
			}
		})
	}
}
