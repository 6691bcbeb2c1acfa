package schedule

import "testing"

func TestABackupFollowsEachRestoreAndPushesOutNone(t *testing.T) {
	c := movedCluster(t)
	c.set("persistentvolumes/pv", "{metadata: {annotations: {csi.hawser.io/former-uids: first}}}")
	for _, restored := range []int{100, 110} {
		c.set("persistentvolumeclaims/data", "{metadata: {annotations: {csi.hawser.io/restored-at: %q}}}", c.at(restored))
		c.pass(true, restored, restored+1, restored+2, restored+3)
	}
	c.expect(30, 90, 101, 111)
	c.pass(true, 150, 151, 210, 211)
	c.expect(150, 210)
}

func TestAnEmptyClaimWithACopiedAnnotationWaitsForItsSchedule(t *testing.T) {
	c := newCluster(t, hourly)
	c.pass(true, 30, 90)
	c.replaceClaim(100)
	c.set("persistentvolumeclaims/data", "{metadata: {annotations: {csi.hawser.io/restored-at: %q}}}", c.at(20))
	c.pass(true, 101, 102)
	c.expect(30, 90)
}
