package promises

import (
	"fmt"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/test/harness"
)

func TestTheSchedulerIsToldOfTargetdsLimit(t *testing.T) {
	const san = `{backend: iscsi, portals: [127.0.0.1], iqn: "iqn.2003-01.com.example:san",
    targetd: {url: "http://127.0.0.1:1", pool: vg0/thin}}`
	for stores, want := range map[string]int64{
		"{a: " + san + "}":                 200,
		"{a: " + san + ", b: " + san + "}": 400,
		"{a: " + san + ", b: {backend: nfs, server: 127.0.0.1, path: /export}}": 0,
	} {
		t.Run(fmt.Sprint(want), func(t *testing.T) {
			d := harness.Start(t, harness.Setup{Config: "stores: " + stores})
			info, err := d.Node.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{})
			if got := info.GetMaxVolumesPerNode(); got != want || err != nil {
				t.Errorf("%s: got %d, error %v", stores, got, err)
			}
		})
	}
}
