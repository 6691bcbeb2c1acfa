package schedule

import (
	"slices"
	"strings"
	"testing"
)

const offeredHourly = "hourly: {target: far, cron: '0 * * * *', offered: true, keep: 2}"

func (c *cluster) choose(object, field, names string) {
	c.set(object, "{metadata: {%s: {csi.hawser.io/backup-schedule: %s}}}", field, names)
}

func TestATenantChoosesAScheduleAndDroppingItLosesNoBackup(t *testing.T) {
	for _, object := range []string{"persistentvolumeclaims/data", "namespaces/ns"} {
		for field, names := range map[string]string{"annotations": "' Hourly, none'", "labels": "hourly"} {
			t.Run(object+"/"+field, func(t *testing.T) {
				t.Parallel()
				c := newCluster(t, offeredHourly)
				c.pass(true, 30)
				c.expect()
				c.choose(object, field, names)
				c.pass(true, 31, 90, 150, 151)
				c.expect(90, 150)
				c.choose(object, field, "null")
				c.pass(true, 210, 270)
				c.expect(90, 150)
			})
		}
	}
}

func TestAClaimDeclinesItsNamespacesChoiceButNotASelector(t *testing.T) {
	for schedules, want := range map[string][]int{offeredHourly: nil, hourly: {30}} {
		c := newCluster(t, schedules)
		c.choose("namespaces/ns", "labels", "hourly")
		c.choose("persistentvolumeclaims/data", "annotations", "none")
		c.pass(true, 30)
		c.expect(want...)
	}
}

func TestAScheduleThatIsNotOfferedGetsAnEventAndNoBackup(t *testing.T) {
	c := newCluster(t, offeredHourly+`
private: {target: far, cron: '0 * * * *', selector: {matchLabels: {tier: gold}}, keep: 2}
elsewhere: {target: far, cron: '0 * * * *', offered: true, namespaces: [other], keep: 2}`)
	c.choose("namespaces/ns", "annotations", "'hourli,private,elsewhere'")
	c.must(c.try(30))
	c.expectSnapshots()
	c.expectEvent("BackupScheduleUnknown", "names hourli, private, elsewhere, which is not offered here and makes no "+
		"backups; the schedules on offer are: hourly")
}

func TestATenantsSchedulePrunesNoBackupOfAnAdministrators(t *testing.T) {
	c := newCluster(t, hourly+"\noften: {target: far, cron: '*/10 * * * *', offered: true, keep: 1}")
	c.pass(true, 30, 90)
	c.choose("persistentvolumeclaims/data", "labels", "often")
	c.pass(true, 100, 110, 120, 121)
	left := c.names("volumesnapshots")
	if len(left) != 3 || !slices.Equal(left[:2], []string{c.name(30), c.name(90)}) || !strings.Contains(left[2], "often") {
		t.Errorf("the backups are %v", left)
	}
}

func TestARestoredClaimTakesOverBackupsUpToTheOneThatItHolds(t *testing.T) {
	for restored, want := range map[int][]int{90: {210, 270}, 30: {90, 210, 270}} {
		c := newCluster(t, hourly)
		c.pass(true, 30, 90)
		c.replaceClaim(100)
		c.set("persistentvolumes/pv", "{spec: {csi: {volumeAttributes: {restoredFrom: %q}}}}", idOf(c.name(restored)))
		c.pass(true, 150, 151)
		if !c.stored[c.name(90)] {
			t.Errorf("one new backup has pushed out the minute 90")
		}
		c.pass(true, 210, 270, 271)
		c.expect(want...)
	}
}
