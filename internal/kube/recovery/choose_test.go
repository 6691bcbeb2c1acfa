package recovery

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func hour(n int) time.Time { return time.Date(2030, 1, 2, n, 0, 0, 0, time.UTC) }

// shop is a namespace that was made at 01:00 and has the claims data and wal. It is now 12:00.
type shop struct {
	*fakeapi.Server
	backups []backup.Backup
	unread  error
}

func newShop(t *testing.T) *shop {
	s := &shop{Server: fakeapi.New(t)}
	s.Now = func() time.Time { return hour(12) }
	s.Set("namespaces/shop", "metadata: {creationTimestamp: %q}", Stamp(hour(1)))
	s.Set("nodes/n1", "status: {conditions: [{type: Ready, status: 'True'}]}")
	for _, claim := range []string{"data", "wal"} {
		s.Set("persistentvolumeclaims/shop/"+claim, "{metadata: {uid: %s}, spec: {volumeName: %[1]s}}", claim)
		s.volume(claim, claim, claim, 2)
	}
	return s
}

// volume adds a PersistentVolume whose name is also its id.
func (s *shop) volume(name, claim, uid string, made int) {
	s.Set("persistentvolumes/"+name, `{metadata: {creationTimestamp: %q}, spec: {
		claimRef: {namespace: shop, name: %s, uid: %s}, csi: {driver: local.csi.hawser.io, volumeHandle: %s},
		nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [
			{key: local.csi.hawser.io/node, operator: In, values: [n1]}]}]}}}}`, Stamp(hour(made)), claim, uid, name)
}

// backUp backs up volumes as one set. A volume's name starts with its claim's, and a backup's id is VOLUME@HOUR.
func (s *shop) backUp(at int, volumes ...string) []backup.Backup {
	for _, volume := range volumes {
		claim, _, _ := strings.Cut(volume, "-")
		b := backup.Backup{
			ID: fmt.Sprint("b1:nas:", volume, "@", at), Target: "nas", Namespace: "shop", Claim: claim, Volume: volume,
			Created: hour(at).Add(time.Second / 2),
		}
		if len(volumes) > 1 {
			b.Set = &backup.Set{ID: fmt.Sprint("shop/", at), Members: len(volumes), Instant: b.Created}
		}
		s.backups = append(s.backups, b)
	}
	return s.backups[len(s.backups)-len(volumes):]
}

// snapshot adds a ready VolumeSnapshot and its content, both named VOLUME-HOUR.
func (s *shop) snapshot(kind string, at int, volume, group string) {
	name := fmt.Sprint(volume, "-", at)
	claim, _, _ := strings.Cut(volume, "-")
	s.Set("volumesnapshots/shop/"+name, "{metadata: {uid: %s}, spec: {source: {persistentVolumeClaimName: %s}}}", name, claim)
	s.Set("volumesnapshotcontents/"+name, `{metadata: {creationTimestamp: %q},
		spec: {driver: local.csi.hawser.io, source: {volumeHandle: %s}, volumeSnapshotRef: {namespace: shop, name: %s, uid: %[3]s}},
		status: {readyToUse: true, snapshotHandle: "%s:nas:%[2]s@%[5]d", volumeGroupSnapshotHandle: %q}}`,
		Stamp(hour(at)), volume, name, kind, at, group)
}

func (s *shop) catalog(t *testing.T) *Catalog {
	list := func(context.Context) ([]backup.Backup, error) { return s.backups, s.unread }
	catalog, err := Read(t.Context(), s.Client(), list)
	if err != nil {
		t.Fatal(err)
	}
	return catalog
}

