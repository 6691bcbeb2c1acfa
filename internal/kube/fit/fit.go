// Package fit chooses the node for a pod's new volumes: one that has room, and on which the scheduler would put the pod.
//
// The scheduler itself cannot be asked, since the pod is still tied to its old volumes.
package fit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/hawser-csi/hawser/internal/kube"
)

// Cluster is one reading of the cluster, with every choice that has been made from it.
type Cluster struct {
	api    kube.Client
	nodes  []*corev1.Node
	byName map[string]*corev1.Node
	// offers are by the name of their class.
	offers map[string][]offer
	// taken is the room that earlier choices use.
	taken map[pool]int64
	// pods and namespaces are read when they are first needed, since few users may list them all.
	pods       []*corev1.Pod
	namespaces map[string]labels.Set
	// selectors saves parsing a selector again for each pod.
	selectors map[*metav1.LabelSelector]labels.Selector
}

// Read reads the nodes and their room.
func Read(ctx context.Context, api kube.Client) (*Cluster, error) {
	nodes, nodesErr := kube.All[corev1.Node](ctx, api.CoreV1().Nodes())
	capacities, err := kube.All[storagev1.CSIStorageCapacity](ctx, api.StorageV1().CSIStorageCapacities(""))
	c := &Cluster{
		api: api, nodes: kube.Pointers(nodes), byName: map[string]*corev1.Node{}, offers: map[string][]offer{},
		taken: map[pool]int64{}, selectors: map[*metav1.LabelSelector]labels.Selector{},
	}
	for _, node := range c.nodes {
		c.byName[node.Name] = node
	}
	for _, capacity := range capacities {
		c.addOffer(capacity)
	}
	return c, cmp.Or(nodesErr, err)
}

func (c *Cluster) readPods(ctx context.Context) error {
	if c.namespaces != nil {
		return nil
	}
	var pods []*corev1.Pod
	podsErr := kube.Each(ctx, c.api.Pods(""), metav1.ListOptions{}, func(pod *corev1.Pod) error {
		if pod.Spec.NodeName != "" && !kube.Finished(pod) {
			pods = append(pods, asNeighbour(pod))
		}
		return nil
	})
	namespaces, err := kube.All[corev1.Namespace](ctx, c.api.CoreV1().Namespaces())
	if err = cmp.Or(podsErr, err); err != nil {
		return err
	}
	c.pods, c.namespaces = pods, map[string]labels.Set{}
	for _, namespace := range namespaces {
		c.namespaces[namespace.Name] = namespace.Labels
	}
	return nil
}

// asNeighbour keeps only what can bar another pod from a node, since the operator has little memory for all pods.
func asNeighbour(pod *corev1.Pod) *corev1.Pod {
	all := corev1.Container{Ports: hostPorts(pod), Resources: corev1.ResourceRequirements{Requests: requestsOf(pod)}}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, Labels: pod.Labels, OwnerReferences: pod.OwnerReferences,
			DeletionTimestamp: pod.DeletionTimestamp,
		},
		Spec: corev1.PodSpec{NodeName: pod.Spec.NodeName, Affinity: pod.Spec.Affinity, Containers: []corev1.Container{all}},
	}
}

// Node returns the node of a name, or nil.
func (c *Cluster) Node(name string) *corev1.Node { return c.byName[name] }

// Request describes what must be on one node.
type Request struct {
	// Pods will be made again. One has a node name only if its replacement will name that node too.
	Pods []corev1.Pod
	New  []Volume
	// Existing are the volumes that the node must reach.
	Existing []*corev1.PersistentVolume
	// Only is the one node to consider, and Prefer is chosen if it will do.
	Only, Prefer string
	Avoid        []string
}

// Place chooses a node, and counts the pods and volumes as being there. Its error says why each node will not do.
func (c *Cluster) Place(ctx context.Context, r Request) (string, error) {
	if len(r.Pods) > 0 {
		if err := c.readPods(ctx); err != nil {
			return "", err
		}
	}
	others := slices.DeleteFunc(slices.Clone(c.pods), func(other *corev1.Pod) bool {
		return slices.ContainsFunc(r.Pods, func(pod corev1.Pod) bool {
			return pod.Namespace == other.Namespace && pod.Name == other.Name
		})
	})
	var reasons []string
	for _, node := range c.candidates(r, others) { // a check looks at every pod, so it stops at the first that will do
		if err := c.check(r, node, others); err != nil {
			reasons = append(reasons, node.Name+": "+err.Error())
			continue
		}
		c.take(node, r.New)
		c.pods = withPods(others, r.Pods, node)
		return node.Name, nil
	}
	slices.Sort(reasons)
	return "", fmt.Errorf("no node will do (%s)", cmp.Or(strings.Join(reasons, "; "), "there is no other"))
}

