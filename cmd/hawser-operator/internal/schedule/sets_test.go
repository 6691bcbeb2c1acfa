package schedule

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	stored "github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// database is a cluster whose pod db has the claims data and wal. It also plays a driver that takes sets.
type database struct {
	*cluster
	// records are what the target knows, by the backups' ids.
	records map[string]*stored.Backup
	// thawed makes new sets mixed, and the backups of the claim stuck stay unfinished.
	thawed bool
	stuck  string
}

func newDatabase(t *testing.T, schedules string) *database {
	t.Parallel()
	d := &database{cluster: newCluster(t, schedules), records: map[string]*stored.Backup{}}
	d.addClaim("wal")
	d.pod("db", "data", "wal")
	d.controller.Inspect = func(_ context.Context, ids []string) (found []stored.Backup, _ error) {
		d.inspections++
		for _, id := range ids {
			if found = append(found, *d.records[id]); d.uploading[id] {
				found[len(found)-1] = stored.Backup{ID: id, Damage: "there is no such backup"}
			}
		}
		return found, nil
	}
	return d
}

func (d *database) addClaim(name string) {
	d.copy("persistentvolumes/pv", "{metadata: {name: pv-%s}, spec: {csi: {volumeHandle: %[1]s}}}", name)
	d.copy("persistentvolumeclaims/data", "{metadata: {name: %s, uid: %[1]s}, spec: {volumeName: pv-%[1]s}}", name)
}

func (d *database) pod(name string, claims ...string) {
	var volumes string
	for _, claim := range claims {
		volumes += fmt.Sprintf("{name: %s, persistentVolumeClaim: {claimName: %[1]s}},", claim)
	}
	d.set("pods/"+name, "{metadata: {namespace: ns}, spec: {nodeName: a, volumes: [%s]}}", volumes)
}

// run makes a pass at each minute, takes the backups that it started, and makes another.
func (d *database) run(minutes ...int) {
	d.t.Helper()
	for _, minute := range minutes {
		d.must(d.try(minute))
		d.take(minute)
		d.must(d.try(minute))
	}
}

func (d *database) take(minute int) {
	fresh := slices.DeleteFunc(d.names("volumesnapshots"), func(name string) bool { return d.records[idOf(name)] != nil })
	for _, name := range fresh {
		claim := read[snapshots.Snapshot](d.cluster, "volumesnapshots/"+name).SourceClaim()
		d.bind(name, minute, claim != d.stuck)
		record := &stored.Backup{ID: idOf(name), Claim: claim, SizeBytes: int64(minute)}
		if set, ok := stored.ParseMembership(name); ok {
			record.Set = &stored.Set{ID: "ns/" + set.Name, Members: set.Members, Instant: time.Unix(int64(minute), 0)}
			if strings.Count(strings.Join(fresh, " "), set.Name) < set.Members {
				record.Set.Instant, record.Set.Mixed = time.Time{}, "a member did not come"
			} else if d.thawed {
				record.Set.Instant, record.Set.Mixed = time.Time{}, "a filesystem was thawed"
			}
		}
		d.records[record.ID] = record
	}
}

// holds checks the target's backups. Each set is its minute and its claims, and starts with "?" if the driver called it mixed.
// A backup that was taken alone is in brackets.
func (d *database) holds(want ...string) {
	d.t.Helper()
	sets := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(d.stored)) {
		switch b := d.records[idOf(name)]; {
		case b.Set == nil:
			sets[name] = fmt.Sprintf("[%d %s]", b.SizeBytes, b.Claim)
		case sets[b.Set.ID] == "":
			sets[b.Set.ID] = fmt.Sprintf("%d %s", b.SizeBytes, b.Claim)
			if b.Set.Mixed != "" {
				sets[b.Set.ID] = "?" + sets[b.Set.ID]
			}
		default:
			sets[b.Set.ID] += " " + b.Claim
		}
	}
	if got := slices.Sorted(maps.Values(sets)); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		d.t.Fatalf("the target has %q, want %q", got, want)
	}
}

// member returns the name of a claim's VolumeSnapshot of a minute.
func (d *database) member(claim string, minute int) string {
	for name := range d.stored {
		if b := d.records[idOf(name)]; b.Claim == claim && b.SizeBytes == int64(minute) {
			return name
		}
	}
	d.t.Fatalf("%s has no backup of the minute %d", claim, minute)
	return ""
}

// complaints returns what `kubectl hawser status` would report.
func (d *database) complaints() (all string) {
	for _, name := range d.names("volumesnapshotcontents") {
		all += d.content(name).Mixed()
	}
	return all
}

