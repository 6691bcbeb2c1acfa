package promises

import (
	"path/filepath"
	"strconv"
	"testing"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestATrimOnRequestFreesSpaceAndCountsIt(t *testing.T) {
	store := filepath.Join(harness.Dir(t), "disk")
	r := startWith(t, harness.Setup{Config: "stores: {disk: {backend: local, path: " + store + "}}"})
	for _, fsType := range []string{"ext4", "xfs"} {
		pod := r.Volume(t, harness.Claim{FsType: fsType, Size: 2 * harness.GiB}).Mount(t, r.Node)
		number := func(script, path string) int64 {
			n, err := strconv.ParseInt(r.shell(script, path), 10, 64)
			harness.Must(t, err)
			return n
		}
		taken := func() int64 { return number(`du -B1 "$1" | cut -f1`, filepath.Join(store, handleOf(pod.Volume.ID))) }
		r.shell(`cd "$1"; head -c 8M /dev/urandom >f; sync -f .; : >f; sync -f .`, pod.Path)
		full, free := taken(), number(`echo $(($(stat -f -c '%f*%S' "$1")))`, pod.Path)
		var got []adminapi.Trimmed
		r.Node.Ask(t, adminapi.Trim, adminapi.TrimRequest{Volumes: []string{pod.Volume.ID}}, &got)
		freed := full - taken()
		if len(got) != 1 || got[0].Outcome != adminapi.TrimDone || freed < 7<<20 || got[0].Bytes < freed || got[0].Bytes > free {
			t.Errorf("%s: %+v, with %d bytes freed and %d unused", fsType, got, freed, free)
		}
	}
}
