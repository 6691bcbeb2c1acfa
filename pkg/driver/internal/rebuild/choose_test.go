package rebuild

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/test/property"
)

// The cluster "here" was made on the day 100, its namespace "now" on the day 110, and new claims on the day 120.
var epoch = time.Now().Add(-130 * 24 * time.Hour)

func day(n int) time.Time { return epoch.Add(time.Duration(n) * 24 * time.Hour) }

// of makes a backup whose id is CLAIM@DAY. from is CLUSTER/NAMESPACE, or empty for a backup that records neither.
func of(claim string, n int, from string, changes ...func(*backup.Backup)) backup.Backup {
	b := backup.Backup{
		ID: fmt.Sprint(claim, "@", n), Namespace: "shop", Claim: claim, Volume: claim + " in " + from, Created: day(n),
		SnapshotName: mover.ClaimOf(claim, nil) + "-nightly-20260101-0300",
	}
	b.Cluster, b.NamespaceUID, _ = strings.Cut(from, "/")
	for _, change := range changes {
		change(&b)
	}
	return b
}

func damaged(b *backup.Backup) { b.Damage = "a pack is missing" }
func unnamed(b *backup.Backup) { b.Claim = "" }
func inSet(b *backup.Backup) {
	b.Set = &backup.Set{ID: stamp(b.Created), Members: 2, Instant: b.Created}
}

func emptyOn(n int) func(*backup.Backup) {
	return func(b *backup.Backup) { b.BeganEmpty, b.Volume = day(n), "a new volume" }
}

// pair is a set of data and wal. The changes are to wal.
func pair(n int, from string, changes ...func(*backup.Backup)) list {
	return list{of("data", n, from, inSet), of("wal", n, from, append(changes, inSet)...)}
}

type list = []backup.Backup

func newQuestion() question {
	q := question{Request: Request{Target: "far", Namespace: "shop", Claim: "data"}, claims: map[string]claim{}}
	q.cluster, q.namespace = metadata{UID: "here", CreationTimestamp: day(100)}, metadata{UID: "now", CreationTimestamp: day(110)}
	q.add("data", 120, "")
	return q
}

// add makes a claim whose UID is its name. It is bound if it has a volume.
func (q question) add(name string, n int, volume string) (annotations map[string]string) {
	c := claim{Metadata: metadata{Name: name, UID: name, CreationTimestamp: day(n), Annotations: map[string]string{}}}
	c.Spec.VolumeName = volume
	q.claims[name] = c
	return c.Metadata.Annotations
}

func planned(n int, dataUID, walUID string) string {
	text, _ := json.Marshal(plan{
		"data": {fmt.Sprint("data@", n), day(n), dataUID}, "wal": {fmt.Sprint("wal@", n), day(n), walUID},
	})
	return string(text)
}

func surveyOf(all list) backup.Survey {
	survey := backup.Survey{Backups: all, Oldest: map[string]time.Time{}}
	for _, b := range all {
		if oldest, seen := survey.Oldest[b.Cluster]; !seen || b.Created.Before(oldest) {
			survey.Oldest[b.Cluster] = b.Created
		}
	}
	return survey
}

