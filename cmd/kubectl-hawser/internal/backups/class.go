package backups

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const (
	fsTypeKey      = "csi.storage.k8s.io/fstype"
	stageSecretKey = "csi.storage.k8s.io/node-stage-secret-name"
)

// findVolume returns the PersistentVolume that the backup was made of, or nil if that has gone.
func (r *reader) findVolume(ctx context.Context) (found *corev1.PersistentVolume, _ error) {
	err := kube.Each(ctx, r.API.Volumes(), metav1.ListOptions{}, func(pv *corev1.PersistentVolume) error {
		if csi := pv.Spec.CSI; csi != nil && csi.VolumeHandle == r.backup.Volume {
			found = pv.DeepCopy()
		}
		return nil
	})
	return found, err
}

// chooseClass takes the class that was asked for, or that of the backup's volume, or else one of the volume's store.
func (r *reader) chooseClass(ctx context.Context, volume *corev1.PersistentVolume) (*storagev1.StorageClass, error) {
	classes, err := kube.All[storagev1.StorageClass](ctx, r.API.Classes())
	if err != nil {
		return nil, err
	}
	classes = slices.DeleteFunc(classes, func(c storagev1.StorageClass) bool { return !wellknown.IsDriver(c.Provisioner) })
	name := r.Class
	if volume != nil {
		name = cmp.Or(name, volume.Spec.StorageClassName)
	}
	i := slices.IndexFunc(classes, func(c storagev1.StorageClass) bool { return c.Name == name })
	if i < 0 && r.Class != "" {
		return nil, fmt.Errorf("--class: %.253q is not one of Hawser's classes; see kubectl get storageclasses", r.Class)
	} else if i < 0 {
		i = slices.IndexFunc(classes, func(c storagev1.StorageClass) bool { return fits(c, r.backup) })
	}
	if i < 0 {
		return nil, errors.New("the backup's own class is not known; give --class with one that can hold its form, " +
			formOf(r.backup))
	}
	return &classes[i], nil
}

func fits(class storagev1.StorageClass, b backup.Backup) bool {
	id, _ := backup.ParseID(b.ID)
	p := params.New(class.Parameters)
	files := strings.EqualFold(p.String("layout", ""), "directory")
	return len(class.OwnerReferences) == 0 && strings.EqualFold(p.String("store", ""), id.Store) &&
		p.Bool("encrypted", false) == b.Encrypted && (class.Provisioner != wellknown.LocalDriver || files == b.Files)
}

// unwanted are the parameters that would keep or copy the temporary volume, or hide a part of it.
var unwanted = []string{"ondelete", "subdir", "standbyevery", "restorefrom", "subpath"}

// temporaryClass returns a changed copy of a class that does not suit the temporary claim, and nil for one that does.
// The claim's volume must go with the claim, and needs the passphrase of the backup's own claim.
func temporaryClass(
	class *storagev1.StorageClass, b backup.Backup, volume *corev1.PersistentVolume,
) *storagev1.StorageClass {
	changed := class.DeepCopy()
	changed.ObjectMeta, changed.ReclaimPolicy = metav1.ObjectMeta{}, new(corev1.PersistentVolumeReclaimDelete)
	original := strings.NewReplacer("${pvc.name}", b.Claim, "${pv.name}", b.PersistentVolume)
	for key, value := range class.Parameters {
		switch {
		case slices.Contains(unwanted, strings.ToLower(strings.TrimSpace(key))):
			delete(changed.Parameters, key)
		case key == fsTypeKey:
			changed.Parameters[key] = cmp.Or(b.Filesystem, value)
		case key == stageSecretKey && strings.Contains(value, "${") && volume != nil &&
			volume.Spec.StorageClassName == class.Name && volume.Spec.CSI.NodeStageSecretRef != nil:
			changed.Parameters[key] = volume.Spec.CSI.NodeStageSecretRef.Name
		case strings.HasSuffix(key, "-secret-name"):
			changed.Parameters[key] = original.Replace(value)
		}
	}
	deletes := ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete) == corev1.PersistentVolumeReclaimDelete
	if deletes && maps.Equal(changed.Parameters, class.Parameters) {
		return nil
	}
	return changed
}