// candidates returns the nodes that a request allows, the best first.
// Replicas are kept apart even if they do not ask for it, since a local volume ties each to its node for good.
func (c *Cluster) candidates(r Request, others []*corev1.Pod) []*corev1.Node {
	nodes := slices.DeleteFunc(slices.Clone(c.nodes), func(node *corev1.Node) bool {
		return r.Only != "" && node.Name != r.Only || slices.Contains(r.Avoid, node.Name)
	})
	siblings, rank := siblingsByNode(r.Pods, others), map[*corev1.Node][]int64{}
	for _, node := range nodes {
		rank[node] = []int64{siblings[node.Name], -preference(node, r.Pods), -c.leastRoom(node, r.New)}
	}
	rank[c.Node(r.Prefer)] = []int64{-1}
	slices.SortStableFunc(nodes, func(a, b *corev1.Node) int { return slices.Compare(rank[a], rank[b]) })
	return nodes
}

func withPods(others []*corev1.Pod, pods []corev1.Pod, node *corev1.Node) []*corev1.Pod {
	all := slices.Clip(others)
	for _, pod := range pods {
		pod.Spec.NodeName, pod.DeletionTimestamp = node.Name, nil
		all = append(all, &pod)
	}
	return all
}

func (c *Cluster) check(r Request, node *corev1.Node, others []*corev1.Pod) error {
	if kube.Readiness(node).Status != corev1.ConditionTrue {
		return errors.New("it is not ready")
	}
	for _, pv := range r.Existing {
		if !Reaches(node, pv) {
			return fmt.Errorf("it cannot reach the volume %s of the claim %s", pv.Name,
				cmp.Or(pv.Spec.ClaimRef, &corev1.ObjectReference{}).Name)
		}
	}
	if len(r.Pods) == 0 { // any later pod must be able to come
		if err := checkTaints(&corev1.Pod{}, node); err != nil && r.Only == "" && r.Prefer != node.Name {
			return err
		}
	}
	for i := range r.Pods {
		if err := c.checkPod(&r.Pods[i], node, withPods(others, r.Pods[:i], node)); err != nil {
			return err
		}
	}
	return c.checkRoom(node, r.New, "it")
}

// Reaches reports whether a node meets a volume's node affinity, as the scheduler would judge it.
func Reaches(node *corev1.Node, pv *corev1.PersistentVolume) bool {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return true
	}
	matches, err := nodeaffinity.NewLazyErrorNodeSelector(pv.Spec.NodeAffinity.Required).Match(node)
	return matches && err == nil
}

// siblingsByNode counts on each node the others that have the same controller as one of these pods.
func siblingsByNode(pods []corev1.Pod, others []*corev1.Pod) map[string]int64 {
	owners, counts := map[types.UID]bool{}, map[string]int64{}
	for i := range pods {
		if owner := metav1.GetControllerOfNoCopy(&pods[i]); owner != nil {
			owners[owner.UID] = true
		}
	}
	for _, other := range others {
		if owner := metav1.GetControllerOfNoCopy(other); owner != nil && owners[owner.UID] {
			counts[other.Spec.NodeName]++
		}
	}
	return counts
}

// preference scores a node by the pods' preferred node affinity.
func preference(node *corev1.Node, pods []corev1.Pod) (score int64) {
	for _, pod := range pods {
		affinity := cmp.Or(cmp.Or(pod.Spec.Affinity, &corev1.Affinity{}).NodeAffinity, &corev1.NodeAffinity{})
		terms, err := nodeaffinity.NewPreferredSchedulingTerms(affinity.PreferredDuringSchedulingIgnoredDuringExecution)
		if err == nil {
			score += terms.Score(node)
		}
	}
	return score
}

// parse treats a nil or malformed selector as one that matches nothing.
func (c *Cluster) parse(selector *metav1.LabelSelector) labels.Selector {
	parsed, known := c.selectors[selector]
	if !known {
		var err error
		if parsed, err = metav1.LabelSelectorAsSelector(selector); err != nil {
			parsed = labels.Nothing()
		}
		c.selectors[selector] = parsed
	}
	return parsed
}

func (c *Cluster) selects(selector *metav1.LabelSelector, set labels.Set) bool {
	return c.parse(selector).Matches(set)
}