func TestWhatAClaimGets(t *testing.T) {
	const old, earlier, own = "old/one", "here/earlier", "here/now"
	twoSets := append(pair(1, old), pair(2, old)...)
	allow := func(q *question) { q.allowed = "now" }
	asks := func(value string) func(*question) {
		return func(q *question) { q.add("data", 120, "")[restoreKey] = value }
	}
	// Each case wants a backup's id, "empty", or "waits: " and a part of the reason.
	for _, c := range []struct {
		name    string
		backups list
		given   func(*question)
		want    string
	}{
		{"the newest", list{of("data", 1, old), of("data", 2, old), of("data-2", 3, old)}, nil, "data@2"},
		{"the newest of a moved claim", list{of("data", 1, old), of("data-move-abcdef", 2, old)}, nil, "data-move-abcdef@2"},
		{"the one before a damaged one", list{of("data", 1, old), of("data", 2, old, damaged)}, nil, "data@1"},
		{"only damaged ones", list{of("data", 2, old, damaged)}, nil, "waits: it is damaged"},
		{"the set before a damaged member", append(pair(1, old), pair(2, old, damaged)...), nil, "data@1"},
		{"only a mixed set", pair(2, old)[:1], nil, "waits: restore=data@2"},
		{"a mixed set by its id", pair(2, old)[:1], asks(" data@2 "), "data@2"},
		{"another claim's id", twoSets, asks("wal@2"), "waits: no such backup of this claim"},
		{"a misspelt opt-out", twoSets, asks("flase"), "waits: must be false, or the id"},
		{"an opt-in", twoSets, asks("True"), "data@2"},
		{"a wrong clock", list{of("data", 1, old), of("data", 999, old)}, nil, "waits: dated in the future"},
		{"a clock that went back", list{of("data", 2, old), of("data", 1, old, func(b *backup.Backup) {
			b.SnapshotName = "data-nightly-20260102-0300"
		})}, nil, "waits: restore=data@1"},

		{"an empty target", nil, nil, "waits: backup confirm far"},
		{"a target that only this cluster has filled", list{of("x", 111, own), of("y", 112, "")}, nil, "waits: backup confirm"},
		{"an earlier cluster's target", list{of("x", 1, old)}, nil, "empty"},
		{"an earlier release's target", list{of("x", 1, "")}, nil, "empty"},
		{"a backup that names no claim", list{of("data", 1, "", unnamed)}, nil, "waits: names no claim"},
		{"the same of another claim's schedule", list{of("x", 1, "", unnamed)}, nil, "empty"},
		{"the same made by hand", list{of("x", 1, "", unnamed, func(b *backup.Backup) { b.SnapshotName = "x" })}, nil,
			"waits: names no claim"},
		{"the same by its id", list{of("data", 1, "", unnamed)}, asks("data@1"), "data@1"},
		{"the same of a volume that is known", list{of("data", 1, old), of("data", 2, old, unnamed)}, nil, "data@2"},

		{"an earlier namespace's", list{of("data", 105, earlier)}, nil, `waits: {"data":{"shop":"now"}}`},
		{"the same, known by its time", list{of("data", 105, "")}, nil, "waits: earlier namespace"},
		{"the same, whatever its time", list{of("data", 115, earlier)}, nil, "waits: earlier namespace"},
		{"the same, dated in the future", list{of("data", 999, "")}, nil, "waits: earlier namespace"},
		{"the same by its id", list{of("data", 105, earlier)}, asks("data@105"), "waits: no such backup"},
		{"the same by a forged plan", pair(105, earlier), func(q *question) {
			q.add("data", 120, "")[planKey] = planned(105, "data", "")
		}, "waits: no such backup"},
		{"the same when allowed", list{of("data", 105, earlier)}, allow, "data@105"},
		{"the same when another was allowed", list{of("data", 105, earlier)},
			func(q *question) { q.allowed = "earlier" }, "waits: earlier namespace"},
		{"what an earlier namespace was rebuilt from", list{of("data", 119, old), of("x", 105, earlier)}, nil, "waits: earlier"},
		{"the same before it had backups", twoSets, func(q *question) { q.firstOwner = "earlier" }, "waits: earlier"},
		{"a replaced namespace of the old cluster", list{of("data", 1, old), of("x", 2, "old/two")}, nil, "waits: earlier"},
		{"its own beside an earlier namespace's", list{of("data", 105, earlier), of("data", 111, own)}, nil, "data@111"},

		{"its own beside a live cluster's", list{of("data", 111, own), of("data", 112, old)}, nil, "data@111"},
		{"two clusters in turn", list{of("data", 1, old), of("data", 2, "next/one")}, nil, "data@2"},
		{"two clusters at once", list{of("data", 1, "drill/one"), of("data", 2, old), of("data", 3, "drill/one")}, nil,
			"waits: restore=data@2"},
		{"a drill long ago", list{of("data", 1, old), of("data", 2, "drill/one"), of("data", 30, old)}, nil,
			"waits: give the id data@30"},
		{"a drill before all that are kept", list{of("data", 2, "drill/one"), of("data", 29, old), of("data", 30, old)}, nil, "data@30"},

		{"an empty claim's", list{of("data", 1, old), of("data", 112, own, emptyOn(111))}, nil, "waits: restore=data@1"},
		{"an empty member's", append(pair(1, old), pair(3, old, emptyOn(2))...), nil, "waits: pvc wal csi.hawser.io/restore=wal@1"},
		{"the same by a clock that is ahead", list{of("data", 1, old), of("data", 30, old, emptyOn(2))}, nil, "waits: restore=data@1"},
		{"a member's whose set was never restored", append(pair(1, old),
			of("data", 112, own, func(b *backup.Backup) { b.Waiting = true })), nil, "waits: restore=data@1"},
		{"the first claim's", list{of("data", 2, old, emptyOn(1)), of("data", 3, old, emptyOn(1))}, nil, "data@3"},

		{"a retry", twoSets, func(q *question) { q.add("data", 120, "")[planKey] = planned(1, "data", "") }, "data@1"},
		{"a plan that was copied", twoSets, func(q *question) { q.add("data", 120, "")[planKey] = planned(1, "x", "") }, "data@2"},
		{"the other's instant", twoSets, func(q *question) { q.add("wal", 119, "pv")[planKey] = planned(1, "", "wal") }, "data@1"},
		{"the other's, damaged since", append(pair(1, old), of("data", 2, old, inSet, damaged), of("wal", 2, old, inSet)),
			func(q *question) { q.add("wal", 119, "pv")[planKey] = planned(2, "", "wal") }, "waits: delete all of these claims"},
		{"the other's, which has run", twoSets,
			func(q *question) { q.add("wal", 119, "pv")[planKey] = planned(2, "x", "wal") }, "waits: delete that claim too"},
		{"the other's, backed up since", append(pair(1, old), pair(115, own)...),
			func(q *question) { q.add("wal", 111, "pv")[planKey] = planned(1, "", "wal") }, "waits: delete that claim too"},
		{"two that chose at once", twoSets, func(q *question) {
			q.add("data", 120, "")[planKey], q.add("wal", 120, "")[planKey] = planned(1, "data", ""), planned(2, "", "wal")
		}, "waits: holds another"},
		{"the other is live", pair(115, own), func(q *question) { q.add("wal", 111, "pv") }, "waits: delete that claim too"},
		{"the same by a clock that is behind", pair(110, own), func(q *question) { q.add("wal", 111, "pv") },
			"waits: delete that claim too"},
		{"the other was moved", pair(115, own), func(q *question) { q.add("wal", 116, "pv")[mover.FormerUIDs] = "x" },
			"waits: delete that claim too"},
		{"the other opts out", pair(115, own), func(q *question) { q.add("wal", 111, "pv")[restoreKey] = " No" }, "data@115"},
		{"the other's class does not restore", twoSets, func(q *question) { q.add("wal", 119, "pv") }, "data@2"},
	} {
		q := newQuestion()
		if c.given != nil {
			c.given(&q)
		}
		chosen, err := q.choose(surveyOf(c.backups))
		got := chosen.plan["data"].Backup
		if reason, waits := strings.CutPrefix(c.want, "waits: "); waits != (err != nil) ||
			waits && !strings.Contains(err.Error(), reason) || !waits && got != strings.TrimPrefix(c.want, "empty") {
			t.Errorf("%s: got %q and the error %v, want %s", c.name, got, err, c.want)
		}
	}
}

