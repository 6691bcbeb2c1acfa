package cutover

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

func bindsLate(class *storagev1.StorageClass) bool {
	return ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}

// needsNode reports whether the new volume is made for a node.
func (p planned) needsNode() bool {
	return !p.Back && (p.class.Provisioner == wellknown.LocalDriver || bindsLate(p.class))
}

// place gives the new volumes of each pod one node.
func (u *Unit) place(ctx context.Context, all []planned, cluster *fit.Cluster) error {
	groups, err := workload.Groups(ctx, u.API, u.Namespace, u.Claims())
	if err == nil && (u.Kind == Restore || u.Kind == Recover) {
		groups, err = u.joinUnused(ctx, groups)
	}
	if err != nil {
		return err
	}
	for _, group := range groups {
		members := slices.DeleteFunc(slices.Clone(all), func(p planned) bool {
			return !slices.Contains(group.Claims, p.Name())
		})
		if err := u.placeGroup(ctx, group, members, cluster); err != nil {
			return fmt.Errorf("%s/%s: %w", u.Namespace, strings.Join(group.Claims, ","), err)
		}
	}
	return nil
}

// joinUnused makes one group of the claims that no pod or template names. They are restored together because they were
// backed up together, so the pod that comes for one will want all.
func (u *Unit) joinUnused(ctx context.Context, groups []workload.Group) (joined []workload.Group, _ error) {
	unused := workload.Group{Namespace: u.Namespace}
	for _, group := range groups {
		if planned, err := workload.PodsOf(ctx, u.API, u.Namespace, group.Claims[0]); err != nil {
			return nil, err
		} else if len(planned)+len(group.Pods) > 0 {
			joined = append(joined, group)
		} else {
			unused.Claims = append(unused.Claims, group.Claims...)
		}
	}
	if len(unused.Claims) > 0 {
		joined = append(joined, unused)
	}
	return joined, nil
}

func (u *Unit) placeGroup(ctx context.Context, group workload.Group, members []planned, cluster *fit.Cluster) error {
	r := fit.Request{Avoid: []string{u.Node, u.Lost}}
	for _, p := range members {
		if r.Only != "" && p.To.Node != "" && p.To.Node != r.Only {
			return fmt.Errorf("one pod's volumes cannot be on both %s and %s", r.Only, p.To.Node)
		}
		r.Only, r.Prefer = cmp.Or(r.Only, p.To.Node), cmp.Or(r.Prefer, NodeOf(p.old), p.Like.NodeName)
		if p.Back {
			r.Existing = append(r.Existing, p.earlier)
		} else if !p.Late || p.To.Node == "" {
			r.New = append(r.New, fit.Volume{Class: p.class, Size: p.To.Size.Value()})
		}
	}
	// Where a person stops the pods, that person answers for their starting again. The scheduler can then place a
	// single copy, through the pod that receives it.
	tied := slices.ContainsFunc(members, planned.needsNode)
	choose := tied && r.Only == "" && (len(members) > 1 || !members[0].isCopy())
	node := r.Only
	if choose || u.Evict && (tied || len(r.Existing) > 0) {
		var err error
		if node, err = u.chooseNode(ctx, group, r, cluster); err != nil {
			return err
		}
	} else if err := cluster.TakeRoom(r.New, r.Only); err != nil {
		return err
	}
	for _, p := range members {
		if !p.needsNode() {
			continue
		}
		p.To.Node = node
		if !bindsLate(p.class) || !p.isCopy() || u.Evict { // the controller would choose any node, or wait for a pod
			p.DraftNode = cmp.Or(node, p.Like.NodeName)
		}
	}
	return nil
}

// chooseNode adds the group's pods to a request, or the pods that would be made if none exists.
func (u *Unit) chooseNode(ctx context.Context, group workload.Group, r fit.Request, cluster *fit.Cluster) (string, error) {
	var templates []corev1.Pod
	for _, claim := range group.Claims {
		pods, err := workload.PodsOf(ctx, u.API, u.Namespace, claim)
		if err != nil {
			return "", err
		}
		for _, pod := range pods {
			if !slices.ContainsFunc(templates, func(seen corev1.Pod) bool { return seen.Name == pod.Name }) {
				templates = append(templates, pod)
			}
		}
	}
	var named string
	for _, pod := range templates {
		named = cmp.Or(named, pod.Spec.NodeName)
	}
	for _, pod := range group.Pods {
		if pod.DeletionTimestamp == nil {
			pod.Spec.NodeName = named
			r.Pods = append(r.Pods, pod)
		}
	}
	if len(r.Pods) == 0 {
		r.Pods = templates
	}
	others, err := u.otherVolumes(ctx, r.Pods)
	if err != nil {
		return "", err
	}
	r.Existing = append(r.Existing, others...)
	return cluster.Place(ctx, r)
}

// NodeOf returns the node that has one of Hawser's local volumes, or "" for any other volume.
func NodeOf(pv *corev1.PersistentVolume) string {
	if driverOf(pv) != wellknown.LocalDriver || pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return ""
	}
	for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
		for _, rule := range slices.Concat(term.MatchExpressions, term.MatchFields) {
			names := slices.Contains([]string{wellknown.TopologyKey, corev1.LabelHostname, metav1.ObjectNameField}, rule.Key)
			if names && rule.Operator == corev1.NodeSelectorOpIn && len(rule.Values) == 1 {
				return rule.Values[0]
			}
		}
	}
	return ""
}

// LocalVolumes returns Hawser's local volumes on a node, whatever their phase. The node may have been deleted.
func LocalVolumes(ctx context.Context, api kube.Client, name string) ([]corev1.PersistentVolume, error) {
	return kube.Recall(ctx, "node/"+name, func() (local []corev1.PersistentVolume, _ error) {
		node, nodeErr := kube.Find(ctx, api.CoreV1().Nodes(), name)
		err := kube.Each(ctx, api.Volumes(), metav1.ListOptions{}, func(pv *corev1.PersistentVolume) error {
			// A label's value need not be its node's name.
			if home := NodeOf(pv); home == name || node != nil && home != "" && fit.Reaches(node, pv) {
				local = append(local, *pv)
			}
			return nil
		})
		if err = cmp.Or(nodeErr, err); err != nil {
			return nil, err
		}
		return local, nil
	})
}

// LocalClaims returns, by namespace, the claims that are bound to a node's local volumes.
// It leaves out drafts, and claims that end with their pods.
func LocalClaims(ctx context.Context, api kube.Client, node string) (map[string][]string, error) {
	volumes, err := LocalVolumes(ctx, api, node)
	claims := map[string][]string{}
	for _, pv := range volumes {
		ref := pv.Spec.ClaimRef
		if ref == nil {
			continue
		}
		claim, err := kube.Find(ctx, api.Claims(ref.Namespace), ref.Name)
		if err != nil {
			return nil, err
		} else if claim == nil || claim.Spec.VolumeName != pv.Name {
			continue
		}
		temporary := mover.IsTemporary(claim.Name, claim.Labels[wellknown.NameLabel])
		if !temporary && !slices.ContainsFunc(claim.OwnerReferences, workload.IsPod) {
			claims[ref.Namespace] = append(claims[ref.Namespace], ref.Name)
		}
	}
	return claims, err
}
