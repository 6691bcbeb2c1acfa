package peers

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/meeting"
)

const (
	// maxConnections leaves room for the controller beside the nodes that keep standbys, which each keep one.
	maxConnections = 512
	maxReaders     = 8
	maxHeaderBytes = 4 << 10
	// chunkBytes is the largest of the small sizes that gRPC's pool of buffers has.
	chunkBytes = 32 << 10
	// readerLimit is long because a reader makes its volume first.
	readerLimit = 5 * time.Minute
)

// Source is this node's local stores.
type Source interface {
	// Find returns a fault.Elsewhere if the id names another node, and otherwise fails unless this node has it.
	Find(ctx context.Context, id string) error
	// Read returns the contents of a volume or snapshot, or why there are none, as a stream of package transfer.
	Read(ctx context.Context, id string) io.ReadCloser
}

// Server is a node's end of the channel. Services that are registered on it answer only a controller.
type Server struct {
	*grpc.Server
	// Relay answers a session that Peers.Relay opened. It must be set before Listen.
	Relay func(context.Context, io.ReadWriter)
	// Hall has the meetings that a controller's volumes join. It must be set before Listen.
	Hall *meeting.Hall
	// Standbys must be set before Listen.
	Standbys Standbys

	peers    *Peers
	source   Source
	staged   Staged
	hello    beat
	tickets  issuer
	readers  *semaphore.Weighted
	stopping chan struct{}
}

// Interceptors run the calls of the services that are registered on a Server.
type Interceptors struct {
	Unary  grpc.UnaryServerInterceptor
	Stream grpc.StreamServerInterceptor
}

// NewServer returns the server of the node with this name.
func (p *Peers) NewServer(
	node string, source Source, staged Staged, next Interceptors, options ...grpc.ServerOption,
) *Server {
	s := &Server{
		peers: p, source: source, staged: staged, tickets: newIssuer(),
		hello:   beat{Node: node, Instance: rand.Text(), PausesPods: true},
		readers: semaphore.NewWeighted(maxReaders), stopping: make(chan struct{}),
	}
	handshake := &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		own, err := p.identity()
		if err != nil {
			return nil, err
		}
		return own.tlsConfig(), nil
	}}
	s.Server = grpc.NewServer(append(options,
		grpc.Creds(credentials.NewTLS(handshake)), grpc.ConnectionTimeout(askLimit),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		// Each call has a new timeout header, with which the controller would fill a table for every node.
		grpc.HeaderTableSize(0),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: askLimit, Timeout: stallLimit}),
		grpc.UnaryInterceptor(s.guardUnary(next.Unary)), grpc.StreamInterceptor(s.guardStream(next.Stream)))...)
	s.RegisterService(&grpc.ServiceDesc{ServiceName: service, Streams: []grpc.StreamDesc{
		handling(watchMethod, s.watch), handling(findMethod, s.find),
		handling(grantMethod, s.grant), handling(readMethod, s.read), handling(pauseMethod, s.pause),
		handling(relayMethod, s.relay), handling(meetMethod, s.meet),
		handling(standbyMethod, s.standby), handling(passMethod, s.pass),
	}}, nil)
	return s
}

func handling[Q any](method string, handle func(Q, grpc.ServerStream) error) grpc.StreamDesc {
	handler := func(_ any, stream grpc.ServerStream) error {
		var first Q
		if err := stream.RecvMsg(&first); err != nil {
			return err
		}
		return handle(first, stream)
	}
	return grpc.StreamDesc{StreamName: method, Handler: handler, ClientStreams: true, ServerStreams: true}
}

// authorize lets other nodes read, and leaves all else to a controller. A server in mode all has no controller.
func (s *Server) authorize(ctx context.Context, fullMethod string) error {
	switch method, _ := strings.CutPrefix(fullMethod, "/"+service+"/"); {
	case method == readMethod, method == passMethod, method == findMethod && s.peers.mode == config.ModeAll:
		return nil
	case s.peers.mode == config.ModeAll:
		return status.Error(codes.PermissionDenied, "it has no controller; start it with --mode node")
	case !fromController(ctx):
		return status.Error(codes.PermissionDenied, "the caller's certificate lacks the name "+controllerName)
	}
	return nil
}

func (s *Server) guardUnary(next grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if err := s.authorize(ctx, info.FullMethod); err != nil {
			return nil, err
		}
		return next(ctx, request, info, handler)
	}
}

func (s *Server) guardStream(next grpc.StreamServerInterceptor) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		if err := s.authorize(stream.Context(), info.FullMethod); err != nil {
			return err
		}
		if strings.HasPrefix(info.FullMethod, "/"+service+"/") {
			return handler(server, stream)
		}
		return next(server, stream, info, handler)
	}
}

// Listen answers until the server is stopped. The end of ctx ends the heartbeats and the copies,
// which would otherwise hold up a graceful stop.
func (s *Server) Listen(ctx context.Context) error {
	listener, err := net.Listen("tcp", s.peers.listen)
	if err != nil {
		return fmt.Errorf(`peers: key "listen": %w`, err)
	}
	context.AfterFunc(ctx, func() { close(s.stopping) })
	return s.Serve(netutil.LimitListener(listener, maxConnections))
}

var errStopping = status.Error(codes.Unavailable, "Hawser is stopping there")

func (s *Server) watch(_ struct{}, stream grpc.ServerStream) error {
	ticker := time.NewTicker(beatEvery)
	defer ticker.Stop()
	ids, changed := s.staged.IDs()
	listed, next := fingerprints(ids), s.hello
	next.Staged = listed
	for {
		if err := stream.SendMsg(next); err != nil {
			return err
		}
		next = beat{}
		select {
		case <-s.stopping:
			return errStopping
		case <-stream.Context().Done():
			return nil
		case <-ticker.C:
		case <-changed:
			ids, changed = s.staged.IDs()
			if now := fingerprints(ids); !slices.Equal(now, listed) {
				listed, next.Staged = now, now
			}
		}
	}
}

func (s *Server) find(req request, stream grpc.ServerStream) error {
	return stream.SendMsg(answerOf(s.source.Find(stream.Context(), req.ID)))
}

func (s *Server) grant(req request, stream grpc.ServerStream) error {
	return stream.SendMsg(answer{Token: s.tickets.issue(req.ID)})
}

func (s *Server) read(req request, stream grpc.ServerStream) error {
	if s.peers.mode != config.ModeAll && !s.tickets.admits(req.Token, req.ID) {
		return stream.SendMsg(answerOf(fault.Unavailable.Errorf("the controller has not asked for this copy, " +
			"or asked too long ago or before the source's node restarted")))
	}
	if !s.readers.TryAcquire(1) {
		return stream.SendMsg(answerOf(fault.Busy.Errorf("the source's node is sending %d other copies", maxReaders)))
	}
	contents := s.source.Read(stream.Context(), req.ID)
	// A send to a reader that has stalled cannot be interrupted, but need not keep the snapshot or the slot.
	release := sync.OnceFunc(func() { _ = contents.Close(); s.readers.Release(1) })
	defer release()
	stalled := time.AfterFunc(readerLimit, release)
	defer stalled.Stop()
	err := stream.SendMsg(answer{})
	for buffer := make([]byte, chunkBytes); err == nil; stalled.Reset(readerLimit) {
		select {
		case <-s.stopping:
			return errStopping
		default:
		}
		var n int
		if n, err = contents.Read(buffer); err == nil {
			err = stream.SendMsg(mem.BufferSlice{mem.Copy(buffer[:n], mem.DefaultBufferPool())})
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return status.Error(codes.Unavailable, err.Error())
}
