package server

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	// shortLimit ends work that only talks to a store. longLimit is for what may copy, erase or check a whole volume.
	shortLimit = 5 * time.Minute
	longLimit  = 24 * time.Hour
)

// A change is not cut short when its caller leaves.
var (
	shortQuery  = operation.Spec{Limit: shortLimit}
	longQuery   = operation.Spec{Limit: longLimit}
	shortChange = operation.Spec{Limit: shortLimit, Detached: true}
	longChange  = operation.Spec{Limit: longLimit, Detached: true}
)

// methods has each method that is not a shortQuery.
var methods = map[string]operation.Spec{
	csi.Controller_CreateVolume_FullMethodName:                   longChange,
	csi.Controller_DeleteVolume_FullMethodName:                   longChange,
	csi.Controller_CreateSnapshot_FullMethodName:                 longChange,
	csi.Controller_DeleteSnapshot_FullMethodName:                 longChange,
	csi.Controller_ControllerPublishVolume_FullMethodName:        shortChange,
	csi.Controller_ControllerUnpublishVolume_FullMethodName:      shortChange,
	csi.Controller_ControllerExpandVolume_FullMethodName:         shortChange,
	csi.Controller_ControllerModifyVolume_FullMethodName:         shortChange,
	csi.GroupController_CreateVolumeGroupSnapshot_FullMethodName: longChange,
	csi.GroupController_DeleteVolumeGroupSnapshot_FullMethodName: longChange,
	csi.SnapshotMetadata_GetMetadataAllocated_FullMethodName:     longQuery,
	csi.SnapshotMetadata_GetMetadataDelta_FullMethodName:         longQuery,
	csi.Node_NodeStageVolume_FullMethodName:                      longChange,
	csi.Node_NodeUnstageVolume_FullMethodName:                    shortChange,
	csi.Node_NodePublishVolume_FullMethodName:                    shortChange,
	csi.Node_NodeUnpublishVolume_FullMethodName:                  shortChange,
	deleteHoldingMethod:                      longChange,
	csi.Node_NodeExpandVolume_FullMethodName: longChange,
}

func (d *Driver) interceptUnary(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	var response any
	err := d.runner.Await(ctx, d.specOf(info.FullMethod, request), func(ctx context.Context) (err error) {
		if log := klog.FromContext(ctx).V(5); log.Enabled() {
			log.Info("Request", "request", loggable(request))
		}
		response, err = handler(ctx, request)
		return err
	})
	if err != nil {
		return nil, statusOf(err)
	}
	return response, nil
}

func (d *Driver) interceptStream(
	server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	return statusOf(d.runner.Run(stream.Context(), d.specOf(info.FullMethod, nil), func(ctx context.Context) error {
		return handler(server, callStream{stream, ctx})
	}))
}

type callStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s callStream) Context() context.Context { return s.ctx }

func (d *Driver) specOf(fullMethod string, request any) operation.Spec {
	spec, listed := methods[fullMethod]
	if !listed {
		spec = shortQuery
	}
	spec.Name, spec.Subject, spec.Secrets = path.Base(fullMethod), subjectOf(request), secretsOf(request)
	if r, ok := request.(interface{ GetVolumeId() string }); ok { // so that even a refusal at the door names the store
		if name, _, _ := catalog.VolumeID.Parse(r.GetVolumeId()); d.catalog.Named(name) != nil {
			spec.Store = name
		}
	}
	return d.observed(spec)
}

// observed has the work logged and counted when it ends.
func (d *Driver) observed(spec operation.Spec) operation.Spec {
	spec.Ended = func(op *operation.Operation, err error) {
		err = statusOf(err)
		d.metrics.observe(op, status.Code(err))
		logCall(op, spec.Detached || op.Background, status.Convert(err))
	}
	return spec
}

func logCall(op *operation.Operation, changes bool, outcome *status.Status) {
	level := klog.Level(4)
	switch code := outcome.Code(); {
	case code != codes.OK && code != codes.Aborted:
		level = 0
	case changes:
		level = 2
	}
	if log := klog.V(level); log.Enabled() {
		_, subject := op.About()
		log.InfoS("Call", "method", op.Name, "code", outcome.Code(), "took", time.Since(op.Began),
			"about", cmp.Or(outcome.Message(), subject))
	}
}

// background runs work that no CSI caller asked for, and logs its failure.
func (d *Driver) background(ctx context.Context, name string, work func(context.Context) error) {
	if err := d.runner.Run(ctx, operation.Spec{Name: name, Limit: shortLimit, Background: true}, work); err != nil {
		klog.ErrorS(err, "Background work failed", "method", name)
	}
}

func valuesOf(secrets backends.Secrets) []string { return slices.Collect(maps.Values(secrets)) }
