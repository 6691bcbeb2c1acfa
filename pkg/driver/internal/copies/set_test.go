package copies

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/all"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/backups"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/meeting"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// memberStore has one snapshot or none. It waits for the set as a store does, and then takes nothing.
type memberStore struct {
	backends.Store
	backends.Exporter
	has atomic.Bool
}

func (*memberStore) SnapshotHandle(string) string { return "snap" }

func (s *memberStore) Snapshot(context.Context, backends.Ref) (none backends.Snapshot, _ error) {
	if s.has.Load() {
		return none, nil
	}
	return none, fault.NotFound.Errorf("no snapshot")
}

func (*memberStore) CreateSnapshot(ctx context.Context, req backends.SnapshotRequest) (none backends.Snapshot, _ error) {
	for ctx.Err() == nil && !backends.CutNow(req.Writers) {
		time.Sleep(time.Second)
	}
	return none, fault.Unavailable.Errorf("the store is down")
}

func (s *memberStore) DeleteSnapshot(context.Context, backends.Ref) error {
	s.has.Store(false)
	return nil
}

// withMember runs a test in a bubble, with a backup of a volume in a local memberStore.
func withMember(t *testing.T, test func(*testing.T, *Manager, *memberStore, upload)) {
	parsed, err := config.Parse([]byte("stores: {disk: {backend: local, path: /disk}}\n" +
		"backups: {nas: {path: /nas, secretDir: /secret}}"))
	if err != nil {
		t.Fatal(err)
	}
	stores, err := catalog.Open(parsed, all.Backends(), "node", "", t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	store := &memberStore{}
	stores.Stores[0].Adapter = store
	synctest.Test(t, func(t *testing.T) {
		targets, err := backups.New(parsed, t.TempDir())
		if err != nil {
			t.Fatal(err)
		}
		m := New(Options{
			Catalog: stores, Runner: &operation.Runner{}, Targets: targets, Mode: config.ModeNode, StateDir: t.TempDir(),
		})
		test(t, m, store, newUpload(BackupRequest{
			Store: Exportable{stores.Stores[0], store}, Volume: backends.Ref{Handle: "vol"},
			Name: "db", Target: "nas",
		}, &membership{Key: meeting.Key{Set: "shop/db", Members: 2}}))
	})
}

func TestAVolumeCanBeStagedWhileItWaitsForItsSet(t *testing.T) {
	withMember(t, func(t *testing.T, m *Manager, _ *memberStore, u upload) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		othersCopy := func(meeting.Step) meeting.State {
			time.Sleep(meeting.StepWait)
			return meeting.State{Passed: meeting.Present}
		}
		spec := operation.Spec{Limit: operation.LongLimit, Background: true}
		var capture errgroup.Group
		capture.Go(func() error {
			return m.Runner.Run(ctx, spec, func(ctx context.Context) error {
				w := &member{lateWriters: lateWriters{Manager: m, ctx: ctx, u: u}, seat: othersCopy}
				_, err := m.captureMember(ctx, w, nil, &jobs.Progress{})
				return err
			})
		})
		time.Sleep(time.Hour)
		stage := func(ctx context.Context) error { return operation.Lock(ctx, node.ContentsKey(u.volumeID)) }
		if err := m.Runner.Run(ctx, spec, stage); err != nil {
			t.Errorf("the volume cannot be staged: %v", err)
		}
		stop()
		_ = capture.Wait()
	})
}

func TestAnUnannouncedGroupGoesOnceNobodyAsksForIt(t *testing.T) {
	withMember(t, func(t *testing.T, m *Manager, store *memberStore, u upload) {
		id := backup.GroupID{Target: "nas", Name: u.id.Name}
		u.id = id.Member(u.id.Store, u.id.Repository)
		entry := group{id, []upload{u}}.entry()
		if err := m.Journal.Add(jobs.Cleanup{Kind: jobs.UnannouncedGroup, ID: entry}); err != nil {
			t.Fatal(err)
		}
		store.has.Store(true)
		go m.discardAbandonedGroups(t.Context())
		for range 10 {
			time.Sleep(maxGroupRest)
			_, _ = m.groupTries.ask(entry)
		}
		if !store.has.Load() {
			t.Error("the group went while it was asked for")
		}
		if time.Sleep(2 * jobs.IdleLimit); store.has.Load() {
			t.Error("the group is still there")
		}
	})
}

func TestOnlyItsOwnUnfinishedMembersMakeANamespacesSetMixed(t *testing.T) {
	withMember(t, func(t *testing.T, m *Manager, _ *memberStore, u upload) {
		for i := range maxUnfinishedInSets {
			failed := jobs.Cleanup{ID: fmt.Sprint(i), Target: "nas", Cut: &jobs.Cut{Namespace: "shop"}}
			m.temporaries.put(newTemporary(u.Store.Store, failed, nil))
		}
		for namespace, full := range map[string]bool{"shop": true, "other": false} {
			var trouble string
			m.Meetings.Meet = func(context.Context, string, meeting.Key, string) meeting.Seat {
				return func(step meeting.Step) meeting.State {
					trouble = cmp.Or(trouble, step.Trouble)
					return meeting.State{}
				}
			}
			u.set.namespace = namespace
			_, _ = m.askUpload(t.Context(), u, time.Minute) // which fails for want of hawser-backup
			if strings.Contains(trouble, "64 unfinished") != full {
				t.Errorf("the set in %s has heard %q", namespace, trouble)
			}
		}
	})
}
