package status

import "testing"

func TestALiveClaimWhoseVolumeIsDeletedIsReported(t *testing.T) {
	s := installed(t)
	for _, claim := range []string{"db", "kept"} {
		bind(s, claim, "node1")
		s.Set("persistentvolumes/pv-"+claim, "{metadata: {deletionTimestamp: %s, finalizers: [kubernetes.io/pv-protection]}}", old)
	}
	s.Set("persistentvolumes/pv-kept", "{spec: {persistentVolumeReclaimPolicy: Retain}}")
	for claim, provisioner := range map[string]string{"moved": "local.csi.hawser.io", "foreign": "other.example"} {
		s.Set("storageclasses/"+claim, "{provisioner: %s, volumeBindingMode: WaitForFirstConsumer}", provisioner)
		s.Set("persistentvolumeclaims/shop/"+claim, "{spec: {volumeName: gone, storageClassName: %s}, status: {phase: Lost}}", claim)
	}
	expect(t, s, quiet(t),
		"claim shop/db: VolumeDeleted: .*DATA TOO.*\n  cure: keep the data now: kubectl patch pv pv-db .*Retain.*delete pvc -n shop db.*--adopt v1:disk:db",
		"claim shop/kept: VolumeDeleted: .*\n  cure: when its pods can stop", "claim shop/moved: ClaimLost")
}
