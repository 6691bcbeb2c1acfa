// Package server answers CSI calls. It checks requests, chooses error codes, and registers with kubelet.
package server

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/admin"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/copies"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/placement"
	"github.com/hawser-csi/hawser/pkg/driver/internal/rebuild"
	"github.com/hawser-csi/hawser/pkg/driver/internal/route"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
	"github.com/hawser-csi/hawser/pkg/driver/internal/trim"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
)

// Driver is what the CSI handlers work with.
type Driver struct {
	Name, Version               string
	Mode                        config.Mode
	Cluster, NodeName, StateDir string

	Catalog     *catalog.Catalog
	Attachments catalog.Attachments
	Node        *node.Node
	Writers     *volumes.Writers
	Runner      *operation.Runner
	Copies      *copies.Manager
	Standbys    *standby.Manager
	Admin       *admin.Admin
	Metrics     *admin.Metrics
	Trimmer     *trim.Trimmer
	// Filler is nil at a node's end of the channel, where the controller has already chosen.
	Filler *rebuild.Filler
	// Wants is nil unless this is a node with peers.
	Wants *placement.Wants
	// Router is nil unless this is a controller with peers.
	Router *route.Router
}

// maxRequestBytes is far above anything that the spec's own limits allow.
const maxRequestBytes = 1 << 20

// NewGRPCServer returns a server with the services of the driver's mode.
// From then on, observed operations and uses of key services are counted by their gRPC codes.
func (d *Driver) NewGRPCServer() *grpc.Server {
	d.Runner.Observe = d.observe
	for _, service := range d.Catalog.KeyServices {
		service.Observe = func(err error) {
			d.Metrics.KeyUses.WithLabelValues(service.Name, codeOf(err).String()).Inc()
		}
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(d.interceptUnary), grpc.StreamInterceptor(d.interceptStream),
		grpc.MaxRecvMsgSize(maxRequestBytes))
	csi.RegisterIdentityServer(server, identityServer{Driver: d})
	d.registerAdmin(server)
	if d.Mode == config.ModeController {
		csi.RegisterNodeServer(server, nodeInfoServer{Driver: d})
	} else {
		csi.RegisterNodeServer(server, nodeServer{nodeInfoServer{Driver: d}})
	}
	if d.Mode != config.ModeNode {
		d.registerController(server)
	}
	return server
}

// NewChannelServer returns a node's end of the channel. It is the controller of the node's local stores alone.
func (d *Driver) NewChannelServer(p *peers.Peers) *peers.Server {
	local := *d
	local.Mode, local.Catalog, local.Filler = config.ModeAll, d.Catalog.Local(), nil
	staged := volumes.Staged{Catalog: d.Catalog, Node: d.Node, Runner: d.Runner}
	server := p.NewServer(d.NodeName, d.Copies.PeerSource(), staged,
		peers.Interceptors{Unary: d.interceptUnary, Stream: d.interceptStream}, grpc.MaxRecvMsgSize(maxRequestBytes))
	server.Hall, server.Standbys = d.Copies.Meetings.Hall, d.Standbys
	local.registerAdmin(server)
	local.registerController(server)
	return server
}

func (d *Driver) registerController(server grpc.ServiceRegistrar) {
	var (
		controller csi.ControllerServer       = controllerServer{Driver: d}
		groups     csi.GroupControllerServer  = groupServer{Driver: d}
		metadata   csi.SnapshotMetadataServer = metadataServer{Driver: d}
	)
	if d.Router != nil {
		routed := route.Controller{ControllerServer: controller, Router: d.Router}
		controller, groups = routed, route.Groups{GroupControllerServer: groups, Router: d.Router, Controller: routed}
		metadata = route.Metadata{SnapshotMetadataServer: metadata, Router: d.Router}
	}
	if d.Filler != nil {
		controller = rebuildingServer{controller, d.Catalog, d.Filler}
		groups = rebuildingGroups{groups, d.Filler.Kubernetes}
	}
	csi.RegisterControllerServer(server, controller)
	csi.RegisterGroupControllerServer(server, groups)
	csi.RegisterSnapshotMetadataServer(server, metadata)
}

// ValidateUse makes all of NodeStageVolume's checks that need no I/O.
func ValidateUse(c *catalog.Catalog, req *csi.NodeStageVolumeRequest) error {
	u, err := volumeUseOf(context.Background(), c, req, nil)
	if err != nil {
		return err
	}
	if validator, ok := u.Store.Adapter.(backends.Validator); ok {
		return validator.Validate(u.handle, u.Params)
	}
	return nil
}
