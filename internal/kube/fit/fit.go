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
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/hawser-csi/hawser/internal/kube"
)

// Cluster is one reading of the cluster, with every choice that has been made from it.
type Cluster struct {
	Nodes []corev1.Node

	api        kube.Client
	capacities []storagev1.CSIStorageCapacity
	// taken is the room that earlier choices use.
	taken map[pool]int64
	// pods and namespaces are read when they are first needed, since few users may list them all.
	pods       []corev1.Pod
	namespaces map[string]labels.Set
}

// Read reads the nodes and their room.
func Read(ctx context.Context, api kube.Client) (*Cluster, error) {
	nodes, nodesErr := kube.All[corev1.Node](ctx, api.CoreV1().Nodes())
	capacities, err := kube.All[storagev1.CSIStorageCapacity](ctx, api.StorageV1().CSIStorageCapacities(""))
	return &Cluster{Nodes: nodes, api: api, capacities: capacities, taken: map[pool]int64{}}, cmp.Or(nodesErr, err)
}

func (c *Cluster) readPods(ctx context.Context) error {
	if c.namespaces != nil {
		return nil
	}
	pods, podsErr := kube.All[corev1.Pod](ctx, c.api.Pods(""))
	namespaces, err := kube.All[corev1.Namespace](ctx, c.api.CoreV1().Namespaces())
	if err = cmp.Or(podsErr, err); err != nil {
		return err
	}
	c.pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return pod.Spec.NodeName == "" || kube.Finished(&pod) })
	c.namespaces = map[string]labels.Set{}
	for _, namespace := range namespaces {
		c.namespaces[namespace.Name] = namespace.Labels
	}
	return nil
}

// Node returns the node of a name, or nil.
func (c *Cluster) Node(name string) *corev1.Node {
	if i := slices.IndexFunc(c.Nodes, func(node corev1.Node) bool { return node.Name == name }); i >= 0 {
		return &c.Nodes[i]
	}
	return nil
}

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
	others := slices.DeleteFunc(slices.Clone(c.pods), func(other corev1.Pod) bool {
		return slices.ContainsFunc(r.Pods, func(pod corev1.Pod) bool {
			return pod.Namespace == other.Namespace && pod.Name == other.Name
		})
	})
	var suitable []*corev1.Node
	var reasons []string
	for i := range c.Nodes {
		node := &c.Nodes[i]
		if r.Only != "" && node.Name != r.Only || slices.Contains(r.Avoid, node.Name) {
			continue
		}
		if err := c.check(r, node, others); err != nil {
			reasons = append(reasons, node.Name+": "+err.Error())
		} else {
			suitable = append(suitable, node)
		}
	}
	if len(suitable) == 0 {
		return "", fmt.Errorf("no node will do (%s)", cmp.Or(strings.Join(reasons, "; "), "there is no other"))
	}
	// Replicas are kept apart even if they do not ask for it, since a local volume ties each to its node for good.
	rank := func(node *corev1.Node) []int64 {
		if node.Name == r.Prefer {
			return []int64{-1}
		}
		return []int64{siblingsOn(node, r.Pods, others), -preference(node, r.Pods), -c.leastRoom(node, r.New)}
	}
	best := slices.MinFunc(suitable, func(a, b *corev1.Node) int { return slices.Compare(rank(a), rank(b)) })
	c.take(best, r.New)
	c.pods = withPods(others, r.Pods, best)
	return best.Name, nil
}

func withPods(others, pods []corev1.Pod, node *corev1.Node) []corev1.Pod {
	all := slices.Clip(others)
	for _, pod := range pods {
		pod.Spec.NodeName, pod.DeletionTimestamp = node.Name, nil
		all = append(all, pod)
	}
	return all
}

func (c *Cluster) check(r Request, node *corev1.Node, others []corev1.Pod) error {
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

// siblingsOn counts the pods on a node that have the same controller as one of these.
func siblingsOn(node *corev1.Node, pods, others []corev1.Pod) (count int64) {
	for i := range others {
		owner := metav1.GetControllerOfNoCopy(&others[i])
		if owner != nil && others[i].Spec.NodeName == node.Name && slices.ContainsFunc(pods, func(pod corev1.Pod) bool {
			own := metav1.GetControllerOfNoCopy(&pod)
			return own != nil && own.UID == owner.UID
		}) {
			count++
		}
	}
	return count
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

// selects treats a nil or malformed selector as one that matches nothing.
func selects(selector *metav1.LabelSelector, set labels.Set) bool {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	return err == nil && parsed.Matches(set)
}
