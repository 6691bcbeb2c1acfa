package recovery

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// checkFit refuses a class that is known not to take a copy. The driver would refuse it too, but only in the events of
// a claim that stays Pending.
func checkFit(pick Pick, class *storagev1.StorageClass, mode *corev1.PersistentVolumeMode) error {
	if why := whyUnfit(pick, class, ptr.Deref(mode, "") == corev1.PersistentVolumeBlock); why != "" {
		return fmt.Errorf("the %s of %s cannot be restored in the class %s: %s",
			pick.Point.Kind, pick.Claim, class.Name, why)
	}
	return nil
}

func whyUnfit(pick Pick, class *storagev1.StorageClass, raw bool) string {
	encrypts, _ := strconv.ParseBool(Parameter(class, "encrypted"))
	filesystem := cmp.Or(Parameter(class, "csi.storage.k8s.io/fstype"), Parameter(class, "fstype"))
	const cure = "; give restore a --to-class that suits it"
	switch b, driver := pick.Copy, pick.Point.Driver; {
	case driver != "" && driver != class.Provisioner:
		return "only " + driver + " can read it; restore --from a backup target, or restore in place and then move"
	case driver == "" && !wellknown.IsDriver(class.Provisioner):
		return "only Hawser's classes can restore backups" + cure
	case !b.Files && !b.Block && b.Filesystem == "": // its store keeps no format
	case b.Block && !raw || !b.Block && raw:
		return "the claim's volumeMode differs from that of the claim which it was made of"
	case b.Encrypted != encrypts:
		return "only one of the two is encrypted" + cure
	case class.Provisioner == wellknown.LocalDriver && b.Files != (Parameter(class, "layout") == "directory"):
		return "one of the two is for files, and the other for a device" + cure
	case !b.Files && !b.Block && filesystem != "" && filesystem != b.Filesystem:
		return "it holds " + b.Filesystem + ", and not " + filesystem + cure
	}
	return ""
}

// Parameter returns a class's parameter in lower case. Like the driver, it ignores case and surrounding spaces.
func Parameter(class *storagev1.StorageClass, name string) string {
	for key, value := range class.Parameters {
		if strings.EqualFold(strings.TrimSpace(key), name) {
			return strings.ToLower(strings.TrimSpace(value))
		}
	}
	return ""
}
