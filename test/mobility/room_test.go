package mobility

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// mountSmall puts the stores of a node on a filesystem of their own, before that node starts.
func mountSmall(t *testing.T, name, fsType string, mib int) (dir string) {
	t.Helper()
	dir = filepath.Join(harness.Dir(t), "disks-"+name)
	mkfs := map[string]string{"ext4": "mkfs.ext4 -qm0", "xfs": "mkfs.xfs -q"}[fsType]
	shell(t, `mkdir "$1"; truncate -s "$2"M "$1.img"; `+mkfs+` "$1.img"; mount -o loop "$1.img" "$1"`, dir, strconv.Itoa(mib))
	t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(dir)) })
	return dir
}

// small is a node with one store on a small disk, and the backup targets nas and spare.
type small struct {
	node
	t      *testing.T
	target string
}

func startSmall(t *testing.T, fsType string, mib int, keys string, setup harness.Setup) small {
	t.Helper()
	dir := mountSmall(t, "n", fsType, mib)
	_, target := directoryTarget(t)
	spare, secret := t.TempDir(), harness.SecretDir(t, map[string]string{"passphrase": passphrase})
	setup.Config = fmt.Sprintf(`stores: {disk: {backend: local, path: %s/disk, %s}}
backups: {nas: {path: %s, secretDir: %s}, spare: {path: %s, secretDir: %[4]s}}`, dir, keys, target, secret, spare)
	setup.Leftovers = func() ([]string, error) { return harness.LocalContents(dir + "/*") }
	return small{node{harness.Start(t, setup), dir}, t, target}
}

// pod runs on a new raw volume that holds some noise.
func (s small) pod(sizeMiB, dataMiB int64) *harness.Target {
	s.t.Helper()
	pod := s.Volume(s.t, harness.Claim{Block: true, Size: sizeMiB * harness.MiB}).Mount(s.t, s.Node)
	shell(s.t, `dd if=/dev/urandom of="$1" bs=1M count="$2" iflag=fullblock oflag=direct`, pod.Path, fmt.Sprint(dataMiB))
	return pod
}

// files runs on a new directory that holds some noise. Its backups take a full temporary copy.
func (s small) files(dataMiB int64) *harness.Target {
	s.t.Helper()
	pod := s.Volume(s.t, harness.Claim{Parameters: directory, Size: dataMiB * harness.MiB}).Mount(s.t, s.Node)
	shell(s.t, `head -c "$2"M /dev/urandom >"$1/noise"; sync "$1/noise"`, pod.Path, fmt.Sprint(dataMiB))
	return pod
}

// fill has the pods overwrite their whole volumes, all at once and as fast as they can.
func fill(t *testing.T, pods ...*harness.Target) {
	t.Helper()
	var writers errgroup.Group
	for _, pod := range pods {
		writers.Go(func() error {
			_, err := machine.Local.Shell(`dd if=/dev/zero of="$1" bs=1M count="$2" oflag=direct conv=fsync`,
				pod.Path, fmt.Sprint(pod.Volume.Capacity/harness.MiB))
			return err
		})
	}
	harness.Must(t, writers.Wait())
}

// stall stops every upload to the target nas before it has read anything, until resume.
func (s small) stall() (resume func()) {
	ctx, cancel := context.WithCancel(context.Background())
	signal := func(signal syscall.Signal) {
		for _, child := range children(s.t, backup.Store) {
			if line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", child)); strings.Contains(string(line), s.target) {
				_ = syscall.Kill(child, signal) // it may have ended
			}
		}
	}
	var stopper sync.WaitGroup
	stopper.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) { // deriving its key takes a child longer
			signal(syscall.SIGSTOP)
		}
		signal(syscall.SIGCONT)
	})
	resume = func() { cancel(); stopper.Wait() }
	s.t.Cleanup(resume)
	return resume
}

