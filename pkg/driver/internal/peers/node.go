package peers

import (
	"context"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// maxAnswerBytes leaves room for a node's whole inventory.
const maxAnswerBytes = 256 << 20

// Node is a controller's connection to a node, from the first beat until the node falls silent.
// It is a grpc.ClientConnInterface, whose calls fail with a fault.Unavailable when that happens.
type Node struct {
	Name, Address string

	instance   string
	pausesPods bool
	conn       *grpc.ClientConn
	// life ends with the connection, and has the reason as its cause.
	life context.Context
}

// Alive reports whether the connection still stands.
func (n *Node) Alive() bool { return n.life.Err() == nil }

// Invoke makes a call, by the deadline of the operation's own caller: a node plans its answers by that.
func (n *Node) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	if deadline, ok := operation.CallerDeadline(ctx); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	return n.Explain(n.conn.Invoke(ctx, method, request, reply, options...))
}

// NewStream starts a streaming call. The caller passes the stream's errors through Explain.
func (n *Node) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := n.conn.NewStream(ctx, desc, method, options...)
	return stream, n.Explain(err)
}

// Explain names the node in a call's error, and keeps the node's code. The codes that a broken connection can also
// give become Unavailable, since a sidecar would take them to mean that nothing was made.
func (n *Node) Explain(err error) error {
	switch given := status.Convert(err); given.Code() {
	case codes.OK:
		return nil
	case codes.Unavailable, codes.Canceled, codes.Unknown, codes.Internal:
		if !n.Alive() {
			return silent(n.Name, context.Cause(n.life))
		}
		return operation.Relayed(fault.Unavailable.Errorf("node %s: %s", n.Name, given.Message()))
	default:
		return operation.Relayed(refusal{status.Newf(given.Code(), "node %s: %s", n.Name, given.Message())})
	}
}

// refusal is a node's answer. Unlike gRPC's own errors, its text is the message alone.
type refusal struct{ status *status.Status }

func (r refusal) Error() string              { return r.status.Message() }
func (r refusal) GRPCStatus() *status.Status { return r.status }

func unreachable(err error) error {
	return fault.Unavailable.Errorf("%s", status.Convert(err).Message())
}

func silent(node string, cause error) error {
	return fault.Unavailable.Errorf("the node %s does not answer the controller (%v); %w", node, cause, ErrSilent)
}

// Find is Source.Find on the node.
func (n *Node) Find(ctx context.Context, id string) error {
	if _, err := ask(ctx, n.conn, findMethod, id); err != nil {
		return fmt.Errorf("node %s: %w", n.Name, err)
	}
	return nil
}

// Grant returns a ticket with which another node can read a volume or snapshot of this node.
func (n *Node) Grant(ctx context.Context, id string) (Ticket, error) {
	granted, err := ask(ctx, n.conn, grantMethod, id)
	if err != nil {
		return Ticket{}, silent(n.Name, err)
	}
	return Ticket{n.Address, granted.Token}, nil
}
