package server

import (
	"context"
	"encoding/json"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/operator"
)

const deleteHoldingMethod = "/" + operator.Service + "/" + string(operator.DeleteHolding)

// registerOperator adds the questions of package operator, each of which runs as a CSI call does.
func (d *Driver) registerOperator(server *grpc.Server) {
	server.RegisterService(&grpc.ServiceDesc{ServiceName: operator.Service, Methods: []grpc.MethodDesc{
		answering(operator.GetStatus, d.status),
		answering(operator.ListHoldings, d.listHoldings),
		answering(operator.DescribeHoldings, d.describeHoldings),
		answering(operator.DeleteHolding, d.deleteHolding),
	}}, nil)
}

func answering[Q, A any](method operator.Method, answer func(context.Context, Q) (A, error)) grpc.MethodDesc {
	handle := func(ctx context.Context, request any) (any, error) {
		var question Q
		if err := json.Unmarshal(request.(*wrapperspb.BytesValue).GetValue(), &question); err != nil {
			return nil, fault.Invalid.Errorf("the question cannot be read; use the plugin of this release: %w", err)
		}
		reply, err := answer(ctx, question)
		if err != nil {
			return nil, err
		}
		text, err := json.Marshal(reply)
		return wrapperspb.Bytes(text), err
	}
	info := &grpc.UnaryServerInfo{FullMethod: "/" + operator.Service + "/" + string(method)}
	return grpc.MethodDesc{MethodName: string(method), Handler: func(
		_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor,
	) (any, error) {
		request := &wrapperspb.BytesValue{}
		if err := decode(request); err != nil {
			return nil, err
		}
		return intercept(ctx, request, info, handle)
	}}
}
