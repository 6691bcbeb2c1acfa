package orphans

import (
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

func TestAStandbyIsDeletedOnlyIfNoClaimCanNeedIt(t *testing.T) {
	const standby = "r1:nas:vol-" + digits
	const volume = "{spec: {csi: {driver: csi.hawser.io, volumeHandle: '" + id + "'}}}"
	const content = "{spec: {source: {snapshotHandle: '" + standby + "'}}, status: {snapshotHandle: '" + standby + "'}}"
	for _, c := range []struct {
		key, object string
		detached    bool
		want        string
	}{
		{"", "", false, "deleted"},
		{"persistentvolumes/lost", volume, false, "not an orphan"},
		{"persistentvolumes/running", volume, true, "deleted"},
		{"volumesnapshotcontents/promotion", content, false, "not an orphan"},
		{"volumesnapshotcontents/promotion", content, true, "not an orphan"},
	} {
		item := adminapi.Item{
			ID: standby, Snapshot: true, Detached: c.detached, Owner: adminapi.ThisCluster,
			Topology: map[string]string{"node": "b"},
		}
		if got := tryDelete(t, c.key, c.object, item, false); !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %q", c, got)
		}
		if c.key != "" {
			found, err := finderOf(t, item, new(string), map[string]string{c.key: c.object}).Find(t.Context(), "")
			if err != nil || len(found.Orphans) > 0 {
				t.Errorf("%+v: the list has %+v, error %v", c, found.Orphans, err)
			}
		}
	}
}
