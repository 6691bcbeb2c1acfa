package backups

import (
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/property"
)

func TestFilters(t *testing.T) {
	day := func(n int) time.Time { return time.Date(2030, 1, n, 0, 0, 0, 0, time.UTC) }
	all := List{
		{ID: "a2", Namespace: "shop", Claim: "db", Volume: "restored", Created: day(2)},
		{ID: "b1", Namespace: "blog", Claim: "db", Created: day(1)},
		{ID: "a1", Namespace: "shop", Claim: "db", Volume: "first", Created: day(1)},
		{ID: "a3", Namespace: "shop", Claim: "db", Created: day(3), Damage: "a pack is missing"},
		// These are of volumes that do not know their claims.
		{ID: "c1", SnapshotNamespace: "shop", SnapshotName: "old-nightly-1", Volume: "v1:x", Created: day(1)},
		{ID: "c2", SnapshotNamespace: "shop", SnapshotName: "old-nightly-2", Volume: "v1:x", Created: day(2)},
		{ID: "d1", SnapshotNamespace: "shop", SnapshotName: "older-nightly-1", Volume: "v1:y", Created: day(1)},
	}
	for want, filter := range map[string]Filter{
		"b1 a1 a2 a3 c1 c2 d1": {},
		"b1 a2 c2 d1":          {Latest: true},
		"b1 a1 a2 a3":          {Claim: "db"},
		"a2":                   {Namespace: "shop", Claim: "db", Latest: true},
		"c1 c2":                {Namespace: "shop", Claim: "old"},
		"a1 d1":                {IDs: []string{"d1", "a1"}},
		"":                     {Namespace: "other"},
	} {
		chosen, skipped, err := filter.choose(all)
		var ids []string
		for _, b := range chosen {
			ids = append(ids, b.ID)
		}
		if got := strings.Join(ids, " "); err != nil || got != want {
			t.Errorf("%+v chose %q, %v; want %q", filter, got, err, want)
		}
		if filter.Latest && (len(skipped) != 1 || skipped[0].ID != "a3") {
			t.Errorf("%+v passed over %v, want the damaged one", filter, skipped)
		}
	}
}

func TestTheLatestBackupHidesNoEarlierVolumeOfItsClaim(t *testing.T) {
	all := List{
		{ID: "1", Claim: "db", Volume: "lost"},
		{ID: "2", Claim: "db", Volume: "lost"},
		{ID: "3", Claim: "db", Volume: "empty"},
		{ID: "4", Claim: "db", Volume: "empty"},
		{ID: "5", Claim: "moved", Volume: "old"},
		{ID: "6", Claim: "moved", Volume: "new", Draft: "moved-move-k3xq7a"},
	}
	filter := Filter{Latest: true}
	chosen, _, _ := filter.choose(all)
	if named := filter.superseded(all, chosen); len(named) != 1 || named[0].ID != "2" {
		t.Errorf("import names %v, want the last backup of the lost volume", named)
	}
}

func TestAnImportHasAValidNameOfItsOwn(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		name := strings.Repeat("a", 190) + rapid.StringMatching(`([.-]?[a-z]){0,31}`).Draw(t, "end")
		b := backup.Backup{ID: "one", SnapshotName: name}
		got := importName(b, "local")
		if len(validation.IsDNS1123Subdomain(got)) > 0 || got == name || got == importName(b, "network") ||
			got == importName(backup.Backup{ID: "two", SnapshotName: name}, "local") {
			t.Fatal(got)
		}
	})
}
