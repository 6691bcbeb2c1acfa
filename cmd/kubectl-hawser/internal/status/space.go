package status

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// nearlyFull is the threshold of the chart's alert HawserVolumeNearlyFull.
const nearlyFull, full = 0.9, 0.99

// checkSpace reports the volumes that are full, and those that lack the size which Kubernetes shows or asks for.
func (s *collector) checkSpace() {
	measured := map[string]adminapi.Filesystem{}
	for _, answer := range s.answers {
		for _, fs := range answer.Filesystems {
			measured[fs.ID] = fs
		}
	}
	for _, c := range s.bound {
		failed := s.checkGrowth(c)
		if fs, staged := measured[c.volume.Spec.CSI.VolumeHandle]; staged {
			s.checkFilesystem(c, fs, failed)
		}
	}
}

// has is the size that the volume is known to have. Its PersistentVolume shows a new size before the node has grown it.
func (c boundClaim) has() int64 { return c.Status.Capacity.Storage().Value() }

func (c boundClaim) growing() bool {
	return c.has() > 0 && c.has() < c.Spec.Resources.Requests.Storage().Value()
}

func (c boundClaim) provisioned() bool { return c.volume.Annotations[wellknown.ProvisionedBy] != "" }

func (c boundClaim) resize(size string) string {
	return fmt.Sprintf(`kubectl patch pvc %s -p '{"spec":{"resources":{"requests":{"storage":"%s"}}}}'`, c.args(), size)
}

func (c boundClaim) moveAway() string {
	if c.volume.Spec.CSI.Driver == wellknown.LocalDriver {
		return "kubectl hawser move " + c.args() + " --to-node NODE"
	}
	return "kubectl hawser move " + c.args() + " --to-class CLASS"
}

// checkGrowth takes a growth that only waits, as for a pod to mount the volume, to be no problem.
func (s *collector) checkGrowth(c boundClaim) (failed bool) {
	if !c.growing() {
		return false
	}
	var failure string
	for _, condition := range c.Status.Conditions {
		switch condition.Type {
		case corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError:
			failure = cmp.Or(condition.Message, string(condition.Type))
		}
	}
	// Older clusters tell only by an event. The controller's failure is past once the PersistentVolume has the size.
	asked, shown := c.Spec.Resources.Requests.Storage().Value(), c.volume.Spec.Capacity.Storage().Value()
	if w := s.warnings[c.UID]; failure == "" && w != nil &&
		(w.Reason == "VolumeResizeFailed" && shown < asked || w.Reason == "FileSystemResizeFailed") {
		failure = w.Message
	}
	if failure == "" {
		return false
	}
	size := "it has " + bounded.Size(c.has())
	cure := "make room in its store; or ask for less, but for more than it has: " + c.resize("SIZE")
	if shown > c.has() {
		size += ", though its PersistentVolume shows " + bounded.Size(shown)
		cure = "make room on its node if the message says that it lacks any, and restart its pod, which grows it anew"
	}
	s.add(c.about(), "GrowthFailed", cure+"; or copy it to where there is room: "+c.moveAway(),
		"%s, and cannot grow to %s: %s", size, bounded.Size(asked), failure)
	return true
}

func (s *collector) checkFilesystem(c boundClaim, fs adminapi.Filesystem, growthFailed bool) {
	total := fs.Used + fs.Available
	// A filesystem's own structures never take half of a volume. A share's size is only a wish.
	short := total < c.has()/2
	if short && c.provisioned() && c.volume.Spec.CSI.Driver == wellknown.LocalDriver {
		s.add(c.about(), "VolumeTooSmall", "copy it to where there is room: "+c.moveAway(),
			"Kubernetes shows %s, but its filesystem holds only %s", bounded.Size(c.has()), bounded.Size(total))
	}
	used, what := float64(fs.Used)/float64(max(1, total)), "space"
	if fs.Inodes > used {
		used, what = fs.Inodes, "inodes"
	}
	if used < nearlyFull {
		return
	}
	reason := "VolumeNearlyFull"
	if used >= full {
		reason = "VolumeFull"
	}
	const mebibyte = 1 << 20
	larger := resource.NewQuantity((c.has()*3/2/mebibyte+1)*mebibyte, resource.BinarySI)
	cure := "grow it: " + c.resize(larger.String())
	switch {
	case short || total > c.has()*5/4 || !c.provisioned():
		cure = "make room on the disk or the export that it lies on, or copy it elsewhere: " + c.moveAway()
	case growthFailed:
		cure = "cure its GrowthFailed"
	case c.growing():
		cure = "it is being grown; kubectl describe pvc " + c.args() + " shows how far that is"
	}
	s.add(c.about(), reason, cure, "%.0f%% of its %s is used, and %s is free", used*100, what, bounded.Size(fs.Available))
}
