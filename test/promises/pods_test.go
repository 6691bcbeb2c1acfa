package promises

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// onEachCgroupVersion runs a test with the top of each hierarchy that can freeze. A hybrid machine has both.
func onEachCgroupVersion(t *testing.T, test func(t *testing.T, top string)) {
	t.Parallel()
	found := false
	for top, sign := range map[string]string{
		"/sys/fs/cgroup": "cgroup.controllers", "/sys/fs/cgroup/unified": "cgroup.controllers", "/sys/fs/cgroup/freezer": "tasks",
	} {
		if _, err := os.Stat(filepath.Join(top, sign)); err == nil {
			found = true
			t.Run(filepath.Base(top), func(t *testing.T) { test(t, top) })
		}
	}
	if !found {
		t.Fatal("this machine has no cgroup freezer")
	}
}

// podRig is a server with a store of its own, and a pod that has a directory in it.
type podRig struct {
	rig
	pool, metrics string
	pod           *harness.PodCgroup
	target        *harness.Target
}

func startWithPod(t *testing.T, top string) *podRig {
	t.Parallel()
	r := &podRig{pool: filepath.Join(harness.Dir(t), "pool"), metrics: harness.FreeAddress()}
	harness.Shell(t, machine.Local, `mkdir "$1"; truncate -s 1G "$1.img"; mkfs.ext4 -q "$1.img"; mount -o loop "$1.img" "$1"`, r.pool)
	t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(r.pool)) })
	r.rig = rig{t: t, once: harness.Once(t.Context()), Driver: harness.Start(t, harness.Setup{
		Config: "stores: {disk: {backend: local, path: " + r.pool + "}}", Parameters: directoryLayout,
		Nodes: []harness.Host{{
			Env: []string{"HAWSER_CGROUP=" + strings.TrimSuffix(top, "/freezer")}, Args: []string{"--http-endpoint", r.metrics},
		}},
	})}
	r.pod = harness.NewPodCgroupIn(t, machine.Local, top)
	r.target = r.mount(harness.Claim{})
	return r
}

func (r *podRig) mount(claim harness.Claim) *harness.Target {
	v := r.Volume(r.t, claim)
	harness.Must(r.t, v.Stage(r.t.Context(), r.Node))
	return v.Publish(r.t, r.Node, r.pod.Pod())
}

func (r *podRig) restore(claim harness.Claim, snapshot string) string {
	claim.FromSnapshot = snapshot
	return r.Volume(r.t, claim).Mount(r.t, r.Node).Path
}

func (r *podRig) hasPaused(outcome string) bool {
	return strings.Contains(harness.Metrics(r.t, r.metrics), `hawser_freezes_total{outcome="`+outcome)
}

// A writer that a busy machine starves needs no pause, so the tests go on until there has been one.
const triesForAPause = 50

func TestADirectoryInUseIsCopiedAtOneInstant(t *testing.T) {
	onEachCgroupVersion(t, func(t *testing.T, top string) {
		r := startWithPod(t, top)
		r.target.Write(t, "idle")
		_, err := r.target.Volume.Snapshot(r.once, "")
		if harness.Must(t, err); r.hasPaused("") {
			t.Error("a pod that wrote nothing was paused")
		}
		r.pod.StartCounting(t, r.target.Path)
		for try := 0; try < 3 || !r.hasPaused("clean"); try++ {
			before := harness.Count(t, machine.Local, r.target.Path)
			taken, err := r.target.Volume.Snapshot(r.once, "")
			harness.Must(t, err)
			if got := harness.WantOneCount(t, machine.Local, r.restore(harness.Claim{}, taken.GetSnapshotId())); got < before {
				t.Errorf("the copy ends at %d, and %d was written before it", got, before)
			}
			if r.pod.Paused() || try == triesForAPause {
				t.Fatalf("after %d copies, whether the pod is paused is %t", try+1, r.pod.Paused())
			}
		}
		clone := r.Volume(t, harness.Claim{FromVolume: r.target.Volume.ID})
		harness.WantOneCount(t, machine.Local, clone.Mount(t, r.Node).Path)
	})
}

