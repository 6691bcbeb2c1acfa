package orphans

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

func TestAVolumeThatAMoveLeftIsListedAndKeptWhileItMayBeTheLastCopy(t *testing.T) {
	for source, want := range map[string]string{
		"csi: {driver: csi.hawser.io, volumeHandle: '" + id + "'}": id,
		"hostPath: {path: /srv/db}":                                "pv/old",
	} {
		volume := `{metadata: {name: old, annotations: {csi.hawser.io/reclaim-policy-before-move: Delete,
		    pv.kubernetes.io/provisioned-by: someone}}, status: {phase: Released},
		  spec: {persistentVolumeReclaimPolicy: Retain, claimRef: {namespace: shop, name: data}, ` + source + `}}`
		var outcome string
		held := adminapi.Item{ID: id, Owner: adminapi.ThisCluster}
		finder := finderOf(t, held, &outcome, map[string]string{"persistentvolumes/old": volume})
		found, err := finder.Find(t.Context(), "")
		var list strings.Builder
		if err != nil || found.Print(&list) != nil ||
			!strings.Contains(list.String(), want+" as the Released volume old") ||
			!strings.Contains(list.String(), "move -n shop data --back-to old --apply") {
			t.Errorf("%s: got %v\n%s", want, err, &list)
		}
		if err := finder.Delete(t.Context(), want, true); err == nil || !strings.Contains(err.Error(), "is kept") ||
			outcome != "" {
			t.Errorf("%s: got %q, error %v; want it kept", want, outcome, err)
		}
	}
}

func TestAnOldVolumeOfAnotherDriverGoesOnlyWhileItIsTheOldOne(t *testing.T) {
	const volume = `{metadata: {annotations: {csi.hawser.io/reclaim-policy-before-move: Delete, %s}}, status: {phase: %s},
	  spec: {persistentVolumeReclaimPolicy: Retain, claimRef: {namespace: shop, name: data}, csi: {driver: other}}}`
	const provisioned = "pv.kubernetes.io/provisioned-by: other"
	for object, want := range map[string]corev1.PersistentVolumeReclaimPolicy{
		fmt.Sprintf(volume, provisioned, "Released"): "Delete",
		fmt.Sprintf(volume, provisioned, "Bound"):    "Retain",
		fmt.Sprintf(volume, "", "Released"):          "",
	} {
		finder := finderOf(t, adminapi.Item{ID: id}, new(string), map[string]string{
			"persistentvolumes/old": object, "persistentvolumes/new": "{}",
			"persistentvolumeclaims/shop/data": "{spec: {volumeName: new}, status: {phase: Bound}}",
		})
		err := finder.Delete(t.Context(), "pv/old", false)
		var got corev1.PersistentVolumeReclaimPolicy
		if pv, _ := kube.Find(t.Context(), finder.API.Volumes(), "old"); pv != nil {
			got = pv.Spec.PersistentVolumeReclaimPolicy
		}
		if got != want || (err != nil) != (want == "Retain") {
			t.Errorf("%s: the policy is %q, with the error %v", object, got, err)
		}
	}
}
