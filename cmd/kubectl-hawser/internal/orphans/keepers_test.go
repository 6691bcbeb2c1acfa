package orphans

import (
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

// The plain id would restore the volume's newest standby, which may be another.
func TestOneOfSeveralStandbysIsAdoptedByItsOwnID(t *testing.T) {
	plain := "r1:nas:vol-" + strings.Repeat("a", 24) + csiid.NodeSuffix("a")
	item := adminapi.Item{ID: csiid.OnKeeper(plain, "b"), Snapshot: true, Owner: adminapi.ThisCluster}
	for _, given := range []string{plain, item.ID} {
		orphan, err := finderOf(t, item, new(string), nil).Named(t.Context(), given)
		if text, _ := orphan.Adoption(); err != nil || !strings.Contains(text, plain+"@") {
			t.Errorf("%s gives %q, error %v", given, text, err)
		}
	}
}
