package server

import (
	"context"
	"fmt"
	"path"
	"runtime/debug"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// interceptUnary answers by the caller's deadline whatever the work is doing.
// Work that changes something goes on, so that a retry finds it done.
func (d *Driver) interceptUnary(
	callerCtx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	ctx, c := d.begin(callerCtx, info.FullMethod, request)
	var response any
	done := make(chan error, 1)
	go func() {
		defer c.cancel()
		done <- d.run(c, func() (err error) {
			response, err = handler(ctx, request)
			return err
		})
	}()
	select {
	case err := <-done:
		return response, err
	case <-callerCtx.Done():
		return nil, c.status(fmt.Errorf("%s is still running: %w", c.method, callerCtx.Err()))
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return response, err
	case <-time.After(time.Second): // else it is stuck in the kernel
		took := time.Since(c.began).Round(time.Second)
		return nil, c.status(fault.Unavailable.Errorf("%s has not finished after %s", c.method, took))
	}
}

func (d *Driver) interceptStream(
	server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	ctx, c := d.begin(stream.Context(), info.FullMethod, nil)
	defer c.cancel()
	return d.run(c, func() error { return handler(server, callStream{stream, ctx}) })
}

type callStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s callStream) Context() context.Context { return s.ctx }

// begin starts the bookkeeping of a call, and returns the context for its work.
func (d *Driver) begin(ctx context.Context, fullMethod string, request any) (context.Context, *call) {
	c := &call{method: path.Base(fullMethod), subject: subjectOf(request), began: time.Now()}
	c.secrets.learnRequest(request)
	if r, ok := request.(interface{ GetVolumeId() string }); ok { // so that even a refusal at the door names the store
		name, _, _ := volumeID.parse(r.GetVolumeId())
		c.concerns(d.storeNamed(name))
	}
	if c.changes() {
		ctx = context.WithoutCancel(ctx)
	}
	ctx, c.cancel = context.WithTimeout(ctx, c.limit())
	d.calls.add(c)
	ctx = c.context(ctx)
	if log := klog.FromContext(ctx).V(5); log.Enabled() {
		log.Info("Request", "request", loggable(request))
	}
	return ctx, c
}

// run does a call's work, survives its panics, and ends its bookkeeping.
func (d *Driver) run(c *call, work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			klog.ErrorS(nil, "Panic", "method", c.method, "stack", string(debug.Stack()))
			err = fmt.Errorf("a bug in Hawser stopped this call; please report it with the driver's log: %v", cause)
		}
		d.locks.release(c)
		d.calls.remove(c)
		err = c.status(err)
		d.metrics.observe(c, status.Code(err))
		c.log(err)
	}()
	return work()
}
