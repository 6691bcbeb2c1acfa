package repository

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// takeAway removes all that the target holds, and returns a function that puts it back among what has come since.
func (r rig) takeAway() (putBack func(overwrite bool)) {
	held := map[string][]byte{}
	for _, file := range append(r.glob("*/*"+blobSuffix), r.glob("*/*/*"+blobSuffix)...) {
		data, err := os.ReadFile(file)
		must(r.t, errors.Join(err, os.Remove(file)))
		held[file] = data
	}
	return func(overwrite bool) {
		for file, data := range held {
			if _, err := os.Stat(file); err != nil || overwrite {
				must(r.t, errors.Join(os.MkdirAll(filepath.Dir(file), 0o700), os.WriteFile(file, data, 0o600)))
			}
		}
	}
}

// A bucket is emptied by mistake, a schedule backs up to it, and then the deleted versions are put back.
func TestARepositoryThatIsPutBackOverANewOneCostsNoBackup(t *testing.T) {
	for _, layout := range []int{1, 2} {
		for _, overwrite := range []bool{false, true} {
			t.Run(fmt.Sprint("Layout", layout, "Overwrite", overwrite), func(t *testing.T) {
				r := startInMemory(t)
				if layout == 1 {
					r.put(formatBlob, r.format(true))
				}
				r.backUp('a', chunks(1))
				if layout == 1 {
					each(t, r.blobs("hawser.*"), os.Remove)
				}
				putBack := r.takeAway()
				r.backUp('b', chunks(2))
				putBack(overwrite)
				r.backUp('c', chunks(3))
				if err := r.maintainFor(3 * day); !strings.Contains(fmt.Sprint(err), "two repositories") {
					t.Errorf("maintenance gave %v", err)
				}
				r.wantListed("abc")
				r.want(idOf('a'), chunks(1))
				r.want(idOf('b'), chunks(2))
				checked, err := r.Check(t.Context(), []backup.ID{idOf('a'), idOf('b')})
				if err != nil || checked[0].Damage+checked[1].Damage != "" {
					t.Errorf("the check gave %+v, error %v", checked, err)
				}
				must(t, r.Delete(t.Context(), idOf('a')))
				r.wantListed("bc")
			})
		}
	}
}

func TestARepositoryThatIsPutBackUnderAnotherPassphraseIsKept(t *testing.T) {
	r := startInMemory(t)
	r.backUp('a', chunks(1))
	putBack := r.takeAway()
	r.holds("second", "")
	r.backUp('b', chunks(2))
	putBack(false)
	r.backUp('c', chunks(3))
	r.wantLocked('a')
	r.want(idOf('b'), chunks(2))
	r.holds("secret", "")
	r.want(idOf('a'), chunks(1))
}
