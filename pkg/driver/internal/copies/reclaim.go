package copies

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	// retryRemovalAfter is the pause after a snapshot could not be removed.
	retryRemovalAfter = time.Minute
	// rememberGivenUp is how long a backup stays failed, with nobody asking, after its snapshot was given up.
	rememberGivenUp = 7 * 24 * time.Hour
	// watchEvery is the pause after a check that failed, and the longest time between checks for expired snapshots.
	watchEvery = 5 * time.Second
	// removalsAtOnce keeps the snapshot that holds the most room from waiting behind many that hold little.
	removalsAtOnce = 16
)

// takeTemporary takes a temporary snapshot, or finds the one that a backup already has. The snapshot is journalled as
// disposable until it exists, and then as purpose, whose ID the caller leaves empty.
// This is an operation of its own, whose locks on the volume end with it.
func (m *Manager) takeTemporary(
	ctx context.Context, s Exportable, request backends.SnapshotRequest, purpose jobs.Cleanup,
) (t temporary, taken backends.Snapshot, err error) {
	purpose.ID = s.SnapshotID(request.Handle)
	t = newTemporary(s.Store, jobs.Cleanup{Kind: jobs.TemporarySnapshot, ID: purpose.ID}, request.Secrets)
	spec := operation.Spec{
		Name: "TakeTemporarySnapshot", Limit: operation.LongLimit, Background: true, Secrets: request.Secrets,
	}
	together, inSet := request.Writers.(*member)
	err = m.Runner.Run(ctx, spec, func(ctx context.Context) (err error) {
		if err := operation.Lock(ctx, t.ID); err != nil {
			return err
		}
		taken, err = s.Snapshot(ctx, request.Ref)
		absent := fault.Of(err) == fault.NotFound || fault.Of(err) == fault.Elsewhere
		if err == nil && purpose.Kind == jobs.TemporarySnapshot { // an earlier try left it, perhaps long ago
			err = m.removeFromStore(ctx, t.ID, request.Secrets)
			absent = err == nil
		}
		if store, ok := s.Adapter.(backends.BackupChecker); ok && absent && purpose.Kind == jobs.BackupSnapshot {
			if err := store.CheckBackups(ctx, request.Secrets); err != nil {
				return err
			}
		}
		if absent {
			taken, err = m.takeNewTemporary(ctx, s, t, request)
		}
		if err != nil {
			return err
		}
		if taken.Volume != request.Volume {
			return fault.Exists.Errorf("a backup of this name is being made of another volume")
		}
		earlier, _ := m.temporaries.get(t.ID)
		t.Cleanup, t.failing = purpose, earlier.failing
		if t.Cut = earlier.Cut; absent && inSet {
			t.Cut = new(together.cut(taken.Created))
		}
		if t.Kind == jobs.BackupSnapshot {
			t.expires = time.Now().Add(jobs.IdleLimit)
		}
		return m.temporaries.save(t)
	})
	if err != nil {
		_ = m.giveUp(ctx, t) // this spares a snapshot that an earlier call took, since that has another life
	}
	if errors.Is(err, fault.NoSpace) { // bases only save time, so delete them to make room for the next try
		_ = m.giveUpAll(ctx, m.temporaries.where(func(base temporary) bool {
			return base.store == s.Store && base.Kind == jobs.BackupBase
		}))
	}
	return t, taken, err
}

func (m *Manager) takeNewTemporary(
	ctx context.Context, s Exportable, t temporary, request backends.SnapshotRequest,
) (taken backends.Snapshot, err error) {
	// An entry gets its Target only once its snapshot exists. A backup whose snapshot has gone since then must fail,
	// because a new snapshot would hold a later instant than the one that Kubernetes was told.
	if earlier, ok := m.temporaries.get(t.ID); ok && (earlier.Target != "" || earlier.givenUp()) {
		return taken, errGivenUp
	}
	if _, err := checkRoom(ctx, t); errors.Is(err, fault.NoSpace) {
		return taken, err
	}
	if err := m.temporaries.save(t); err != nil {
		return taken, err
	}
	ctx, done := whileAlive(ctx, t)
	defer done()
	if together, inSet := request.Writers.(*member); inSet {
		err = together.begin(ctx)
	} else {
		request.Writers, err = m.Writers.LockForCopy(ctx, s.Store, t.ID, request.Volume)
	}
	if err == nil {
		taken, err = s.CreateSnapshot(ctx, request)
	}
	switch {
	case t.life.Err() != nil:
		return taken, errReclaimed
	case err != nil && fault.Of(err) == "": // the snapshot may exist, so the caller must retry
		return taken, fault.Unavailable.Errorf("%w", err)
	}
	return taken, err
}

// checkRoom asks the snapshot's store whether its temporary snapshots must go.
func checkRoom(ctx context.Context, t temporary) (time.Duration, error) {
	store, ok := t.store.Adapter.(backends.RoomChecker)
	if !ok {
		return watchEvery, nil
	}
	secrets, err := t.store.Secrets(ctx, t.secrets)
	if err != nil {
		return 0, err
	}
	return store.CheckRoom(ctx, secrets)
}