func TestAPodsClaimsAreTakenKeptAndPrunedAsOneSet(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30, 90, 150, 151)
	d.holds("90 data wal", "150 data wal")
	if set, _ := stored.ParseMembership(d.member("wal", 150)); set.Node != "a" {
		t.Errorf("the members meet on the node %q", set.Node)
	}
	if mixed := d.gauge("hawser_backup_mixed"); mixed != 0 || d.complaints() != "" {
		t.Errorf("the metric is %v, and the complaints are %q", mixed, d.complaints())
	}
}

func TestWhichClaimsAreASet(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*database)
		want   []string
	}{
		"of no pod":        {func(*database) {}, []string{"30 data wal", "[30 logs]"}},
		"of a second pod":  {func(d *database) { d.pod("ship", "logs", "wal") }, []string{"30 data logs wal"}},
		"of an absent pod": {func(d *database) { d.drop("pods/db") }, []string{"[30 data]", "[30 logs]", "[30 wal]"}},
		"shared by nodes": {func(d *database) {
			d.pod("db", "data", "wal", "logs")
			d.set("persistentvolumeclaims/logs", "{spec: {accessModes: [ReadWriteMany]}}")
		}, []string{"30 data wal", "[30 logs]"}},
		"not selected": {func(d *database) {
			d.pod("db", "data", "wal", "logs")
			d.set("persistentvolumeclaims/logs", "{metadata: {labels: null}}")
		}, []string{"30 data wal"}},
		"of another driver": {func(d *database) {
			d.pod("db", "data", "wal", "logs")
			d.set("persistentvolumes/pv-logs", "{spec: {csi: {driver: other.example}}}")
		}, []string{"30 data wal"}},
		"of a pod that has ended": {func(d *database) {
			d.pod("job", "logs", "wal")
			d.set("pods/job", "{status: {phase: Succeeded}}")
		}, []string{"30 data wal", "[30 logs]"}},
		"of a pod that has no node yet": {
			func(d *database) { d.set("pods/db", "{spec: {nodeName: null}}") }, []string{"30 data wal", "[30 logs]"},
		},
		"with oneInstant off": {
			func(d *database) { d.controller.Schedules[0].oneInstant = false },
			[]string{"[30 data]", "[30 logs]", "[30 wal]"},
		},
		"named like a member": {
			func(d *database) { d.addClaim("x.set-of-2.y") }, []string{"30 data wal", "[30 logs]", "30 x.set-of-2.y"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDatabase(t, hourly)
			d.addClaim("logs")
			c.change(d)
			_ = d.try(30) // another driver's claim is an error
			d.take(30)
			d.holds(c.want...)
		})
	}
}

func TestASetOutlastsItsPodAndAMove(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30)
	d.drop("pods/db")
	d.run(90)
	d.replaceClaim(100)
	d.set("persistentvolumeclaims/data", "{metadata: {annotations: {csi.hawser.io/former-uids: first}}}")
	d.run(150, 210, 270, 271)
	d.holds("30 data wal", "90 data wal", "210 data wal", "270 data wal")
}

func TestASetIsTakenWhileThePodsCannotBeListed(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30)
	d.api.Before = func(r fakeapi.Request) error {
		if r.Resource == "pods" {
			return errors.New("no pods today")
		}
		return nil
	}
	if d.try(90) == nil {
		t.Error("that is no error")
	}
	d.take(90)
	d.holds("30 data wal", "90 data wal")
	d.expectEvent("PodsUnknown", "no pods today")
}

func TestAClaimThatJoinsGetsAWholeSetAndPushesOutNoBackup(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30, 90)
	d.addClaim("logs")
	d.pod("db", "data", "wal", "logs")
	d.run(100, 101)
	d.holds("30 data wal", "90 data wal", "100 data logs wal")
	d.addClaim("more")
	d.pod("db", "data", "wal", "logs", "more")
	d.run(102, 103)
	d.holds("30 data wal", "90 data wal", "100 data logs wal", "?102 more")
	d.run(150, 210, 211)
	d.holds("150 data logs more wal", "210 data logs more wal")
}

func TestClaimsThatPartAreSetsOfOne(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30)
	d.pod("db", "data")
	d.pod("other", "wal")
	d.run(90, 150, 151)
	d.holds("90 data", "90 wal", "150 data", "150 wal")
}

