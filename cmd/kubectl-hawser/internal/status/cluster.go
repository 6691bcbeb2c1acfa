package status

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// stuckAfter is how long an attach or a detach may take before it counts as stuck.
const stuckAfter = 2 * time.Minute

// replaced reports whether a Deployment of the operator has replaced a pod. A pod that was evicted, or is on a lost
// node, can stay for months.
func replaced(pod corev1.Pod) bool {
	component := pod.Labels[wellknown.ComponentLabel]
	return (component == "operator" || component == "operator-failover") &&
		(pod.DeletionTimestamp != nil || kube.Finished(&pod))
}

// checkPods leaves out the pods that a problem of the channel, or one of a lost node, explains.
func (s *collector) checkPods(channel []driverpod.Problem, lost map[string]bool) {
	if len(s.Servers(driverpod.Node)) == 0 {
		s.add("pod hawser-node", "PodNotReady", "see kubectl -n "+s.Namespace+" describe daemonset hawser-node",
			"none runs")
	}
	for _, pod := range s.Pods {
		explained := driverpod.ExplainsPod(channel, &pod) || driverpod.Node.Has(&pod) && lost[pod.Spec.NodeName]
		if why := driverpod.WhyNotReady(&pod); why != "" && !explained {
			s.add("pod "+driverpod.Server{Pod: &pod}.String(), "PodNotReady", driverpod.SeeLogs(&pod), "%s", why)
		}
	}
}

// checkDrivers finds the classes and volumes that no server serves.
func (s *collector) checkDrivers() {
	missing := func(driver string) bool { return wellknown.IsDriver(driver) && !slices.Contains(s.Drivers, driver) }
	for _, class := range s.classes {
		if missing(class.Provisioner) {
			s.add("class "+class.Name, "ClassInvalid", remakeClass(class.Name)+"; local stores have the provisioner "+
				wellknown.LocalDriver+", and the others "+wellknown.NetworkDriver,
				"no store is served by %s", class.Provisioner)
		}
	}
	// A store is missing if any of its driver's servers lacks it.
	servers, configured := map[string]int{}, map[[2]string]int{}
	for _, answer := range s.answers {
		servers[answer.Driver]++
		for _, store := range answer.Stores {
			configured[[2]string{answer.Driver, store.Name}]++
		}
	}
	for _, pv := range s.volumes {
		csi := cmp.Or(pv.Spec.CSI, &corev1.CSIPersistentVolumeSource{})
		store, _, inStore := csiid.Volume.Parse(csi.VolumeHandle)
		if missing(csi.Driver) {
			s.add(nameOfVolume(&pv), "StoreNotConfigured", putStoreBack, "its driver %s is not installed", csi.Driver)
		} else if inStore && configured[[2]string{csi.Driver, store}] < servers[csi.Driver] {
			s.add(nameOfVolume(&pv), "StoreNotConfigured", putStoreBack,
				"its store %s is not configured, so it cannot be mounted again", store)
		}
	}
}

// checkPlacement judges only if every running node has answered, since a store's one node may be the silent one.
func (s *collector) checkPlacement() {
	var seen []adminapi.Status
	for _, answer := range s.answers {
		if answer.Driver == wellknown.LocalDriver && driverpod.Node.Has(answer.Pod) {
			seen = append(seen, answer.Status)
		}
	}
	if len(seen) < len(driverpod.Running(s.Pods, driverpod.Node, wellknown.LocalDriver)) {
		return
	}
	for _, store := range adminapi.UnmatchedStores(seen) {
		s.add("store "+store, "StoreOnNoNode", "correct stores."+store+".nodes in the values, and helm upgrade",
			"%s", adminapi.UnmatchedAdvice)
	}
}

func (s *collector) checkAttachments() {
	for _, a := range s.attachments {
		reason, since, failure := "AttachStuck", a.CreationTimestamp, a.Status.AttachError
		if a.DeletionTimestamp != nil {
			reason, since, failure = "DetachStuck", *a.DeletionTimestamp, a.Status.DetachError
		} else if a.Status.Attached {
			continue
		}
		if !wellknown.IsDriver(a.Spec.Attacher) || failure == nil && time.Since(since.Time) < stuckAfter {
			continue
		}
		about := cmp.Or(s.byVolume[ptr.Deref(a.Spec.Source.PersistentVolumeName, "")], "attachment "+a.Name)
		s.add(about+" on "+a.Spec.NodeName, reason,
			"first cure any problem of its store or of hawser-controller; kubectl -n "+s.Namespace+" logs statefulset/"+
				"hawser-controller -c network shows each try; do not remove the VolumeAttachment's finalizer",
			"for %s: %s",
			age(since.Time), cmp.Or(failure, &storagev1.VolumeError{Message: "nothing has answered"}).Message)
	}
}
