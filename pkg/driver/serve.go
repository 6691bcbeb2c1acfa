package driver

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/admin"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/copies"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/placement"
	"github.com/hawser-csi/hawser/pkg/driver/internal/route"
	"github.com/hawser-csi/hawser/pkg/driver/internal/server"
	"github.com/hawser-csi/hawser/pkg/driver/internal/socket"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
	"github.com/hawser-csi/hawser/pkg/driver/internal/trim"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

const (
	// drainLimit and stopLimit together fit into a pod's default grace period.
	drainLimit = 20 * time.Second
	stopLimit  = 3 * time.Second
)

// Serve answers calls until ctx ends, then lets those in flight finish.
func (d *Driver) Serve(ctx context.Context, endpoints Endpoints) error {
	path, err := socket.Path(endpoints.CSI)
	if err != nil {
		return err
	}
	listener, err := socket.Listen(path)
	if err != nil {
		return err
	}
	defer listener.Close()
	if d.options.Mode != ModeController {
		release, err := socket.ClaimStateDir(d.options.StateDir)
		if err != nil {
			return fmt.Errorf("--state-dir: %w", err)
		}
		defer release()
	}
	d.resumeWriters()
	register := endpoints.KubeletDir != "" && d.options.Mode != ModeController
	if register {
		if err := mounter.CheckPropagation(endpoints.KubeletDir); err != nil {
			return fmt.Errorf("--kubelet-dir: %w; give kubelet's own directory (kubeletDir in the chart), "+
				"mounted with mountPropagation: Bidirectional", err)
		}
	}
	records, err := d.loadNode()
	if err != nil {
		return err
	}
	defer records.StopWatchdog()

	parts := d.assemble(records)
	rpc := parts.NewGRPCServer()
	group, ctx := errgroup.WithContext(ctx)
	if d.peers != nil && d.options.Mode == ModeNode {
		if err := parts.Standbys.Start(ctx); err != nil {
			return err
		}
	}
	worker := d.startRelays(ctx, group, parts)
	parts.Copies.Start(ctx, group)
	group.Go(func() error { return rpc.Serve(listener) })
	servers := []*grpc.Server{rpc}
	if parts.Router != nil {
		group.Go(func() error { parts.Router.Nodes.Run(ctx); return nil })
		if len(d.catalog.Local().Stores) > 0 {
			group.Go(func() error { parts.Router.Placer.Run(ctx); return nil })
		}
	} else if d.peers != nil {
		channel := parts.NewChannelServer(d.peers)
		channel.Relay = worker.Serve
		servers = append(servers, channel.Server)
		group.Go(func() error { return channel.Listen(ctx) })
	}
	if endpoints.HTTP != "" {
		group.Go(func() error { return parts.Admin.ServeEndpoint(ctx, endpoints.HTTP, parts.Metrics) })
	}
	if d.options.Mode != ModeController {
		group.Go(func() error { parts.Trimmer.Run(ctx); return nil })
	}
	if register {
		group.Go(func() error { return server.Register(ctx, d.options.Name, path, endpoints.KubeletDir) })
	}
	klog.InfoS("Serving", "driver", d.options.Name, "version", d.options.Version,
		"endpoint", path, "mode", d.options.Mode, "stores", d.catalog)
	<-ctx.Done()
	klog.InfoS("Stopping")
	parts.Copies.Stop()
	d.drain(servers, parts.Standbys)
	if err := group.Wait(); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// loadNode reads this node's records. A controller has none.
func (d *Driver) loadNode() (*node.Node, error) {
	if d.options.Mode == ModeController {
		return &node.Node{}, nil
	}
	records, err := node.Load(d.options.StateDir)
	if err != nil {
		return nil, err
	}
	if err := records.Prepare(); err != nil {
		return nil, fmt.Errorf("--state-dir: %w", err)
	}
	d.runner.RunAndLog(context.Background(), "TakeOver", records.TakeOver)
	d.catalog.SaveProfile(d.catalog.LastTags())
	return records, nil
}

// assemble gives each part of the server what it depends on.
func (d *Driver) assemble(records *node.Node) *server.Driver {
	o, metrics := d.options, admin.NewMetrics(d.catalog.Stores)
	var nodes *peers.Nodes
	if d.peers != nil && o.Mode == ModeController {
		nodes = d.peers.NewNodes()
	}
	writers := d.writers(records, nodes, metrics)
	standbys := standby.New(standby.Options{
		Catalog: d.catalog.Local(), Node: records, Runner: &d.runner, Peers: d.peers, StateDir: o.StateDir,
	})
	copier := copies.New(copies.Options{
		Catalog: d.catalog, Writers: writers, Runner: &d.runner, Targets: d.targets, Peers: d.peers,
		Copied: metrics.Copied, Mode: o.Mode, NodeName: o.NodeName, StateDir: o.StateDir,
		Meetings: meetings(nodes, metrics), Standbys: standbys,
	})
	reporter := &admin.Admin{
		Catalog: d.catalog, Node: records, Runner: &d.runner, Copies: copier,
		Mode: o.Mode, DriverName: o.Name, NodeName: o.NodeName, Installation: o.Installation,
		Peers: d.peers, Nodes: nodes, ClassesFile: o.ClassesFile,
	}
	var router *route.Router
	if nodes != nil {
		reporter.Placer = placement.New(nodes, o.ServiceAccountDir, d.peers.ReplaceStandbyAfter)
		router = &route.Router{
			Catalog: d.catalog, Targets: d.targets, Nodes: nodes, Placer: reporter.Placer,
			NodeName: o.NodeName, ServiceAccountDir: o.ServiceAccountDir,
		}
	}
	trimmer := trim.New(&d.runner, records, d.catalog.Stores, func(store string, outcome adminapi.TrimOutcome) {
		metrics.Trims.WithLabelValues(store, string(outcome)).Inc()
	})
	var wants *placement.Wants
	if d.peers != nil && o.Mode == ModeNode {
		wants = placement.LoadWants(o.StateDir, d.catalog.Local(), records.PodsUsing)
	}
	return &server.Driver{
		Name: o.Name, Version: o.Version, Mode: o.Mode,
		Cluster: o.Config.Cluster, NodeName: o.NodeName, StateDir: o.StateDir, Writers: writers, Wants: wants,
		Catalog: d.catalog, Node: records, Runner: &d.runner, Copies: copier, Admin: reporter, Metrics: metrics,
		Attachments: catalog.Attachments{Driver: o.Name, ServiceAccountDir: o.ServiceAccountDir}, Router: router,
		Standbys: standbys, Trimmer: trimmer, Filler: d.filler(router, metrics),
	}
}

// drain also waits for work whose callers have left. Work that has to be cancelled is safe to retry.
func (d *Driver) drain(servers []*grpc.Server, standbys *standby.Manager) {
	var graceful sync.WaitGroup
	for _, rpc := range servers {
		graceful.Go(rpc.GracefulStop)
	}
	graceful.Go(standbys.Wait)
	d.runner.Drain(drainLimit, stopLimit)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		graceful.Wait()
	}()
	select {
	case <-stopped:
	case <-time.After(stopLimit):
		for _, rpc := range servers {
			rpc.Stop()
		}
	}
	d.resumeWriters()
	if err := d.catalog.Close(); err != nil {
		klog.ErrorS(err, "A store did not close")
	}
}
