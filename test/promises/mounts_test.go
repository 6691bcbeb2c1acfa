package promises

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
)

func TestFilesUnderATargetAreNeverRemoved(t *testing.T) {
	r := start(t)
	v := r.Volume(t, harness.Claim{})
	target := v.Target(r.Node, harness.Pod{})
	stray := []string{filepath.Join(target.Path, "stray"), filepath.Join(v.StagingPath(r.Node), "stray")}
	for _, file := range stray {
		harness.Must(t, errors.Join(os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, []byte("theirs"), 0o600)))
	}
	v.Mount(t, r.Node)
	harness.WantCode(t, target.Unpublish(r.once), codes.FailedPrecondition, "move it away")
	harness.Must(t, v.CallUnstage(r.once, r.Node))
	for _, file := range stray {
		harness.Must(t, os.Remove(file))
	}
}

func TestAnotherVolumesMountsAreLeftAlone(t *testing.T) {
	r := start(t)
	a, b := r.Volume(t, harness.Claim{}), r.Volume(t, harness.Claim{})
	target := a.Mount(t, r.Node)
	target.Write(t, "a")
	harness.Must(t, b.Stage(r.once, r.Node))
	for _, id := range []string{b.ID, "not-ours"} {
		_, unpublishErr := r.Node.NodeUnpublishVolume(r.once, &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target.Path})
		_, unstageErr := r.Node.NodeUnstageVolume(r.once, &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: a.StagingPath(r.Node)})
		harness.Must(t, errors.Join(unpublishErr, unstageErr))
	}
	_, err := r.Node.NodePublishVolume(r.once, &csi.NodePublishVolumeRequest{
		VolumeId: b.ID, StagingTargetPath: b.StagingPath(r.Node), TargetPath: target.Path, VolumeCapability: b.Capability(),
	})
	harness.WantCode(t, err, codes.AlreadyExists)
	harness.WantCode(t, a.Unstage(r.once, r.Node), codes.FailedPrecondition, target.Path)
	target.Want(t, "a")
	r.wantMounts(a.StagingPath(r.Node), 1)
}

func TestMountThatDidNothingIsNoOK(t *testing.T) {
	r := start(t)
	r.stub("mount", "exit 0")
	harness.WantCode(t, r.Volume(t, harness.Claim{}).Stage(r.once, r.Node), codes.Internal, "nothing is mounted")
}

func TestLostStagingMountIsNotPublished(t *testing.T) {
	r := start(t)
	v := r.Volume(t, harness.Claim{})
	first := v.Mount(t, r.Node)
	first.Write(t, "data")
	harness.Must(t, unix.Unmount(v.MountPoint(r.Node), 0))
	second := v.Target(r.Node, harness.Pod{Name: "second"})
	harness.WantCode(t, second.Publish(r.once), codes.FailedPrecondition, "stage it again")
	harness.Must(t, errors.Join(v.Stage(r.once, r.Node), second.Publish(r.once)))
	second.Want(t, "data")
}

func TestNewDeviceReplacesTheDeadMount(t *testing.T) {
	r := start(t)
	renamed, old := r.disk(small, harness.Claim{}, ""), r.disk(small, harness.Claim{}, "")
	target := renamed.Mount(t, r.Node)
	target.Write(t, "the volume")
	target.Unmount(t)

	harness.Must(t, old.Stage(r.once, r.Node))
	old.Context["path"] = renamed.device
	old.Mount(t, r.Node).Want(t, "the volume")
	r.wantMounts(old.StagingPath(r.Node), 1)
}

