//go:build lab

package nfs_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
)

// The first guest has cgroup v2 for the driver to look at, and the second has v1.
var cgroupMounts = []struct{ script, top string }{
	{`mkdir /run/cgroup; mount -t cgroup2 cgroup /run/cgroup`, "/run/cgroup"},
	{`mkdir -p /run/cgroup/freezer; mount -t cgroup -o freezer cgroup /run/cgroup/freezer`, "/run/cgroup/freezer"},
}

// mapping writes 1 to the files a and b through mappings that it keeps. It then makes the file $1, and once the file $2
// exists, gives a and b each number in turn. It never syncs or closes them.
const mapping = `cd "$0"; truncate -s 4096 a b
	both() { printf 'mmap 0\nmwrite -S %d 0 1\nmmap 1\nmwrite -S %d 0 1\n' $1 $1; }
	{ printf 'open a\nmmap -w 0 4096\nopen b\nmmap -w 0 4096\n'; both 1; echo "open -f $1"
	until [ -e "$2" ]; do sleep 0.2; done
	n=1; while :; do n=$(((n+1)%256)); both $n; sleep 0.05; done; } | xfs_io`

func TestAShareInUseOnTwoNodesIsCopiedAtOneInstant(t *testing.T) {
	onEachVersion(t, func(t *testing.T, version string) {
		e, guests := newExport(t), lab.Nodes(t, 1, 2)
		setup := e.setup(t, version)
		setup.Channel = harness.Direct
		first := []string{"nice", "-n", "-19"} // the writers would take most of an emulated processor
		setup.Controller.Wrapper = first
		for i, guest := range guests {
			guest.AtBoot(t, cgroupMounts[i].script)
			setup.Nodes[i].Env, setup.Nodes[i].Wrapper = []string{"HAWSER_CGROUP=/run/cgroup"}, first
		}
		d := harness.Start(t, setup)
		v := d.Volume(t, harness.Claim{Mode: harness.ReadWriteMany})
		var pods []*harness.PodCgroup
		var paths []string
		for i, node := range d.Nodes {
			pod := harness.NewPodCgroupIn(t, node.Machine, cgroupMounts[i].top)
			must(t, v.Stage(t.Context(), node))
			pods, paths = append(pods, pod), append(paths, v.Publish(t, node, pod.Pod()).Path)
		}
		d.AwaitNodes(t)
		// snapshot returns the copy's directory on the server, and what a and b hold there.
		snapshot := func() (dir string, a, b byte) {
			t.Helper()
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			taken, err := v.Snapshot(harness.Once(ctx), "")
			must(t, err)
			id := taken.GetSnapshotId()
			dir = e.dir() + "/.hawser/snapshots/" + id[strings.LastIndex(id, ":")+1:] + "/0"
			both := harness.Shell(t, machine.Local, `od -An -N1 -tx1 "$1/a"; od -An -N1 -tx1 "$1/b"`, dir)
			_, err = fmt.Sscanf(strings.Join(strings.Fields(both), " "), "%x %x", &a, &b)
			must(t, err)
			return dir, a, b
		}

		written, resume := d.Node.Dir+"/written", d.Node.Dir+"/resume"
		pods[0].Start(t, "sh", "-ec", mapping, paths[0], written, resume)
		harness.Eventually(t, func() error { _, err := d.Node.Machine.Stat(written); return err })
		if _, a, b := snapshot(); a != 1 || b != 1 {
			t.Errorf("the copy has %d and %d for pages that only the node had cached", a, b)
		}

		must(t, d.Node.Machine.WriteFile(resume, nil, 0o600))
		for i, pod := range pods {
			pod.StartCounting(t, paths[i]+"/"+pod.UID)
		}
		for range 2 {
			before := harness.Count(t, d.Node.Machine, paths[0]+"/"+pods[0].UID)
			dir, a, b := snapshot()
			harness.WantOneCount(t, machine.Local, dir+"/"+pods[1].UID)
			if got := harness.WantOneCount(t, machine.Local, dir+"/"+pods[0].UID); got < before || a-b > 1 {
				t.Errorf("the copy ends at %d after %d was written, and its mapped files hold %d and %d", got, before, a, b)
			}
			if pods[0].Paused() || pods[1].Paused() {
				t.Fatal("a pod is still paused")
			}
		}
	})
}
