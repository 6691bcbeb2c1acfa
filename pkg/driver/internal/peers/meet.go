package peers

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/hawser-csi/hawser/pkg/driver/internal/meeting"
)

// meetMethod takes a meetRequest and then meeting.Steps, and gives a meeting.State for each step.
const meetMethod = "Meet"

type meetRequest struct {
	Key    meeting.Key `json:"key"`
	Volume string      `json:"volume"`
}

// meet seats a controller's volume at a meeting of this node's local volumes.
func (s *Server) meet(req meetRequest, stream grpc.ServerStream) error {
	seat := s.Hall.Join(req.Key, req.Volume)
	for {
		var step meeting.Step
		if stream.RecvMsg(&step) != nil {
			step = meeting.Step{Leave: true, Trouble: "the node lost touch with the controller that had " + req.Volume}
		}
		_ = stream.SendMsg(seat(step)) // after a failure, RecvMsg fails too
		if step.Leave {
			return nil
		}
	}
}

// Meet seats a volume at a meeting on the server of a node's local stores, which may have another driver's name.
// The seat of a node that does not answer says that the set is mixed.
func (n *Nodes) Meet(ctx context.Context, node string, key meeting.Key, volume string) meeting.Seat {
	ctx, hangUp := context.WithCancel(ctx)
	var stream grpc.ClientStream
	conn, err := n.localServer(ctx, node)
	if err == nil {
		slow := time.AfterFunc(askLimit, hangUp)
		stream, err = open(ctx, conn, meetMethod, meetRequest{key, volume})
		slow.Stop()
	}
	return func(step meeting.Step) (state meeting.State) {
		if step.Leave {
			defer hangUp()
		}
		if err == nil {
			defer time.AfterFunc(meeting.StepWait+silenceLimit, hangUp).Stop()
			_ = stream.SendMsg(step) // RecvMsg gives the cause of a failure
			err = stream.RecvMsg(&state)
		}
		if err != nil {
			return meeting.State{Mixed: fmt.Sprintf("the controller could not reach the set's local volumes on the node %s: %v",
				node, unreachable(err))}
		}
		return state
	}
}

// localServer returns a connection that lasts at least as long as ctx.
func (n *Nodes) localServer(ctx context.Context, name string) (*grpc.ClientConn, error) {
	node, err := n.Living(ctx, Key(name), name)
	if err != nil {
		return nil, err
	} else if n.peers.localPort == 0 {
		return node.conn, nil
	}
	host, _, _ := net.SplitHostPort(node.Address)
	return n.peers.borrow(ctx, net.JoinHostPort(host, strconv.FormatInt(n.peers.localPort, 10)))
}

// sharedConns has one connection for each address that is in use, since a node accepts only maxConnections.
type sharedConns struct {
	mu     sync.Mutex
	byHost map[string]*sharedConn
}

type sharedConn struct {
	*grpc.ClientConn
	users int
}

func (p *Peers) borrow(ctx context.Context, host string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	all := &p.shared
	all.mu.Lock()
	defer all.mu.Unlock()
	conn := all.byHost[host]
	// A connection that has failed would back off for minutes, and try again with the certificate that it began with.
	if conn == nil || conn.GetState() == connectivity.TransientFailure || conn.GetState() == connectivity.Shutdown {
		dialled, err := p.dial(host, options...)
		if err != nil {
			return nil, err
		}
		if all.byHost == nil {
			all.byHost = map[string]*sharedConn{}
		}
		conn = &sharedConn{ClientConn: dialled}
		all.byHost[host] = conn
	}
	conn.users++
	context.AfterFunc(ctx, func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		if conn.users--; conn.users > 0 {
			return
		} else if all.byHost[host] == conn {
			delete(all.byHost, host)
		}
		_ = conn.Close()
	})
	return conn.ClientConn, nil
}