func TestAGroupOfDirectoriesAndAnImageInUseIsOneInstant(t *testing.T) {
	onEachCgroupVersion(t, func(t *testing.T, top string) {
		r := startWithPod(t, top)
		claims := []harness.Claim{{}, {Parameters: map[string]string{"layout": "image"}}, {}}
		targets := []*harness.Target{r.target, r.mount(claims[1]), r.mount(claims[2])}
		r.pod.StartCounting(t, targets[0].Path, targets[1].Path, targets[2].Path)
		group, err := r.SnapshotGroup(r.once, "", targets[0].Volume.ID, targets[1].Volume.ID, targets[2].Volume.ID)
		harness.Must(t, err)
		var copies []string
		for i, target := range targets {
			for _, member := range group.GetSnapshots() {
				if member.GetSourceVolumeId() == target.Volume.ID {
					copies = append(copies, r.restore(claims[i], member.GetSnapshotId()))
				}
			}
		}
		harness.WantOneCount(t, machine.Local, copies...)
	})
}

// holdInPause returns once a snapshot has paused the pod, and keeps the server from going on until resume.
func (r *podRig) holdInPause() (ended <-chan error, resume func() string) {
	return r.slowPauses("300s")
}

// slowPauses returns once a snapshot has paused the pod. The server waits after each freeze and thaw, until resume.
func (r *podRig) slowPauses(delay string) (ended <-chan error, resume func() string) {
	r.pod.StartCounting(r.t, r.target.Path)
	resume = r.trace("-P", r.pod.Control(), "-e", "trace=write", "-e", "inject=write:delay_exit="+delay)
	r.t.Cleanup(func() { resume() })
	for range triesForAPause {
		result := make(chan error, 1)
		go func() { _, err := r.target.Volume.Snapshot(r.once, ""); result <- err }()
		for len(result) == 0 {
			if time.Sleep(5 * time.Millisecond); r.pod.Paused() {
				return result, resume
			}
		}
		harness.Must(r.t, <-result)
	}
	r.t.Fatal("no snapshot has paused the pod")
	return nil, nil
}

func awaitResumed(t *testing.T, pod *harness.PodCgroup, limit time.Duration) {
	t.Helper()
	began := time.Now()
	for ; pod.Paused(); time.Sleep(5 * time.Millisecond) {
		if time.Since(began) > limit {
			t.Fatalf("the pod is still paused after %v", limit)
		}
	}
	t.Logf("the pod went on after %v", time.Since(began).Round(time.Millisecond))
}

func TestAPodGoesOnWhenItsDriverIsKilled(t *testing.T) {
	onEachCgroupVersion(t, func(t *testing.T, top string) {
		r := startWithPod(t, top)
		ended, resume := r.holdInPause()
		harness.Must(t, r.Node.Process().Signal(syscall.SIGKILL))
		resume()
		<-ended
		awaitResumed(t, r.pod, thawLimit)
		r.Node.AwaitKilled(t)
		r.Node.Start(t)
	})
}

func TestTheNextDriverResumesAPodIfTheWatchdogWasKilledToo(t *testing.T) {
	onEachCgroupVersion(t, func(t *testing.T, top string) {
		r := startWithPod(t, top)
		sidecar := startSidecar(t, r.Node.StateDir)
		ended, resume := r.holdInPause()
		_, err := sidecar.Kill()
		harness.Must(t, errors.Join(err, r.Node.Process().Signal(syscall.SIGKILL)))
		resume()
		<-ended
		if r.Node.AwaitKilled(t); !r.pod.Paused() {
			t.Fatal("nothing was left to resume the pod, yet it runs")
		}
		r.Node.Start(t)
		awaitResumed(t, r.pod, thawLimit)
	})
}

func TestAPodGoesOnWhenItsDriverHangs(t *testing.T) {
	onEachCgroupVersion(t, func(t *testing.T, top string) {
		r := startWithPod(t, top)
		ended, resume := r.holdInPause()
		harness.Must(t, r.Node.Process().Signal(syscall.SIGSTOP))
		defer func() { _ = r.Node.Process().Signal(syscall.SIGCONT) }()
		awaitResumed(t, r.pod, thawLimit)
		harness.Must(t, r.Node.Process().Signal(syscall.SIGCONT))
		resume()
		harness.Must(t, <-ended)
		copies, _ := filepath.Glob(r.pool + "/.hawser/snapshots/*/0")
		for _, dir := range copies {
			harness.WantOneCount(t, machine.Local, dir)
		}
		if len(copies) == 0 || r.pod.Paused() {
			t.Errorf("there are %d copies, and whether the pod is paused is %t", len(copies), r.pod.Paused())
		}
	})
}

