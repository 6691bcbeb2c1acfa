package vendors

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
)

// targetd shows a ZFS pool by a UUID that is a number. This one refuses every copy.
func TestTargetdBacksUpOnZFSOnlyIfAllowed(t *testing.T) {
	t.Parallel()
	for allowed, cause := range map[bool]string{false: "allowZFSBackups", true: "Copy on ZFS disabled"} {
		t.Run(fmt.Sprint(allowed), func(t *testing.T) {
			var copied atomic.Bool
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				var call struct{ Method string }
				_ = json.NewDecoder(r.Body).Decode(&call)
				copied.CompareAndSwap(false, call.Method == "vol_copy")
				_, _ = io.WriteString(w, map[string]string{
					"pool_list": `{"result": [{"name": "tank/k8s", "type": "block", "size": 1000000000, ` +
						`"free_size": 900000000, "uuid": 7}]}`,
					"vol_list": `{"result": [{"name": "data", "size": 4194304, "uuid": "8"}]}`,
					"vol_copy": `{"error": {"code": -153, "message": "Copy on ZFS disabled"}}`,
				}[call.Method])
			}))
			t.Cleanup(server.Close)
			d := harness.Start(t, harness.Setup{Config: backupsConfig(t) + fmt.Sprintf(
				"stores: {san: {backend: iscsi, portals: [127.0.0.1], iqn: iqn.2003-01.com.example:san, secretDir: %s, "+
					"targetd: {url: %q, pool: tank/k8s, allowZFSBackups: %v}}}\n",
				harness.SecretDir(t, map[string]string{"password": "correct horse"}), server.URL, allowed)})
			var err error
			harness.Eventually(t, func() error {
				_, err = d.Node.CreateSnapshot(t.Context(), &csi.CreateSnapshotRequest{
					Name: "nightly", SourceVolumeId: "v1:san:data", Parameters: map[string]string{"backupTo": target},
				})
				if !strings.Contains(fmt.Sprint(err), cause) {
					return fmt.Errorf("the backup has not failed with %q: %w", cause, err)
				}
				return nil
			})
			harness.WantCode(t, err, codes.FailedPrecondition, cause)
			want(t, "whether a copy was asked for", copied.Load(), allowed)
		})
	}
}
