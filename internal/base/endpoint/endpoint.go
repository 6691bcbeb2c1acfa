// Package endpoint serves a program's --http-endpoint, with limits on what any number of clients can consume.
package endpoint

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/hawser-csi/hawser/internal/base/address"
)

const (
	// maxConnections is far above what probes and scrapers open, and far below the descriptors that volumes need.
	maxConnections = 64
	maxHeaderBytes = 32 << 10
)

// Serve adds /healthz to mux, and serves mux until ctx ends.
func Serve(ctx context.Context, listen string, mux *http.ServeMux) error {
	return ServeBoth(ctx, listen, mux, nil)
}

// ServeBoth is Serve for a port that also takes TLS, unless secure is nil. Secure tells a handler which it has got.
func ServeBoth(ctx context.Context, listen string, mux *http.ServeMux, secure *tls.Config) error {
	if err := address.CheckListen(listen); err != nil {
		return fmt.Errorf("--http-endpoint %q is not :PORT or HOST:PORT: %w", listen, err)
	}
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("ok\n")) })
	server := &http.Server{
		Handler: mux, ConnContext: withConn, ConnState: new(connections).track, MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute,
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	listener, err := net.Listen("tcp", listen)
	if err == nil {
		err = server.Serve(eitherListener{listener, secure})
	}
	if !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("--http-endpoint: %w", err)
	}
	return nil
}

// connections makes room for each new connection by closing the one that has been idle the longest.
// If the listener stopped accepting at the limit, other clients could make the liveness probe fail.
type connections struct {
	mu sync.Mutex
	// open is ordered by each connection's last change of state, oldest first.
	open []net.Conn
}

func (c *connections) track(conn net.Conn, state http.ConnState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.Index(c.open, conn); i >= 0 {
		c.open = slices.Delete(c.open, i, i+1)
	} else if state != http.StateNew { // track has closed this connection already
		return
	}
	if state != http.StateClosed {
		c.open = append(c.open, conn)
	}
	if len(c.open) > maxConnections {
		_ = c.open[0].Close()
		c.open = slices.Delete(c.open, 0, 1)
	}
}
