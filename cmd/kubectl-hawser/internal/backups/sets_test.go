package backups

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func idOf(name string) string {
	digest := strings.Repeat("a", 24)
	return backup.ID{Target: "offsite", Store: name, Repository: digest, Name: digest}.String()
}

// history makes backups from one text for each day, such as "data wal", which is a set. A backup is named by its claim and
// its day, as in wal1. After a claim, "?" makes it mixed, "!" damaged, "-" missing, and "'" of another volume.
// A text that starts with "alone" makes no set, and one that starts with "nightly" is that schedule's.
func history(days ...string) (all List) {
	for day, text := range days {
		text, scheduled := strings.CutPrefix(text, "nightly ")
		text, alone := strings.CutPrefix(text, "alone ")
		claims, at := strings.Fields(text), time.Date(2030, 1, day+1, 0, 0, 0, 0, time.UTC)
		for _, marked := range claims {
			claim := strings.TrimRight(marked, "?!-'")
			b := backup.Backup{
				ID: idOf(fmt.Sprint(claim, day+1)), Target: "offsite", Namespace: "shop", Claim: claim,
				Volume: strings.TrimRight(marked, "?!"), Created: at,
			}
			if !alone {
				b.Set = &backup.Set{ID: fmt.Sprint("shop/day", day+1), Members: len(claims), Instant: at}
			}
			if scheduled {
				b.SnapshotName = claim + "-nightly" + at.Format("-20060102-1504")
			}
			if scheduled && !alone {
				b.SnapshotName += backup.Membership{Name: "x", Members: len(claims)}.Suffix()
			}
			switch marked[len(marked)-1] {
			case '?':
				b.Set.Instant, b.Set.Mixed = time.Time{}, "it was thawed"
			case '!':
				b.Damage = "a pack is missing"
			case '-':
				continue
			}
			all = append(all, b)
		}
	}
	return all
}

// clientOf returns a client of a cluster whose target has these backups.
func clientOf(t *testing.T, all List) (Client, *fakeapi.Server, *strings.Builder) {
	server, out := fakeapi.New(t), new(strings.Builder)
	server.Set("namespaces/shop", "{}")
	server.Set("storageclasses/local", "{provisioner: local.csi.hawser.io}")
	exec := func(_ context.Context, _ driverpod.Server, _ io.Reader, out io.Writer, args ...string) error {
		return json.NewEncoder(out).Encode(slices.DeleteFunc(slices.Clone(all), func(b backup.Backup) bool {
			return strings.HasPrefix(args[len(args)-1], "b1:") && !slices.Contains(args, b.ID)
		}))
	}
	return Client{API: server.Client(), Exec: exec, Installed: withTarget(t), Out: out}, server, out
}

func TestImportTakesWholeSets(t *testing.T) {
	latest := Filter{Latest: true}
	for name, c := range map[string]struct {
		all    List
		filter Filter
		// said matches the output, and then the error.
		want, said string
	}{
		"the newest":          {history("data wal", "data wal"), latest, "data2 wal2", "day2 +ok\n<nil>"},
		"before a mixed one":  {history("data wal", "data wal?"), latest, "data1 wal1", "wal: it was thawed.*<nil>"},
		"before a damaged":    {history("data wal", "data wal!"), latest, "data1 wal1", "wal is damaged.*<nil>"},
		"before a partial":    {history("data wal", "data wal-"), latest, "data1 wal1", "1 of its 2 volumes.*<nil>"},
		"before one by hand":  {history("data wal", "alone data wal"), latest, "data1 wal1", "taken alone.*<nil>"},
		"after sets began":    {history("alone data wal", "data wal"), latest, "data2 wal2", "<nil>"},
		"of a new volume":     {history("data", "alone data'"), latest, "data2", "import [^ ]*data1.*<nil>"},
		"of claims that part": {history("data wal", "data", "wal"), latest, "data2 wal3", "<nil>"},
		"scheduled, after a set by hand": {
			history("data wal", "nightly alone data wal"), latest, "data2 wal2", "<nil>",
		},
		"before those of a second schedule": {
			history("nightly data wal", "nightly alone data wal"), latest, "data1 wal1", "taken alone.*<nil>",
		},
		"by hand, after claims parted": {
			history("data wal", "data", "wal", "alone data"), latest, "data4 wal3", "<nil>",
		},
		"of one claim": {
			history("data wal", "data wal?", "alone logs"), Filter{Latest: true, Claim: "data"}, "data1 wal1", "<nil>",
		},
		"not of a claim that was left behind": {
			history("data wal", "data"), latest, "data2", "data, which has a newer backup.*shop/wal.*--claim.*--mixed",
		},
		"of that claim by name": {history("data wal", "data"), Filter{Latest: true, Claim: "wal"}, "data1 wal1", "<nil>"},
		"of claims made again empty": {
			history("data wal", "data wal?", "data' wal'"), latest, "data3 wal3", "import [^ ]*data1.*import [^ ]*wal1.*<nil>",
		},
		"none that is mixed": {
			history("alone data' wal'", "data? wal?", "alone logs"), latest, "logs3", "shop/data, shop/wal.*--mixed",
		},
		"mixed if asked": {
			history("data wal", "data wal?"), Filter{Latest: true, Mixed: true}, "data2 wal2", "day2 +mixed: .*<nil>",
		},
		"all that are whole": {history("data wal", "data wal?"), Filter{}, "data1 wal1", "Skipping.*<nil>"},
		"one by its id":      {history("data wal?"), Filter{IDs: []string{idOf("data1")}}, "data1", "mixed: .*<nil>"},
		"not two by their ids": {
			history("data wal?"), Filter{IDs: []string{idOf("data1"), idOf("wal1")}}, "", "--mixed",
		},
	} {
		client, server, out := clientOf(t, c.all)
		fmt.Fprint(out, client.Import(t.Context(), c.filter, "local", ""))
		var imported []string
		for _, content := range fakeapi.List[snapshotv1.VolumeSnapshotContent](server, "volumesnapshotcontents") {
			id, _ := backup.ParseID(*content.Spec.Source.SnapshotHandle)
			imported = append(imported, id.Store)
		}
		slices.Sort(imported)
		if strings.Join(imported, " ") != c.want || !regexp.MustCompile("(?s)"+c.said).MatchString(out.String()) {
			t.Errorf("%s: imported %v, want %s, and %q in\n%s", name, imported, c.want, c.said, out)
		}
	}
}