func TestRawDeviceThatChangedHandsIsNotPublished(t *testing.T) {
	r := start(t)
	d := r.disk(small, harness.Claim{Block: true}, "")
	harness.Must(t, d.Stage(r.once, r.Node))
	// To the kernel, a loop device that shrinks to nothing is as gone as a LUN that was removed.
	r.shell(`truncate -s 0 "$2"; losetup -c $1`, d.device, d.file)
	harness.WantCode(t, d.Target(r.Node, harness.Pod{}).Publish(r.once), codes.FailedPrecondition, "stage it again")
	r.wantProblem(d.Volume, "DeviceMissing")
	r.shell(`truncate -s 16M "$2"; losetup -c $1`, d.device, d.file)
	r.wantProblem(d.Volume, "")
}

func TestUnstageWaitsForTheFilesystemsLastMount(t *testing.T) {
	r := start(t)
	d := r.disk(small, harness.Claim{}, "")
	harness.Must(t, errors.Join(d.Stage(r.once, r.Node), os.Mkdir(r.path("copy"), 0o755), unix.Mount(d.MountPoint(r.Node), r.path("copy"), "", unix.MS_BIND, "")))
	for range 2 {
		harness.WantCode(t, d.Unstage(r.once, r.Node), codes.FailedPrecondition, "still mounted somewhere else", r.path("copy"))
	}
	harness.Must(t, errors.Join(unix.Unmount(r.path("copy"), 0), d.Unstage(r.once, r.Node)))
}

func TestTwoVolumesOnOneDeviceBothUnstage(t *testing.T) {
	r := start(t)
	d := r.disk(small, harness.Claim{}, "")
	twin := r.Static("twin", d.Context, harness.Claim{})
	for _, order := range [][2]*harness.Volume{{d.Volume, twin}, {twin, d.Volume}} {
		harness.Must(t, errors.Join(d.Stage(r.once, r.Node), twin.Stage(r.once, r.Node)))
		harness.Must(t, errors.Join(order[0].Unstage(r.once, r.Node), order[1].Unstage(r.once, r.Node)))
	}
}

func TestGrowthIsConfirmedByTheKernel(t *testing.T) {
	r := start(t)
	d := r.disk(forXFS, harness.Claim{FsType: "xfs"}, "")
	target := d.Mount(t, r.Node)
	harness.WantCode(t, target.Expand(r.once, harness.GiB), codes.Unavailable, "has not grown")
	r.shell(`truncate -s 1G "$2"; losetup -c $1`, d.device, d.file)
	restore := r.stub("xfs_growfs", "exit 0")
	harness.WantCode(t, target.Expand(r.once, harness.GiB), codes.FailedPrecondition, "no bigger")
	restore()
	harness.Must(t, target.Expand(r.once, harness.GiB))
	if usage, err := target.Usage(r.once, csi.VolumeUsage_BYTES); err != nil || usage.GetTotal() < 900*harness.MiB {
		t.Errorf("got %v, %v", usage, err)
	}
}

func TestReadOnlyKeepsTheOtherFlags(t *testing.T) {
	for _, layout := range []string{"image", "directory"} {
		t.Run(layout, func(t *testing.T) {
			r := start(t)
			flags := []string{"nosuid, noexec", "noatime", `context="system_u:object_r:container_file_t:s0:c1,c2"`}
			v := r.Volume(t, harness.Claim{MountFlags: flags, Parameters: map[string]string{"layout": layout}})
			v.Mount(t, r.Node)
			var fs unix.Statfs_t
			harness.Must(t, unix.Statfs(v.Publish(t, r.Node, harness.Pod{Name: "reader", ReadOnly: true}).Path, &fs))
			if want := int64(unix.ST_RDONLY | unix.ST_NOSUID | unix.ST_NOEXEC | unix.ST_NOATIME); fs.Flags&want != want {
				t.Errorf("the flags are %#x", fs.Flags)
			}
		})
	}
}

