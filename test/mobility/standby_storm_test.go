//go:build long

package mobility

import (
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
)

// The first node's store is on xfs, which has reflinks, and the others' are on ext4.
func TestStormOfStandbys(t *testing.T) {
	t.Parallel()
	mountSmall(t, "node1", "xfs", 1024)
	mountSmall(t, "node2", "ext4", 512)
	mountSmall(t, "node3", "ext4", 512)
	disks := harness.Dir(t) + "/disks-"
	conformance.StandbyStorm(t, harness.Setup{
		Config:  "stores: {disk: {backend: local, path: " + disks + harness.Folder + "/s}}",
		Channel: harness.Cuttable, Nodes: make([]harness.Host, 3), Size: 16 * harness.MiB,
		Leftovers: func() ([]string, error) { return harness.LocalContents(disks + "*/s") },
	}, 100)
}
