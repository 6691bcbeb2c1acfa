//go:build long

package vendors

import (
	"testing"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestRestoreFromGivesOneInstantAcrossBothDrivers(t *testing.T) {
	api := fakeapi.New(t)
	renew := func(keys ...string) {
		for _, key := range keys {
			api.Set(key, "{metadata: {uid: %s}}", harness.NewName("uid"))
		}
	}
	renew("namespaces/kube-system", "namespaces/default", "configmaps/system/hawser-namespaces", "nodes/node1")
	d, names := startTwoDriversIn(t, harness.InPod(t, api)), []string{"data", "wal"}
	backUp := func(name string) {
		set := backup.Membership{Name: name, Members: 2, Node: d.local.Node.Name}
		harness.Must(t, flight.Each(d.pods, func(i int, pod *harness.Target) error {
			api.Set("volumesnapshots/default/"+pod.Volume.Name+set.Suffix(),
				"{spec: {source: {persistentVolumeClaimName: %s}}}", names[i])
			_, err := pod.Volume.Take(t.Context(), pod.Volume.MemberRequest(target, "default", set))
			return err
		}))
	}
	fill := func(driver *harness.Driver, name string) *harness.Target {
		renew("persistentvolumeclaims/default/" + name)
		return driver.Volume(t, harness.Claim{Parameters: map[string]string{
			"restoreFrom": target, "csi.storage.k8s.io/pvc/namespace": "default", "csi.storage.k8s.io/pvc/name": name,
		}}).Mount(t, driver.Node)
	}
	least := d.writer.Advance(t)
	backUp("first")
	data := fill(d.local, "data")
	d.writer.Advance(t)
	backUp("second") // arrives before the other driver is asked
	d.writer.Stop()
	harness.WantOneInstant(t, least, data, fill(d.network, "wal"))
}
