//go:build lab

package lab_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

// The guest's kernel is years older than the build machine's, and dm-crypt lies above the device that is traced.
func TestALaterBackupOfAnEncryptedImageReadsWhatChanged(t *testing.T) {
	guest, dir := lab.Node(t, 1), harness.Dir(t)+"/node1"
	guest.AtBoot(t, lab.QuickCryptsetup)
	harness.BackupBinary(t)
	harness.Shell(t, guest.Machine, `mkdir -p "$1/nas" "$1/secret"; echo canary >"$1/secret/passphrase"`, dir)
	d := harness.Start(t, harness.Setup{
		Config: fmt.Sprintf("stores: {disk: {backend: local, path: %s/disk}}\n"+
			"backups: {nas: {path: %[1]s/nas, secretDir: %[1]s/secret}}", dir),
		Nodes: []harness.Host{guest.Host()}, Size: 32 * harness.MiB,
		Parameters: map[string]string{"encrypted": "true"}, Secrets: map[string]string{"passphrase": "of the volume"},
	})
	pod := d.Volume(t, harness.Claim{}).Mount(t, d.Node)
	harness.Shell(t, guest.Machine, `dd if=/dev/zero of="$1/large" bs=1M count=16 conv=fsync`, pod.Path)
	backUp := func(label string) (id string, read int64) {
		counter := func() (bytes int64) {
			sum := harness.Shell(t, guest.Machine, `driver=$(grep -lsx hawser /proc/[0-9]*/comm) || :
				sed -n 's/^read_bytes: //p' "${driver%/comm}"/task/*/io`)
			for line := range strings.Lines(sum) {
				var n int64
				_, err := fmt.Sscan(line, &n)
				harness.Must(t, err)
				bytes += n
			}
			return bytes
		}
		pod.Write(t, label)
		before := counter()
		taken, err := pod.Volume.BackUp(t.Context(), label, "nas")
		harness.Must(t, err)
		return taken.GetSnapshotId(), counter() - before
	}
	_, all := backUp("first")
	second, changed := backUp("second")
	if t.Logf("the backups read %d and %d KiB", all>>10, changed>>10); all < 16*harness.MiB || changed > 6*harness.MiB {
		t.Error("the second did not read only what changed")
	}
	d.Volume(t, harness.Claim{FromSnapshot: second}).Mount(t, d.Node).Want(t, "second")
}
