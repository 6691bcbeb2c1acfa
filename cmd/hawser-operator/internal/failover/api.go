package failover

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fencing"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// pods lists the pods on the node.
func (f *failover) pods(ctx context.Context) ([]corev1.Pod, error) {
	return kube.List[corev1.Pod](ctx, f.client.Pods(""), metav1.ListOptions{FieldSelector: "spec.nodeName=" + f.name})
}

// attachment reads a volume's attachment to the node.
func (f *failover) attachment(ctx context.Context, volumeID string) (*storagev1.VolumeAttachment, error) {
	name := fencing.AttachmentName(volumeID, wellknown.NetworkDriver, f.name)
	return f.client.StorageV1().VolumeAttachments().Get(ctx, name, metav1.GetOptions{})
}

// patchNode merges a patch into the node. A patch with a resourceVersion fails if the node has changed.
func (f *failover) patchNode(ctx context.Context, p kube.Fields, subresource ...string) error {
	node, err := kube.MergePatch(ctx, f.client.CoreV1().Nodes(), f.name, p, subresource...)
	if err == nil {
		f.node = node
	}
	return err
}