func TestMixedSetsAreReportedAndPushOutNoWholeOne(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30, 90)
	d.thawed = true
	d.run(150, 151, 152, 153)
	d.holds("30 data wal", "90 data wal", "?150 data wal", "?151 data wal")
	d.run(210, 211, 270, 271)
	d.holds("30 data wal", "90 data wal", "?210 data wal", "?270 data wal")
	if mixed := d.gauge("hawser_backup_mixed"); mixed != 1 || strings.Count(d.complaints(), "was thawed") != 2 {
		t.Errorf("the metric is %v, and the complaints are %q", mixed, d.complaints())
	}
	d.await("an event", func() bool {
		return slices.ContainsFunc(fakeapi.List[corev1.Event](d.api, "events"), func(e *corev1.Event) bool {
			return e.Reason == "BackupSetMixed" && strings.Contains(e.Message, "was thawed")
		})
	})
	d.thawed = false
	d.run(330, 331)
	d.holds("90 data wal", "?270 data wal", "330 data wal")
	if mixed := d.gauge("hawser_backup_mixed"); mixed != 0 || d.complaints() != "" {
		t.Errorf("the metric is %v, and the complaints are %q", mixed, d.complaints())
	}
}

func TestASetWithADamagedMemberPushesOutNoWholeOne(t *testing.T) {
	d := newDatabase(t, strings.Replace(hourly, "keep: 2", "keep: 1", 1))
	d.run(30)
	for _, minute := range []int{90, 150} {
		d.must(d.try(minute))
		d.take(minute)
		d.records[idOf(d.member("wal", minute))].Damage = "a pack is missing"
		d.must(d.try(minute))
	}
	d.holds("30 data wal", "90 data wal", "150 data wal")
}

func TestMixedSetsPushOutNoSetThatMayBeRepaired(t *testing.T) {
	d := newDatabase(t, strings.Replace(hourly, "keep: 2", "keep: 1", 1))
	d.run(30)
	d.thawed, d.records[idOf(d.member("wal", 30))].Damage = true, "a pack is missing"
	d.run(90, 91, 150, 151)
	d.holds("30 data wal", "?150 data wal")
	d.thawed = false
	d.run(210, 211)
	d.holds("210 data wal")
}

func TestSetsThatAreAlwaysMixedAreTakenAgainOnlyOnce(t *testing.T) {
	d := newDatabase(t, strings.Replace(hourly, "keep: 2", "keep: 1", 1))
	d.thawed = true
	d.run(30, 31, 32, 90, 91, 92)
	d.holds("?90 data wal")
}

func TestASetThatTheOperatorLeftHalfMadeIsTakenAgain(t *testing.T) {
	d := newDatabase(t, hourly)
	d.must(d.try(30))
	d.drop("volumesnapshots/" + d.names("volumesnapshots")[1])
	d.must(d.try(31))
	d.take(31)
	d.run(32, 33)
	d.holds("?31 data", "32 data wal")
}

func TestASlowMemberIsAwaitedAndAFailingOneIsNot(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30)
	d.stuck = "wal"
	d.run(90, 150)
	d.set("volumesnapshots/"+d.member("wal", 90), "{status: {error: {message: 'rpc error: code = Aborted desc = 40%%'}}}")
	d.run(150)
	d.holds("30 data wal", "90 data wal")
	d.set("volumesnapshots/"+d.member("wal", 90), "{status: {error: {message: no room}}}")
	d.run(151, 210, 270, 271)
	d.holds("30 data wal", "90 data wal", "?210 data", "?270 data")
	if !strings.Contains(d.complaints(), "did not come") {
		t.Errorf("the complaints are %q", d.complaints())
	}

	d.stuck = ""
	d.set("volumesnapshotcontents/"+d.member("wal", 90), "{status: {error: {message: %q}}}", stored.GivenUp)
	d.run(272, 273, 274)
	d.holds("30 data wal", "?210 data", "?270 data", "273 data wal")
}

func TestAMemberThatHangsStopsNoSiblingAndRejoinsItsSet(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30)
	d.stuck = "wal"
	d.run(90, 150, 210, 270, 330)
	d.holds("30 data wal", "90 data wal", "?270 data", "?330 data")

	// The claim that is behind waits, or two slow claims would never meet again.
	d.stuck = "data"
	d.run(390)
	d.stuck = ""
	d.bind(d.member("wal", 90), 90, true)
	d.run(600)
	d.bind(d.member("data", 390), 390, true)
	d.run(601, 602)
	d.holds("90 data wal", "?390 data", "601 data wal")
}

func TestOnlyTheLastScheduleOfAClaimsSetsEndsThem(t *testing.T) {
	apart := strings.NewReplacer("hourly", "apart", "keep:", "oneInstant: false, keep:").Replace(hourly)
	t.Run("in its place", func(t *testing.T) {
		d := newDatabase(t, hourly)
		d.run(30)
		d.controller.Schedules, _ = Parse([]byte(apart))
		d.run(90)
		d.holds("30 data wal", "90 data", "90 wal")
	})
	t.Run("beside it", func(t *testing.T) {
		d := newDatabase(t, strings.Replace(hourly, "hourly", "apart", 1)+"\n"+hourly)
		d.run(30)
		d.controller.Schedules[0].oneInstant = false
		d.run(90)
		d.holds("30 data wal", "30 data wal", "[90 data]", "[90 wal]", "90 data wal")
	})
}