func TestAPodGoesOnWhenItsCopyHangs(t *testing.T) {
	r := startWithPod(t, harness.CgroupTop(machine.Local))
	ended, _ := r.slowPauses("1s")
	awaitResumed(t, r.pod, thawLimit) // the first pause only lets the pod's writes land
	for !r.pod.Paused() && len(ended) == 0 {
		time.Sleep(5 * time.Millisecond)
	}
	thaw := harness.Freeze(t, r.pool)
	awaitResumed(t, r.pod, 2*backends.PodPauseLimit)
	thaw()
	harness.WantCode(t, <-ended, codes.FailedPrecondition, "one instant", "10s")
	if !r.hasPaused("timed-out") {
		t.Error("the metric does not count the pause")
	}
}

func TestATaskThatCannotStopHoldsUpNoCopy(t *testing.T) {
	onEachCgroupVersion(t, func(t *testing.T, top string) {
		r := startWithPod(t, top)
		image := r.mount(harness.Claim{Parameters: map[string]string{"layout": "image"}})
		defer harness.Freeze(t, image.Path)()
		r.pod.Start(t, "touch", image.DataPath())
		r.pod.StartCounting(t, r.target.Path)
		for try := 0; !r.hasPaused("clean"); try++ {
			taken, err := r.target.Volume.Snapshot(r.once, "")
			if harness.Must(t, err); try == triesForAPause {
				t.Fatal("no snapshot has paused the pod")
			}
			harness.WantOneCount(t, machine.Local, r.restore(harness.Claim{}, taken.GetSnapshotId()))
		}
	})
}

func TestAPodThatSomeoneElseFrozeStaysFrozen(t *testing.T) {
	onEachCgroupVersion(t, func(t *testing.T, top string) {
		pod := harness.NewPodCgroupIn(t, machine.Local, top)
		pause := pauser(t, pod)
		pod.SetPaused(t, true)
		if lasted, err := pause(time.Hour).End(); !lasted || err != nil || !pod.Paused() {
			t.Errorf("lasted is %t, error %v, paused is %t", lasted, err, pod.Paused())
		}
		borrowed := pause(time.Hour)
		pod.SetPaused(t, false)
		if lasted, err := borrowed.End(); lasted || err != nil {
			t.Errorf("after an early thaw, lasted is %t, error %v", lasted, err)
		}
	})
}

// pauser returns a function that pauses the pod as a driver of its own would.
func pauser(t *testing.T, pod *harness.PodCgroup) func(limit time.Duration) *fsfreeze.PodPause {
	return func(limit time.Duration) *fsfreeze.PodPause {
		state := filepath.Join(harness.Dir(t), harness.NewName("state"))
		harness.Must(t, os.MkdirAll(fsfreeze.Dir(state), 0o700))
		pause, err := fsfreeze.PausePod(state, fsfreeze.Cgroup(pod.Dir), time.Now().Add(limit))
		harness.Must(t, err)
		t.Cleanup(func() { awaitNoMarks(t, state) })
		return pause
	}
}

func TestPausesOfOnePodEndWithTheLastOrAtTheFirstsLimit(t *testing.T) {
	onEachCgroupVersion(t, func(t *testing.T, top string) {
		pod := harness.NewPodCgroupIn(t, machine.Local, top)
		pause := pauser(t, pod)
		end := func(p *fsfreeze.PodPause, want string) {
			t.Helper()
			lasted, err := p.End()
			if got := fmt.Sprint("lasted ", lasted, ", error ", err); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
		}
		first, second := pause(0), pause(time.Hour)
		end(first, "lasted true, error <nil>")
		awaitResumed(t, pod, thawLimit)
		end(second, "lasted false, error <nil>")

		first, second = pause(time.Hour), pause(time.Hour)
		end(first, "lasted true, error <nil>")
		time.Sleep(50 * time.Millisecond) // in which a wrong thaw would come
		end(second, "lasted true, error <nil>")
		if pod.Paused() {
			t.Error("the last pause has left the pod paused")
		}
	})
}
