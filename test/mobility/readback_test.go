package mobility

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestRotThatAReadBackFindsIsSentAgain(t *testing.T) {
	t.Parallel()
	config, path := directoryTarget(t)
	n := startNode(t, "n", config)
	image, sum := n.large(t, 4)
	first := backUp(t, image, "nas")
	readBack := func(olderThan string) (done backup.Reading) {
		out, err := n.hawserBackup(t, "read-back", "--older-than", olderThan, "--bytes", "0", "--for", "10m0s", "--", first)
		harness.Must(t, err)
		harness.Must(t, json.Unmarshal([]byte(out), &done))
		return done
	}
	if done := readBack("576h0m0s"); done.Bytes < 4*harness.MiB || n.list(t)[0].Verified.IsZero() {
		t.Fatalf("after %+v, the list is %+v", done, n.list(t))
	}
	shell(t, `cd "$1"/volumes/*; printf rot | dd of="$(ls -S p*.f | head -1)" bs=1M seek=1 conv=notrunc`, path)
	if early, due := readBack("576h0m0s"), readBack("0"); early.Bytes > harness.MiB || due.Backups[0].Damage == "" {
		t.Errorf("before the data was due it gave %+v, and then %+v", early, due)
	}
	if table, err := n.hawserBackup(t, "list"); !strings.Contains(table, "damaged") {
		t.Errorf("the list is\n%s\nerror %v", table, err)
	}
	claim := harness.Claim{FromSnapshot: backUp(t, image, "nas"), Block: true, Size: image.Capacity}
	if shell(t, `cksum <"$1"`, n.Volume(t, claim).Mount(t, n.Node).Path) != sum {
		t.Error("the next backup differs")
	}
}