func TestAPodsEphemeralClaimsHoldNoSets(t *testing.T) {
	d := newDatabase(t, hourly)
	d.addClaim("db-tmp")
	d.set("pods/db", `{spec: {volumes: [{name: tmp, ephemeral: {}},
		{name: data, persistentVolumeClaim: {claimName: data}}, {name: wal, persistentVolumeClaim: {claimName: wal}}]}}`)
	d.run(30)
	d.drop("persistentvolumeclaims/db-tmp")
	d.run(90, 150, 151)
	d.holds("[30 db-tmp]", "90 data wal", "150 data wal")
}

func TestOneMemberHoldsItsSet(t *testing.T) {
	for name, hold := range map[string]func(d *database, member string){
		"kept": func(d *database, member string) {
			d.set("volumesnapshots/"+member, "{metadata: {labels: {csi.hawser.io/schedule: null}}}")
		},
		"being restored": func(d *database, member string) {
			d.set("persistentvolumeclaims/restored", `{metadata: {namespace: ns}, status: {phase: Pending},
				spec: {dataSource: {kind: VolumeSnapshot, name: %s}}}`, member)
		},
		"imported": func(d *database, member string) {
			d.set("volumesnapshotcontents/import", "{spec: {source: {snapshotHandle: %q}}}", idOf(member))
		},
		"imported during the check": func(d *database, member string) {
			answer := d.controller.Inspect
			d.controller.Inspect = func(ctx context.Context, ids []string) ([]stored.Backup, error) {
				d.must(snapshots.NoteImport(ctx, d.controller.client, member, fmt.Sprint("import", d.inspections)))
				return answer(ctx, ids)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDatabase(t, hourly)
			d.run(30, 90)
			hold(d, d.member("wal", 30))
			for _, minute := range []int{150, 210, 211} {
				_ = d.try(minute) // an import that stops a pruning is an error
				d.take(minute)
				_ = d.try(minute)
			}
			d.holds("30 data wal", "150 data wal", "210 data wal")
		})
	}
}

func TestTheSetsOfALostClaimStayWholeAndAreNotCheckedEachMinute(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30)
	d.drop("persistentvolumeclaims/wal")
	d.run(90, 150, 210, 211)
	d.holds("30 data wal", "150 data", "210 data")
	before := d.inspections
	if d.run(212, 213); d.inspections != before {
		t.Errorf("the target was read %d more times", d.inspections-before)
	}
}

func TestBackupsFromBeforeSetsAreCountedAndPruned(t *testing.T) {
	d := newDatabase(t, strings.Replace(hourly, "keep:", "oneInstant: false, keep:", 1))
	d.run(30, 90)
	d.controller.Schedules[0].oneInstant = true
	d.run(91, 150, 151)
	d.holds("[90 data]", "[90 wal]", "150 data wal")
	d.run(210, 211)
	d.holds("150 data wal", "210 data wal")
}

func TestATenantsSetsPushOutNoBackup(t *testing.T) {
	d := newDatabase(t, hourly)
	d.run(30, 90)
	for minute := 100; minute < 104; minute++ {
		set := stored.Membership{Name: fmt.Sprint(minute), Members: 2}
		for _, claim := range []string{"data", "wal"} {
			d.copy("volumesnapshots/"+d.member(claim, 90), "{metadata: {name: %s, uid: %[1]s}, status: null}",
				snapshotName(claim, "hourly", d.born.Add(time.Duration(minute)*time.Minute), set.Suffix()))
		}
		d.take(minute)
		d.run(minute)
	}
	d.holds("30 data wal", "90 data wal", "100 data wal", "101 data wal", "102 data wal", "103 data wal")
}

func TestNoMoreMembersAreStartedThanAServerTakes(t *testing.T) {
	d := newDatabase(t, hourly)
	for pod := range 4 {
		var claims []string
		for i := range stored.MaxMembers {
			claims = append(claims, fmt.Sprintf("c%d-%d", pod, i))
			d.addClaim(claims[i])
		}
		d.pod(fmt.Sprint("pod", pod), claims...)
	}
	for _, minute := range []int{30, 31} {
		d.must(d.try(minute))
	}
	if started := len(d.names("volumesnapshots")); started != maxUnfinishedMembers {
		t.Errorf("%d were started", started)
	}
	d.take(31)
	d.run(32)
	d.member("wal", 32)
}
