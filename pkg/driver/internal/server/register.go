package server

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/grpc"
	"k8s.io/klog/v2"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

const registrationPoll = 2 * time.Second

// registrar announces the driver to kubelet, which calls each socket that it finds in its registry,
// also when it restarts.
type registrar struct {
	registration.UnimplementedRegistrationServer
	name     string
	endpoint string
}

func (r registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type: registration.CSIPlugin, Name: r.name, Endpoint: r.endpoint, SupportedVersions: []string{"1.0.0"},
	}, nil
}

func (registrar) NotifyRegistrationStatus(
	_ context.Context, status *registration.RegistrationStatus,
) (*registration.RegistrationStatusResponse, error) {
	if status.GetPluginRegistered() {
		klog.InfoS("Registered with kubelet")
	} else {
		klog.ErrorS(nil, "Kubelet refused the driver, and will ask again", "reason", status.GetError())
	}
	return &registration.RegistrationStatusResponse{}, nil
}

// run keeps a socket in the registry until ctx ends.
func (r registrar) run(ctx context.Context, kubeletDir string) error {
	socket := filepath.Join(kubeletDir, "plugins_registry", r.name+"-reg.sock")
	for ctx.Err() == nil {
		listener, err := listenUnix(socket)
		if err != nil {
			return fmt.Errorf("--kubelet-dir: %w", err)
		}
		server := grpc.NewServer()
		registration.RegisterRegistrationServer(server, r)
		go func() { _ = server.Serve(listener) }() // it ends with Stop
		awaitRemoval(ctx, socket)
		server.Stop()
		_ = listener.Close() // in case Serve had not begun
	}
	return nil
}

func awaitRemoval(ctx context.Context, path string) {
	for _, err := os.Stat(path); err == nil; _, err = os.Stat(path) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(registrationPoll):
		}
	}
}
