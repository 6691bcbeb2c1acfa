package harness

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

// A PodCgroup is a cgroup that is named as kubelet names a pod's. Its processes are in a container's cgroup below it.
type PodCgroup struct {
	UID, Dir string
	machine  *machine.Machine
}

// NewPodCgroup makes a pod's cgroup where a driver on the machine looks by default, until the test ends.
func NewPodCgroup(t testing.TB, m *machine.Machine) *PodCgroup {
	t.Helper()
	return NewPodCgroupIn(t, m, CgroupTop(m))
}

// CgroupTop returns the hierarchy in which a driver on the machine pauses pods by default.
func CgroupTop(m *machine.Machine) string {
	if _, err := m.Stat("/sys/fs/cgroup/cgroup.controllers"); err == nil {
		return "/sys/fs/cgroup"
	}
	return "/sys/fs/cgroup/freezer"
}

// NewPodCgroupIn is NewPodCgroup in the hierarchy that is mounted at top.
func NewPodCgroupIn(t testing.TB, m *machine.Machine, top string) *PodCgroup {
	t.Helper()
	uid, kubepods := NewName("uid"), filepath.Join(top, NewName("hawser")+"-kubepods")
	p := &PodCgroup{UID: uid, Dir: kubepods + "/pod" + uid, machine: m}
	Must(t, m.MkdirAll(p.Dir+"/container"))
	t.Cleanup(func() {
		Eventually(t, func() error { _, err := m.Run("find", kubepods, "-depth", "-type", "d", "-delete"); return err })
	})
	return p
}

// Pod names this pod in a publish, as kubelet does.
func (p *PodCgroup) Pod() Pod {
	return Pod{Name: p.UID, Context: map[string]string{"csi.storage.k8s.io/pod.uid": p.UID}}
}

// Control returns the file that freezes the cgroup.
func (p *PodCgroup) Control() string {
	if _, err := p.machine.Stat(p.Dir + "/freezer.state"); err == nil {
		return p.Dir + "/freezer.state"
	}
	return p.Dir + "/cgroup.freeze"
}

// Paused reports whether the cgroup has been told to freeze.
func (p *PodCgroup) Paused() bool {
	state, _ := p.machine.ReadFile(p.Control())
	return slices.Contains([]string{"1", "FREEZING", "FROZEN"}, strings.TrimSpace(string(state)))
}

// SetPaused freezes or thaws the cgroup, as a program other than Hawser would.
func (p *PodCgroup) SetPaused(t testing.TB, paused bool) {
	t.Helper()
	words := map[bool]string{true: "1", false: "0"}
	if strings.HasSuffix(p.Control(), "state") {
		words = map[bool]string{true: "FROZEN", false: "THAWED"}
	}
	Must(t, p.machine.WriteFile(p.Control(), []byte(words[paused]), 0o600))
}

// A PodProcess runs until Stop, or until the test ends.
type PodProcess struct{ Stop func() }

// Start runs a command in the pod.
func (p *PodCgroup) Start(t testing.TB, args ...string) PodProcess {
	t.Helper()
	enter := []string{"sh", "-ec", `echo 0 >"$0/container/cgroup.procs"; exec "$@"`, p.Dir}
	process, err := p.machine.Start(machine.Command{Args: append(enter, args...)}, "/dev/null")
	Must(t, err)
	stop := sync.OnceFunc(func() {
		p.SetPaused(t, false) // under cgroup v1, a frozen task does not die
		_, err := process.Kill()
		Must(t, err)
	})
	t.Cleanup(stop)
	return PodProcess{stop}
}

// counting gives each number to each directory in turn. It overwrites, appends, creates, removes and overwrites again.
const counting = `for dir; do mkdir -p "$dir/recent"; rm -f "$dir"/recent/*; : >"$dir/log"; done
	n=0; while :; do n=$((n+1)); for dir; do
		printf %012d $n 1<>"$dir/first"; echo $n >>"$dir/log"; : >"$dir/recent/$n"; rm -f "$dir/recent/$((n-2))"
		printf %012d $n 1<>"$dir/last"
	done; done`

// StartCounting starts a writer that never rests or syncs, and whose files show which instant a copy holds.
func (p *PodCgroup) StartCounting(t testing.TB, dirs ...string) PodProcess {
	t.Helper()
	process := p.Start(t, append([]string{"sh", "-ec", counting, "sh"}, dirs...)...)
	Eventually(t, func() error {
		if n, err := readCount(p.machine, dirs[len(dirs)-1]+"/last"); n < 3 {
			return fmt.Errorf("the writer has counted to %d, error %w", n, err)
		}
		return nil
	})
	return process
}

func readCount(m *machine.Machine, path string) (int, error) {
	text, err := m.ReadFile(path)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(text))
}

// Count returns the last number that StartCounting has finished with in a directory.
func Count(t testing.TB, m *machine.Machine, dir string) int {
	t.Helper()
	n, err := readCount(m, dir+"/last")
	Must(t, err)
	return n
}

// WantOneCount ends the test unless the directories are copies, at one instant, of those given to StartCounting.
// It returns the last number that all of them have.
func WantOneCount(t testing.TB, m *machine.Machine, dirs ...string) int {
	t.Helper()
	var steps []int // how far each of the writer's steps has come, in the order in which it takes them
	for _, dir := range dirs {
		first, err := readCount(m, dir+"/first")
		Must(t, err)
		log, err := m.ReadFile(dir + "/log")
		Must(t, err)
		lines := strings.Fields(string(log))
		for i, line := range lines {
			if line != strconv.Itoa(i+1) {
				t.Fatalf("line %d of %s/log is %q", i+1, dir, line)
			}
		}
		paths, err := m.Glob(dir + "/recent/*")
		Must(t, err)
		recent := make([]int, len(paths))
		for i, path := range paths {
			recent[i], _ = strconv.Atoi(filepath.Base(path))
		}
		if slices.Sort(recent); len(recent) < 2 || recent[len(recent)-1]-recent[0] != len(recent)-1 {
			t.Fatalf("%s/recent has %v", dir, recent)
		}
		steps = append(steps, first, len(lines), recent[len(recent)-1], recent[0]+1, Count(t, m, dir))
	}
	last := steps[len(steps)-1]
	if !slices.IsSortedFunc(steps, func(a, b int) int { return b - a }) || steps[0] > last+1 {
		t.Fatalf("the writer's steps were never at %v together", steps)
	}
	return last
}