// ask calls CreateSnapshot once, for a backup to nas, which is deleted when the test ends.
func (s small) ask(pod *harness.Target, name string) (*csi.Snapshot, error) {
	reply, err := s.Controller.CreateSnapshot(s.t.Context(), pod.Volume.SnapshotRequest(name, "nas"))
	if id := reply.GetSnapshot().GetSnapshotId(); id != "" {
		s.t.Cleanup(func() { harness.Must(s.t, s.DeleteSnapshot(context.Background(), id)) })
	}
	return reply.GetSnapshot(), err
}

func (s small) begin(pod *harness.Target, name string) {
	s.t.Helper()
	if taken, err := s.ask(pod, name); err != nil || taken.GetReadyToUse() {
		s.t.Fatalf("got %v, error %v; want an upload that has begun", taken, err)
	}
}

func (n node) snapshots() []string {
	found, _ := filepath.Glob(n.dir + "/disk/.hawser/snapshots/*")
	return found
}

func (n node) awaitSnapshots(t *testing.T, want int) {
	t.Helper()
	harness.Eventually(t, func() error {
		if found := n.snapshots(); len(found) != want {
			return fmt.Errorf("the store has the snapshots %q, want %d", found, want)
		}
		return nil
	})
}

func (n node) capacityMiB(t *testing.T) int64 {
	t.Helper()
	reply, err := n.Controller.GetCapacity(t.Context(), &csi.GetCapacityRequest{Parameters: n.Setup.Parameters})
	harness.Must(t, err)
	return reply.GetAvailableCapacity() / harness.MiB
}

func (s small) wantCapacity(mib int64) {
	s.t.Helper()
	if got := s.capacityMiB(s.t); got < mib-2 || got > mib+2 {
		s.t.Errorf("the capacity is %d MiB, and was %d without temporary snapshots", got, mib)
	}
}

func TestManyBackupsToASlowTargetCostNoPodAWrite(t *testing.T) {
	s := startSmall(t, "xfs", 720, "", harness.Setup{})
	var pods []*harness.Target
	for range 8 {
		pods = append(pods, s.pod(72, 40))
	}
	s.stall()
	var calls sync.WaitGroup
	for i, pod := range pods {
		calls.Go(func() { _, _ = s.ask(pod, fmt.Sprint("backup", i)) }) // most must wait
	}
	calls.Wait()
	if taken := s.snapshots(); len(taken) != 2 {
		t.Errorf("%d snapshots were taken, want those of the two backups whose turn it is", len(taken))
	}
	fill(t, pods...)
}

func TestAnUploadYieldsItsRoomToClaimsAndPods(t *testing.T) {
	s := startSmall(t, "xfs", 400, "", harness.Setup{})
	pod := s.pod(140, 100)
	capacity, resume := s.capacityMiB(t), s.stall()
	s.begin(pod, "slow")
	shell(t, `dd if=/dev/zero of="$1" bs=1M count=40 oflag=direct`, pod.Path)
	s.wantCapacity(capacity)
	var held adminapi.Inventory
	s.Node.Ask(t, adminapi.ListInventory, struct{}{}, &held)
	if len(held.Items) != 1 {
		t.Errorf("the search for orphans sees %+v, want the volume alone", held.Items)
	}

	// A claim takes the room on paper, and the backup goes on until pods take it in fact.
	other := s.pod(capacity-2, 1)
	s.awaitSnapshots(t, 1)
	fill(t, pod, other)
	s.awaitSnapshots(t, 0)

	resume()
	other.Unmount(t)
	harness.Must(t, other.Volume.Delete(t.Context()))
	for range 2 {
		_, err := pod.Volume.BackUp(t.Context(), "slow", "nas")
		harness.WantCode(t, err, codes.FailedPrecondition, backup.GivenUp)
		s.Node.Restart(t)
	}
	backUp(t, pod.Volume, "nas")
}

func TestAKeptBaseYieldsItsRoom(t *testing.T) {
	t.Parallel()
	for name, setup := range map[string]harness.Setup{"today's": {}, "left by 0.2.0": {Release: harness.V020}} {
		t.Run(name, func(t *testing.T) {
			s := startSmall(t, "xfs", 400, "", setup)
			pod := s.pod(100, 100)
			capacity := s.capacityMiB(t)
			backUp(t, pod.Volume, "nas")
			if name != "today's" {
				s.Upgrade(t)
			}
			fill(t, pod)
			s.wantCapacity(capacity)
			s.awaitSnapshots(t, 1)
			fill(t, s.pod(capacity-2, 1))
			s.awaitSnapshots(t, 0)
		})
	}
}

