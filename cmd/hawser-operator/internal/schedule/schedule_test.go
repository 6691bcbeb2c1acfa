package schedule

import (
	"math"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"pgregory.net/rapid"

	stored "github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/property"
)

func TestOneBackupIsMadeForEachTimeAndOneForAllThatWereMissed(t *testing.T) {
	c := newCluster(t, strings.Replace(hourly, "keep: 2", "keep: 9", 1))
	c.pass(true, 0, 29, 30, 31, 89, 90, 400, 401, 449, 450)
	c.expect(30, 90, 400, 450)
}

func TestOnlyReadyBackupsCountTowardsKeep(t *testing.T) {
	c := newCluster(t, hourly)
	c.pass(true, 30, 90)
	c.pass(false, 150, 151, 210, 270)
	c.expect(30, 90, 150)
	c.bind(c.name(150), 150, true)
	c.pass(false, 271)
	c.expect(90, 150, 271)
	c.expectSnapshots(90, 150, 271)
}

func TestAnUnfinishedBackupIsReplacedAfterADay(t *testing.T) {
	c := newCluster(t, hourly)
	c.pass(false, 30, 1469)
	c.expect(30)
	c.pass(false, 1470, 1471)
	c.expect(1470)
}

func TestABackupThatHasFailedForGoodIsReplacedAtOnce(t *testing.T) {
	c := newCluster(t, hourly)
	c.pass(false, 30)
	c.set("volumesnapshotcontents/"+c.name(30), "{status: {error: {message: %q}}}", "rpc error: "+stored.GivenUp)
	c.pass(false, 31, 32)
	c.expect(32)
	c.expectEvent("BackupGivenUp", stored.GivenUp)
}

func TestNoBackupStartsWhileTheLastHasNoContent(t *testing.T) {
	c := newCluster(t, hourly)
	for _, minute := range []int{30, 31, 90} {
		c.must(c.try(minute))
	}
	c.expectSnapshots(30)
	c.must(c.try(1470))
	c.must(c.try(1471))
	c.expectSnapshots(1471)
}

func TestANewClaimDoesNotPushOutTheBackupsOfAnOldOne(t *testing.T) {
	c := newCluster(t, hourly)
	c.pass(true, 30, 90)
	c.replaceClaim(100)
	c.pass(true, 101)
	if age := c.gauge("hawser_backup_age_seconds"); !math.IsInf(age, 1) {
		t.Errorf("the new claim's last backup is %v s old", age)
	}
	c.pass(true, 150, 210, 270, 271)
	c.expect(30, 90, 210, 270)
}

func TestClaimsThatAreLeftAlone(t *testing.T) {
	for _, change := range []string{
		"{metadata: {labels: {backup: 'no'}}}", "{spec: {volumeName: null}}", "{metadata: {namespace: other}}",
		deleting,
	} {
		c := newCluster(t, strings.Replace(hourly, "keep:", "namespaces: [ns], keep:", 1))
		c.set("persistentvolumeclaims/data", "%s", change)
		c.pass(true, 30)
		c.expect()
	}
}

