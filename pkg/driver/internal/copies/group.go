package copies

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"sync"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/meeting"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// GroupStatus is the state of a group of backups that has been asked for. Ready and Failed are as in BackupStatus.
type GroupStatus struct {
	ID            backup.GroupID
	Members       []backup.Backup
	Ready, Failed bool
}

// group is a set of backups that one request asks for, and that is made whole or not at all.
type group struct {
	id      backup.GroupID
	members []upload
}

// entry is the group's id in the journal. It lists the members, so that it covers no other group of the same name.
func (g group) entry() string {
	ids := []string{g.id.String()}
	for _, u := range g.members {
		ids = append(ids, u.id.String())
	}
	return strings.Join(ids, " ")
}

// BackUpGroup is Backup for several volumes at one instant. The requests differ only in their volumes.
func (m *Manager) BackUpGroup(ctx context.Context, requests []BackupRequest) (GroupStatus, error) {
	first := requests[0]
	g := group{id: backup.GroupID{Target: first.Target, Name: first.Store.Digest("group\x00" + first.Name)}}
	if err := operation.Lock(ctx, g.id.String()); err != nil {
		return GroupStatus{}, err
	}
	set := &membership{
		Key:       meeting.Key{Target: first.Target, Set: g.id.String(), Members: len(requests), Attempt: rand.Text()},
		namespace: first.Parameters[catalog.KubernetesKey+"volumegroupsnapshot/namespace"], whole: true,
	}
	for _, req := range requests {
		u := newUpload(req, set)
		u.id = g.id.Member(u.id.Store, u.id.Repository)
		g.members = append(g.members, u)
	}
	if rest, err := m.groupTries.ask(g.entry()); rest > 0 {
		poll.Sleep(ctx, min(rest, readyWait))
		return GroupStatus{Failed: true}, err
	}
	job := jobs.Job[[]backup.Backup]{
		Key: g.id.String(), For: g.entry(),
		Spec: operation.Spec{Name: "BackUpGroup", Limit: operation.LongLimit, Secrets: first.Volume.Secrets},
		Work: func(ctx context.Context, _ *jobs.Progress) ([]backup.Backup, error) { return m.backUpGroup(ctx, g) },
	}
	if running := m.groups.Running()[job.Key]; running != nil && running.For != job.For {
		return GroupStatus{}, fault.Exists.Errorf("a group of this name is being made of other volumes")
	}
	members, err := m.groups.Ask(ctx, readyWait, job)
	switch {
	case !errors.Is(err, jobs.ErrPending):
		m.groupTries.end(g.entry(), err)
		return GroupStatus{ID: g.id, Members: members, Ready: err == nil, Failed: err != nil}, err
	case members == nil:
		return GroupStatus{}, fault.Busy.Errorf("the group's volumes are still being captured")
	}
	return GroupStatus{ID: g.id, Members: members}, nil
}

// backUpGroup announces the group once all of its members are proven to be one instant. Until then nobody knows their
// ids, so a failure removes them all. The journal has the group meanwhile, so that the retry after a kill does too.
func (m *Manager) backUpGroup(ctx context.Context, g group) ([]backup.Backup, error) {
	resumed, err := m.beginGroup(ctx, g)
	if err != nil {
		return nil, err
	}
	asking, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var mu sync.Mutex
	members, announced := make([]backup.Backup, len(g.members)), false
	heard := func(i int, b backup.Backup, err error) {
		mu.Lock()
		defer mu.Unlock()
		members[i] = b
		if err == nil && !announced && !slices.ContainsFunc(members, func(b backup.Backup) bool { return b.ID == "" }) {
			err = m.announce(g, members)
			announced = err == nil
		}
		if err != nil && !announced {
			stop(err)
		}
	}
	err = flight.Each(g.members, func(i int, u upload) error {
		for asking.Err() == nil {
			b, err := m.askUpload(asking, u, readyWait)
			if !errors.Is(err, jobs.ErrPending) {
				heard(i, b, err)
				return err
			}
			heard(i, b, nil)
		}
		return asking.Err()
	})
	if !announced && !resumed {
		if err := m.discardUnlessWhole(ctx, g); err != nil {
			klog.FromContext(ctx).Error(err, "Could not remove what a failed group left; a retry does")
		}
	}
	return members, cmp.Or(context.Cause(asking), err)
}