func TestAKeptBaseMakesWayForTheNextBackup(t *testing.T) {
	t.Parallel()
	s := startSmall(t, "xfs", 400, "", harness.Setup{})
	pod := s.pod(100, 100)
	backUp(t, pod.Volume, "nas")
	// This leaves the pod all that it can write, and less than a second snapshot would need beside the base.
	shell(t, `fallocate -l $(($(stat -f -c '%a * %S' "$1") - 140 * 1048576)) "$1/log"`, s.dir)
	fill(t, pod)
	s.awaitSnapshots(t, 1)
	harness.Eventually(t, func() error {
		_, err := s.ask(pod, "next")
		return err
	})
}

func TestAStoreThatHasPromisedTooMuchIsStillBackedUp(t *testing.T) {
	t.Parallel()
	for _, fsType := range []string{"ext4", "xfs"} {
		t.Run(fsType, func(t *testing.T) {
			s := startSmall(t, fsType, 400, "", harness.Setup{Release: harness.V020})
			pods := []*harness.Target{s.pod(200, 8), s.pod(200, 8), s.pod(200, 8)}
			s.Upgrade(t)
			s.wantCapacity(0)
			pods[0].Unmount(t)
			pods[0].Volume.Mount(t, s.Node).Write(t, "served")
			backUp(t, pods[0].Volume, "nas")
		})
	}
}

func TestABackupKeepsClearOfMostOfTheReserve(t *testing.T) {
	t.Parallel()
	s := startSmall(t, "ext4", 400, "reserve: 200Mi", harness.Setup{})
	pod := s.files(60)
	leaveFree := func(mib int) {
		shell(t, `rm -f "$1/log"; sync -f "$1"; fallocate -l $(($(stat -f -c '%a * %S' "$1") - $2 * 1048576)) "$1/log"`,
			s.dir, strconv.Itoa(mib))
	}
	leaveFree(261) // only just room
	backUp(t, pod.Volume, "nas")

	leaveFree(205)
	_, err := s.ask(pod, "refused")
	harness.WantCode(t, err, codes.FailedPrecondition, "make room")
	s.awaitSnapshots(t, 0)

	leaveFree(150) // others have taken the reserve
	_, err = pod.Volume.BackUp(t.Context(), "refused", "nas")
	harness.Must(t, err)
}

func TestACopyToAStalledNodeYieldsItsRoom(t *testing.T) {
	mountSmall(t, "a", "ext4", 400)
	p := startPair(t)
	a := small{node: p.a, t: t}
	pod := a.pod(a.capacityMiB(t), 140)
	failed := make(chan error, 1)
	go func() {
		_, err := p.b.Create(harness.Once(t.Context()), harness.Claim{Block: true, FromVolume: pod.Volume.ID, Size: pod.Volume.Capacity})
		failed <- err
	}()
	pid, err := strconv.Atoi(p.b.Node.PID(t))
	harness.Must(t, err)
	for work := []string(nil); len(work) == 0 && len(failed) == 0; time.Sleep(time.Millisecond) {
		work, _ = filepath.Glob(p.a.dir + "/disk/.hawser/work/snap-*")
	}
	harness.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
	resume := sync.OnceFunc(func() { harness.Must(t, syscall.Kill(pid, syscall.SIGCONT)) })
	defer resume()
	a.awaitSnapshots(t, 1)
	fill(t, pod)
	resume()
	if err := <-failed; err == nil {
		t.Error("the copy succeeded without its source")
	}
	wantEmpty(t, p.b.dir+"/*")
}

