//go:build lab

package lvm_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

func inTwoGuests(t *testing.T) harness.Setup {
	lab.Nodes(t, 1, 2)
	s, second := withController(t), lab.Node(t, 2)
	for _, script := range []string{likeAPod, lab.QuickCryptsetup, noUdev + lab.ThinPool} {
		second.AtBoot(t, script)
	}
	onFirst := s.Leftovers
	s.Nodes, s.Leftovers = append(s.Nodes, second.Host()), func() ([]string, error) {
		left, firstErr := onFirst()
		out, err := second.Shell(`lvs --noheadings -o lv_name lab | grep hawser || :`)
		return append(left, strings.Fields(out)...), errors.Join(firstErr, err)
	}
	return s
}

func TestStandbysConform(t *testing.T) {
	conformance.Run(t, conformance.Backend{
		New: inTwoGuests, Features: backend.Features | conformance.Standbys, Only: []string{"Standby"},
	})
}

func TestStormOfStandbys(t *testing.T) { conformance.StandbyStorm(t, inTwoGuests(t), 8) }

func TestStandbysOfIdleVolumesChangeNothingInThePool(t *testing.T) {
	s := inTwoGuests(t)
	s.Config += "  disk: {backend: local, path: /var/lib/standbys}\n"
	s.Parameters = map[string]string{"standbyEvery": "1s", "store": "thin"}
	d, pod := harness.Start(t, s), harness.PodWithUID("db")
	files, raw := d.Volume(t, harness.Claim{}).MountIn(t, pod), d.Volume(t, harness.Claim{Block: true}).MountIn(t, pod)
	files.Write(t, "files")
	raw.Write(t, "first")
	set := []*harness.Volume{files.Volume, raw.Volume}
	changes := func() string { return harness.Shell(t, d.Node.Machine, "vgs --noheadings -o vg_seqno lab") }
	idle := func() error {
		d.AwaitSet(t, set...)
		before := changes()
		for range 3 {
			d.AwaitSet(t, set...)
		}
		if after := changes(); after != before {
			return fmt.Errorf("the volume group has gone from change %s to %s", before, after)
		}
		return nil
	}
	harness.Eventually(t, idle)
	// A write ends the rest, also one that comes and goes between two passes.
	raw.Write(t, "second")
	raw.Unmount(t)
	on := d.AwaitSet(t, set...)
	// A set in two stores falls idle too. Its raw volume must have no pod, since this one has no cgroup to pause.
	set = append(set, d.Volume(t, harness.Claim{Parameters: map[string]string{"store": "disk"}}).MountIn(t, pod).Volume)
	harness.Eventually(t, idle)
	d.Volume(t, raw.Volume.FromStandby(on)).Mount(t, on).Want(t, "second")
	d.Volume(t, files.Volume.FromStandby(on)).Mount(t, on).Want(t, "files")
}

// The snapshot of the last pass pins every block that the pod then overwrites, and the pool has no room for both.
func TestAStandbysSnapshotYieldsToItsPod(t *testing.T) {
	s := inTwoGuests(t)
	node := s.Nodes[0].Machine
	harness.Shell(t, node, noUdev+`lvcreate -q -L 64M -T lab/small`)
	s.Nodes[0].Config, s.Parameters = config("small"), map[string]string{"standbyEvery": "1s"}
	d := harness.Start(t, s)
	pod := d.Volume(t, harness.Claim{Block: true, Size: 40 * harness.MiB}).Mount(t, d.Node)
	harness.Must(t, node.WriteAt(pod.Path, 0, harness.Pattern("old", 40*harness.MiB)))
	on := d.AwaitSet(t, pod.Volume)
	on.Kill(t)
	data := harness.Pattern("new", 40*harness.MiB)
	harness.Must(t, node.WriteAt(pod.Path, 0, data))
	on.Start(t)
	d.AwaitSet(t, pod.Volume)
	harness.WantData(t, on.Machine, d.Volume(t, pod.Volume.FromStandby(on)).Mount(t, on).Path, 0, data)
}