func TestChoose(t *testing.T) {
	const formerly = "metadata: {annotations: {csi.hawser.io/former-uids: old}}"
	for name, c := range map[string]struct {
		prepare func(*shop)
		want    Criteria
		// gives is the ids, or a part of the error. notes is a part of the notes.
		gives, notes string
	}{
		"the newest set": {func(s *shop) { s.backUp(5, "data", "wal") }, Criteria{}, "data@5 wal@5", ""},
		"a time as lists show it": {
			func(s *shop) { s.backUp(5, "data", "wal") }, Criteria{At: hour(3)}, "data@3 wal@3", "next backup",
		},
		"a second too early": {func(*shop) {}, Criteria{At: hour(3).Add(-time.Second)}, "no backup of data and wal at", ""},
		"a backup taken alone": {
			func(s *shop) { s.backUp(5, "data") }, Criteria{Mixed: true}, "data@3 wal@3", "not taken with wal",
		},
		"a damaged member": {
			func(s *shop) { s.backUp(5, "data", "wal")[1].Damage = "rot" }, Criteria{}, "data@3 wal@3", "damaged: rot",
		},
		"a mixed set": {
			func(s *shop) {
				s.backUp(5, "data", "wal")[0].Set = &backup.Set{ID: "shop/5", Members: 2, Mixed: "late"}
			},
			Criteria{}, "data@3 wal@3", "mixed: late",
		},
		"a set's name used again": {
			func(s *shop) { s.backUp(5, "data")[0].Set = &backup.Set{ID: "shop/3", Members: 2, Instant: hour(5)} },
			Criteria{}, "data@3 wal@3", "",
		},
		"a wrong clock": {func(s *shop) { s.backUp(20, "data", "wal") }, Criteria{}, "data@3 wal@3", "in the future"},
		"a slow clock": {func(s *shop) {
			s.backUp(5, "data", "wal")
			s.snapshot("b1", 5, "data", "")
			s.Set("volumesnapshotcontents/data-5", "metadata: {creationTimestamp: %q}", Stamp(hour(7)))
		}, Criteria{At: hour(6)}, "data@3 wal@3", "clock may be slow"},
		"earlier claims without an instant": {
			func(s *shop) { s.backUp(1, "data-old"); s.backUp(2, "wal-old") }, Criteria{Inherit: true}, "of one instant", "",
		},
		"no instant": {
			func(s *shop) { s.backups = nil; s.backUp(4, "data"); s.backUp(5, "wal") }, Criteria{}, "of one instant", "",
		},
		"no instant, but mixed": {
			func(s *shop) { s.backups = nil; s.backUp(4, "data"); s.backUp(5, "wal") },
			Criteria{Mixed: true}, "data@4 wal@5", "different instants",
		},
		"one claim has none": {
			func(s *shop) { s.backups = s.backups[:1] }, Criteria{Mixed: true}, "there is no backup of wal", "",
		},
		"a group snapshot": {
			func(s *shop) { s.snapshot("s1", 5, "data", "g"); s.snapshot("s1", 5, "wal", "g") }, Criteria{}, "data@5 wal@5", "",
		},
		"two snapshots of the same second": {
			func(s *shop) { s.snapshot("s1", 5, "data", ""); s.snapshot("s1", 5, "wal", "") }, Criteria{}, "data@3 wal@3", "",
		},
		"a group snapshot on a lost node": {func(s *shop) {
			s.snapshot("s1", 5, "data", "g")
			s.snapshot("s1", 5, "wal", "g")
			s.Remove("nodes/n1")
		}, Criteria{}, "data@3 wal@3", ""},
		"VolumeSnapshots that claim another tenant's contents": {func(s *shop) {
			for _, claim := range []string{"data", "wal"} {
				s.snapshot("s1", 5, claim+"-theirs", "g")
				s.Set("volumesnapshotcontents/"+claim+"-theirs-5", "spec: {volumeSnapshotRef: {namespace: bank}}")
				s.Set("volumesnapshots/shop/"+claim+"-theirs-5",
					"status: {readyToUse: true, boundVolumeSnapshotContentName: %s-theirs-5}", claim)
			}
		}, Criteria{Inherit: true}, "data@3 wal@3", ""},
		"a target that cannot be read": {
			func(s *shop) { s.snapshot("b1", 5, "data", ""); s.unread = errors.New("down") }, Criteria{}, "checked: down", "",
		},
		"another claim's backups cannot be read": {
			func(s *shop) { s.snapshot("b1", 5, "other", ""); s.unread = errors.New("down") }, Criteria{}, "data@3 wal@3", "",
		},
		"another cluster's newer backups": {
			func(s *shop) { s.backUp(5, "data-far", "wal-far") }, Criteria{}, "data@3 wal@3", "--inherit",
		},
		"claims that were made again empty": {
			func(s *shop) { s.backUp(2, "data-old", "wal-old") }, Criteria{Inherit: true}, "data-old@2 wal-old@2", "",
		},
		"a volume from before a restore": {func(s *shop) {
			s.backUp(5, "data-old", "wal")
			s.volume("data-old", "data", "old", 2)
			s.Set("persistentvolumeclaims/shop/data", formerly)
		}, Criteria{}, "data-old@5 wal@5", ""},
		"the same, after its PersistentVolume is deleted": {func(s *shop) {
			s.backUp(5, "data-old", "wal")
			s.snapshot("b1", 5, "data-old", "")
			s.Set("volumesnapshotcontents/data-old-5", "metadata: {labels: {csi.hawser.io/claim-uid: old}}")
			s.Set("persistentvolumeclaims/shop/data", formerly)
		}, Criteria{}, "data-old@5 wal@5", ""},
		"the same, once its schedule has given it to the claim": {func(s *shop) {
			s.backUp(5, "data-old", "wal")
			s.snapshot("b1", 5, "data-old", "")
			s.Set("volumesnapshotcontents/data-old-5", "metadata: {labels: {csi.hawser.io/claim-uid: data}}")
		}, Criteria{}, "data-old@5 wal@5", ""},
		"the same, if no schedule made it": {func(s *shop) {
			s.backUp(5, "data-old", "wal")
			s.snapshot("b1", 5, "data-old", "")
			s.Set("persistentvolumeclaims/shop/data", formerly)
		}, Criteria{}, "data-old@5 wal@5", ""},
		"a tenant who names the claim of an earlier namespace": {func(s *shop) {
			s.backups = nil
			s.backUp(0, "data-old", "wal")
			s.volume("data-old", "data", "old", 0)
			s.snapshot("b1", 0, "data-old", "")
			s.Set("volumesnapshotcontents/data-old-0", "metadata: {labels: {csi.hawser.io/claim-uid: old}}")
			s.Set("persistentvolumeclaims/shop/data", formerly)
		}, Criteria{}, "only an earlier claim", ""},
		"a tenant who names another's volume": {func(s *shop) {
			s.volume("theirs", "theirs", "theirs", 2)
			s.Set("persistentvolumeclaims/shop/data", "spec: {volumeName: theirs}")
			s.backups = nil
			s.backUp(5, "theirs", "wal")
		}, Criteria{}, "there is no backup of data", ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t)
			s.backUp(3, "data", "wal")
			c.prepare(s)
			choice, err := s.catalog(t).Choose(t.Context(), "shop", []string{"data", "wal"}, c.want)
			var ids []string
			for _, pick := range choice.Picks {
				ids = append(ids, pick.Copy.ID[len("b1:nas:"):])
			}
			if err == nil && strings.Join(ids, " ") != c.gives || err != nil && !strings.Contains(err.Error(), c.gives) ||
				!strings.Contains(strings.Join(choice.Notes, " "), c.notes) {
				t.Errorf("got %v, %q, %v; want %q and %q", ids, choice.Notes, err, c.gives, c.notes)
			}
		})
	}
}

