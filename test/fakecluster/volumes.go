package fakecluster

import (
	"encoding/json"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	volumehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

func (c *Cluster) runVolumes() {
	for _, claim := range list[corev1.PersistentVolumeClaim](c, claims) {
		if claim.DeletionTimestamp != nil {
			c.unprotect(claim)
		} else if claim.Status.Phase != corev1.ClaimBound {
			c.bind(claim)
		}
	}
	for _, pv := range list[corev1.PersistentVolume](c, volumes) {
		key, ref := path.Join(volumes, pv.Name), pv.Spec.ClaimRef
		if ref == nil {
			continue
		}
		phase := corev1.VolumeReleased
		switch claim := c.claim(ref.Name); {
		case ref.UID == "":
			phase = corev1.VolumeAvailable
		case claim != nil && claim.UID == ref.UID:
			phase = corev1.VolumeBound
		case pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete:
			if !c.drafted[pv.Name] {
				c.t.Errorf("the old volume %s of %s was deleted", pv.Name, ref.Name)
			}
			delete(c.data, pv.Name)
			c.Remove(key)
			continue
		}
		if pv.Status.Phase != phase {
			c.Set(key, "{status: {phase: %s, lastPhaseTransitionTime: %q}}", phase, time.Now().Format(time.RFC3339))
		}
	}
}

func (c *Cluster) unprotect(claim *corev1.PersistentVolumeClaim) {
	used := slices.ContainsFunc(list[corev1.Pod](c, pods), func(pod *corev1.Pod) bool {
		return pod.Spec.NodeName != "" && slices.Contains(kube.ClaimsOf(pod), claim.Name)
	})
	if used || !slices.Contains(claim.Finalizers, protection) {
		return
	}
	claim = claim.DeepCopy()
	claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(name string) bool { return name == protection })
	if len(claim.Finalizers) == 0 {
		c.Remove(path.Join(claims, claim.Name))
	} else {
		c.Put(claim)
	}
}

// bind gives a claim the first volume that is reserved for it, or a new one.
func (c *Cluster) bind(claim *corev1.PersistentVolumeClaim) {
	for _, pv := range list[corev1.PersistentVolume](c, volumes) {
		ref := pv.Spec.ClaimRef
		if ref == nil || ref.Name != claim.Name || ref.UID != "" && ref.UID != claim.UID ||
			claim.Spec.VolumeName != "" && claim.Spec.VolumeName != pv.Name {
			continue
		}
		chosen := "{}"
		if claim.Spec.VolumeName == "" {
			chosen = `{pv.kubernetes.io/bound-by-controller: "yes"}`
		}
		c.Set(path.Join(volumes, pv.Name), "{spec: {claimRef: {uid: %s}}}", claim.UID)
		c.Set(path.Join(claims, claim.Name), "{metadata: {annotations: %s}, spec: {volumeName: %s}, status: {phase: Bound}}",
			chosen, pv.Name)
		return
	}
	if node := claim.Annotations[volumehelpers.AnnSelectedNode]; node != "" && claim.Spec.VolumeName == "" {
		c.provision(claim, node)
	}
}

func (c *Cluster) provision(claim *corev1.PersistentVolumeClaim, node string) {
	name, data, draft := "pvc-"+string(claim.UID), "", claim.Labels[wellknown.NameLabel] == mover.Name
	switch source := claim.Spec.DataSource; {
	case source != nil:
		var found bool
		if data, found = c.Snapshots[source.Name]; !found {
			return
		}
	case c.founding:
		data, c.Written[claim.Name] = claim.Name, claim.Name
	case !draft:
		c.t.Errorf("the claim %s got an empty volume", claim.Name)
	}
	c.data[name], c.drafted[name] = data, draft
	modes, _ := json.Marshal(claim.Spec.AccessModes)
	c.Set(path.Join(volumes, name), `{metadata: {annotations: {%s: %s}}, spec: {persistentVolumeReclaimPolicy: Delete,
		storageClassName: %s, capacity: {storage: %s}, csi: {driver: %[2]s, volumeHandle: "v1:local:%[5]s"},
		claimRef: {namespace: ns, name: %s, uid: %s}, accessModes: %s,
		nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: %s, operator: In, values: [%s]}]}]}}}}`,
		wellknown.ProvisionedBy, wellknown.LocalDriver, *claim.Spec.StorageClassName,
		claim.Spec.Resources.Requests.Storage(), name, claim.Name, claim.UID, modes, wellknown.TopologyKey, node)
}
