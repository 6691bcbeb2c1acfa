package peers

import (
	"context"
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
)

// relayMethod takes nothing, and then carries chunks both ways. Package relay says what they mean.
const relayMethod = "Relay"

// Relay opens a session with the node's relay.Worker, which ends with ctx or when the node falls silent.
// The session has a connection of its own, so that its data does not hold up the node's beats.
func (p *Peers) Relay(ctx context.Context, node *Node) (io.ReadWriteCloser, error) {
	conn, err := p.dial(node.Address,
		grpc.WithStaticStreamWindowSize(copyWindow), grpc.WithStaticConnWindowSize(copyWindow))
	if err != nil {
		return nil, unreachable(err)
	}
	stop := context.AfterFunc(node.life, func() { _ = conn.Close() })
	hangUp := func() error { stop(); return conn.Close() }
	stream, err := open(ctx, conn, relayMethod, struct{}{})
	if err != nil {
		_ = hangUp()
		return nil, unreachable(err)
	}
	return clientSession{newChunks(stream), hangUp}, nil
}

type clientSession struct {
	*chunks
	hangUp func() error
}

func (s clientSession) Close() error { return s.hangUp() }

// relay returns without waiting when the server stops, since only that interrupts the stream.
func (s *Server) relay(_ struct{}, stream grpc.ServerStream) error {
	done := make(chan struct{})
	go func() {
		defer close(done)
		s.Relay(stream.Context(), newChunks(stream))
	}()
	select {
	case <-done:
		return nil
	case <-s.stopping:
		return errStopping
	}
}

type messenger interface {
	SendMsg(message any) error
	RecvMsg(message any) error
}

// chunks is a stream as an io.ReadWriter.
type chunks struct {
	stream   messenger
	received *mem.Reader
}

func newChunks(stream messenger) *chunks { return &chunks{stream, mem.BufferSlice{}.Reader()} }

func (c *chunks) Read(data []byte) (int, error) {
	for c.received.Remaining() == 0 {
		var next mem.BufferSlice
		if err := c.stream.RecvMsg(&next); errors.Is(err, io.EOF) {
			return 0, io.EOF
		} else if err != nil {
			return 0, unreachable(err)
		}
		c.received.Reset(next)
		next.Free()
	}
	return c.received.Read(data)
}

func (c *chunks) Write(data []byte) (n int, _ error) {
	for chunk := range slices.Chunk(data, chunkBytes) {
		if err := c.stream.SendMsg(mem.BufferSlice{mem.Copy(chunk, mem.DefaultBufferPool())}); err != nil {
			return n, unreachable(err)
		}
		n += len(chunk)
	}
	return n, nil
}
