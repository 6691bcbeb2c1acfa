package peers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
)

// Package standby says what the messages of these methods mean.
const (
	// standbyMethod takes a controller's call, and gives an answer and then a reply.
	standbyMethod = "Standby"
	// passMethod takes a peer's request, gives a plan, and then carries chunks both ways.
	passMethod = "Pass"
)

const (
	// linger keeps a connection from one pass to the next, since a handshake costs more than an idle pass.
	linger = 2 * time.Minute
	// passWindow is small because a node may receive many passes at once.
	passWindow = 1 << 20
	// probeLimit is how long a node may take to show that it is there.
	probeLimit = 3 * time.Second
)

// Standbys is a node's part in standbys.
type Standbys interface {
	// Control answers a call that Node.Standby has made.
	Control(ctx context.Context, request json.RawMessage) (reply any, err error)
	// Send serves a session that OpenPass has opened. It must check that the controller has asked for the standby.
	Send(ctx context.Context, request json.RawMessage, to PassSession)
}

// PassSession is either end of a pass.
type PassSession struct {
	io.ReadWriter
	// Plan sends the plan on the volumes' node, and receives it on the other. It comes before any chunk.
	Plan func(plan any) error
	// Close also ends a read or a write that waits.
	Close func()
}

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

func (s *Server) standby(request json.RawMessage, stream grpc.ServerStream) error {
	reply, err := s.Standbys.Control(stream.Context(), request)
	if sendErr := stream.SendMsg(answerOf(err)); err != nil || sendErr != nil {
		return sendErr
	}
	return stream.SendMsg(reply)
}

// pass returns as soon as the session is closed, since only that interrupts the stream.
func (s *Server) pass(request json.RawMessage, stream grpc.ServerStream) error {
	ctx, hangUp := context.WithCancel(stream.Context())
	go func() {
		defer hangUp()
		s.Standbys.Send(ctx, request, PassSession{newChunks(impatient{stream, hangUp}), stream.SendMsg, hangUp})
	}()
	<-ctx.Done()
	return nil
}

// impatient hangs up on a peer that has stalled, whose pass would keep others from their turns.
type impatient struct {
	stream messenger
	hangUp func()
}

func (i impatient) SendMsg(message any) error {
	defer time.AfterFunc(stallLimit, i.hangUp).Stop()
	return i.stream.SendMsg(message)
}

func (i impatient) RecvMsg(message any) error {
	defer time.AfterFunc(stallLimit, i.hangUp).Stop()
	return i.stream.RecvMsg(message)
}

// OpenPass asks the node at this address for a pass. The passes from one node share a connection.
func (p *Peers) OpenPass(ctx context.Context, address string, request any) (PassSession, error) {
	lease, release := context.WithCancel(context.Background()) // ctx would keep the whole pass in memory
	ctx, hangUp := context.WithCancel(ctx)
	conn, err := p.borrow(lease, address,
		grpc.WithStaticStreamWindowSize(passWindow), grpc.WithStaticConnWindowSize(copyWindow))
	d := &download{conn: conn}
	if err == nil {
		d.ClientStream, err = open(ctx, conn, passMethod, request)
	}
	if err != nil {
		hangUp()
		release()
		return PassSession{}, unreachable(err)
	}
	context.AfterFunc(ctx, func() { time.AfterFunc(linger, release) })
	return PassSession{newChunks(d), func(plan any) error {
		if err := d.RecvMsg(plan); err != nil {
			return unreachable(err)
		}
		return nil
	}, hangUp}, nil
}

// CheckSilent fails unless nothing answers at the address. If a host accepts or refuses the connection, its kernel
// lives, and so may its pods, however starved or dead Hawser is there.
func (p *Peers) CheckSilent(ctx context.Context, address string) error {
	// A route may be missing for a moment, so the node has all of the limit to show itself.
	dialer := net.Dialer{Deadline: time.Now().Add(probeLimit)}
	for time.Now().Before(dialer.Deadline) {
		conn, err := dialer.DialContext(ctx, "tcp", address)
		if err == nil {
			_ = conn.Close()
		}
		failure, _ := errors.AsType[*net.OpError](err)
		switch {
		case err == nil, errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ECONNRESET):
			return fault.Precondition.Errorf("the node at %s still answers the standby's node, "+
				"so its pods may be running", address)
		case failure == nil || !failure.Timeout() && !errors.Is(err, syscall.EHOSTUNREACH) &&
			!errors.Is(err, syscall.ENETUNREACH):
			return fault.Unavailable.Errorf("the standby's node cannot tell whether %s answers: %w", address, err)
		case !poll.Sleep(ctx, probeLimit/100):
			return ctx.Err()
		}
	}
	return nil
}
