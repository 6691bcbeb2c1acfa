package copies

import (
	"context"
	"fmt"
	"time"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/meeting"
)

// Meetings are where the members of sets wait for each other.
type Meetings struct {
	// Hall has the meetings on this server.
	Hall *meeting.Hall
	// Meet seats a volume at the meeting of its set, whose local volumes are on the node.
	Meet func(ctx context.Context, node string, key meeting.Key, volume string) meeting.Seat
}

// membership is a backup's place in a set.
type membership struct {
	meeting.Key
	namespace string
	// node has the set's local volumes, if there are any.
	node string
	// whole means that the set is a group, which fails rather than being mixed.
	whole bool
}

// membershipOf reads the name of the request's VolumeSnapshot. The namespace is the snapshotter's word and not the
// tenant's, so a name cannot join a set of another namespace.
func membershipOf(req BackupRequest) *membership {
	namespace := req.Parameters[catalog.KubernetesKey+"volumesnapshot/namespace"]
	named, ok := backup.ParseMembership(req.Parameters[catalog.KubernetesKey+"volumesnapshot/name"])
	if !ok || namespace == "" {
		return nil
	}
	key := meeting.Key{Target: req.Target, Set: namespace + "/" + named.Name, Members: named.Members}
	return &membership{Key: key, namespace: namespace, node: named.Node}
}

// recordedSet returns what a backup records of its set. Only a cut of this very capture proves an instant.
func (u upload) recordedSet(created time.Time) *backup.Set {
	if u.set == nil {
		return nil
	}
	set := &backup.Set{ID: u.set.Set, Members: u.set.Members, Mixed: u.cut.Mixed}
	switch {
	case set.Members == 1:
		set.Instant = created
	case set.Mixed != "":
	case !u.cut.Instant.IsZero() && u.cut.Created.Equal(created):
		set.Instant = u.cut.Instant
	default:
		set.Mixed = u.volumeID + " was taken by an attempt that was cut short, as by a restart of the driver"
	}
	return set
}

// backUpMember captures a volume together with the others of its set, and so before its turn to upload.
// If the set is mixed before the capture begins, the volume is backed up like any other.
func (m *Manager) backUpMember(ctx context.Context, u upload, progress *jobs.Progress) (b backup.Backup, err error) {
	w := &member{lateWriters: lateWriters{Manager: m, ctx: ctx, u: u}, left: true}
	kept, resumed := m.temporaries.get(u.Store.backupSnapshotID(u.id))
	if resumed = resumed && kept.Cut != nil; !resumed {
		w.seat, w.left = m.Meetings.Meet(ctx, u.set.node, u.set.Key, u.volumeID), false
		defer func() { w.leave(err) }()
	}
	release, admitted := m.admit(u, resumed)
	defer release()
	if !admitted {
		w.spoil("came when its namespace had %d unfinished backups in sets", maxUnfinishedInSets)
	}
	var earlier []backup.Backup
	if admitted { // the others must not fill the queue for the target's quick requests
		if earlier, b, err = m.findEarlier(ctx, u); err != nil || b.ID != "" {
			return b, err
		}
	}
	if admitted && !resumed {
		w.checkRaw(w.Raw())
		w.await(meeting.Present)
	}
	if err := w.refusal(); err != nil {
		return b, err
	} else if w.Mixed != "" {
		w.leave(nil)
		release()
		u.cut.Mixed = w.Mixed
		return jobs.InTurn(ctx, progress, func() (backup.Backup, error) { return m.backUp(ctx, u, progress) })
	}
	return m.captureMember(ctx, w, earlier, progress)
}

func (m *Manager) captureMember(
	ctx context.Context, w *member, earlier []backup.Backup, progress *jobs.Progress,
) (b backup.Backup, err error) {
	u := w.u
	if m.sendsLive(ctx, u) { // the set's members that upload before their cut must all do so at once
		err = m.inSetTurn(ctx, u, fmt.Sprint(u.set.Key), progress, func() (err error) {
			b, err = m.backUpLive(ctx, u, earlier, progress, w, func(instant time.Time) jobs.Cut {
				defer w.leave(nil)
				return w.cut(instant)
			})
			return err
		})
		return b, err
	}
	// A capture keeps its volume from being staged or grown, so one with nothing to do ahead of the cut begins late.
	store, ok := u.Store.Adapter.(backends.PassCopier)
	if !w.left && (!ok || !store.CopiesInPasses(ctx, u.Volume.Handle)) {
		w.await(meeting.Ready)
	}
	if err := w.refusal(); err != nil {
		return b, err
	}
	snapshot, taken, err := m.takeBackupSnapshot(ctx, &u, w)
	if err != nil {
		return b, err
	}
	w.leave(nil)
	if mixed := u.recordedSet(taken.Created).Mixed; mixed != "" && u.set.whole {
		return b, notOneInstant(mixed + "; delete the group and make another")
	}
	return u.describe(taken), m.inSetTurn(ctx, u, u.id.String(), progress, func() error {
		return m.upload(ctx, u, snapshot, taken, earlier, progress)
	})
}
