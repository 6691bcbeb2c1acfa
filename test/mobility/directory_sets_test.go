package mobility

import (
	"testing"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// countIn has one pod write to a volume of each class.
func (n setNode) countIn(cgroup *harness.PodCgroup, pod harness.Pod, classes ...map[string]string) (volumes []*harness.Volume) {
	var paths []string
	for _, class := range classes {
		v := n.Volume(n.t, harness.Claim{Parameters: class})
		harness.Must(n.t, v.Stage(n.t.Context(), n.Node))
		volumes, paths = append(volumes, v), append(paths, v.Publish(n.t, n.Node, pod).Path)
	}
	cgroup.StartCounting(n.t, paths...)
	return volumes
}

func TestASetOfAPodsDirectoriesAndImageIsOneInstant(t *testing.T) {
	n, cgroup := startSetNode(t), harness.NewPodCgroup(t, machine.Local)
	classes := []map[string]string{{"layout": "directory"}, nil, {"layout": "directory", "allowFuzzyCopy": "true"}}
	volumes := n.countIn(cgroup, cgroup.Pod(), classes...)
	taken, err := harness.BackUpSet(t.Context(), "nas", backup.Membership{Node: n.Node.Name}, volumes...)
	harness.Must(t, err)
	n.wantMixed("", taken...)
	var copies []string
	for i, id := range idsOf(taken) {
		copies = append(copies, n.Volume(t, harness.Claim{FromSnapshot: id, Parameters: classes[i]}).Mount(t, n.Node).Path)
	}
	harness.WantOneCount(t, machine.Local, copies...)
}

// The driver is not told the pod's UID, so it cannot pause the writer. A busy machine may starve it, though.
func TestAFuzzyDirectoryIsBackedUpButPassesForNoInstant(t *testing.T) {
	n, cgroup := startSetNode(t), harness.NewPodCgroup(t, machine.Local)
	fuzzy := map[string]string{"layout": "directory", "allowFuzzyCopy": "true"}
	volumes := n.countIn(cgroup, harness.Pod{}, fuzzy, fuzzy)
	taken, err := harness.BackUpSet(t.Context(), "nas", backup.Membership{Node: n.Node.Name}, volumes...)
	harness.Must(t, err)
	var copies []string
	for _, id := range idsOf(taken) {
		copies = append(copies, n.Volume(t, harness.Claim{FromSnapshot: id, Parameters: fuzzy}).Mount(t, n.Node).Path)
	}
	why := backup.WhyMixed(n.records(taken...))
	if t.Logf("the set is mixed because of %q", why); why == "" {
		harness.WantOneCount(t, machine.Local, copies...)
	}
}