func TestANetworkClaimGoesBackOnlyWithItsSet(t *testing.T) {
	for name, c := range map[string]struct {
		prepare func(*shop)
		but     Exceptions
		want    string
	}{
		"in the set":         {func(*shop) {}, Exceptions{}, "data@3 wal@3 "},
		"kept":               {func(*shop) {}, Exceptions{Keep: []string{"shop/wal"}}, "data@3 "},
		"its set unfinished": {func(s *shop) { s.backUp(5, "data", "wal")[1] = backup.Backup{} }, Exceptions{}, "data@3 wal@3 "},
		"never in a set":     {func(s *shop) { s.backups = nil; s.backUp(4, "wal"); s.backUp(5, "data") }, Exceptions{}, "data@5 "},
		"it left the set": {func(s *shop) {
			s.backUp(5, "wal")[0].Set = &backup.Set{ID: "shop/5", Members: 1, Instant: hour(5)}
		}, Exceptions{}, "data@3 "},
	} {
		s := newShop(t)
		s.backUp(3, "data", "wal")
		c.prepare(s)
		loss := Loss{Namespace: "shop", Claims: []string{"data"}, Others: []string{"wal"}}
		choice, err := s.catalog(t).ChooseFor(t.Context(), loss, c.but)
		var got string
		for _, pick := range choice.Picks {
			got += pick.Copy.ID[len("b1:nas:"):] + " "
		}
		if got != c.want || err != nil || !strings.Contains(strings.Join(choice.Notes, " "), "shop/wal") {
			t.Errorf("%s: got %q, %q, %v; want %q", name, got, choice.Notes, err, c.want)
		}
	}
}
