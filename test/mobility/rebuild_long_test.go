//go:build long

package mobility

import (
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/s3"
)

func restoring(name, target string) harness.Claim {
	return harness.Claim{Block: true, Parameters: map[string]string{
		"restoreFrom": target, "csi.storage.k8s.io/pvc/namespace": "default", "csi.storage.k8s.io/pvc/name": name,
	}}
}

func TestRestoreFromTakesTheBackupBeforeOneThatHasRotted(t *testing.T) {
	t.Parallel()
	config, path := directoryTarget(t)
	n := startNode(t, "a", config)
	data := n.Volume(t, restoring("data", "")).Mount(t, n.Node)
	data.Write(t, "first")
	first := backUp(t, data.Volume, "nas")
	earlier := shell(t, `ls "$1"/volumes/*/p*`, path)
	data.Write(t, "second")
	backUp(t, data.Volume, "nas")
	// Rot changes no file's size or time, so only the restore finds it.
	shell(t, `for pack in $(ls "$1"/volumes/*/p* | grep -vxF "$2"); do
		touch -r "$pack" "$1/time"; shred -xn1 "$pack"; touch -r "$1/time" "$pack"; done`, path, strings.TrimSpace(earlier))

	claim := restoring("data", "nas")
	claim.Name = "pvc-restored"
	if _, err := n.Create(harness.Once(t.Context()), claim); err == nil {
		t.Fatal("the newest backup was restored in spite of its rot")
	}
	var filled *harness.Volume
	harness.Eventually(t, func() (err error) {
		filled, err = n.Create(t.Context(), claim)
		return err
	})
	filled.Mount(t, n.Node).Want(t, "first")

	third := backUp(t, data.Volume, "nas")
	n.Node.Restart(t)
	if again := n.Volume(t, claim); filled.Context["restoredFrom"] != first || again.ID != filled.ID ||
		again.Context["restoredFrom"] == third {
		t.Errorf("the volume is from %v, and after a retry from %v; want %s", filled.Context, again.Context, first)
	}
}

func TestRestoreFromS3KeepsASetsInstantWithoutKubernetes(t *testing.T) {
	t.Parallel()
	server := s3.Start(t)
	right := s3Target(t, server.Address, s3.Bucket, s3Secret())
	old := startNode(t, "old", "backups: {offsite: "+right+"}")
	data, wal := old.Volume(t, restoring("data", "")).Mount(t, old.Node), old.Volume(t, restoring("wal", "")).Mount(t, old.Node)
	backUpBoth := func(label string) {
		for _, target := range []*harness.Target{data, wal} {
			target.Write(t, label)
			target.Unmount(t)
		}
		_, err := harness.BackUpSet(t.Context(), "offsite", backup.Membership{Node: "old"}, data.Volume, wal.Volume)
		harness.Must(t, err)
		data, wal = data.Volume.Mount(t, old.Node), wal.Volume.Mount(t, old.Node)
	}
	backUpBoth("first")

	fresh := startNode(t, "fresh", "backups: {right: "+right+", prefix: "+strings.Replace(right, "prod", "pord", 1)+
		", bucket: "+s3Target(t, server.Address, "mistyped", s3Secret())+"}")
	for target, why := range map[string]string{"prefix": "check its bucket and prefix", "bucket": "mistyped"} {
		_, err := fresh.Create(harness.Once(t.Context()), restoring("data", target))
		harness.WantCode(t, err, codes.Unavailable, why)
	}
	fresh.Volume(t, restoring("data", "right")).Mount(t, fresh.Node).Want(t, "first")
	backUpBoth("second")
	fresh.Volume(t, restoring("wal", "right")).Mount(t, fresh.Node).Want(t, "first")
	fresh.Volume(t, restoring("wal", "right")).Mount(t, fresh.Node).Want(t, "second")
}
