package server

import (
	"context"
	"encoding/json"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/rebuild"
)

// rebuildingServer is in front of the Controller service on the CSI socket. It adds to a request's parameters what
// restoreFrom needs of Kubernetes, which the node that serves the request cannot read.
type rebuildingServer struct {
	csi.ControllerServer
	catalog *catalog.Catalog
	filler  *rebuild.Filler
}

func (s rebuildingServer) CreateVolume(
	ctx context.Context, req *csi.CreateVolumeRequest,
) (reply *csi.CreateVolumeResponse, _ error) {
	class, err := s.catalog.Class(ctx, req.GetParameters())
	if err == nil && class.RestoredFrom != "" {
		return nil, fault.Invalid.Errorf("key %q: Hawser sets it; leave it out of the class", wellknown.RestoredFrom)
	} else if err != nil || class.RestoreFrom == "" || req.GetVolumeContentSource() != nil {
		return s.ControllerServer.CreateVolume(ctx, req)
	}
	claim := catalog.ClaimIn(req.GetParameters())
	asked := rebuild.Request{Name: req.GetName(), Target: class.RestoreFrom, Namespace: claim.Namespace, Claim: claim.Name}
	err = s.filler.Fill(ctx, asked, func(backupID string) (busy bool, err error) {
		if backupID != "" {
			req.Parameters[wellknown.RestoredFrom] = backupID
		}
		reply, err = s.ControllerServer.CreateVolume(ctx, req)
		return codeOf(err) == codes.Aborted, err
	})
	return reply, err
}

// subjectLimit keeps a slow API server from holding up a set of backups.
const subjectLimit = 10 * time.Second

// CreateSnapshot goes on if Kubernetes cannot be read: a backup that says less of its claim is better than none.
func (s rebuildingServer) CreateSnapshot(
	ctx context.Context, req *csi.CreateSnapshotRequest,
) (*csi.CreateSnapshotResponse, error) {
	namespace := req.GetParameters()[catalog.KubernetesKey+"volumesnapshot/namespace"]
	if s.filler.Kubernetes != nil && namespace != "" && params.New(req.GetParameters()).Has("backupTo") {
		reading, cancel := context.WithTimeout(ctx, subjectLimit)
		defer cancel()
		name := req.GetParameters()[catalog.KubernetesKey+"volumesnapshot/name"]
		if subject, err := s.filler.Kubernetes.Subject(reading, namespace, name); err != nil {
			klog.FromContext(ctx).Error(err, "The backup will not record which cluster and namespace it is from")
		} else {
			text, _ := json.Marshal(subject)
			req.Parameters[backup.SubjectKey] = string(text)
		}
	}
	return s.ControllerServer.CreateSnapshot(ctx, req)
}

// rebuildingGroups is to the GroupController service what rebuildingServer is to the Controller service.
type rebuildingGroups struct {
	csi.GroupControllerServer
	kubernetes *rebuild.Kubernetes
}

func (s rebuildingGroups) CreateVolumeGroupSnapshot(
	ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest,
) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	namespace := req.GetParameters()[catalog.KubernetesKey+"volumegroupsnapshot/namespace"]
	if s.kubernetes != nil && namespace != "" && params.New(req.GetParameters()).Has("backupTo") {
		reading, cancel := context.WithTimeout(ctx, subjectLimit)
		defer cancel()
		subjects, err := s.kubernetes.Subjects(reading, namespace, req.GetSourceVolumeIds())
		if err != nil {
			klog.FromContext(ctx).Error(err, "The backups will not record which cluster and claims they are from")
		}
		for volume, subject := range subjects {
			text, _ := json.Marshal(subject)
			req.Parameters[backup.MemberKey(volume)] = string(text)
		}
	}
	return s.GroupControllerServer.CreateVolumeGroupSnapshot(ctx, req)
}

// planFill has the volume filled from the backup that the rebuildingServer chose, if it chose one.
func (c *creation) planFill(req *csi.CreateVolumeRequest) {
	c.fills = c.class.RestoreFrom != "" && req.GetVolumeContentSource() == nil
	if c.fills && c.class.RestoredFrom != "" {
		c.sourceID = c.class.RestoredFrom
		c.planImport()
	}
}
