package server

import (
	"cmp"
	"context"
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// cleanPath checks a path that the driver is to mount on.
func cleanPath(name, path string) (string, error) {
	if err := require(given(name, path)); err != nil {
		return "", err
	}
	if !filepath.IsAbs(path) || filepath.Clean(path) == "/" || strings.ContainsRune(path, 0) {
		return "", fault.Invalid.Errorf("the %s %q is not an absolute path below the root", name, path)
	}
	return filepath.Clean(path), nil
}

// lockPath checks and locks a volume and the path that the call mounts or unmounts.
func (d *Driver) lockPath(ctx context.Context, id, name, path string) (string, error) {
	path, err := cleanPath(name, path)
	if err := cmp.Or(require(given("volume id", id)), err); err != nil {
		return "", err
	}
	path = d.Node.AsRecorded(id, path)
	return path, operation.Lock(ctx, id, path)
}

func (d nodeServer) NodeStageVolume(
	ctx context.Context, req *csi.NodeStageVolumeRequest,
) (*csi.NodeStageVolumeResponse, error) {
	path, err := d.lockPath(ctx, req.GetVolumeId(), "staging path", req.GetStagingTargetPath())
	if err != nil {
		return nil, err
	}
	err = d.stage(ctx, req, path)
	return &csi.NodeStageVolumeResponse{}, d.Node.UncertainIfPartial(req.GetVolumeId(), path, err)
}

func (d nodeServer) stage(ctx context.Context, req *csi.NodeStageVolumeRequest, path string) error {
	u, err := volumeUseOf(ctx, d.Catalog, req, req.GetPublishContext())
	if err != nil {
		return recast(err, fault.Unsupported, fault.Precondition)
	}
	ref, err := u.Store.Ref(ctx, u.handle, req.GetSecrets())
	if err != nil {
		return err
	}
	encryption := node.Encryption{Keys: u.Store.Keys(req.GetSecrets()), AllowDiscards: u.AllowDiscards}
	if u.KeyService != "" {
		if encryption.KeyService, err = d.Catalog.KeyService(u.KeyService); err != nil {
			return err
		}
	}
	err = d.Node.Stage(ctx, node.StageRequest{
		ID: req.GetVolumeId(), Store: u.Store.Name, Backend: u.Store.Backend, Path: path,
		Node:    filepath.Join(d.Cluster, d.NodeName),
		Claim:   catalog.ClaimIn(req.GetVolumeContext()),
		Storage: volumes.StorageOf(ctx, u.Store, u.handle), Filesystem: u.access.filesystem,
		Device: u.Traits.Device, Encrypted: u.Encrypted, Encryption: encryption,
		Connect: backends.ConnectRequest{
			Ref: ref, Access: u.access.Access, Params: u.Params, Attachment: req.GetPublishContext(),
			MountFlags: u.access.filesystem.Flags,
		},
	})
	if err == nil { // in case the record was lost, or the PersistentVolume has been written anew
		claim := catalog.ClaimIn(req.GetVolumeContext())
		if err := d.Wants.Note(ctx, req.GetVolumeId(), u.StandbyEvery, claim, ""); err != nil {
			klog.FromContext(ctx).Error(err, "The volume may get no standby")
		}
	}
	return recast(err, fault.Elsewhere, fault.NotFound)
}

func (d nodeServer) NodeUnstageVolume(
	ctx context.Context, req *csi.NodeUnstageVolumeRequest,
) (*csi.NodeUnstageVolumeResponse, error) {
	path, err := d.lockPath(ctx, req.GetVolumeId(), "staging path", req.GetStagingTargetPath())
	if err != nil {
		return nil, err
	}
	_, storage, err := volumes.Find(ctx, d.Catalog, d.Node, req.GetVolumeId())
	if fault.NotFound.Ignore(err) != nil {
		return nil, err
	}
	return &csi.NodeUnstageVolumeResponse{}, d.Node.Unstage(ctx, req.GetVolumeId(), path, storage)
}

func (d nodeServer) NodePublishVolume(
	ctx context.Context, req *csi.NodePublishVolumeRequest,
) (*csi.NodePublishVolumeResponse, error) {
	target, err := d.lockPath(ctx, req.GetVolumeId(), "target path", req.GetTargetPath())
	if err != nil {
		return nil, err
	}
	err = d.publish(ctx, req, target)
	return &csi.NodePublishVolumeResponse{}, d.Node.UncertainIfPartial(req.GetVolumeId(), target, err)
}

func (d nodeServer) publish(ctx context.Context, req *csi.NodePublishVolumeRequest, target string) error {
	u, err := volumeUseOf(ctx, d.Catalog, req, req.GetPublishContext())
	if err != nil {
		return recast(err, fault.Unsupported, fault.Precondition)
	}
	subPath, err := catalog.ExpandSubPath(u.SubPath, req.GetVolumeContext())
	if err != nil {
		return err
	}
	staging, err := cleanPath("staging path", req.GetStagingTargetPath())
	if err != nil {
		return fault.Precondition.Errorf("%w", err)
	}
	staging = d.Node.AsRecorded(req.GetVolumeId(), staging)
	return d.Node.Publish(ctx, node.PublishRequest{
		ID: req.GetVolumeId(), Staging: staging, Target: target, SubPath: subPath, Flags: u.access.filesystem.Flags,
		Block: u.access.Block, ReadOnly: u.access.ReadOnly || req.GetReadonly(), Exclusive: u.access.exclusive,
		Limit: u.Limit, PodUID: req.GetVolumeContext()[catalog.KubernetesKey+"pod.uid"],
	})
}

func (d nodeServer) NodeUnpublishVolume(
	ctx context.Context, req *csi.NodeUnpublishVolumeRequest,
) (*csi.NodeUnpublishVolumeResponse, error) {
	target, err := d.lockPath(ctx, req.GetVolumeId(), "target path", req.GetTargetPath())
	if err != nil {
		return nil, err
	}
	// A pod may end although its store has left the config.
	_, _, err = volumes.Find(ctx, d.Catalog, d.Node, req.GetVolumeId())
	return &csi.NodeUnpublishVolumeResponse{}, d.Node.Unpublish(ctx, req.GetVolumeId(), target, err == nil)
}

func (d nodeServer) NodeGetVolumeStats(
	ctx context.Context, req *csi.NodeGetVolumeStatsRequest,
) (*csi.NodeGetVolumeStatsResponse, error) {
	if err := require(given("volume id", req.GetVolumeId()), given("volume path", req.GetVolumePath())); err != nil {
		return nil, err
	}
	if _, _, err := volumes.Find(ctx, d.Catalog, d.Node, req.GetVolumeId()); err != nil {
		return nil, err
	}
	usage, raw, err := d.Node.Usage(ctx, req.GetVolumeId(), filepath.Clean(req.GetVolumePath()))
	response := &csi.NodeGetVolumeStatsResponse{
		Usage: []*csi.VolumeUsage{describeAmount(csi.VolumeUsage_BYTES, usage.Bytes)},
	}
	if !raw {
		response.Usage = append(response.Usage, describeAmount(csi.VolumeUsage_INODES, usage.Inodes))
	}
	return response, err
}

func describeAmount(unit csi.VolumeUsage_Unit, amount mounter.Amount) *csi.VolumeUsage {
	return &csi.VolumeUsage{Unit: unit, Total: amount.Total, Used: amount.Used, Available: amount.Available}
}

func (d nodeServer) NodeExpandVolume(
	ctx context.Context, req *csi.NodeExpandVolumeRequest,
) (*csi.NodeExpandVolumeResponse, error) {
	id := req.GetVolumeId()
	if err := cmp.Or(require(given("volume id", id), given("volume path", req.GetVolumePath())),
		operation.Lock(ctx, id, node.ContentsKey(id))); err != nil {
		return nil, err
	}
	s, storage, err := volumes.Find(ctx, d.Catalog, d.Node, id)
	if err != nil {
		return nil, err
	}
	if err := d.findToGrow(ctx, req); err != nil {
		return nil, err
	}
	size, err := d.expandIfLocal(ctx, s, storage.Handle, req.GetCapacityRange())
	if err == nil {
		size, err = d.Node.Grow(ctx, id, size, storage)
	}
	// FailedPrecondition is the one failure after which kubelet starts the pod.
	// It then tries again only at the next mount.
	if d.Node.KeepsPodWaiting(id, err) || permanent(err, req.GetCapacityRange()) {
		err = fault.Precondition.Errorf("%w; the volume serves at its old size, "+
			"and growth is tried again when its pod next starts", err)
	}
	return &csi.NodeExpandVolumeResponse{CapacityBytes: size}, err
}

// findToGrow also accepts a raw volume's staging path. Kubelet names the target that it published last, for as long as
// any pod has the volume, and that target's pod may have gone.
func (d nodeServer) findToGrow(ctx context.Context, req *csi.NodeExpandVolumeRequest) error {
	id := req.GetVolumeId()
	_, _, err := d.Node.Usage(ctx, id, filepath.Clean(req.GetVolumePath()))
	if fault.Of(err) == fault.NotFound {
		if _, raw, _ := d.Node.Usage(ctx, id, filepath.Clean(req.GetStagingTargetPath())); raw {
			return nil
		}
	}
	return err
}

// permanent reports whether a valid expansion request met a failure that a retry will not fix.
func permanent(err error, capacity *csi.CapacityRange) bool {
	code := codeOf(err)
	return code == codes.ResourceExhausted || code == codes.Internal ||
		code == codes.OutOfRange && capacity.GetLimitBytes() == 0
}

// expandIfLocal grows a volume that no controller can reach, and returns the size that the node must see.
func (d *Driver) expandIfLocal(
	ctx context.Context, s *catalog.Store, handle string, capacity *csi.CapacityRange,
) (int64, error) {
	if _, err := sizeFor(capacity, s.Traits.SizeStep, 0, 0); err != nil || !s.NodeLocal() {
		return capacity.GetRequiredBytes(), err
	}
	return d.expand(ctx, s, backends.Ref{Handle: handle}, capacity, false) // a local store keeps the format
}
