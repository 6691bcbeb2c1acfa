package server

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

// topologyKey names the node that holds a local volume.
const topologyKey = "local.csi.hawser.io/node"

// topologyValue fits a node's name into the 63 bytes of a label's value.
func topologyValue(node string) string {
	if len(node) <= 63 {
		return node
	}
	sum := sha256.Sum256([]byte(node))
	return fmt.Sprintf("%s-%x", node[:54], sum[:4])
}

// hasTopology holds for a server with no stores too,
// since the static local volumes that it serves are pinned by the label.
func (d *Driver) hasTopology() bool {
	return len(d.catalog.Stores) == 0 || d.someStore((*catalog.Store).NodeLocal)
}

func (d *Driver) here() *csi.Topology {
	return &csi.Topology{Segments: map[string]string{topologyKey: topologyValue(d.options.NodeName)}}
}

// includesHere reports whether a topology covers this node. One that does not mention nodes does.
func (d *Driver) includesHere(topology *csi.Topology) bool {
	node, named := topology.GetSegments()[topologyKey]
	return !named || node == topologyValue(d.options.NodeName)
}

// topologyOf says where the store's volumes can be used. Nothing means everywhere.
func (d *Driver) topologyOf(s *catalog.Store) []*csi.Topology {
	if !s.NodeLocal() {
		return nil
	}
	return []*csi.Topology{d.here()}
}

func (d *Driver) checkPlacement(s *catalog.Store, requirement *csi.TopologyRequirement) error {
	if s.Excluded {
		return fault.NoSpace.Errorf("the node %s is not in the store's key nodes", d.options.NodeName)
	}
	if requisite := requirement.GetRequisite(); s.NodeLocal() && len(requisite) > 0 &&
		!slices.ContainsFunc(requisite, d.includesHere) {
		return fault.NoSpace.Errorf("this server keeps local data on the node %s, which the request does not allow",
			d.options.NodeName)
	}
	return nil
}
