package endpoint

import (
	"bufio"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
)

// handshakeRecord is the first byte of a TLS connection, with which no HTTP request can start.
const handshakeRecord = 0x16

type eitherListener struct {
	net.Listener
	secure *tls.Config
}

func (l eitherListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil || l.secure == nil {
		return conn, err
	}
	// The choice waits for the first read, so that a client that sends nothing holds up no other.
	return &eitherConn{conn, sync.OnceValue(func() net.Conn {
		buffered := bufferedConn{conn, bufio.NewReader(conn)}
		if first, err := buffered.reader.Peek(1); err == nil && first[0] == handshakeRecord {
			return tls.Server(buffered, l.secure)
		}
		return buffered
	})}, nil
}

// eitherConn is plain or TLS, as its client chooses.
type eitherConn struct {
	net.Conn
	chosen func() net.Conn
}

func (c *eitherConn) Read(p []byte) (int, error)  { return c.chosen().Read(p) }
func (c *eitherConn) Write(p []byte) (int, error) { return c.chosen().Write(p) }

type bufferedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

type connKey struct{}

func withConn(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, conn)
}

// Secure reports whether a request came over TLS, and so from a client that the config of ServeBoth accepts.
func Secure(r *http.Request) (secure bool) {
	if conn, ok := r.Context().Value(connKey{}).(*eitherConn); ok {
		_, secure = conn.chosen().(*tls.Conn)
	}
	return secure
}
