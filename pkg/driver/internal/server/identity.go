package server

import (
	"context"
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

// The services share one Driver. Each is a type of its own, so that a mode registers only its services.
type (
	identityServer struct {
		csi.UnimplementedIdentityServer
		*Driver
	}
	controllerServer struct {
		csi.UnimplementedControllerServer
		*Driver
	}
	groupServer struct {
		csi.UnimplementedGroupControllerServer
		*Driver
	}
	metadataServer struct {
		csi.UnimplementedSnapshotMetadataServer
		*Driver
	}
	// nodeInfoServer is the part of the Node service that a controller answers too, because the resizer asks it.
	nodeInfoServer struct {
		csi.UnimplementedNodeServer
		*Driver
	}
	nodeServer struct{ nodeInfoServer }
)

func (d identityServer) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: d.Name, VendorVersion: d.Version}, nil
}

// Probe asks no store: restarting the driver would not fix a store, and would stop the others.
func (identityServer) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(true)}, nil
}

func (d *Driver) someStore(able func(*catalog.Store) bool) bool {
	return slices.ContainsFunc(d.Catalog.Stores, able)
}

// serves reports whether this server can touch the store, or pass its calls to the nodes.
func (d *Driver) serves(s *catalog.Store) bool { return s.ReachableIn(d.Mode) || d.Router != nil }

// everyStoreWithoutSecrets reports whether every store has the ability, in a call that brings no secrets.
func (d *Driver) everyStoreWithoutSecrets(able func(*catalog.Store) bool) bool {
	return len(d.Catalog.Stores) > 0 &&
		!d.someStore(func(s *catalog.Store) bool { return !able(s) || !s.SelfSufficient() || !d.serves(s) })
}

func (d *Driver) listsSnapshots() bool {
	return d.everyStoreWithoutSecrets(catalog.Has[backends.SnapshotLister])
}

// attaches is true even if no store needs an attach: the attacher reads capabilities once, and stores come and go.
func (d *Driver) attaches() bool {
	return len(d.Catalog.Stores) == 0 || d.someStore(func(s *catalog.Store) bool { return !s.NodeLocal() })
}

// takesGroups reports whether a store takes group snapshots, or volumes can be backed up as a group.
func (d *Driver) takesGroups() bool {
	return d.someStore(catalog.Has[backends.GroupSnapshotter]) ||
		d.Copies != nil && len(d.Copies.Targets.Names()) > 0 && d.someStore(catalog.Has[backends.Snapshotter])
}

// offered lists the keys whose value is true.
func offered[T ~int32](abilities map[T]bool) []T {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(abilities)), func(ability T) bool { return !abilities[ability] })
}

func (d identityServer) GetPluginCapabilities(
	context.Context, *csi.GetPluginCapabilitiesRequest,
) (*csi.GetPluginCapabilitiesResponse, error) {
	response := &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{{
		Type: &csi.PluginCapability_VolumeExpansion_{
			VolumeExpansion: &csi.PluginCapability_VolumeExpansion{Type: csi.PluginCapability_VolumeExpansion_ONLINE},
		},
	}}}
	// Snapshots state no topology: csi-sanity compares one by protobuf's private fields,
	// and so fails any driver that does.
	for _, service := range offered(map[csi.PluginCapability_Service_Type]bool{
		csi.PluginCapability_Service_CONTROLLER_SERVICE:               true,
		csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS: d.hasTopology(),
		csi.PluginCapability_Service_GROUP_CONTROLLER_SERVICE:         d.takesGroups(),
		csi.PluginCapability_Service_SNAPSHOT_METADATA_SERVICE:        d.someStore(catalog.Has[backends.ChangeTracker]),
	}) {
		response.Capabilities = append(response.Capabilities, &csi.PluginCapability{
			Type: &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: service}},
		})
	}
	return response, nil
}

func (d controllerServer) ControllerGetCapabilities(
	context.Context, *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	response := &csi.ControllerGetCapabilitiesResponse{}
	all := d.everyStoreWithoutSecrets
	for _, rpc := range offered(map[csi.ControllerServiceCapability_RPC_Type]bool{
		csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER: true,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME:     d.someStore(catalog.Has[backends.Provisioner]),
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME: d.attaches(),
		csi.ControllerServiceCapability_RPC_GET_CAPACITY: d.someStore(func(s *catalog.Store) bool {
			return catalog.Has[backends.CapacityReporter](s) && s.SelfSufficient()
		}),
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME: d.someStore(func(s *catalog.Store) bool {
			return catalog.Has[backends.Expander](s) && d.serves(s)
		}),
		csi.ControllerServiceCapability_RPC_MODIFY_VOLUME:          d.someStore(catalog.Has[backends.Modifier]),
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT: d.someStore(catalog.Has[backends.Snapshotter]),
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME:           d.someStore(catalog.Has[backends.Snapshotter]),
		csi.ControllerServiceCapability_RPC_GET_SNAPSHOT:           d.someStore(catalog.Has[backends.Snapshotter]),
		csi.ControllerServiceCapability_RPC_GET_VOLUME:             all(catalog.Has[backends.Provisioner]),
		csi.ControllerServiceCapability_RPC_GET_VOLUME_HEALTH:      all(catalog.Has[backends.Provisioner]),
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES:           all(catalog.Has[backends.Lister]),
		csi.ControllerServiceCapability_RPC_LIST_VOLUME_HEALTH:     all(catalog.Has[backends.Lister]),
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS:         d.listsSnapshots(),
	}) {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: rpc}},
		})
	}
	return response, nil
}

func (d groupServer) GroupControllerGetCapabilities(
	context.Context, *csi.GroupControllerGetCapabilitiesRequest,
) (*csi.GroupControllerGetCapabilitiesResponse, error) {
	response := &csi.GroupControllerGetCapabilitiesResponse{}
	if d.takesGroups() {
		snapshots := &csi.GroupControllerServiceCapability_Rpc{
			Rpc: &csi.GroupControllerServiceCapability_RPC{
				Type: csi.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT,
			},
		}
		response.Capabilities = []*csi.GroupControllerServiceCapability{{Type: snapshots}}
	}
	return response, nil
}

func (nodeInfoServer) NodeGetCapabilities(
	context.Context, *csi.NodeGetCapabilitiesRequest,
) (*csi.NodeGetCapabilitiesResponse, error) {
	response := &csi.NodeGetCapabilitiesResponse{}
	for _, rpc := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
		csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		csi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH,
		csi.NodeServiceCapability_RPC_GET_STORAGE_HEALTH,
	} {
		response.Capabilities = append(response.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: rpc}},
		})
	}
	return response, nil
}
