package backends

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

func TestAHandleNamesTheNodeThatMadeIt(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		node := rapid.StringMatching(`[A-Za-z0-9][\w.-]{0,100}`).Draw(t, "node")
		stem := rapid.SampledFrom([]string{"vol-", "snap-", "group-"}).Draw(t, "kind") + Env{}.Digest(node)
		member := rapid.SampledFrom([]string{"", "_0", "_17"}).Draw(t, "member")
		home, named := HomeOf(stem + NodeSuffix(node) + member)
		if !named || home.Suffix != NodeSuffix(node) || home.Suffix == NodeSuffix(node+"x") {
			t.Fatalf("got %+v", home)
		}
		if cut := strings.HasSuffix(home.Name, "…"); cut != (len(node) >= 46) {
			t.Fatalf("%q became %q", node, home.Name)
		}
		if _, named := HomeOf(stem); named {
			t.Fatalf("%q names a node", stem)
		}
	})
}
