//go:build lab

package lab_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/test/harness"
)

// This is the property of test/promises, with the choices that need dm-crypt among its draws.
func TestWhatIsAcceptedCanBeStagedAndFilled(t *testing.T) {
	setup := imageInGuest.New(t)
	setup.Secrets = map[string]string{"passphrase": "drawn"}
	d, random := harness.Start(t, setup), rand.New(rand.NewPCG(harness.StormSeed(), 0))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	draw := func() harness.Claim {
		return harness.Claim{Size: 1 + random.Int64N(40*harness.MiB), Block: random.IntN(3) == 0, Parameters: map[string]string{
			"encrypted": pick("true", "true", "false"), "layout": pick("image", "image", "image", "directory"),
			"mkfsOptions": pick("", "", "-b 1024", "-b 4096", "-I 512", "-J size=4000"),
		}}
	}
	usable := map[string]int{}
	// try returns the volume, once it has been filled, or nil if its creation was refused with a cause.
	try := func(claim harness.Claim) *harness.Volume {
		v, err := d.Create(t.Context(), claim)
		if code := status.Code(err); code == codes.InvalidArgument || code == codes.OutOfRange {
			for _, cause := range []string{"mkfsOptions", "encrypt", "source", "raw block"} {
				if strings.Contains(err.Error(), cause) {
					return nil
				}
			}
		}
		if err != nil || v.Capacity < claim.Size {
			t.Fatalf("%+v: got %v, error %v", claim, v, err)
		}
		pod := v.Mount(t, d.Node)
		if claim.Block {
			harness.Must(t, d.Node.Machine.WriteAt(pod.Path, v.Capacity-3, []byte("end")))
		} else {
			harness.Shell(t, d.Node.Machine, `fallocate -l "$2" "$1"`, pod.DataPath(), fmt.Sprint(v.Capacity/3))
		}
		pod.Unmount(t)
		usable[claim.Parameters["encrypted"]]++
		return v
	}
	for range 12 {
		if source := try(draw()); source != nil {
			claim := draw()
			claim.FromVolume, claim.Size = source.ID, claim.Size+source.Capacity
			try(claim)
		}
	}
	if usable["true"] < 2 || usable["false"] < 1 {
		t.Errorf("too few draws were accepted: %v", usable)
	}
}
