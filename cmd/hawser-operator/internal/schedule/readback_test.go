package schedule

import (
	"context"
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	stored "github.com/hawser-csi/hawser/internal/data/backup"
)

const minutesADay = 24 * 60

// reading is a cluster with a verifier, whose target has a volume for each backup.
type reading struct {
	*cluster
	queue
	// found is what the target says of each backup, by its id.
	found map[string]stored.Backup
	// answer stands in for a turn's reading. By default it reads all of the volume.
	answer func(b *stored.Backup) (stored.Reading, error)
	turns  []string
}

// startReading makes the volumes of these names. The data of each is a day older than that of the next.
func startReading(t *testing.T, budget string, names ...string) *reading {
	t.Parallel()
	r := &reading{cluster: newCluster(t, ""), found: map[string]stored.Backup{}}
	c := r.cluster
	for i, name := range names {
		id := strings.Replace(idOf(name), strings.Repeat("a", 24), strings.Repeat(name, 24), 1)
		c.set("volumesnapshots/"+name, byHand)
		c.bind(name, 10-i, true)
		c.set("volumesnapshotcontents/"+name, "{status: {snapshotHandle: %q}}", id)
		since := stored.Verification{UnreadSince: c.born.Add(time.Duration(i-len(names)) * day)}
		r.found[id] = stored.Backup{ID: id, Repository: name, RepositoryBytes: 30 << 30, Verification: since}
	}
	c.controller.Inspect = func(_ context.Context, ids []string) (found []stored.Backup, _ error) {
		for _, id := range ids {
			found = append(found, r.found[id])
		}
		return found, nil
	}
	r.answer = func(b *stored.Backup) (stored.Reading, error) {
		b.Verification = stored.Verification{Verified: c.api.Now(), UnreadSince: c.api.Now()}
		return stored.Reading{Bytes: 1 << 30}, nil
	}
	read := func(_ context.Context, id string, _ Budget) (stored.Reading, error) {
		b := r.found[id]
		done, err := r.answer(&b)
		r.found[id], r.turns, done.Backups = b, append(r.turns, b.Repository), []stored.Backup{b}
		return done, err
	}
	budgets, err := ParseBudgets("far: " + budget)
	c.must(err)
	r.queue = queue{NewVerifier(c.controller, read, budgets, c.registry), "far", map[string]time.Time{}}
	c.must(c.try(20))
	return r
}

// wantTurns gives the verifier three turns at this minute, and returns the wait after the first.
func (r *reading) wantTurns(minute int, want ...string) (wait time.Duration) {
	r.t.Helper()
	r.minute, r.turns = minute, nil
	for i := range 3 {
		r.catchUp()
		if waited := r.turn(r.t.Context()); i == 0 {
			wait = waited
		}
	}
	if !slices.Equal(r.turns, want) {
		r.t.Fatalf("at minute %d it read %v, want %v", minute, r.turns, want)
	}
	return wait
}

func (r *reading) shows(metric string) float64 {
	r.catchUp()
	r.show(r.look(r.t.Context()))
	return r.gauge(metric)
}

func TestBackupsAreReadBackOldestDataFirstAndAgainWithinAMonth(t *testing.T) {
	r := startReading(t, "{}", "c", "b")
	if wait := r.wantTurns(30, "c", "b"); wait > 0 {
		t.Errorf("with no limit, it waits %v", wait)
	}
	clear(r.resting) // as after a restart
	r.wantTurns(31)
	r.wantTurns(23 * minutesADay)
	if unread := r.shows("hawser_backup_unverified_seconds"); int(unread/day.Seconds()) != 22 {
		t.Errorf("the data has gone unread for %v s", unread)
	}
	r.wantTurns(25*minutesADay, "b", "c")
	alerts, err := os.ReadFile("../../../../deploy/helm/hawser/alerts.yaml")
	r.must(err)
	for _, name := range regexp.MustCompile(`hawser_backup_verify\w+`).FindAllString(string(alerts), -1) {
		if got := r.shows(name); got != 0 {
			t.Errorf("an alert uses %s, which is %v", name, got)
		}
	}
}

func TestReadBacksKeepToABudgetAndReportOneThatIsTooSmall(t *testing.T) {
	r := startReading(t, "{within: 240h, bytesPerDay: 4Gi}", "b", "c")
	r.answer = func(*stored.Backup) (stored.Reading, error) { return stored.Reading{Bytes: 1 << 30, More: true}, nil }
	if wait := r.wantTurns(30, "b", "b", "b"); wait.Round(time.Hour) != 6*time.Hour {
		t.Errorf("after a quarter of a day's bytes, it waits %v", wait)
	}
	if lacking := r.shows("hawser_backup_verify_shortfall_bytes"); lacking != 2<<30 {
		t.Errorf("60Gi in ten days lacks %v bytes a day", lacking)
	}
	r.minute = 9 * minutesADay // the backups are not yet late by their own age, but their data is
	if late := r.shows("hawser_backup_verify_overdue_seconds"); int(late/day.Seconds()+0.5) != 1 {
		t.Errorf("the reading is %v s overdue", late)
	}
}

func TestAReadBackThatFailsIsNotDamageAndHoldsUpNoOtherVolume(t *testing.T) {
	r := startReading(t, "{}", "b", "c")
	r.answer = func(b *stored.Backup) (stored.Reading, error) {
		if b.Repository == "b" {
			return stored.Reading{}, errors.New("the target is down")
		}
		b.Damage = "a chunk has rotted"
		return stored.Reading{}, nil
	}
	r.wantTurns(30, "b", "c")
	r.expectEvent("BackupsNotVerified", "the target is down")
	if b, c := r.content("b").Damage(), r.content("c").Damage(); b != "" || c == "" {
		t.Errorf("the damage is %q and %q", b, c)
	}
	r.wantTurns(100, "b")
}

func TestAVerificationFromTheFuturePutsOffNoReading(t *testing.T) {
	r := startReading(t, "{}", "b")
	r.wantTurns(400*minutesADay, "b")
	r.wantTurns(30, "b")
}

func TestMistakesInBudgetsAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"{within: 30d}": "far.verify.within", "{within: 1h}": "at least 24h", "{bytes: 1Gi}": "bytes",
		"{bytesPerDay: 5m}": "far.verify.bytesPerDay", "{bytesPerDay: -1Gi}": "at least 1Mi", "{bytesPerDay: lots}": "50Gi",
	} {
		if _, err := ParseBudgets("far: " + text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v", text, err)
		}
	}
	if budgets, err := ParseBudgets(`{"off": {"bytesPerDay": 0}, "on": {}}`); err != nil || budgets["off"].on() ||
		!budgets["on"].on() {
		t.Errorf("got %v, error %v", budgets, err)
	}
}
