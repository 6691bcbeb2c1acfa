package status

import (
	"regexp"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

func TestAnOldVolumeGetsItsCommandOnlyIfItIsNotTheLastCopy(t *testing.T) {
	s := installed(t)
	released := time.Now().Add(-72 * time.Hour).UTC()
	for claim, node := range map[string]string{"db": "node1", "twice": "node1", "anew": "node1", "lost": "gone", "none": "node1",
		"forced": "node1", "back": "node1", "broken": "node1"} {
		bind(s, claim, node)
		s.Set("persistentvolumes/old-"+claim, `{status: {phase: Released, lastPhaseTransitionTime: %s}, metadata: {annotations:
  {csi.hawser.io/reclaim-policy-before-move: Delete, pv.kubernetes.io/provisioned-by: local.csi.hawser.io}},
  spec: {persistentVolumeReclaimPolicy: Retain, capacity: {storage: 1Gi}, claimRef: {namespace: shop, name: %s, uid: first},
  csi: {driver: local.csi.hawser.io, volumeHandle: "v1:disk:old-%[2]s"}}}`, released.Format(time.RFC3339), claim)
	}
	for _, claim := range []string{"twice", "anew"} {
		s.Set("persistentvolumes/pv-"+claim, "{metadata: {creationTimestamp: %s}}", released.Add(time.Hour).Format(time.RFC3339))
	}
	s.Set("persistentvolumeclaims/shop/twice", "{metadata: {annotations: {csi.hawser.io/former-uids: 'first,second'}}}")
	s.Set("persistentvolumes/old-twice",
		`{metadata: {annotations: {csi.hawser.io/left: '{"version": 1, "by": "restore", "volumes": ["old-twice"]}'}}}`)
	s.Remove("persistentvolumeclaims/shop/none")
	// A tool replaced this claim so fast that its empty volume is no younger than the release of the full one.
	s.Set("persistentvolumeclaims/shop/forced", "{spec: {volumeName: pvc-uid-forced}}")
	s.Set("persistentvolumes/pvc-uid-forced", "{metadata: {creationTimestamp: %s}}", released.Format(time.RFC3339))
	s.Set("persistentvolumes/old-back",
		`{metadata: {annotations: {csi.hawser.io/left: '{"version": 1, "by": "move", "back": true, "volumes": ["old-back"]}'}}}`)
	broken := adminapi.Status{Problems: []adminapi.Problem{{ID: "v1:disk:broken", Reason: "BackingFileTruncated"}}}
	report, screen := expect(t, s, reporting(t, broken), "NodeGone", "BackingFileTruncated")
	for _, pattern := range []string{
		"old-db +shop/db +1.0Gi +3d +move +kubectl hawser orphans --delete v1:disk:old-db\n", "old-twice .*restore +it has data that .*--delete",
		"old-anew .*keep it: .*made anew", "old-lost .*keep it: .*lost node gone", "old-none .*keep it: .*is gone",
		"old-forced .*keep it: .*made anew", "old-back .*move +it has data that", "old-broken .*keep it: .*BackingFileTruncated",
	} {
		if !regexp.MustCompile(pattern).MatchString(screen) || len(report.Left) != 8 {
			t.Errorf("nothing is like %q in:\n%s", pattern, screen)
		}
	}
}
