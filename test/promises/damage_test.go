package promises

import (
	"context"
	"encoding/hex"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/hawser-csi/hawser/test/harness"
)

func TestADamagedSnapshotIsNotRestored(t *testing.T) {
	for _, fsType := range []string{"ext4", "xfs"} {
		t.Run(fsType, func(t *testing.T) {
			r, pool := startOnPool(t, fsType, "320M", "")
			for _, claim := range []harness.Claim{{Block: true, Size: small}, {Parameters: directoryLayout, Size: small}} {
				source := r.Volume(t, claim).Mount(t, r.Node)
				source.Write(t, "data")
				for _, damage := range []string{
					`truncate -s 4k "$f"`, `size=$(stat -c %s "$f"); truncate -s 4k "$f"; truncate -s $size "$f"`, `rm "$f"`,
					`printf x | dd of="$f" bs=1 seek=9 conv=notrunc status=none`, `fallocate -p -l 4k "$f"`,
				} {
					snapshot, err := source.Volume.Snapshot(r.once, "")
					harness.Must(t, err)
					claim.FromSnapshot = snapshot.GetSnapshotId()
					r.shell(`f=$(find "$1" -type f); `+damage, pool+"/.hawser/snapshots/"+handleOf(claim.FromSnapshot))
					_, err = r.Create(r.once, claim)
					harness.WantCode(t, err, codes.FailedPrecondition, "damaged")
				}
			}
		})
	}
}

func TestAFilesystemThatHaltedOnAFullDiskServesTheNextPod(t *testing.T) {
	for _, fsType := range []string{"ext4", "xfs"} {
		t.Run(fsType, func(t *testing.T) {
			r, pool := startOnPool(t, "ext4", "480M", "")
			v := r.Volume(t, harness.Claim{FsType: fsType, Size: forXFS})
			first := v.Mount(t, r.Node)
			first.Write(t, "kept")
			r.shell(`sync -f "$2"; ! fallocate -l 1G "$1/filler"; ! cat /dev/zero >>"$1/filler"`, pool, first.Path)
			r.wantProblem(v, "PoolFull")
			r.shell(`for i in $(seq 200); do mkdir -p "$1/$i"; seq 99 >"$1/$i/f"; sync "$1/$i/f"; done || true
				xfs_io -x -c shutdown "$1" || true; rm "$2/filler"; ! touch "$1/halted"`, first.Path, pool)

			second := v.Target(r.Node, harness.Pod{Name: "second"})
			harness.WantCode(t, second.Publish(r.once), codes.FailedPrecondition, "stopped taking writes")
			harness.Must(t, first.Unpublish(r.once))
			harness.Must(t, second.Publish(r.once))
			second.Want(t, "kept")
			second.Write(t, "again")
		})
	}
}

func TestAReplacedImageIsNeitherCopiedNorStagedAgain(t *testing.T) {
	r := start(t)
	v := r.Volume(t, harness.Claim{})
	pod := v.Mount(t, r.Node)
	r.shell(`cp --sparse=always "$1" "$1.new"; mv "$1.new" "$1"`, filepath.Join(r.Node.StateDir, "local", handleOf(v.ID)))
	_, err := v.Snapshot(r.once, "")
	harness.WantCode(t, err, codes.FailedPrecondition, "replaced")
	harness.WantCode(t, v.Stage(r.once, r.Node), codes.FailedPrecondition, "replaced")
	pod.Unmount(t)
	v.Mount(t, r.Node).Write(t, "new")
}

func TestASnapshotFindsItsWritersWithoutTheStateDirectory(t *testing.T) {
	r, _ := startOnPool(t, "xfs", "320M", "")
	pod := r.Volume(t, harness.Claim{}).Mount(t, r.Node)
	r.Node.Kill(t)
	harness.Must(t, os.RemoveAll(r.Node.StateDir))
	r.Node.Start(t)
	harness.Must(t, os.WriteFile(pod.DataPath(), harness.Pattern("unsynced", 64*harness.KiB), 0o600))
	r.Volume(t, harness.Claim{FromVolume: pod.Volume.ID}).Mount(t, r.Node).Want(t, "unsynced")
}

func TestASecondServerLeavesTheFirstsWorkAlone(t *testing.T) {
	r, pool := startOnPool(t, "ext4", "320M", "")
	serve := func(socket, stateDir string) []string {
		return []string{"serve", "--endpoint", socket, "--state-dir", stateDir, "--node-id", r.Node.Name, "--config", r.Node.ConfigFile}
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	out, _ := exec.CommandContext(ctx, harness.Binary(t), serve(r.path("other.sock"), r.Node.StateDir)...).CombinedOutput()
	if !strings.Contains(string(out), "another server is using") {
		t.Errorf("on the same state directory: %s", out)
	}

	other := exec.Command(harness.Binary(t), serve(r.path("other.sock"), r.path("state"))...)
	harness.Must(t, other.Start())
	defer func() { _, _ = other.Process.Kill(), other.Wait() }()
	conn, err := grpc.NewClient("unix://"+r.path("other.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	harness.Must(t, err)
	defer conn.Close()
	v := r.Volume(t, harness.Claim{})
	v.Mount(t, r.Node).Write(t, "data")
	resume := r.trace("-e", "trace=pwrite64", "-e", "inject=pwrite64:delay_enter=300s")
	taken := make(chan error)
	go func() {
		_, err := v.Snapshot(r.once, "both")
		taken <- err
	}()
	harness.Eventually(t, func() error { return exec.Command("sh", "-c", `ls "$0"/.hawser/work/*/0`, pool).Run() })
	request := &csi.CreateSnapshotRequest{Name: "both", SourceVolumeId: v.ID}
	_, err = csi.NewControllerClient(conn).CreateSnapshot(ctx, request, grpc.WaitForReady(true))
	resume()
	harness.WantCode(t, err, codes.Aborted, "another server")
	harness.Must(t, <-taken)
}

func TestACopyLetsInNobodyWhomItsSourceDoesNot(t *testing.T) {
	r, pool := startOnPool(t, "ext4", "64M", "")
	// The default ACL u::rwx,g::rx,g:5:rx,m::rx,o::-
	acl, _ := hex.DecodeString("02000000" + "01000700ffffffff" + "04000500ffffffff" + "0800050005000000" +
		"10000500ffffffff" + "20000000ffffffff")
	harness.Must(t, unix.Setxattr(pool, "system.posix_acl_default", acl, 0))
	claim := harness.Claim{Parameters: directoryLayout, Size: small}
	source := r.Volume(t, claim).Mount(t, r.Node)
	source.Write(t, "private")
	harness.Must(t, errors.Join(unix.Removexattr(source.DataPath(), "system.posix_acl_access"), os.Chmod(source.DataPath(), 0o640)))
	claim.FromVolume = source.Volume.ID
	clone := r.Volume(t, claim).Mount(t, r.Node)
	if _, err := unix.Getxattr(clone.DataPath(), "system.posix_acl_access", nil); !errors.Is(err, unix.ENODATA) {
		t.Errorf("the copy has an ACL (%v)", err)
	}
	if _, err := unix.Getxattr(clone.Path, "system.posix_acl_default", nil); err != nil {
		t.Errorf("the copy lost its source's own ACL: %v", err)
	}
}
