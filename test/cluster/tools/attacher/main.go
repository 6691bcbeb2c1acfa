// Attacher stands in for external-attacher in the test cluster. It takes the same flags from the same
// library, and makes only API calls that external-attacher's published RBAC rules allow.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/accessmodes"
	"github.com/kubernetes-csi/csi-lib-utils/connection"
	"github.com/kubernetes-csi/csi-lib-utils/leaderelection"
	"github.com/kubernetes-csi/csi-lib-utils/rpc"
	"github.com/kubernetes-csi/csi-lib-utils/standardflags"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
)

var timeout = flag.Duration("timeout", 15*time.Second, "time limit of a call to the driver")

type attacher struct {
	driver     string
	controller csi.ControllerClient
	api        kubernetes.Interface
}

func main() {
	klog.InitFlags(nil)
	standardflags.RegisterCommonFlags(flag.CommandLine)
	flag.Parse()

	ctx := context.Background()
	conn := must(connection.Connect(ctx, standardflags.Configuration.CSIAddress, nil))
	config := must(rest.InClusterConfig())
	driver := must(rpc.GetDriverName(ctx, conn))
	a := attacher{driver, csi.NewControllerClient(conn), kubernetes.NewForConfigOrDie(config)}
	run := func(ctx context.Context) { wait.UntilWithContext(ctx, a.syncAll, time.Second) }
	lease := "external-attacher-leader-" + driver
	leaderelection.RunWithLeaderElection(ctx, config, standardflags.Configuration, run, lease, nil, false)
}

func must[T any](value T, err error) T {
	if err != nil {
		klog.Exit(err)
	}
	return value
}

func (a attacher) syncAll(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, *timeout)
	defer cancel()
	list, err := a.api.StorageV1().VolumeAttachments().List(ctx, metav1.ListOptions{})
	if err != nil {
		klog.Error(err)
		return
	}
	for _, va := range list.Items {
		if va.Spec.Attacher != a.driver || va.Status.Attached && va.DeletionTimestamp == nil {
			continue
		}
		if err := a.sync(ctx, &va); err != nil {
			klog.Errorf("%s: %v", va.Name, err)
		}
	}
}

func (a attacher) sync(ctx context.Context, va *storagev1.VolumeAttachment) error {
	pv, err := a.api.CoreV1().PersistentVolumes().Get(ctx, *va.Spec.Source.PersistentVolumeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	node, err := a.nodeID(ctx, va.Spec.NodeName)
	if err != nil {
		return err
	}
	if va.DeletionTimestamp == nil {
		return a.attach(ctx, va, pv, node)
	}
	request := &csi.ControllerUnpublishVolumeRequest{VolumeId: pv.Spec.CSI.VolumeHandle, NodeId: node}
	if _, err := a.controller.ControllerUnpublishVolume(ctx, request); err != nil {
		return err
	}
	return a.patch(ctx, va, `{"metadata":{"finalizers":null}}`)
}

func (a attacher) attach(
	ctx context.Context, va *storagev1.VolumeAttachment, pv *corev1.PersistentVolume, node string,
) error {
	mode, err := accessmodes.ToCSIAccessMode(pv.Spec.AccessModes, true)
	if err != nil {
		return err
	}
	if err := a.patch(ctx, va, `{"metadata":{"finalizers":["hawser.io/test-attacher"]}}`); err != nil {
		return err
	}
	capability := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
		AccessType: &csi.VolumeCapability_Mount{
			Mount: &csi.VolumeCapability_MountVolume{FsType: pv.Spec.CSI.FSType, MountFlags: pv.Spec.MountOptions},
		},
	}
	if pv.Spec.VolumeMode != nil && *pv.Spec.VolumeMode == corev1.PersistentVolumeBlock {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	reply, err := a.controller.ControllerPublishVolume(ctx, &csi.ControllerPublishVolumeRequest{
		VolumeId:         pv.Spec.CSI.VolumeHandle,
		NodeId:           node,
		VolumeContext:    pv.Spec.CSI.VolumeAttributes,
		VolumeCapability: capability,
	})
	if err != nil {
		return err
	}
	status := storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: reply.PublishContext}
	return a.patch(ctx, va, fmt.Sprintf(`{"status":%s}`, must(json.Marshal(status))), "status")
}

func (a attacher) nodeID(ctx context.Context, name string) (string, error) {
	node, err := a.api.StorageV1().CSINodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	i := slices.IndexFunc(node.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == a.driver })
	if i < 0 {
		return "", fmt.Errorf("%s is not registered on %s", a.driver, name)
	}
	return node.Spec.Drivers[i].NodeID, nil
}

func (a attacher) patch(ctx context.Context, va *storagev1.VolumeAttachment, body string, sub ...string) error {
	attachments := a.api.StorageV1().VolumeAttachments()
	_, err := attachments.Patch(ctx, va.Name, types.MergePatchType, []byte(body), metav1.PatchOptions{}, sub...)
	return err
}
