package failover

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fencing"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// optOutKey keeps a pod where it is, with any value but "true".
const optOutKey = "csi.hawser.io/failover"

// candidate is a pod that has claims, on a lost node.
type candidate struct {
	pod *corev1.Pod
	// volumes are those of the driver.
	volumes []volume
	// obstacle says why the pod stays. It is empty if the pod moves.
	obstacle string
	// promoted means that the pod is left to a promotion, which has its own events.
	promoted bool
}

func (c *candidate) stays(format string, args ...any) {
	if c.obstacle == "" {
		c.obstacle = fmt.Sprintf(format, args...)
	}
}

// choose decides on each of the pods that has a claim.
func (f *failover) choose(ctx context.Context, pods []corev1.Pod) ([]*candidate, error) {
	var all []*candidate
	users := map[string][]*candidate{}
	for i := range pods {
		c, claims := &candidate{pod: &pods[i]}, kube.ClaimsOf(&pods[i])
		if len(claims) == 0 || kube.Finished(c.pod) || slices.Contains(f.record.Pods, c.pod.UID) {
			continue
		}
		c.obstacle = obstacle(c.pod)
		for _, claim := range claims {
			if err := f.examine(ctx, c, claim); apierrors.IsNotFound(err) {
				c.stays("its claim %s has no volume that is attached to the node", claim)
			} else if err != nil {
				return nil, err
			}
		}
		for _, v := range c.volumes {
			users[v.ID] = append(users[v.ID], c)
		}
		all = append(all, c)
	}
	// A fence cuts off all of a volume's pods. So a pod that stays makes the pods that share its volumes stay, and so on.
	staying := slices.DeleteFunc(slices.Clone(all), func(c *candidate) bool { return c.obstacle == "" })
	for i := 0; i < len(staying); i++ {
		for _, v := range staying[i].volumes {
			for _, other := range users[v.ID] {
				if other.obstacle == "" {
					other.stays("it shares a volume with the pod %s, which stays", klog.KObj(staying[i].pod))
					staying = append(staying, other)
				}
			}
		}
	}
	return all, nil
}

// examine adds a claim's volume to a candidate. The VolumeAttachment records whether the store can fence.
func (f *failover) examine(ctx context.Context, c *candidate, name string) error {
	claim, err := kube.Get(ctx, f.client.Claims(c.pod.Namespace), name)
	if err != nil {
		return err
	}
	if claim.Spec.VolumeName == "" {
		c.stays("its claim %s is not bound", name)
		return nil
	}
	pv, err := kube.Get(ctx, f.client.Volumes(), claim.Spec.VolumeName)
	if err != nil {
		return err
	}
	source := pv.Spec.CSI
	if source != nil && source.Driver == wellknown.LocalDriver && wantsPromotion(claim) {
		c.promoted = f.MaxLag > 0
		c.stays("the standby of its claim %s is promoted only with the chart's snapshots.enabled, and a "+
			"failover.maxStandbyLag above zero", name)
	}
	if source == nil || source.Driver != wellknown.NetworkDriver {
		c.stays("its claim %s is not on a network store of %s, so the node cannot be cut off from it", name,
			wellknown.NetworkDriver)
		return nil
	}
	c.volumes = append(c.volumes, volume{ID: source.VolumeHandle, Namespace: c.pod.Namespace, Claim: name})
	attachment, err := f.attachment(ctx, source.VolumeHandle)
	if err != nil {
		return err
	}
	c.volumes[len(c.volumes)-1].Attachment = attachment.UID
	if why := unfenceable(pv, attachment); why != "" {
		c.stays("its claim %s %s", name, why)
	}
	return nil
}

// unfenceable says why a detach would not cut the node off from a claim's volume, or nothing if it would.
func unfenceable(pv *corev1.PersistentVolume, attachment *storagev1.VolumeAttachment) string {
	switch modes := pv.Spec.AccessModes; {
	case slices.Contains(modes, corev1.ReadWriteMany), slices.Contains(modes, corev1.ReadOnlyMany):
		return "is for many nodes, so a replacement would not wait for a fence"
	case !attachment.Status.Attached:
		return "has no volume that is attached to the node"
	case attachment.Status.AttachmentMetadata[fencing.FencesKey] != "true":
		return "is on a store that cannot cut off a node, or a release without failover attached it"
	}
	return ""
}

