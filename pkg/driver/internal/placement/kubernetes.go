package placement

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/apiserver"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

const (
	// keepFacts is how long a list of all Nodes, or a failure to read one, serves.
	keepFacts = time.Minute
	// A list of all PersistentVolumes serves for keepPerVolume for each, and for keepVolumes besides.
	keepVolumes, keepPerVolume = 15 * time.Second, 30 * time.Millisecond
	readsAtOnce                = 4
)

// kubernetes reads the API only when a decision needs it. A nil one knows nothing.
type kubernetes struct {
	dir    string
	reads  flight.Slots
	nodes  cached[map[string]nodeObject]
	claims cached[map[string]claimState]
}

func newKubernetes(serviceAccountDir string) *kubernetes {
	if serviceAccountDir == "" {
		return nil
	}
	k := &kubernetes{dir: serviceAccountDir, reads: flight.NewSlots(readsAtOnce, "the API server")}
	k.nodes.slot, k.claims.slot = flight.NewSlots(1, "the API server"), flight.NewSlots(1, "the API server")
	return k
}

// cached is the outcome of a list, until it expires.
type cached[T any] struct {
	slot    flight.Slots
	value   T
	err     error
	expires time.Time
}

func (c *cached[T]) get(ctx context.Context, read func() (T, time.Duration, error)) (value T, err error) {
	err = c.slot.Do(ctx, func() error {
		if time.Now().After(c.expires) {
			var life time.Duration
			if c.value, life, c.err = read(); c.err != nil {
				life = retryAfter
			}
			c.expires = time.Now().Add(life)
		}
		value = c.value
		return c.err
	})
	return value, err
}

// judge returns a function that gives each node's merit as the home of a group's standbys.
// After an error the function still works, with what could be read.
func (k *kubernetes) judge(ctx context.Context, source string, g group) (func(node string) merit, error) {
	equal := func(string) merit { return merit{} }
	if k == nil {
		return equal, nil
	}
	nodes, err := k.nodes.get(ctx, func() (map[string]nodeObject, time.Duration, error) {
		nodes := map[string]nodeObject{}
		for node, err := range apiserver.List[nodeObject](ctx, k.dir, "/api/v1/nodes", "") {
			if err != nil {
				return nil, 0, fmt.Errorf("the Nodes cannot be listed: %w", err)
			}
			nodes[node.Metadata.Name] = node
		}
		return nodes, keepFacts, nil
	})
	if err != nil {
		return equal, err
	}
	pods, err := k.podsOf(ctx, source, g)
	return func(name string) merit { return meritOf(nodes[name], nodes[source], pods) }, err
}

func (k *kubernetes) podsOf(ctx context.Context, source string, g group) (pods []podObject, _ error) {
	uids, namespace := g.pods(), ""
	for _, want := range g {
		namespace = max(namespace, want.Claim.Namespace) // a pod's claims are in one, which some may not have recorded
	}
	if len(uids) == 0 || namespace == "" {
		return nil, nil
	}
	err := k.reads.Do(ctx, func() error {
		path := "/api/v1/namespaces/" + url.PathEscape(namespace) + "/pods"
		for pod, err := range apiserver.List[podObject](ctx, k.dir, path, "spec.nodeName="+source) {
			if err != nil {
				return fmt.Errorf("the pods cannot be listed: %w", err)
			} else if slices.Contains(uids, pod.Metadata.UID) {
				pods = append(pods, pod)
			}
		}
		return nil
	})
	return pods, err
}

// hasPod reports that a pod has the volume, and has not been deleted by force. In doubt it returns false.
func (k *kubernetes) hasPod(ctx context.Context, source string, want Want) bool {
	if k == nil {
		return len(want.Pods) > 0
	}
	pods, err := k.podsOf(ctx, source, group{want})
	return err == nil && len(pods) > 0
}

// claimState is what has become of a volume's claim.
type claimState int

const (
	// unclaimed is also the state of a volume that has no PersistentVolume.
	unclaimed claimState = iota
	bound
	// replaced means that a claim of the same name is bound to another volume.
	replaced
	unknown
)

type volumeObject struct {
	Spec struct {
		CSI      struct{ Driver, VolumeHandle string }
		ClaimRef struct{ Namespace, Name string }
	}
	Status struct{ Phase string }
}

func (k *kubernetes) claimOf(ctx context.Context, volume string) claimState {
	if k == nil {
		return unknown
	}
	states, err := k.claims.get(ctx, func() (map[string]claimState, time.Duration, error) {
		var local []volumeObject
		taken, life := map[struct{ Namespace, Name string }]bool{}, keepVolumes
		for pv, err := range apiserver.List[volumeObject](ctx, k.dir, "/api/v1/persistentvolumes", "") {
			if err != nil {
				return nil, 0, err
			} else if pv.Spec.CSI.Driver == wellknown.LocalDriver {
				local = append(local, pv)
			}
			taken[pv.Spec.ClaimRef] = taken[pv.Spec.ClaimRef] || pv.Status.Phase == "Bound"
			life += keepPerVolume
		}
		states := map[string]claimState{}
		for _, pv := range local {
			if handle := pv.Spec.CSI.VolumeHandle; pv.Status.Phase == "Bound" {
				states[handle] = bound
			} else if pv.Status.Phase == "Released" && taken[pv.Spec.ClaimRef] && states[handle] != bound {
				states[handle] = replaced
			}
		}
		return states, life, nil
	})
	if err != nil {
		return unknown
	}
	return states[volume]
}
