package fit

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/hawser-csi/hawser/internal/base/bounded"
)

// Volume is a volume that is to be made.
type Volume struct {
	Class *storagev1.StorageClass
	Size  int64
}

// pool is the space that volumes share. Several classes may name one store.
type pool struct{ driver, store, topology string }

// offer is a CSIStorageCapacity.
type offer struct {
	nodes         labels.Selector
	topology      string
	free, largest int64
}

func (c *Cluster) addOffer(capacity storagev1.CSIStorageCapacity) {
	c.offers[capacity.StorageClassName] = append(c.offers[capacity.StorageClassName], offer{
		nodes: c.parse(capacity.NodeTopology), topology: capacity.NodeTopology.String(),
		free:    cmp.Or(capacity.Capacity, capacity.MaximumVolumeSize, &resource.Quantity{}).Value(),
		largest: cmp.Or(capacity.MaximumVolumeSize, capacity.Capacity, &resource.Quantity{}).Value(),
	})
}

// room returns how many more bytes a class can have on a node, and its largest volume there.
// A class whose driver publishes no capacity has no limit.
func (c *Cluster) room(node *corev1.Node, class *storagev1.StorageClass) (p pool, free, largest int64) {
	if c.offers[class.Name] == nil {
		return pool{}, math.MaxInt64, math.MaxInt64
	}
	for _, o := range c.offers[class.Name] {
		if !o.nodes.Matches(labels.Set(node.Labels)) {
			continue
		}
		here := pool{class.Provisioner, class.Parameters["store"], o.topology}
		if left := o.free - c.taken[here]; left > free {
			p, free, largest = here, left, o.largest
		}
	}
	return p, free, largest
}

func (c *Cluster) leastRoom(node *corev1.Node, volumes []Volume) int64 {
	least := int64(math.MaxInt64)
	for _, v := range volumes {
		_, free, largest := c.room(node, v.Class)
		least = min(least, free, largest)
	}
	return least
}

func (c *Cluster) take(node *corev1.Node, volumes []Volume) {
	for _, v := range volumes {
		p, _, _ := c.room(node, v.Class)
		c.taken[p] += v.Size
	}
}

// checkRoom adds up the volumes that share a pool. where names the node in the error.
func (c *Cluster) checkRoom(node *corev1.Node, volumes []Volume, where string) error {
	needs := map[pool]int64{}
	for _, v := range volumes {
		if !allows(v.Class, node) {
			return fmt.Errorf("the allowedTopologies of the class %s exclude %s", v.Class.Name, where)
		}
		p, free, largest := c.room(node, v.Class)
		needs[p] += v.Size
		need := needs[p]
		if v.Size > largest {
			free, need = min(free, largest), v.Size
		}
		if need <= free {
			continue
		}
		cure := "make room, or ask for less"
		if free == 0 {
			cure = "a node that the controller cannot reach has none either, and kubectl hawser status says why"
		}
		return fmt.Errorf("the class %s has room for %s on %s, and %s is needed; %s",
			v.Class.Name, bounded.Size(free), where, bounded.Size(need), cure)
	}
	return nil
}

func allows(class *storagev1.StorageClass, node *corev1.Node) bool {
	excludes := func(r corev1.TopologySelectorLabelRequirement) bool {
		return !slices.Contains(r.Values, node.Labels[r.Key])
	}
	return len(class.AllowedTopologies) == 0 ||
		slices.ContainsFunc(class.AllowedTopologies, func(term corev1.TopologySelectorTerm) bool {
			return !slices.ContainsFunc(term.MatchLabelExpressions, excludes)
		})
}

// TakeRoom is Place for volumes whose node the scheduler or a person chooses. It judges only their room.
func (c *Cluster) TakeRoom(volumes []Volume, only string) error {
	node := c.Node(only)
	if node == nil {
		for _, next := range c.nodes {
			if node == nil || c.checkRoom(node, volumes, "") != nil &&
				(c.checkRoom(next, volumes, "") == nil || c.leastRoom(next, volumes) > c.leastRoom(node, volumes)) {
				node = next
			}
		}
	}
	if node == nil {
		return nil
	} else if err := c.checkRoom(node, volumes, cmp.Or(only, "its emptiest node")); err != nil {
		return err
	}
	c.take(node, volumes)
	return nil
}
