package vendors

import (
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/fencing"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sim"
)

// The replica that leads after a failover has no note of the attach, and the node has since lost its SDC.
func TestAnotherControllerFencesByTheVolumeAttachment(t *testing.T) {
	t.Parallel()
	d := scaleIO.start(t).run(t, 2)
	volume, lost := d.Volume(t, harness.Claim{}), d.Nodes[1]
	attached, err := d.Controller.ControllerPublishVolume(t.Context(), &csi.ControllerPublishVolumeRequest{
		VolumeId: volume.ID, NodeId: lost.NodeID, VolumeCapability: volume.Capability(), VolumeContext: volume.Context,
	})
	if err != nil || attached.GetPublishContext()[fencing.FencesKey] != "true" {
		t.Fatal(attached, err)
	}

	var up atomic.Bool
	path := "/apis/storage.k8s.io/v1/volumeattachments/" + fencing.AttachmentName(volume.ID, "csi.hawser.io", lost.Name)
	api := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !up.Load() || r.Header.Get("Authorization") != "Bearer token" {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else if r.URL.Path != path {
			w.WriteHeader(http.StatusNotFound)
		}
		_ = json.NewEncoder(w).Encode(sim.Object{
			"status": sim.Object{"attachmentMetadata": attached.GetPublishContext()},
		})
	}))
	authority, account := sim.NewAuthority(t), t.TempDir()
	api.TLS = authority.Serve("api", "127.0.0.1")
	api.StartTLS()
	defer api.Close()
	host, port, err := net.SplitHostPort(api.Listener.Addr().String())
	harness.Must(t, errors.Join(err, os.RemoveAll(d.Controller.StateDir+"/holders"),
		os.WriteFile(filepath.Join(account, "token"), []byte("token\n"), 0o600),
		os.WriteFile(filepath.Join(account, "ca.crt"), []byte(authority.PEM), 0o600)))
	d.Controller.Env = []string{"KUBERNETES_SERVICE_HOST=" + host, "KUBERNETES_SERVICE_PORT=" + port}
	d.Controller.Args = []string{"--service-account-dir", account}
	d.Controller.Restart(t)

	lost.NodeID = "v1:" + lost.Name
	harness.WantCode(t, volume.Detach(harness.Once(t.Context()), lost), codes.Unavailable, "whom to cut off")
	up.Store(true)
	harness.Must(t, volume.Detach(t.Context(), lost))
	volume.Mount(t, d.Nodes[0]).Unmount(t)
	d.Controller.Args = nil
	d.Controller.Restart(t)
}
