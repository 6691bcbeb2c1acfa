package schedule

import (
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func deletedUnderItsPod(t *testing.T, boundTo, finalizer string) *cluster {
	c := newCluster(t, hourly)
	c.set("persistentvolumes/pv", "{spec: {claimRef: {namespace: ns, name: data, uid: %s}}}", boundTo)
	c.set("persistentvolumeclaims/data", "{metadata: {deletionTimestamp: %q, finalizers: [%s]}}", c.at(1), finalizer)
	return c
}

func TestAClaimThatWasDeletedUnderItsPodIsStillBackedUp(t *testing.T) {
	c := deletedUnderItsPod(t, "first", "kubernetes.io/pvc-protection")
	c.must(c.try(30))
	made, contents := fakeapi.List[snapshots.Snapshot](c.api, "volumesnapshots"), c.names("volumesnapshotcontents")
	if len(made) != 1 || len(contents) != 1 || contents[0] != "snapcontent-"+string(made[0].UID) {
		t.Fatalf("%d snapshots, and the contents %v", len(made), contents)
	}
	c.must(c.try(31))
	content := c.content(contents[0])
	if !content.BoundTo(*made[0]) || content.SourceVolume() != "first" || content.Labels[scheduleLabel] != "hourly" ||
		content.Spec.DeletionPolicy != snapshots.Retain {
		t.Errorf("the content is %+v", content)
	}
}

func TestADeletedClaimThatNamesAnotherClaimsVolumeGetsNoBackupOfIt(t *testing.T) {
	c := deletedUnderItsPod(t, "another", "kubernetes.io/pvc-protection")
	if err := c.try(30); err == nil || !strings.Contains(err.Error(), "not bound to it") {
		t.Error("the pass gave", err)
	}
	c.expect()
	c.expectSnapshots()
}

func TestAClaimThatAMoveHoldsGetsNoBackup(t *testing.T) {
	c := deletedUnderItsPod(t, "first", "kubernetes.io/pvc-protection, csi.hawser.io/move")
	c.must(c.try(30))
	c.expectSnapshots()
}
