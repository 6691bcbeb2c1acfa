package copies

import (
	"context"
	"maps"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// maxGroupRest is well within jobs.IdleLimit, so that the snapshots of a resting group do not expire.
const maxGroupRest = 5 * time.Minute

// groupTries spaces out the attempts at each group. The snapshotter repeats a failed group at once, since its own
// changes to the group's content put that back in its queue, and each attempt may pause the pods.
type groupTries struct {
	mu      sync.Mutex
	byEntry map[string]groupTry
}

type groupTry struct {
	asked, failed time.Time
	rest          time.Duration
	err           error
}

// ask returns how long the group has yet to rest, and after what error.
func (all *groupTries) ask(entry string) (time.Duration, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	try := all.byEntry[entry]
	try.asked = time.Now()
	all.byEntry[entry] = try
	return time.Until(try.failed.Add(try.rest)), try.err
}

// end lets the first retry come at once. The rest then doubles from two seconds.
func (all *groupTries) end(entry string, err error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	try := all.byEntry[entry]
	if err == nil {
		delete(all.byEntry, entry)
		return
	} else if try.err != nil {
		try.rest = min(2*max(try.rest, time.Second), maxGroupRest)
	}
	try.failed, try.err = time.Now(), err
	all.byEntry[entry] = try
}

// wanted reports whether the group was asked for within jobs.IdleLimit. It forgets the groups that were not.
func (all *groupTries) wanted(entry string) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	maps.DeleteFunc(all.byEntry, func(_ string, try groupTry) bool { return time.Since(try.asked) > jobs.IdleLimit })
	_, ok := all.byEntry[entry]
	return ok
}

// discardAbandonedGroups removes the backups of unannounced groups that nobody asks for. Kubernetes never heard their
// ids, and so cannot delete them.
func (m *Manager) discardAbandonedGroups(ctx context.Context) {
	spec := operation.Spec{Name: "DiscardGroup", Limit: operation.LongLimit, Background: true}
	for poll.Sleep(ctx, jobs.IdleLimit) {
		pending, _ := m.Journal.All() // Start has logged what cannot be read
		for _, cleanup := range pending {
			g, ok := m.localGroup(cleanup)
			if !ok {
				continue
			}
			err := m.Runner.Run(ctx, spec, func(ctx context.Context) error {
				err := operation.Lock(ctx, g.id.String())
				// The group may have been announced since the journal was read.
				if err != nil || m.groupTries.wanted(cleanup.ID) || m.groups.Running()[g.id.String()] != nil ||
					!m.Journal.Has(cleanup.ID) {
					return err
				}
				return m.discardGroup(ctx, g)
			})
			if err != nil {
				klog.ErrorS(err, "Could not remove what an abandoned group left", "id", g.id.String())
			}
		}
	}
}

// localGroup undoes group.entry, for a group in local stores. Another controller may have announced any other group.
func (m *Manager) localGroup(cleanup jobs.Cleanup) (g group, ok bool) {
	id, members, _ := strings.Cut(cleanup.ID, " ")
	g.id, ok = backup.ParseGroupID(id)
	ids, err := g.id.Members(strings.Fields(members))
	for _, member := range ids {
		ok = ok && m.Catalog.Local().Named(member.Store) != nil
		g.members = append(g.members, upload{id: member})
	}
	return g, ok && err == nil && cleanup.Kind == jobs.UnannouncedGroup
}
