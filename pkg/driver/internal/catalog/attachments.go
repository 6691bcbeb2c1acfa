package catalog

import (
	"context"

	"github.com/hawser-csi/hawser/internal/base/apiserver"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/fencing"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// attacherKey is where external-attacher notes the node's id before it calls, so also for an attach that failed.
const attacherKey = "csi.alpha.kubernetes.io/node-id"

// Attachments finds holders in Kubernetes' VolumeAttachments, which every replica of the controller can read.
type Attachments struct {
	Driver string
	// ServiceAccountDir has a pod's token and ca.crt. If it is empty, nothing is read.
	ServiceAccountDir string
}

type volumeAttachment struct {
	Metadata struct{ Annotations map[string]string }
	Status   struct{ AttachmentMetadata map[string]string }
}

// Identities returns those under which Kubernetes had the volume attached to the node.
func (a Attachments) Identities(ctx context.Context, s *Store, id string, node backends.Node) ([]backends.Node, error) {
	if a.ServiceAccountDir == "" || node.Name == "" || !Has[backends.Identifier](s) {
		return nil, nil
	}
	name := fencing.AttachmentName(id, a.Driver, node.Name)
	var found volumeAttachment
	err := apiserver.Get(ctx, a.ServiceAccountDir, "/apis/storage.k8s.io/v1/volumeattachments/"+name, &found)
	if err != nil {
		return nil, fault.Unavailable.Errorf("the VolumeAttachment %s, which says whom to cut off, cannot be read; "+
			"check the controller's service account and its way to the API server: %w", name, err)
	}
	var identities []backends.Node
	tried, given := found.Metadata.Annotations[attacherKey], found.Status.AttachmentMetadata[fencing.NodeIDKey]
	for _, text := range []string{tried, given} {
		if identity, err := ParseNodeID(text); err == nil {
			identities = append(identities, identity)
		}
	}
	return identities, nil
}
