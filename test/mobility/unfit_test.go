package mobility

import (
	"fmt"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestAnEntryThatItsNewStoreCannotHoldEndsTheCopy(t *testing.T) {
	t.Parallel()
	dir := harness.Dir(t)
	for _, fs := range []string{"ext4", "xfs"} {
		shell(t, `mkdir "$1"; truncate -s 600M "$1.img"; mkfs.$2 -q "$1.img"; mount -o loop "$1.img" "$1"`, dir+"/"+fs, fs)
		t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(dir+"/"+fs)) })
	}
	const stores = "stores: {ext4: {backend: local, path: %s/ext4/s}, xfs: {backend: local, path: %[1]s/xfs/s}}\n"
	d := harness.Start(t, harness.Setup{
		Config: fmt.Sprintf(stores, dir), Parameters: directory, Size: harness.MiB,
		Leftovers: func() ([]string, error) { return harness.LocalContents(dir + "/*/s") },
	})
	for _, c := range []struct{ from, to, script string }{
		{"xfs", "ext4", `: >odd; setfattr -n user.big -v "$(printf %05000d 1)" odd`},
		{"ext4", "xfs", `ln -s "$(printf %01200d 1)" odd`},
	} {
		source := d.Volume(t, harness.Claim{Parameters: map[string]string{"store": c.from}}).Mount(t, d.Node)
		shell(t, `cd "$1"; mkdir sub; cd sub;`+c.script, source.Path)
		for _, claim := range []harness.Claim{{FromVolume: source.Volume.ID}, {FromSnapshot: snapshot(t, source.Volume)}} {
			claim.Parameters = map[string]string{"store": c.to}
			_, err := d.Create(t.Context(), claim)
			harness.WantCode(t, err, codes.FailedPrecondition, `cannot hold "sub/odd"`)
		}
	}
}