func TestSubPathMayBeAFileOrASocket(t *testing.T) {
	r := start(t)
	v := r.Volume(t, harness.Claim{})
	whole := v.Mount(t, r.Node)
	harness.Must(t, errors.Join(os.WriteFile(whole.Path+"/file", []byte("text"), 0o600), unix.Mknod(whole.Path+"/socket", unix.S_IFSOCK|0o600, 0)))
	file := v.Publish(t, r.Node, harness.Pod{Name: "file", ReadOnly: true, Context: map[string]string{"subPath": "file"}})
	harness.WantData(t, r.Node.Machine, file.Path, 0, []byte("text"))
	if err := os.WriteFile(file.Path, nil, 0o600); !errors.Is(err, unix.EROFS) {
		t.Errorf("a write gave %v", err)
	}
	if info, err := os.Stat(v.Publish(t, r.Node, harness.Pod{Name: "socket", Context: map[string]string{"subPath": "socket"}}).Path); err != nil || info.Mode().Type() != os.ModeSocket {
		t.Errorf("got %v, %v", info, err)
	}
	misspelt := v.Target(r.Node, harness.Pod{Name: "misspelt", Context: map[string]string{"subPth": "file"}})
	harness.WantCode(t, misspelt.Publish(r.once), codes.InvalidArgument, "subPath")
}

func TestMissingParentNamesTheKubeletDir(t *testing.T) {
	r := start(t)
	v := r.Volume(t, harness.Claim{})
	harness.Must(t, v.Stage(r.once, r.Node))
	target := v.Target(r.Node, harness.Pod{})
	target.Path = r.path("pods/1/mount")
	harness.WantCode(t, target.Publish(r.once), codes.FailedPrecondition, "--kubelet-dir")
	if _, err := os.Stat(r.path("pods")); err == nil {
		t.Error("the parents were made")
	}
}

func TestPodCallsStartNoProcessAndReadNoMountTable(t *testing.T) {
	r := start(t)
	volumes := []*harness.Volume{r.Volume(t, harness.Claim{}), r.Volume(t, harness.Claim{Block: true})}
	for _, v := range volumes {
		harness.Must(t, v.Stage(r.once, r.Node))
	}
	stop := r.trace("-e", "trace=%file")
	for _, v := range volumes {
		target := v.Publish(t, r.Node, harness.Pod{ReadOnly: true})
		_, err := target.Usage(r.once, csi.VolumeUsage_BYTES)
		harness.Must(t, errors.Join(err, target.Publish(r.once), target.Unpublish(r.once)))
	}
	if trace := stop(); !strings.Contains(trace, "umount2(") || strings.Contains(trace, "execve(") || strings.Contains(trace, "/mountinfo") || strings.Contains(trace, `/mounts"`) {
		t.Error(trace)
	}
}

func TestSecretsInFlagsAndContextsGoNoFurther(t *testing.T) {
	r := start(t)
	v := r.Volume(t, harness.Claim{MountFlags: []string{"x-token=" + canary}, Secrets: map[string]string{"key": canary}})
	v.Context = map[string]string{"csi.storage.k8s.io/serviceAccount.tokens": canary}
	restore := r.stub("mount", `echo "$@" >&2; exit 32`)
	harness.WantCode(t, v.Stage(r.once, r.Node), codes.Internal, "x-token=***")
	restore()
	v.Mount(t, r.Node)
	r.WantNoSecret(t, "the state directory", r.shell(`cd "$1"; cat node.json volumes/* mounts/*`, r.Node.StateDir))
}

func TestMountsWhoseRecordsAreLostCanBeRemoved(t *testing.T) {
	for _, block := range []bool{false, true} {
		t.Run(fmt.Sprint("block=", block), func(t *testing.T) {
			r := start(t)
			v := r.Volume(t, harness.Claim{Block: block})
			target := v.Mount(t, r.Node)
			r.shell(`cd "$1"; rm -r volumes mounts`, r.Node.StateDir)
			r.Node.Restart(t)
			target.Unmount(t)
			r.wantMounts(filepath.Dir(target.Path), 0)
			harness.Must(t, v.Delete(r.once))
		})
	}
}
