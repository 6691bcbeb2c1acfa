package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/node"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

const (
	// drainLimit and stopLimit together fit into a pod's default grace period.
	drainLimit = 20 * time.Second
	stopLimit  = 3 * time.Second
	// maxSocketPath is the room in a sockaddr_un.
	maxSocketPath = 107
)

// Endpoints say where a driver listens.
type Endpoints struct {
	// CSI is unix:///PATH, or just the path.
	CSI string
	// HTTP, if set, is the host and port for /healthz and /metrics.
	HTTP string
	// KubeletDir, if set, is where the driver registers itself.
	KubeletDir string
}

// Serve answers calls until ctx ends, then lets those in flight finish.
func (d *Driver) Serve(ctx context.Context, endpoints Endpoints) error {
	socket, err := socketPath(endpoints.CSI)
	if err != nil {
		return err
	}
	listener, err := listenUnix(socket)
	if err != nil {
		return err
	}
	defer listener.Close()
	d.resumeWriters()
	register := endpoints.KubeletDir != "" && d.options.Mode != ModeController
	if register {
		if err := mounter.CheckPropagation(endpoints.KubeletDir); err != nil {
			return fmt.Errorf("--kubelet-dir: %w; give kubelet's own directory (kubeletDir in the chart), mounted with mountPropagation: Bidirectional", err)
		}
	}
	if err := d.loadNode(); err != nil {
		return err
	}

	server := d.newServer()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return server.Serve(listener) })
	if endpoints.HTTP != "" {
		group.Go(func() error { return d.serveHTTP(ctx, endpoints.HTTP) })
	}
	if register {
		group.Go(func() error { return registrar{name: d.options.Name, endpoint: socket}.run(ctx, endpoints.KubeletDir) })
	}
	klog.InfoS("Serving", "driver", d.options.Name, "version", d.options.Version, "endpoint", socket, "mode", d.options.Mode, "stores", d.storeNames())
	<-ctx.Done()
	d.drain(server)
	if err := group.Wait(); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// resumeWriters ends the pauses of snapshots that were cut short. Devices come first, since a thaw writes to its device.
func (d *Driver) resumeWriters() {
	if d.options.Mode == ModeController {
		return
	}
	for _, s := range d.stores {
		if recoverer, ok := s.adapter.(backends.Recoverer); ok {
			if err := recoverer.Recover(context.Background()); err != nil {
				klog.ErrorS(s.named(err), "A volume may still be paused")
			}
		}
	}
	node.ThawAll(d.options.StateDir)
}

func (d *Driver) loadNode() (err error) {
	if d.options.Mode == ModeController {
		d.node = &node.Node{}
		return nil
	}
	if d.node, err = node.Load(d.options.StateDir); err != nil {
		return err
	}
	if err := d.node.Prepare(); err != nil {
		return fmt.Errorf("--state-dir: %w", err)
	}
	d.saveProfile(d.lastTags())
	return nil
}

func (d *Driver) newServer() *grpc.Server {
	server := grpc.NewServer(grpc.UnaryInterceptor(d.interceptUnary), grpc.StreamInterceptor(d.interceptStream), grpc.MaxRecvMsgSize(maxRequestBytes))
	csi.RegisterIdentityServer(server, identityServer{Driver: d})
	if d.options.Mode == ModeController {
		csi.RegisterNodeServer(server, nodeInfoServer{Driver: d})
	} else {
		csi.RegisterNodeServer(server, nodeServer{nodeInfoServer{Driver: d}})
	}
	if d.options.Mode != ModeNode {
		csi.RegisterControllerServer(server, controllerServer{Driver: d})
		csi.RegisterGroupControllerServer(server, groupServer{Driver: d})
		csi.RegisterSnapshotMetadataServer(server, metadataServer{Driver: d})
	}
	return server
}

// drain waits for work whose callers have left as well. What it has to cut short is safe to retry.
func (d *Driver) drain(server *grpc.Server) {
	klog.InfoS("Stopping")
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		server.GracefulStop()
	}()
	if !d.calls.awaitIdle(drainLimit) {
		d.calls.cancelAll()
		d.calls.awaitIdle(stopLimit)
	}
	select {
	case <-stopped:
	case <-time.After(stopLimit):
		server.Stop()
	}
	d.resumeWriters()
	if err := d.closeStores(); err != nil {
		klog.ErrorS(err, "A store did not close")
	}
}

func (d *Driver) serveHTTP(ctx context.Context, address string) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", d.metrics.handler())
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("ok\n")) })
	server := &http.Server{Addr: address, Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("--http-endpoint: %w", err)
	}
	return nil
}

func socketPath(endpoint string) (string, error) {
	path := strings.TrimPrefix(strings.TrimPrefix(endpoint, "unix:"), "//")
	if path == "" || strings.Contains(path, "://") {
		return "", fmt.Errorf("--endpoint %q is not of the form unix:///PATH", endpoint)
	}
	return filepath.Abs(path)
}

// listenUnix replaces a socket that a dead server left, and nothing else.
func listenUnix(path string) (net.Listener, error) {
	if len(path) > maxSocketPath {
		return nil, fmt.Errorf("the socket path %s is longer than the kernel's limit of %d bytes", path, maxSocketPath)
	}
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, fmt.Errorf("%s exists and is not a socket; choose another --endpoint", path)
		}
		if answers(path) {
			return nil, fmt.Errorf("another server is listening on %s; stop it, or choose another --endpoint", path)
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	return net.Listen("unix", path)
}

// answers waits for gRPC's greeting, since a killed server with a thread stuck in the kernel still accepts connections.
func answers(socket string) bool {
	conn, err := net.DialTimeout("unix", socket, time.Second)
	if err != nil {
		return false
	}
	defer conn.Close()
	_ = conn.SetReadDeadline(time.Now().Add(time.Second))
	n, _ := conn.Read(make([]byte, 1))
	return n > 0
}
