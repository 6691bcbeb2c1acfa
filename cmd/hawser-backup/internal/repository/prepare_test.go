package repository

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kopia/kopia/repo/blob"
	"pgregory.net/rapid"
)

func (r rig) put(id blob.ID, data text) {
	storage, err := r.storage(r.t.Context(), dirOf(volume))
	must(r.t, err)
	must(r.t, storage.PutBlob(r.t.Context(), id, data, blob.PutOptions{}))
}

// format returns a format blob with random keys, or with those of layout 1.
func (r rig) format(derived bool) text {
	keys, err := stretch("secret", dirOf(volume), 2*keySize)
	must(r.t, err)
	if !derived {
		keys = nil
	}
	made, err := newFormat(r.t.Context(), keys, "secret")
	must(r.t, err)
	return made
}

func TestKeysAreRandom(t *testing.T) {
	r := start(t)
	first, err := r.keysOf(volume, "secret")
	must(t, err)
	each(t, r.blobs("*"), os.Remove)
	must(t, r.prepare())
	if second, err := r.keysOf(volume, "secret"); err != nil || bytes.Equal(first, second) {
		t.Errorf("the same name and passphrase gave the same keys, or the error %v", err)
	}
}

// An attempt writes its spare and then its format blob. It is killed with either of them on the way.
func TestLateWritesOfAKilledFirstTryDoNoHarm(t *testing.T) {
	for name, c := range map[string]struct {
		early int
		late  blob.ID
	}{
		"Spare":                 {0, ""},
		"Format":                {1, formatBlob},
		"FormatAfterALateSpare": {2, formatBlob},
	} {
		for _, backups := range []string{"", "a"} { // which the next try has made when the write arrives
			t.Run(name+backups, func(t *testing.T) {
				r := start(t)
				each(t, r.blobs("*"), os.Remove)
				killed := r.format(false)
				for _, spare := range []text{killed, r.format(false)}[:c.early] {
					r.put(spareOf(spare), spare)
				}
				must(t, r.prepare())
				for _, letter := range backups {
					r.backUp(letter, chunks(1))
				}
				if c.late == "" {
					r.put(spareOf(killed), killed)
				} else {
					r.put(c.late, killed)
				}
				all, err := r.List(t.Context())
				must(t, err)
				for _, b := range all { // stock kopia repairs nothing
					storage, _ := r.storage(t.Context(), b.Repository)
					found, err := findFormats(t.Context(), filepath.Base(b.Repository), storage, "secret", true)
					if err != nil || !found[0].proven || found[0].data != "" {
						t.Errorf("the format blob no longer opens the backup: %+v, error %v", found, err)
					}
				}
				must(t, r.store(idOf('b'), "", small, chunks(2).send))
				r.wantListed(backups + "b")
				r.want(idOf('b'), chunks(2))
			})
		}
	}
}

// An upgrade kills the earlier release, which writes a format blob without looking for others.
func TestALateFormatOfLayout1CostsNoIndex(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	r.put(formatBlob, r.format(true))
	r.want(idOf('a'), chunks(1))
	r.backUp('b', chunks(2))
	r.wantListed("ab")
}

func TestDerivedKeysAreFoundAgain(t *testing.T) {
	r := start(t)
	each(t, r.blobs("*"), os.Remove)
	r.put(formatBlob, r.format(true))
	r.backUp('a', chunks(1))
	r.holds("second", "secret")
	r.backUp('b', chunks(2))
	each(t, slices.Concat(r.blobs(formatBlob), r.blobs(spareFormat+"*")), os.Remove)
	r.want(idOf('a'), chunks(1))
}

func TestABackupPutsBackTheSpareOfItsKeys(t *testing.T) {
	r := start(t)
	each(t, r.blobs(spareFormat+"*"), flip)
	r.backUp('a', chunks(1))
	each(t, r.blobs(formatBlob), os.Remove)
	r.want(idOf('a'), chunks(1))
}

func TestBackupsGoOnWhenBothCopiesOfTheKeysAreLost(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	other := idOf('a')
	other.Repository = strings.Repeat("w", 24) // which shows that the passphrase is right
	_, err := r.Prepare(t.Context(), other)
	must(t, err)
	away := slices.Concat(r.blobs(formatBlob), r.blobs(spareFormat+"*"))
	each(t, away, func(file string) error { return os.Rename(file, file+".away") })
	r.backUp('b', chunks(2))
	r.want(idOf('b'), chunks(2))
	r.wantLocked('a')
	each(t, away, func(file string) error { return os.Rename(file+".away", file) })
	r.wantListed("ab")
}

func TestNamesOfRepositories(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := place{volume, rapid.IntRange(0, 999).Draw(t, "generation"), rapid.IntRange(0, 999).Draw(t, "attempt")}
		if name := want.String(); placeOf(name) != want || !isRepository(name) || isRepository(name+"-bid") {
			t.Errorf("%s is read as %+v", name, placeOf(name))
		}
	})
	got := newestFirst([]string{volume + ".9.1", volume, volume + ".10.0", volume + ".0.0", "reserve", ""}, volume)
	if !slices.Equal(got, []string{volume + ".10.0", volume + ".9.1", volume}) {
		t.Errorf("got %q", got)
	}
}
