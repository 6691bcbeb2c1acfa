package status

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/fencing"
)

// checkNodes reports the nodes that have been failed over, and the lost nodes to which claims are bound.
// It returns the names of the latter.
func (s *collector) checkNodes() (lost map[string]bool) {
	for _, node := range s.nodes {
		if slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == fencing.TaintKey }) {
			s.add("node "+node.Name, "FailedOver",
				"start it, or restore its network, and the taint goes by itself; kubectl describe node "+node.Name+
					" shows the failover",
				"its pods were moved away, and it takes none until it has let go of their volumes")
		}
	}
	held, lost := map[kube.Home][]string{}, map[string]bool{}
	for _, c := range s.bound {
		if home := s.homes.HomeOf(c.volume); home.Lost() {
			held[home], lost[home.Name] = append(held[home], c.about()), true
		}
	}
	for home, claims := range held {
		otherwise := "otherwise kubectl hawser recover " + home.Name + " shows which claims it can bring back and " +
			"from when, and does so with --apply; delete no claim by hand, since the disk may have its last copy"
		if home.Node == nil {
			s.add("node "+home.Name, "NodeGone",
				"if its disk survives, join it to the cluster again under that name; "+otherwise,
				"its Node is deleted, and its disk has the data of %s", driverpod.Some(claims))
		} else {
			since := kube.Readiness(home.Node).LastTransitionTime
			if since.IsZero() {
				since = home.Node.CreationTimestamp
			}
			s.add("node "+home.Name, "NodeLost", "start the node and its kubelet, or restore its network; "+otherwise,
				"it has not been ready for %s, and its disk has the data of %s", age(since.Time), driverpod.Some(claims))
		}
	}
	return lost
}

// checkSnapshotHomes reports the plain snapshots that Kubernetes shows as ready, though their Node is deleted.
func (s *collector) checkSnapshotHomes() {
	exists, stranded := map[string]bool{}, map[string][]string{}
	for _, node := range s.nodes {
		exists[csiid.NodeSuffix(node.Name)] = true
	}
	for _, content := range s.contents {
		_, handle, _ := csiid.Snapshot.Parse(content.ID())
		if home, named := csiid.HomeOf(handle); named && !exists[home.Suffix] && content.DeletionTimestamp == nil {
			ref := content.Spec.VolumeSnapshotRef
			stranded[home.Name] = append(stranded[home.Name], ref.Namespace+"/"+ref.Name)
		}
	}
	for node, names := range stranded {
		s.add("node "+node, "SnapshotsLost", "if its disk survives, join it to the cluster again under that name; "+
			"only if the disk is destroyed, kubectl -n NAMESPACE delete volumesnapshot NAME, and then the "+
			"VolumeSnapshotContent if its policy is Retain",
			"its Node is deleted, so these snapshots cannot be restored, though they show as ready: %s",
			driverpod.Some(names))
	}
}