// giveUp stops the snapshot's readers and deletes the snapshot, unless a newer snapshot has taken its id.
// A failure is logged, and watchTemporaries tries again.
func (m *Manager) giveUp(ctx context.Context, t temporary) error {
	t.end()
	ctx = context.WithoutCancel(ctx)
	current := func() (temporary, bool) {
		now, ok := m.temporaries.get(t.ID)
		return now, ok && now.life == t.life
	}
	remove := func(ctx context.Context) error {
		if _, ok := current(); !ok {
			return nil
		}
		if err := operation.Lock(ctx, t.ID); err != nil {
			return err
		}
		now, ok := current()
		if !ok {
			return nil
		}
		if now.Kind != jobs.BackupSnapshot || now.givenUp() {
			return m.cleanUp(ctx, now.ID, now.secrets)
		}
		if err := m.removeFromStore(ctx, now.ID, now.secrets); err != nil {
			return err
		}
		now.GivenUp, now.expires = time.Now().UTC(), time.Now().Add(rememberGivenUp)
		return m.temporaries.save(now)
	}
	spec := operation.Spec{
		Name: "GiveUp", Subject: t.ID, Limit: operation.LongLimit, Background: true, Secrets: t.secrets,
	}
	err := poll.While(ctx, watchEvery, fault.Busy, func() error { return m.Runner.Run(ctx, spec, remove) })
	if err != nil {
		klog.ErrorS(err, "Could not remove a temporary snapshot")
		m.temporaries.update(t.ID, func(now *temporary) {
			if now.life == t.life {
				now.expires = time.Now().Add(retryRemovalAfter)
			}
		})
	}
	return err
}

// adoptTemporary takes over a snapshot that the last server left, if this server is the one to delete it.
// A server in node mode backs up no network store, so it leaves those snapshots to the server that does.
func (m *Manager) adoptTemporary(cleanup jobs.Cleanup) {
	name, _, _ := csiid.Snapshot.Parse(cleanup.ID)
	s := m.Catalog.Named(name)
	if s == nil || !s.ReachableIn(m.Mode) ||
		m.Mode == config.ModeNode && !s.NodeLocal() && cleanup.Kind != jobs.TemporarySnapshot {
		return
	}
	t := newTemporary(s, cleanup, nil)
	switch {
	case t.Kind == jobs.TemporarySnapshot:
		t.expires = time.Now()
	case t.givenUp() && time.Since(t.GivenUp) < rememberGivenUp:
		t.expires = t.GivenUp.Add(rememberGivenUp)
	case t.Kind == jobs.BackupSnapshot:
		t.expires = time.Now().Add(jobs.IdleLimit)
	}
	m.temporaries.put(t)
}

// watchTemporaries gives up a store's temporary snapshots when they expire. When the store runs short of room, all go
// at once, since pods could fill the store between one deletion and the next check. A store with none is not polled.
func (m *Manager) watchTemporaries(ctx context.Context, s *catalog.Store) {
	var nextCheck time.Time
	for {
		all := m.temporaries.where(func(t temporary) bool { return t.store == s })
		var unwanted []temporary
		existing := slices.DeleteFunc(slices.Clone(all), func(t temporary) bool { return t.givenUp() })
		if len(existing) > 0 && !time.Now().Before(nextCheck) {
			pause, short := m.shortOfRoom(ctx, existing)
			nextCheck = time.Now().Add(pause)
			if short {
				unwanted = existing
			}
		}
		if unwanted == nil {
			unwanted = slices.DeleteFunc(slices.Clone(all), func(t temporary) bool {
				return t.expires.IsZero() || time.Now().Before(t.expires)
			})
		}
		if m.giveUpAll(ctx, unwanted) != nil {
			nextCheck = time.Now().Add(time.Second)
		}
		var next <-chan time.Time
		if len(existing) > 0 {
			next = time.After(min(watchEvery, time.Until(nextCheck)))
		} else if len(all) > 0 {
			next = time.After(time.Hour)
		}
		select {
		case <-ctx.Done():
			return
		case <-m.temporaries.added[s]:
		case <-next:
		}
	}
}

// shortOfRoom also returns the time until the next check. A store that cannot be asked keeps its snapshots.
func (m *Manager) shortOfRoom(ctx context.Context, existing []temporary) (pause time.Duration, short bool) {
	// Snapshots from before a restart have lost the secrets of their requests.
	t := existing[max(0, slices.IndexFunc(existing, func(t temporary) bool { return len(t.secrets) > 0 }))]
	spec := operation.Spec{
		Name: "CheckRoom", Store: t.store.Name, Limit: operation.ShortLimit, Background: true, Secrets: t.secrets,
	}
	err := m.Runner.Run(ctx, spec, func(ctx context.Context) (err error) {
		pause, err = checkRoom(ctx, t)
		return err
	})
	short = errors.Is(err, fault.NoSpace)
	if short {
		klog.InfoS("Giving up temporary snapshots", "count", len(existing), "reason", err.Error())
	} else if err != nil {
		klog.V(2).InfoS("Could not check the room for temporary snapshots", "err", err)
		pause = max(pause, watchEvery)
	}
	return pause, short
}

func (m *Manager) giveUpAll(ctx context.Context, unwanted []temporary) error {
	for _, t := range unwanted {
		t.end()
	}
	var removals errgroup.Group
	removals.SetLimit(removalsAtOnce)
	for _, t := range unwanted {
		removals.Go(func() error { return m.giveUp(ctx, t) })
	}
	return removals.Wait()
}
