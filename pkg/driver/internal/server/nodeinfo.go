package server

import (
	"context"
	"maps"
	"path/filepath"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

// identifyLimit keeps one dead store from holding up the node's registration.
const identifyLimit = 10 * time.Second

// profile is what a node's server last ran with. It lets `hawser volumes` reach the stores,
// and the node keep its id while a store is down.
type profile struct {
	Version int               `json:"version"`
	Node    string            `json:"node"`
	Config  config.Config     `json:"config"`
	Tags    map[string]string `json:"tags,omitempty"`
}

const profileVersion = 1

func profileFile(stateDir string) string { return filepath.Join(stateDir, "node.json") }

func loadProfile(stateDir string) (p profile, err error) {
	err = statefile.Load(profileFile(stateDir), profileVersion, &p)
	return p, err
}

// saveProfile only logs a failure, since a full state directory must not stop volumes from being unmounted.
func (d *Driver) saveProfile(tags map[string]string) {
	current := profile{Version: profileVersion, Node: d.options.NodeName, Config: d.options.Config, Tags: tags}
	if err := statefile.Save(profileFile(d.options.StateDir), current); err != nil {
		klog.ErrorS(err, "Could not write to the state directory")
	}
}

func (d *Driver) lastTags() map[string]string {
	last, _ := loadProfile(d.options.StateDir)
	if last.Node != d.options.NodeName {
		return nil
	}
	return last.Tags
}

func (d nodeServer) NodeGetInfo(ctx context.Context, _ *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	tags, err := d.identify(ctx)
	if err != nil {
		klog.FromContext(ctx).Error(err,
			"A store cannot identify this node, so its volumes may not attach here; mend that and restart the driver")
		fresh := tags
		tags = map[string]string{}
		maps.Copy(tags, d.lastTags())
		maps.Copy(tags, fresh)
	}
	id, err := catalog.EncodeNodeID(backends.Node{Name: d.options.NodeName, Tags: tags})
	if err != nil {
		return nil, fault.Precondition.Errorf("%w", err)
	}
	d.saveProfile(tags)
	response := &csi.NodeGetInfoResponse{NodeId: id, MaxVolumesPerNode: d.maxVolumes()}
	if d.hasTopology() {
		response.AccessibleTopology = d.here()
	}
	return response, nil
}

// maxVolumes is one figure for all stores, as Kubernetes takes it. So a store with no limit lifts the others'.
func (d *Driver) maxVolumes() (total int64) {
	for _, s := range d.catalog.Stores {
		if s.Traits.MaxPerNode == 0 {
			return 0
		}
		total += s.Traits.MaxPerNode
	}
	return total
}

func (d *Driver) identify(ctx context.Context) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, identifyLimit)
	defer cancel()
	var mu sync.Mutex
	tags := map[string]string{}
	return tags, flight.Each(d.catalog.Stores, func(_ int, s *catalog.Store) error {
		identifier, ok := s.Adapter.(backends.Identifier)
		if !ok {
			return nil
		}
		secrets, err := s.Secrets(ctx, nil)
		if err != nil {
			return s.Named(err)
		}
		key, value, err := identifier.Identify(ctx, secrets)
		mu.Lock()
		defer mu.Unlock()
		if err == nil {
			tags[key] = value
		}
		return s.Named(err)
	})
}
