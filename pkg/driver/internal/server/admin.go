package server

import (
	"context"
	"encoding/json"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/admin"
	"github.com/hawser-csi/hawser/pkg/driver/internal/route"
)

// registerAdmin adds the methods of package adminapi, each of which runs as a CSI call does.
func (d *Driver) registerAdmin(server grpc.ServiceRegistrar) {
	var methods route.AdminServer = adminServer{d.Admin, d}
	if d.Router != nil {
		methods = route.Admin{AdminServer: methods, Router: d.Router}
	}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: adminapi.Service, Methods: append(d.standbyMethods(),
		answering(adminapi.GetStatus, methods.Status),
		answering(adminapi.CheckTargets, methods.CheckTargets),
		answering(adminapi.SurveyBackups, d.Copies.Targets.Survey),
		answering(adminapi.ListInventory, methods.Inventory),
		answering(adminapi.DescribeItems, methods.Describe),
		answering(adminapi.DeleteItem, methods.Delete),
		answering(adminapi.Trim, d.trim),
	)}, nil)
}

// adminServer adds the one method that changes something to those that report.
type adminServer struct {
	*admin.Admin
	driver *Driver
}

func (a adminServer) Delete(ctx context.Context, req adminapi.DeleteRequest) (none struct{}, err error) {
	handlers := controllerServer{Driver: a.driver}
	kind := csiid.KindOf(req.ID)
	store, _, _ := kind.Parse(req.ID)
	switch s := handlers.Catalog.Named(store); {
	case handlers.Mode == config.ModeNode:
		err = fault.Unsupported.Errorf("only a controller deletes")
	case s != nil && !s.ReachableIn(handlers.Mode):
		err = fault.Invalid.Errorf("the request does not say which node has %q", req.ID)
	case kind == csiid.Snapshot:
		_, err = handlers.DeleteSnapshot(ctx, &csi.DeleteSnapshotRequest{SnapshotId: req.ID})
	default:
		_, err = handlers.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: req.ID})
	}
	return none, err
}

func (d *Driver) trim(ctx context.Context, req adminapi.TrimRequest) ([]adminapi.Trimmed, error) {
	if d.Mode == config.ModeController {
		return nil, fault.Unsupported.Errorf("only a node trims")
	}
	return d.Trimmer.Now(ctx, req)
}

func answering[Q, A any](method adminapi.Method, answer func(context.Context, Q) (A, error)) grpc.MethodDesc {
	handle := func(ctx context.Context, request *wrapperspb.BytesValue) (any, error) {
		var question Q
		if err := json.Unmarshal(request.GetValue(), &question); err != nil {
			return nil, fault.Invalid.Errorf("the question cannot be read; use the plugin of this release: %w", err)
		}
		reply, err := answer(ctx, question)
		if err != nil {
			return nil, err
		}
		text, err := json.Marshal(reply)
		return wrapperspb.Bytes(text), err
	}
	info := &grpc.UnaryServerInfo{FullMethod: method.Path()}
	return grpc.MethodDesc{MethodName: string(method), Handler: func(
		_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor,
	) (any, error) {
		request := &wrapperspb.BytesValue{}
		if err := decode(request); err != nil {
			return nil, err
		}
		return intercept(ctx, request, info, func(ctx context.Context, _ any) (any, error) {
			return handle(ctx, request)
		})
	}}
}
