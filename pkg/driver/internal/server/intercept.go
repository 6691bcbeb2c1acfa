package server

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/protosanitizer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// A change is not cut short when its caller leaves.
var (
	shortQuery  = operation.Spec{Limit: operation.ShortLimit}
	longQuery   = operation.Spec{Limit: operation.LongLimit}
	shortChange = operation.Spec{Limit: operation.ShortLimit, Detached: true}
	longChange  = operation.Spec{Limit: operation.LongLimit, Detached: true}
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
	adminapi.Trim.Path():                                         longQuery,
	adminapi.SurveyBackups.Path():                                longQuery,
	adminapi.DeleteItem.Path():                                   longChange,
	csi.Node_NodeExpandVolume_FullMethodName:                     longChange,
}

func (d *Driver) interceptUnary(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	var response any
	err := d.Runner.Await(ctx, d.specOf(info.FullMethod, request), func(ctx context.Context) (err error) {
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
	return statusOf(d.Runner.Run(stream.Context(), d.specOf(info.FullMethod, nil), func(ctx context.Context) error {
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
	spec.Name, spec.Subject = path.Base(fullMethod), subjectOf(request)
	if r, ok := request.(interface{ GetSecrets() map[string]string }); ok {
		spec.Secrets = r.GetSecrets()
	}
	if r, ok := request.(interface{ GetVolumeId() string }); ok { // so that an early refusal names the store too
		if name, _, _ := csiid.Volume.Parse(r.GetVolumeId()); d.Catalog.Named(name) != nil {
			spec.Store = name
		}
	}
	spec.Observed = true
	return spec
}

// observe counts and logs an operation that has ended.
func (d *Driver) observe(op *operation.Operation, err error) {
	outcome := status.Convert(statusOf(err))
	store, subject := op.About()
	code, took := outcome.Code(), time.Since(op.Began)
	d.Metrics.Duration.WithLabelValues(op.Name, store, code.String()).Observe(took.Seconds())
	level := klog.Level(4)
	switch {
	case code != codes.OK && code != codes.Aborted:
		level = 0
	case op.Detached || op.Background:
		level = 2
	}
	if log := klog.V(level); log.Enabled() {
		log.InfoS("Call", "method", op.Name, "code", code, "took", took, "about", cmp.Or(outcome.Message(), subject))
	}
}

const hidden = "***"

func subjectOf(request any) string {
	noun, name := "volume", ""
	switch r := request.(type) {
	case interface{ GetVolumeId() string }:
		name = r.GetVolumeId()
	case interface{ GetSourceVolumeId() string }:
		name = r.GetSourceVolumeId()
	case interface{ GetSnapshotId() string }:
		noun, name = "snapshot", r.GetSnapshotId()
	case interface{ GetGroupSnapshotId() string }:
		noun, name = "group", r.GetGroupSnapshotId()
	case interface {
		GetName() string
		GetSourceVolumeIds() []string
	}:
		noun, name = "group", r.GetName()
	case interface{ GetName() string }:
		name = r.GetName()
	}
	if name == "" {
		return ""
	}
	return fmt.Sprintf("%s %.200q", noun, name)
}

// loggable prints a request. protosanitizer hides only the fields marked secret,
// so other fields that may hold a secret are blanked first.
func loggable(request any) fmt.Stringer {
	message, ok := request.(proto.Message)
	if ok {
		message = proto.Clone(message)
		blank(message.ProtoReflect())
	}
	return protosanitizer.StripSecrets(message)
}

func blank(message protoreflect.Message) {
	if mount, ok := message.Interface().(*csi.VolumeCapability_MountVolume); ok && len(mount.MountFlags) > 0 {
		mount.MountFlags = []string{hidden}
	}
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.IsMap():
			value.Map().Range(func(key protoreflect.MapKey, _ protoreflect.Value) bool {
				value.Map().Set(key, protoreflect.ValueOfString(hidden))
				return true
			})
		case field.Message() == nil:
		case field.IsList():
			for i := range value.List().Len() {
				blank(value.List().Get(i).Message())
			}
		default:
			blank(value.Message())
		}
		return true
	})
}