// abandoned returns the volumes whose pods have gone, though the node was lost before it could unmount them.
func (f *failover) abandoned(ctx context.Context, pods []corev1.Pod, candidates []*candidate) ([]volume, error) {
	known := slices.DeleteFunc(slices.Clone(f.record.Volumes), func(v volume) bool { return v.Detached })
	for _, c := range candidates {
		known = append(known, c.volumes...)
	}
	var found []volume
	for _, name := range f.node.Status.VolumesInUse {
		id, ours := strings.CutPrefix(string(name), inUsePrefix)
		if !ours || slices.ContainsFunc(known, func(v volume) bool { return v.ID == id }) {
			continue
		}
		v, fences, err := f.attached(ctx, id)
		if err := kube.IgnoreMissing(err); err != nil {
			return nil, err
		}
		if fences && userOf(v, pods) == nil {
			found = append(found, v)
		}
	}
	return found, nil
}

// attached describes a volume by its attachment to the node.
func (f *failover) attached(ctx context.Context, id string) (v volume, fences bool, err error) {
	attachment, err := f.attachment(ctx, id)
	if err != nil || attachment.Spec.Source.PersistentVolumeName == nil {
		return volume{}, false, err
	}
	pv, err := kube.Get(ctx, f.client.Volumes(), *attachment.Spec.Source.PersistentVolumeName)
	if err != nil || pv.Spec.ClaimRef == nil {
		return volume{}, false, err
	}
	v = volume{ID: id, Namespace: pv.Spec.ClaimRef.Namespace, Claim: pv.Spec.ClaimRef.Name, Attachment: attachment.UID}
	return v, unfenceable(pv, attachment) == "", nil
}

// obstacle returns what in a pod itself keeps it from moving, if anything.
func obstacle(pod *corev1.Pod) string {
	value, stated := pod.Annotations[optOutKey]
	tolerates := func(t corev1.Toleration) bool { return t.ToleratesTaint(klog.Background(), &taint, false) }
	switch owner := metav1.GetControllerOf(pod); {
	case stated && value != "true":
		return "its annotation " + optOutKey + " says so"
	case owner == nil || owner.Kind == "DaemonSet" || owner.Kind == "Node":
		return "it has no owner that would replace it on another node"
	case slices.ContainsFunc(pod.Spec.Tolerations, tolerates):
		return "it tolerates the taint " + taint.Key + ", so its replacement could land on the same node"
	case slices.ContainsFunc(pod.ManagedFields, setsNodeName):
		return "its owner gave it a nodeName, so its replacement would land on the same node"
	}
	for _, v := range pod.Spec.Volumes {
		if !harmless(pod, v) {
			return "it can write to its volume " + v.Name + ", from which the node cannot be cut off"
		}
	}
	return ""
}

// setsNodeName is false for the scheduler's choice, since a binding manages no fields.
func setsNodeName(entry metav1.ManagedFieldsEntry) bool {
	return entry.FieldsV1 != nil && strings.Contains(entry.FieldsV1.GetRawString(), `"f:nodeName"`)
}

// harmless reports whether a volume is a claim, ends with its pod, or is only read.
func harmless(pod *corev1.Pod, v corev1.Volume) bool {
	if v.PersistentVolumeClaim != nil || v.Ephemeral != nil || v.EmptyDir != nil || v.ConfigMap != nil ||
		v.Secret != nil || v.DownwardAPI != nil || v.Projected != nil || v.Image != nil {
		return true
	}
	writes := func(m corev1.VolumeMount) bool { return m.Name == v.Name && !m.ReadOnly }
	return !slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers),
		func(c corev1.Container) bool {
			return slices.ContainsFunc(c.VolumeMounts, writes)
		})
}