// A network controller loses its journal whenever its pod is replaced.
func TestACopyClearsItsEarlierSnapshotWithoutTheJournal(t *testing.T) {
	n := startNode(t, "n", "")
	pod := small{node: n, t: t}.pod(64, 64)
	claim := harness.Claim{
		Name: "copy", Block: true, FromVolume: pod.Volume.ID, Size: pod.Volume.Capacity, Parameters: inOther,
	}
	ended := make(chan error, 1)
	go func() {
		_, err := n.Create(harness.Once(t.Context()), claim)
		ended <- err
	}()
	for len(n.snapshots()) == 0 && len(ended) == 0 {
		time.Sleep(time.Millisecond)
	}
	n.Node.Kill(t)
	<-ended
	harness.Must(t, os.RemoveAll(n.Node.StateDir+"/jobs"))
	n.Node.Start(t)
	n.Volume(t, claim)
	if left := n.snapshots(); len(left) > 0 {
		t.Errorf("the store still has the snapshots %q", left)
	}
}

func TestABackupIsNotReadyIfAnotherServerDeletesItsSnapshotMeanwhile(t *testing.T) {
	s := startSmall(t, "xfs", 300, "", harness.Setup{})
	pod := s.pod(16, 16)
	resume := s.stall()
	s.begin(pod, "slow")
	harness.Eventually(t, func() error {
		_, err := machine.Local.Shell(`ls -l /proc/"$1"/fd | grep -q '/snapshots/.*/0$'`, s.Node.PID(t))
		return err
	})
	// The data stays readable, as that of an RBD snapshot may seem to.
	shell(t, `rm "$1"/disk/.hawser/records/snap-*`, s.dir)
	defer func() { shell(t, `rm -rf "$1"/disk/.hawser/snapshots/*`, s.dir) }()
	resume()
	if taken, err := pod.Volume.BackUp(t.Context(), "slow", "nas"); err == nil {
		t.Errorf("got %v, though what is read from a deleted snapshot may be anything", taken)
	}
}

func TestAStalledTargetHoldsUpOnlyItsOwnBackupsWhichCanBeDeleted(t *testing.T) {
	t.Parallel()
	s := startSmall(t, "ext4", 200, "", harness.Setup{})
	pod := s.files(4)
	resume := s.stall()
	s.begin(pod, "first")
	s.begin(pod, "second")
	backUp(t, pod.Volume, "spare")

	// The snapshotter deletes nothing while the code says that the call may still be running.
	_, err := pod.Volume.BackUp(t.Context(), "third", "nas")
	harness.WantCode(t, err, codes.FailedPrecondition, "waiting for others")
	resume()
	s.awaitSnapshots(t, 0)
	pod.Write(t, "in its turn")
	turn := time.Now()
	third, err := pod.Volume.BackUp(t.Context(), "third", "nas")
	harness.Must(t, err)
	if third.GetCreationTime().AsTime().Before(turn) {
		t.Errorf("it is said to be of %v, before its turn", third.GetCreationTime().AsTime())
	}
	s.Volume(t, harness.Claim{Parameters: directory, Size: 8 * harness.MiB, FromSnapshot: third.GetSnapshotId()}).
		Mount(t, s.Node).Want(t, "in its turn")
}

func TestSnapshotsDoNotPileUpWhileUploadsFail(t *testing.T) {
	s := startSmall(t, "ext4", 200, "", harness.Setup{})
	harness.Must(t, syscall.Mount("nas", s.target, "tmpfs", 0, "size=2M")) // the target keeps 1 MiB in reserve
	defer func() { harness.Must(t, syscall.Mount("nas", s.target, "tmpfs", syscall.MS_REMOUNT, "size=64M")) }()
	t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(s.target)) })
	pod := s.files(4)
	for i := range 4 {
		s.begin(pod, fmt.Sprint("backup", i))
		_, err := pod.Volume.BackUp(t.Context(), fmt.Sprint("backup", i), "nas")
		harness.WantCode(t, err, codes.FailedPrecondition)
	}
	_, err := s.ask(pod, "one more")
	harness.WantCode(t, err, codes.FailedPrecondition, "4 earlier backups")
	s.awaitSnapshots(t, 4)
}