func (m *Manager) announce(g group, members []backup.Backup) error {
	if why := backup.WhyMixed(members); why != "" {
		return notOneInstant(why)
	}
	if err := m.Journal.Remove(g.entry()); err != nil {
		return err
	}
	m.groups.Publish(g.id.String(), slices.Clone(members))
	return nil
}

// beginGroup reports whether the group may have been announced before. Such a group never moves to a later instant.
func (m *Manager) beginGroup(ctx context.Context, g group) (resumed bool, _ error) {
	saved := make([]backup.Backup, len(g.members))
	exists, taken := make([]bool, len(g.members)), make([]bool, len(g.members))
	err := flight.Each(g.members, func(i int, u upload) error {
		earlier, err := m.prepare(ctx, u)
		if own := slices.IndexFunc(earlier, func(b backup.Backup) bool { return b.ID == u.id.String() }); own >= 0 {
			saved[i] = earlier[own]
		}
		exists[i] = saved[i].ID != "" || m.Journal.Has(u.Store.backupSnapshotID(u.id))
		if taken[i] = exists[i]; err == nil && !taken[i] { // a new controller has none of the last one's journal
			_, err = u.Store.Snapshot(ctx, u.snapshotOf(u.id))
			taken[i], err = err == nil, fault.Elsewhere.Ignore(fault.NotFound.Ignore(err))
		}
		return err
	})
	switch {
	case err != nil:
		return false, err
	case backup.WhyMixed(saved) == "":
		return true, nil
	case m.Journal.Has(g.entry()):
		if err := m.discardGroup(ctx, g); err != nil {
			return false, err
		}
	case !slices.Contains(taken, false):
		return true, nil
	case slices.Contains(exists, true):
		return true, fault.Exists.Errorf("a group of this name exists, and has only some of these volumes; " +
			"delete it and make another")
	}
	return false, m.Journal.Add(jobs.Cleanup{Kind: jobs.UnannouncedGroup, ID: g.entry()})
}

// discardUnlessWhole spares a group that another controller has made, and announced, during this one's attempt.
func (m *Manager) discardUnlessWhole(ctx context.Context, g group) error {
	saved := make([]backup.Backup, len(g.members))
	spec := operation.Spec{Name: "FindGroupMember", Limit: operation.ShortLimit, Background: true}
	err := flight.Each(g.members, func(i int, u upload) error {
		if u.Store.NodeLocal() {
			return nil
		}
		return m.Runner.Run(context.WithoutCancel(ctx), spec, func(ctx context.Context) (err error) {
			saved[i], err = m.Targets.Find(ctx, u.id)
			return fault.NotFound.Ignore(err)
		})
	})
	if err != nil || backup.WhyMixed(saved) == "" {
		return err
	}
	return m.discardGroup(ctx, g)
}

func (m *Manager) discardGroup(ctx context.Context, g group) error {
	spec := operation.Spec{Name: "DiscardGroupMember", Limit: operation.ShortLimit, Background: true}
	err := flight.Each(g.members, func(_ int, u upload) error {
		return m.Runner.Run(context.WithoutCancel(ctx), spec, func(ctx context.Context) error {
			return m.DeleteBackup(ctx, u.id, u.Volume.Secrets)
		})
	})
	if err != nil {
		return err
	}
	return m.Journal.Remove(g.entry())
}

// DeleteGroup deletes the members of a group, which the caller has checked to be the group's.
func (m *Manager) DeleteGroup(
	ctx context.Context, id backup.GroupID, members []backup.ID, secrets map[string]string,
) error {
	if err := operation.Lock(ctx, id.String()); err != nil {
		return err
	}
	if err := m.groups.Cancel(ctx, id.String()); err != nil {
		return err
	}
	return flight.Each(members, func(_ int, member backup.ID) error { return m.DeleteBackup(ctx, member, secrets) })
}
