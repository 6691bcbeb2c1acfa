package driver

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/pkg/backends"
)

func (d controllerServer) ControllerPublishVolume(ctx context.Context, req *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	if err := require(given("volume id", req.GetVolumeId()), given("node id", req.GetNodeId()), field{"volume capability", req.GetVolumeCapability() != nil}); err != nil {
		return nil, err
	}
	c, handle, err := d.volumeClass(ctx, req.GetVolumeId(), req.GetVolumeContext())
	if err != nil {
		return nil, err
	}
	a, err := c.access(ctx, req.GetVolumeCapability())
	if err != nil {
		return nil, err
	}
	node, err := parseNodeID(req.GetNodeId())
	attacher, ok := c.store.adapter.(backends.Attacher)
	if err != nil || !ok || c.store.name == "" {
		return &csi.ControllerPublishVolumeResponse{}, err
	}
	secrets, err := c.store.secrets(ctx, req.GetSecrets())
	if err != nil {
		return nil, err
	}
	if err := d.locks.lock(ctx, req.GetVolumeId()); err != nil {
		return nil, err
	}
	// The request's own readonly is ignored, as the spec allows: it is one pod's wish, and the attachment serves them all.
	attachment, err := attacher.Attach(ctx, backends.AttachRequest{
		Ref: backends.Ref{Handle: handle, Secrets: secrets}, Node: node, Access: a.Access, Params: c.params,
	})
	return &csi.ControllerPublishVolumeResponse{PublishContext: attachment}, err
}

func (d controllerServer) ControllerUnpublishVolume(ctx context.Context, req *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	return &csi.ControllerUnpublishVolumeResponse{}, unlessNotFound(d.detach(ctx, req))
}

// detach pays no heed to the request's reason: the backend shows whether the node has let go.
func (d *Driver) detach(ctx context.Context, req *csi.ControllerUnpublishVolumeRequest) error {
	if err := require(given("volume id", req.GetVolumeId())); err != nil {
		return err
	}
	s, _, err := d.find(ctx, volumeID, req.GetVolumeId())
	if err != nil || !has[backends.Attacher](s) {
		return err
	}
	var node backends.Node
	if req.GetNodeId() != "" {
		if node, err = parseNodeID(req.GetNodeId()); err != nil {
			return err
		}
	}
	_, ref, err := d.claim(ctx, volumeID, req.GetVolumeId(), req.GetSecrets())
	if err != nil {
		return err
	}
	fenced, err := s.adapter.(backends.Attacher).Detach(ctx, ref, node)
	if fenced {
		d.metrics.fences.WithLabelValues(s.name).Inc()
		klog.InfoS("Cut off a node that had not let go", "volume", req.GetVolumeId(), "node", node.Name)
	}
	return err
}
