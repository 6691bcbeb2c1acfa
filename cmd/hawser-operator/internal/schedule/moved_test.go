package schedule

import (
	"math"
	"testing"
)

// movedCluster has the backups of the minutes 30 and 90, and a claim that a move has since made again.
func movedCluster(t *testing.T) *cluster {
	c := newCluster(t, hourly)
	c.pass(true, 30, 90)
	c.replaceClaim(100)
	c.set("persistentvolumeclaims/data", "{metadata: {annotations: {csi.hawser.io/former-uids: 'older,first'}}}")
	return c
}

func TestAMovedClaimsAgeCountsItsEarlierBackups(t *testing.T) {
	c := movedCluster(t)
	for _, step := range []struct{ now, newest int }{{120, 90}, {150, 150}} {
		c.pass(true, step.now)
		want := float64(step.now-step.newest) * 60
		if age := c.gauge("hawser_backup_age_seconds"); math.Abs(age-want) > 600 {
			t.Errorf("at the minute %d the last backup is %v s old, want %v", step.now, age, want)
		}
	}
}

func TestFormerUIDsPushOutNoBackupAndBorrowNoOtherClaims(t *testing.T) {
	c := movedCluster(t)
	c.pass(true, 150, 210, 270, 271)
	c.expect(30, 90, 210, 270)
	for _, other := range []string{"{metadata: {namespace: other}}", "{metadata: {name: other}}"} {
		c := movedCluster(t)
		c.set("persistentvolumeclaims/data", "%s", other)
		c.pass(true, 120)
		if age := c.gauge("hawser_backup_age_seconds"); !math.IsInf(age, 1) {
			t.Errorf("the claim %s has a backup that is %v s old", other, age)
		}
	}
}

func TestABackupThatFellDueDuringAMoveIsMadeUp(t *testing.T) {
	c := movedCluster(t)
	c.replaceClaim(160)
	c.pass(true, 161, 162)
	c.expect(30, 90, 161)
}

func TestAClaimsEarlierBackupsArePrunedOneByOneIfItsVolumeGoesOnFromThem(t *testing.T) {
	for _, volume := range []string{
		"{metadata: {annotations: {csi.hawser.io/former-uids: 'older,first'}}}", "{spec: {csi: {volumeHandle: first}}}",
	} {
		c := movedCluster(t)
		c.set("persistentvolumes/pv", "%s", volume)
		c.pass(true, 101)
		c.expect(30, 90)
		c.pass(true, 150, 151)
		c.expect(90, 150)
		c.pass(true, 210, 211)
		c.expect(150, 210)
	}
}

func TestTheBackupsOfTwoEarlierClaimsArePrunedInTheOrderInWhichTheyWereMade(t *testing.T) {
	c := movedCluster(t)
	c.pass(true, 150)
	c.set("persistentvolumeclaims/data", "{metadata: {uid: third, creationTimestamp: %q}}", c.at(160))
	c.set("persistentvolumes/pv",
		"{metadata: {annotations: {csi.hawser.io/former-uids: 'first,second'}}, spec: {csi: {volumeHandle: third}}}")
	c.pass(true, 210, 211)
	c.expect(150, 210)
}
