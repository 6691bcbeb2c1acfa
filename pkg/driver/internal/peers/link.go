package peers

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/poll"
)

// A link is tried again after a quarter of the time for which it has been down, within these bounds.
const shortestPause, longestPause = 20 * time.Millisecond, 3 * time.Second

// controlWindow is static because gRPC would otherwise answer each beat with a ping, to measure the network.
const controlWindow = 1 << 20

// link is one address. The mutex of Nodes guards its fields.
type link struct {
	address string
	// listed is when a lookup last gave the address.
	listed time.Time
	// name is that of the last node to answer there.
	name string
	// node is nil while the link is down, and problem then says why.
	node    *Node
	problem error
	// staged is what the last node to answer there listed.
	staged []fingerprint
}

var (
	errUntried = errors.New("the first attempt to connect has not ended")
	errSilence = fmt.Errorf("nothing came from it for %v", silenceLimit)
)

// handshakeError is the failure of a connection that the node's port accepted.
// TLS 1.3 reports a refused client late, and in several ways.
type handshakeError struct{ error }

// keep connects again and again, until ctx ends or the address has left the config's names.
func (n *Nodes) keep(ctx context.Context, l *link, pause time.Duration) {
	for downSince := time.Now(); poll.Sleep(ctx, pause); {
		answered, err := n.connect(ctx, l)
		if answered {
			downSince = time.Now()
		}
		if ctx.Err() != nil || n.markDown(l, err) {
			return
		}
		pause = min(max(shortestPause, time.Since(downSince)/4), longestPause)
	}
}

// connect returns when the node is lost, with the reason. Closing the connection then fails the calls on it.
func (n *Nodes) connect(ctx context.Context, l *link) (answered bool, _ error) {
	var accepted atomic.Bool
	dialer := grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		accepted.Store(err == nil)
		return socket, err
	})
	// TLS has a read buffer of its own, and a thousand connections make every buffer count.
	conn, err := n.peers.dial(l.address, dialer, grpc.WithReadBufferSize(0), grpc.WithWriteBufferSize(4<<10),
		grpc.WithStaticStreamWindowSize(controlWindow), grpc.WithStaticConnWindowSize(controlWindow),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxAnswerBytes)))
	if err != nil {
		return false, handshakeError{fmt.Errorf("the controller has no certificate: %w", err)}
	}
	defer conn.Close()
	life, end := context.WithCancelCause(ctx)
	silence := time.AfterFunc(silenceLimit, func() { end(errSilence) })
	defer silence.Stop()
	stream, err := open(life, conn, watchMethod, struct{}{})
	for err == nil {
		var received beat
		if err = stream.RecvMsg(&received); err != nil {
			break
		}
		silence.Reset(silenceLimit)
		if received.Staged != nil {
			n.setStaged(l, received.Staged)
		}
		if !answered {
			answered = true
			n.markUp(l, &Node{
				Name: received.Node, Address: l.address, instance: received.Instance, conn: conn, life: life,
				pausesPods: received.PausesPods,
			})
		}
	}
	err = errors.New(status.Convert(err).Message())
	if accepted.Load() && !answered {
		err = handshakeError{err}
	}
	end(err)
	return answered, context.Cause(life)
}

func (n *Nodes) markUp(l *link, node *Node) {
	n.mu.Lock()
	defer n.mu.Unlock()
	klog.V(2).InfoS("Connected to a node", "node", node.Name, "address", l.address)
	n.setProblem(l, nil)
	n.rename(l, node.Name)
	l.node = node
}

// markDown reports whether the link has been dropped.
func (n *Nodes) markDown(l *link, problem error) (dropped bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if l.node != nil || errors.Is(l.problem, errUntried) {
		klog.InfoS("A node does not answer", "node", l.name, "address", l.address, "reason", problem.Error())
	}
	n.setProblem(l, problem)
	l.node = nil
	if n.lookup != nil || time.Since(l.listed) < keepAddress {
		return false
	}
	n.rename(l, "")
	delete(n.links, l.address)
	return true
}

func (n *Nodes) setProblem(l *link, problem error) {
	if errors.Is(l.problem, errUntried) {
		n.untried--
	}
	l.problem = problem
}

func (n *Nodes) rename(l *link, name string) {
	for _, key := range KeysOf(l.name) {
		n.byKey[key] = slices.DeleteFunc(n.byKey[key], func(other *link) bool { return other == l })
		if len(n.byKey[key]) == 0 {
			delete(n.byKey, key)
		}
	}
	l.name = name
	if name == "" {
		return
	}
	for _, key := range KeysOf(name) {
		n.byKey[key] = append(n.byKey[key], l)
	}
}