func TestNoAnnotationEmptiesAClaimOrReachesAnEarlierNamespace(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		var all list
		for n := range rapid.IntRange(1, 6).Draw(t, "count") {
			from := rapid.SampledFrom([]string{"old/one", "other/one", "here/earlier", "here/now"}).Draw(t, "from")
			all = append(all, pair(n, from, func(b *backup.Backup) {
				b.Damage = rapid.SampledFrom([]string{"", "rot"}).Draw(t, "damage")
			})...)
		}
		q, uids := newQuestion(), rapid.SampledFrom([]string{"", "data", "wal"})
		for _, name := range []string{"data", "wal"} {
			annotations := q.add(name, 120, rapid.SampledFrom([]string{"", "pv"}).Draw(t, "volume"))
			annotations[planKey] = rapid.OneOf(rapid.String(), rapid.Just("null"), rapid.Just(`{"data":{"uid":"data"}}`),
				rapid.Just(planned(rapid.IntRange(0, 6).Draw(t, "day"), uids.Draw(t, "uid"), uids.Draw(t, "uid")))).Draw(t, "plan")
			annotations[restoreKey] = rapid.SampledFrom([]string{"", "", "data@0", "wal@1"}).Draw(t, "asks")
		}
		chosen, err := q.choose(surveyOf(all))
		for _, b := range all {
			if err != nil || b.ID == chosen.plan["data"].Backup && b.Claim == "data" && b.NamespaceUID != "earlier" {
				return
			}
		}
		t.Fatalf("the claim gets %+v", chosen)
	})
}
