//go:build lab

package nfs_test

import (
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestCopiesKeepMetadataAndHoles(t *testing.T) {
	// Ganesha does not keep the times of a symlink.
	const describe = `cd "$1"; find . -printf '%p %y %m %U:%G %n ' -type l -printf '%l\n' -o -printf '%T@\n' | sort
		cksum file holes dir/*; test "$(stat -c %b holes)" -lt 100`
	// The snapshot of many files is packed.
	for _, c := range [][2]string{{"3", "1"}, {"4.2", "1"}, {"3", "200"}, {"4.2", "200"}} {
		version, files := c[0], c[1]
		t.Run("v"+version+"/"+files, func(t *testing.T) {
			e := newExport(t)
			d := start(t, e.setup(t, version))
			source := d.Volume(t, harness.Claim{Parameters: keys{"subDir": "source"}})
			e.shell(t, `cd source; mkdir dir; echo text >file; ln file dir/hard; ln -s /etc/passwd link; mkfifo fifo
				for i in $(seq $1); do echo $i >dir/$i; done
				truncate -s 2M holes; echo end >>holes
				chown -hR 1234:5678 .; chmod 4750 file; chmod 2770 .
				find . -exec touch -hd '2001-02-03 04:05:06.789' {} +`, files)
			snapshot, err := source.Snapshot(t.Context(), "")
			must(t, err)
			d.Volume(t, harness.Claim{Parameters: keys{"subDir": "restored"}, FromSnapshot: snapshot.GetSnapshotId()})
			if got, want := e.shell(t, describe, "restored"), e.shell(t, describe, "source"); got != want {
				t.Errorf("got\n%s\nwant\n%s", got, want)
			}
		})
	}
}

// The controller never opens a fifo, so only a look past its cache shows that one has changed.
func TestCopyOfAChangingVolume(t *testing.T) {
	onEachVersion(t, func(t *testing.T, version string) {
		d := start(t, newExport(t).setup(t, version))
		snapshotDuring := func(class keys, change string) error {
			pod := d.Volume(t, harness.Claim{Parameters: class}).Mount(t, d.Node)
			harness.Shell(t, d.Node.Machine, `mkfifo "$1/fifo"`, pod.Path)
			writer, err := d.Node.Machine.Start(machine.Command{
				Args: []string{"sh", "-ec", `cd "$0"; while :; do ` + change + `; : >>started; done`, pod.Path},
			}, d.Node.Dir+"/writer.log")
			must(t, err)
			defer func() { _, err := writer.Kill(); must(t, err) }()
			harness.Eventually(t, func() error { _, err := d.Node.Machine.Stat(pod.Path + "/started"); return err })
			_, err = pod.Volume.Snapshot(t.Context(), "")
			return err
		}
		harness.WantCode(t, snapshotDuring(nil, "touch fifo"), codes.FailedPrecondition, "allowFuzzyCopy")
		must(t, snapshotDuring(keys{"allowFuzzyCopy": "true"}, "echo text >new; mv new file"))
	})
}