func TestALaterArrivalSpoilsNoSet(t *testing.T) {
	all := history("data wal", "other?")
	all[2].Set.ID = all[0].Set.ID
	if chosen, _, _ := (Filter{Latest: true}).choose(all); len(chosen) != 2 {
		t.Errorf("got %v", chosen)
	}
}

func TestTheListShowsThatAClaimsSetIsMixed(t *testing.T) {
	client, _, out := clientOf(t, history("data wal", "data wal?"))
	list, err := client.List(t.Context(), "", Filter{Claim: "data"})
	if err != nil || list.Print(out) != nil || list[0].Set.Mixed != "" || list[1].Set.Mixed == "" ||
		!regexp.MustCompile("day1 .* ok\n.* day2 .* mixed: wal: it was thawed\n").MatchString(out.String()) {
		t.Errorf("got %v and\n%s", err, out)
	}
}

func TestTheListOfTheLatestSaysWhatItSkips(t *testing.T) {
	client, _, out := clientOf(t, history("data wal", "data wal?"))
	if _, err := client.List(t.Context(), "", Filter{Latest: true}); err != nil ||
		!regexp.MustCompile("Skipping.*shop/data.*2030-01-02.*thawed").MatchString(out.String()) {
		t.Errorf("got %v and\n%s", err, out)
	}
}

func TestBackupsOfVolumesThatRecordNoClaimAreNamed(t *testing.T) {
	all := history("nightly data data-2", "nightly data' data-2'", "alone data-2'", "alone logs")
	for i, b := range all {
		all[i].SnapshotNamespace, all[i].Namespace, all[i].Claim = b.Namespace, "", ""
	}
	client, server, _ := clientOf(t, all)
	client.Installed.Namespace = "hawser"
	server.Set("configmaps/hawser/hawser-backups", "{data: {schedules.yaml: 'nightly: {keep: 7}'}}")
	server.Set("persistentvolumes/pv", "{spec: {csi: {volumeHandle: logs}, claimRef: {namespace: shop, name: logs}}}")
	for want, filter := range map[string]Filter{
		"data 2;data-2 2;logs 4;":     {Latest: true},
		"data 1;data 2;":              {Claim: "data"},
		"data-2 1;data-2 2;data-2 3;": {Claim: "data-2"},
	} {
		list, err := client.List(t.Context(), "", filter)
		var got string
		for _, b := range list {
			got += fmt.Sprintf("%s %d;", b.Claim, b.Created.Day())
		}
		if err != nil || got != want {
			t.Errorf("%+v gave %q and %v, want %q", filter, got, err, want)
		}
	}
}

func TestDeleteBreaksNoSet(t *testing.T) {
	client, server, _ := clientOf(t, history("data wal", "data wal?", "alone data", "data wal"))
	server.Set("volumesnapshotcontents/import", `{spec: {source: {snapshotHandle: %q},
  volumeSnapshotRef: {namespace: shop, name: import}}}`, idOf("wal4"))
	server.Set("volumesnapshots/shop/import", "{spec: {source: {volumeSnapshotContentName: import}}}")
	ids := func(names string) (ids []string) {
		for name := range strings.FieldsSeq(names) {
			ids = append(ids, idOf(name))
		}
		return ids
	}
	for names, want := range map[string]string{"data1": idOf("wal1"), "data4 wal4": "is imported"} {
		if err := client.Delete(t.Context(), ids(names), false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("deleting %s gave %v, want %q", names, err, want)
		}
	}
	if err := client.checkSetsStayWhole(t.Context(), ids("data1 wal1 data2 data3")); err != nil {
		t.Error(err)
	}
}
