package snapshots

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
)

// DeletedInUse reports whether a claim was deleted while a pod had it, and stays only until that pod stops.
func DeletedInUse(claim *corev1.PersistentVolumeClaim) bool {
	return claim.DeletionTimestamp != nil && slices.Contains(claim.Finalizers, "kubernetes.io/pvc-protection") &&
		!slices.Contains(claim.Finalizers, mover.Finalizer)
}

// Create creates a VolumeSnapshot from NewSnapshot. If the claim is deleted, it creates the content too.
// The snapshot-controller makes none for such a claim, but binds one that has the name it would have given.
func (s Source) Create(
	ctx context.Context, client kube.Client, snapshot *snapshotv1.VolumeSnapshot, claim *corev1.PersistentVolumeClaim,
) (*snapshotv1.VolumeSnapshot, error) {
	deleted := claim.DeletionTimestamp != nil
	// A tenant can name any volume in a claim, and the snapshot-controller will not be there to check the binding.
	if ref := s.volume.Spec.ClaimRef; deleted && (ref == nil || ref.UID != claim.UID) {
		return nil, fmt.Errorf("the claim is deleted, and the volume %s is not bound to it", s.volume.Name)
	}
	made, err := client.Snapshots.VolumeSnapshots(claim.Namespace).Create(ctx, snapshot, metav1.CreateOptions{})
	if err != nil || !deleted {
		return made, err
	}
	_, err = client.Snapshots.VolumeSnapshotContents().Create(ctx, &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: "snapcontent-" + string(made.UID)},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			VolumeSnapshotRef: corev1.ObjectReference{
				APIVersion: snapshotv1.SchemeGroupVersion.String(), Kind: "VolumeSnapshot",
				Namespace: made.Namespace, Name: made.Name, UID: made.UID,
			},
			Driver: s.Class.Driver, VolumeSnapshotClassName: &s.Class.Name, DeletionPolicy: s.Class.DeletionPolicy,
			Source:           snapshotv1.VolumeSnapshotContentSource{VolumeHandle: &s.volume.Spec.CSI.VolumeHandle},
			SourceVolumeMode: s.volume.Spec.VolumeMode,
		},
	}, metav1.CreateOptions{})
	// The snapshot-controller makes the content after all while the claim has an earlier snapshot's finalizer.
	if err == nil || apierrors.IsAlreadyExists(err) {
		return made, nil
	}
	anyVersion := metav1.ObjectMeta{Name: made.Name, UID: made.UID}
	return nil, errors.Join(err, kube.Remove(ctx, client.Snapshots.VolumeSnapshots(made.Namespace), anyVersion))
}

// awaitsBinding reports whether the snapshot's error may only be the snapshot-controller's refusal of a deleted claim,
// which it withdraws when it sees the content that Create made.
func (s Snapshot) awaitsBinding() bool {
	return strings.Contains(s.Failure(), "cannot add finalizer on claim") &&
		time.Since(s.CreationTimestamp.Time).Abs() < time.Minute
}
