package harness

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// An RPC is a method of a gRPC client.
type RPC[Request, Reply any] = func(context.Context, Request, ...grpc.CallOption) (Reply, error)

type (
	policyKey struct{}
	policy    func(error) bool
)

// RetryIf returns a context in which a failed call is repeated if again says so.
func RetryIf(ctx context.Context, again func(error) bool) context.Context {
	return context.WithValue(ctx, policyKey{}, policy(again))
}

// Once returns a context in which no call is repeated.
func Once(ctx context.Context) context.Context {
	return RetryIf(ctx, func(error) bool { return false })
}

// Transient reports whether an error leaves the outcome of its call open.
func Transient(err error) bool {
	code := status.Code(err)
	return code == codes.Aborted || code == codes.Unavailable || code == codes.DeadlineExceeded
}

// ErrGaveUp marks the error of a call whose time ran out.
var ErrGaveUp = errors.New("gave up")

// Retry makes a call as an orchestrator does: again and again while its error is Transient,
// for two minutes or until the context ends. Every method of Driver and Volume calls this way.
func Retry[Request, Reply any](ctx context.Context, call RPC[Request, Reply], request Request) (Reply, error) {
	again, ok := ctx.Value(policyKey{}).(policy)
	if !ok {
		again = Transient
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var previous error
	for pause := 10 * time.Millisecond; ; pause = min(pause*2, 500*time.Millisecond) {
		reply, err := call(ctx, request)
		if err != nil && previous != nil && ctx.Err() != nil {
			return reply, fmt.Errorf("%T: %w after: %w", request, ErrGaveUp, previous)
		}
		if err == nil || !again(err) {
			return reply, err
		}
		previous = err
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

// untilReady makes a reply that is not ready a Transient error.
func untilReady[Request, Reply any](call RPC[Request, Reply], ready func(Reply) bool) RPC[Request, Reply] {
	return func(ctx context.Context, request Request, options ...grpc.CallOption) (Reply, error) {
		reply, err := call(ctx, request, options...)
		if err == nil && !ready(reply) {
			err = status.Error(codes.Unavailable, "not ready to use yet")
		}
		return reply, err
	}
}