func TestMetricsShowWhatIsNotBackedUp(t *testing.T) {
	c := newCluster(t, hourly)
	near := func(name string, minute int) {
		t.Helper()
		if got, want := c.gauge(name), float64(c.minute-minute)*60; math.Abs(got-want) > 600 {
			t.Errorf("%s is %v, want %v", name, got, want)
		}
	}
	c.set("persistentvolumes/pv", "{spec: {csi: {driver: other.example}}}")
	if err := c.try(60); err == nil || !strings.Contains(err.Error(), "ns/data") {
		t.Errorf("another driver's claim gave %v", err)
	}
	if age := c.gauge("hawser_backup_age_seconds"); !math.IsInf(age, 1) {
		t.Errorf("the age of no backup is %v", age)
	}
	near("hawser_backup_overdue_seconds", 30)

	c.set("persistentvolumes/pv", "{spec: {csi: {driver: local.csi.hawser.io}}}")
	c.pass(true, 90)
	c.pass(false, 150, 180)
	near("hawser_backup_age_seconds", 90)
	near("hawser_backup_overdue_seconds", 150)

	c.set("volumesnapshots/manual", byHand)
	c.pass(true, 200, 220)
	near("hawser_backup_age_seconds", 200)

	alerts, err := os.ReadFile("../../../../deploy/helm/hawser/alerts.yaml")
	c.must(err)
	for _, name := range regexp.MustCompile(`hawser_backup_(age|overdue|pass|mixed)\w*`).FindAllString(string(alerts), -1) {
		if c.gauge(name) < 0 {
			t.Errorf("an alert uses %s, which is not served", name)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for change, want := range map[[2]string]string{
		{"0 * * * *", "61 * * * *"}:               "hourly: cron",
		{"0 * * * *", "0 0 30 2 *"}:               "no such day",
		{"0 * * * *", "TZ=UTC"}:                   "goes in timeZone",
		{"0 * * * *", "@every 1s"}:                "@every",
		{"keep: 2", "keep: 0"}:                    "keep must",
		{"keep: 2", "kep: 2"}:                     "kep",
		{"keep: 2", "keep: 2, timeZone: Mars"}:    "timeZone must",
		{"keep: 2", "keep: 2, giveUpAfter: 0s"}:   "giveUpAfter",
		{"{matchLabels: {backup: 'yes'}}", "~"}:   "needs a selector",
		{"backup: 'yes'", "backup: 'not a name'"}: "selector:",
	} {
		_, err := Parse([]byte(strings.Replace(hourly, change[0], change[1], 1)))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", change[1], err, want)
		}
	}
}

func TestAnyClaimGivesItsSnapshotsValidNamesOfTheirOwn(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		long, now := strings.Repeat("a", 200)+rapid.StringMatching(`([.-]?[a-z]){0,26}`).Draw(t, "end"), time.Now()
		schedule := strings.Repeat("s", rapid.IntRange(1, 63).Draw(t, "schedule"))
		set := stored.Membership{Name: "0123456789ab", Members: 16, Node: strings.Repeat("n", 63)}
		suffix := rapid.SampledFrom([]string{"", set.Suffix()}).Draw(t, "suffix")
		name, owner := snapshotName(long, schedule, now, suffix), claim{PersistentVolumeClaim: &corev1.PersistentVolumeClaim{}}
		owner.Name = long
		if len(validation.IsDNS1123Subdomain(name)) > 0 || name == snapshotName(long+"x", schedule, now, suffix) ||
			!strings.HasSuffix(name, suffix) || !owner.isScheduledName(name, schedule) {
			t.Fatal(name)
		}
	})
}

func TestTheTemporaryClaimOfAMoveIsNotBackedUp(t *testing.T) {
	for name, want := range map[string]int{"data-move-k3xq7a": 0, "only-labelled": 1} {
		c := newCluster(t, strings.Replace(hourly, "{matchLabels: {backup: 'yes'}}", "{}", 1))
		c.set("persistentvolumeclaims/data",
			"{metadata: {name: %s, labels: {app.kubernetes.io/name: hawser-mover}}}", name)
		c.must(c.try(30))
		if len(c.names("volumesnapshots")) != want {
			t.Errorf("%s has the backups %v, want %d", name, c.names("volumesnapshots"), want)
		}
	}
}

func TestAFailedBackupThatCannotBeDeletedStopsNoLaterOne(t *testing.T) {
	c := newCluster(t, hourly)
	c.pass(false, 30)
	c.set("volumesnapshots/"+c.name(30), "{metadata: {finalizers: [restore]}}")
	c.set("volumesnapshotcontents/"+c.name(30), "{status: {error: {message: %q}}}", stored.GivenUp)
	c.pass(true, 31, 90)
	c.expect(30, 90)
}
