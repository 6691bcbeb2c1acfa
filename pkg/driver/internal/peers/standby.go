package peers

import (
	"context"
	"fmt"
)

// standbyMethod takes a controller's call, and gives an answer and then a reply. Package standby says what they mean.
const standbyMethod = "Standby"

// Standby makes one of package standby's calls on the node. A failure keeps its kind.
func (n *Node) Standby(ctx context.Context, request, reply any) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := open(ctx, n.conn, standbyMethod, request)
	if err != nil {
		return silent(n.Name, err)
	}
	if _, err := receiveAnswer(stream); err != nil {
		return fmt.Errorf("node %s: %w", n.Name, err)
	}
	return n.Explain(stream.RecvMsg(reply))
}
