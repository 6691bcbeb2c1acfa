package repository

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/kopia/kopia/repo/format"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

func (r rig) loseCatalog() { must(r.t, os.RemoveAll(filepath.Join(r.Path, catalogDir))) }

// A bucket's rule takes the oldest objects first: the catalog, the format and all of the first backup.
func TestBackupsGoOnAfterTheOldestObjectsExpire(t *testing.T) {
	for name, patterns := range map[string][]string{
		"AllOfTheFirstNight": {"*"},
		"ButItsIndexes":      {"kopia.*", "p*", "q*"},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t)
			r.backUp('a', chunks(1, 2))
			var oldest []string
			for _, pattern := range patterns {
				oldest = append(oldest, r.blobs(pattern)...)
			}
			r.backUp('b', chunks(1, 3))
			each(t, oldest, os.RemoveAll) // the second backup has replaced the spare format
			r.loseCatalog()
			if all, _ := r.List(t.Context()); len(all) != 1 || all[0].Damage == "" {
				t.Errorf("the target lists %+v", all)
			}
			r.backUp('c', chunks(1, 4))
			r.want(idOf('c'), chunks(1, 4))
			r.wantListed("bc")
		})
	}
}

func TestARepositoryIsMadeAgainOverItsIndexesAlone(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	each(t, r.blobs("[kpq]*"), os.Remove)
	must(t, r.Delete(t.Context(), idOf('a')))
	r.backUp('b', chunks(1))
	r.want(idOf('b'), chunks(1))
}

func TestABackupOutlivesItsFormatAndTheCatalog(t *testing.T) {
	for name, harm := range map[string]func(string) error{"Lost": os.Remove, "Short": halve, "Rotten": flip} {
		t.Run(name, func(t *testing.T) {
			r := start(t)
			r.backUp('a', chunks(1))
			each(t, r.blobs("kopia.*"), harm)
			r.loseCatalog()

			r.secrets[passphraseKey] = "mistyped"
			if err := r.prepare(); fault.Of(err) != fault.Denied {
				t.Fatalf("another passphrase gave %v", err)
			}
			r.secrets[passphraseKey] = "secret"
			r.wantListed("a")
			r.want(idOf('a'), chunks(1))
			r.backUp('b', chunks(2))
			storage, err := r.storage(t.Context(), dirOf(volume))
			must(t, err)
			if _, err := format.NewManager(t.Context(), storage, "", 0, "secret", time.Now); err != nil {
				t.Errorf("the next backup has not put the format back for stock kopia: %v", err)
			}
		})
	}
}

func TestBackupsOutliveTheMarkersOfEpochs(t *testing.T) {
	r := start(t)
	marker := filepath.Join(r.Path, dirOf(volume), "xe3"+blobSuffix)
	must(t, os.WriteFile(marker, []byte("epoch-marker"), 0o600))
	r.backUp('a', chunks(1))
	must(t, os.Remove(marker))
	r.wantListed("a")
	r.backUp('b', chunks(2))
	if len(r.blobs("xe3")) != 1 {
		t.Error("the next backup has not put the marker back for stock kopia")
	}
}

func TestMaintenanceOutlivesItsOwnFiles(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	must(t, r.maintain(t.Context(), volume))
	each(t, r.blobs("kopia.maintenance"), halve)
	session := filepath.Join(r.Path, dirOf(volume), "s00000000000000000000000000000000-s0"+blobSuffix)
	must(t, os.WriteFile(session, nil, 0o600))
	for range 2 { // kopia reads the sessions in every other round
		*r.ahead += 100 * time.Hour
		must(t, r.maintain(t.Context(), volume))
	}
}

func TestTheNamesOfIndexesGiveTheirLastEpoch(t *testing.T) {
	const rest = "_0123456789abcdef0123456789abcdef-s01-c1"
	for name, want := range map[string]string{"xe12": "12", "xn3" + rest: "3", "xs40" + rest: "40", "xr0_17" + rest: "17"} {
		if got := indexBlobName.FindStringSubmatch(name); got == nil || got[2] != want {
			t.Errorf("%s gives %q", name, got)
		}
	}
}
