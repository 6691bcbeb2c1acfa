package vendors

import (
	"fmt"
	"net"
	"path/filepath"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
)

// twoDrivers are the chart's two driver names, each with a controller, and a pod that has a volume of each.
type twoDrivers struct {
	t              *testing.T
	site           *site
	network, local *harness.Driver
	pods           []*harness.Target
	writer         *harness.Alternation
}

func startTwoDrivers(t *testing.T) twoDrivers { return startTwoDriversIn(t, harness.Host{}) }

// startTwoDriversIn gives both controllers the pod's environment and arguments.
func startTwoDriversIn(t *testing.T, pod harness.Host) twoDrivers {
	t.Parallel()
	const localPort = "19827"
	d, backups := twoDrivers{t: t, site: scaleIO.start(t)}, backupsConfig(t)
	network, local := pod, pod
	network.Config, local.Folder = d.site.Nodes[0].Config+backups, "local-controller"
	d.site.Channel, d.site.Controller = harness.Direct, &network
	d.site.PeerKeys = "localPort: " + localPort
	d.network = d.site.run(t, 1)
	stores := filepath.Join(harness.Dir(t), "disk")
	host, _, _ := net.SplitHostPort(d.network.Node.Listen)
	d.local = harness.Start(t, harness.Setup{
		Config: fmt.Sprintf("stores: {disk: {backend: local, path: %s}}\n", stores) + backups, Size: 16 * harness.MiB,
		Channel: harness.Direct, Issue: d.network.Issue, Controller: &local,
		Nodes:     []harness.Host{{Folder: "local-node", Listen: net.JoinHostPort(host, localPort)}},
		Leftovers: func() ([]string, error) { return harness.LocalContents(stores) },
	})
	d.pods = []*harness.Target{
		d.local.Volume(t, harness.Claim{}).Mount(t, d.local.Node), d.network.Volume(t, ext4).Mount(t, d.network.Node),
	}
	d.network.AwaitNodes(t)
	d.writer = harness.Alternate(t, d.pods...)
	return d
}

// backUp begins a set, and returns a function that waits for it.
func (d twoDrivers) backUp() (finish func() (taken []*csi.Snapshot, whyMixed string)) {
	var taken []*csi.Snapshot
	ended := make(chan error, 1)
	go func() {
		var err error
		taken, err = harness.BackUpSet(d.t.Context(), target, backup.Membership{Node: d.local.Node.Name},
			d.pods[0].Volume, d.pods[1].Volume)
		ended <- err
	}()
	return func() ([]*csi.Snapshot, string) {
		harness.Must(d.t, <-ended)
		return taken, backup.WhyMixed(harness.ListBackups(d.t, d.local.Node, taken[0].GetSnapshotId(), taken[1].GetSnapshotId()))
	}
}

func (d twoDrivers) restore(taken []*csi.Snapshot) (copies []*harness.Target) {
	d.writer.Stop()
	for i, driver := range []*harness.Driver{d.local, d.network} {
		copies = append(copies, driver.Volume(d.t, harness.Claim{FromSnapshot: taken[i].GetSnapshotId()}).Mount(d.t, driver.Node))
	}
	return copies
}

func TestASetIsOneInstantAcrossBothDrivers(t *testing.T) {
	d := startTwoDrivers(t)
	least := d.writer.Advance(t)
	taken, whyMixed := d.backUp()()
	want(t, "why the set is mixed", whyMixed, "")
	harness.WantOneInstant(t, least, d.restore(taken)...)
}
