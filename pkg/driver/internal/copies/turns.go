package copies

import (
	"context"
	"sync"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
)

// maxUnfinishedInSets takes the place of maxUnfinished for the members of sets, which cannot wait for each other's
// uploads. It holds for each namespace and target, so that one namespace's sets never make another's mixed.
const maxUnfinishedInSets = 4 * backup.MaxMembers

type tenantKey struct{ namespace, target string }

// tenant is one namespace's use of one target for sets.
type tenant struct {
	// running has the ids of the backup snapshots of the members that were admitted.
	running map[string]bool
	// queue keeps all but a few of the members out of the target's queue, where other backups would wait behind them.
	queue flight.Slots
	turns map[string]*sharedTurn
}

// sharedTurn is a turn to upload, which lasts until the last of its holders has finished.
type sharedTurn struct {
	holders int
	begun   chan struct{}
	end     context.CancelFunc
}

type tenants struct {
	mu    sync.Mutex
	byKey map[tenantKey]*tenant
}

// of needs mu to be held.
func (all *tenants) of(u upload) *tenant {
	key := tenantKey{u.set.namespace, u.Target}
	if all.byKey == nil {
		all.byKey = map[tenantKey]*tenant{}
	}
	if all.byKey[key] == nil {
		all.byKey[key] = &tenant{
			running: map[string]bool{}, queue: flight.NewSlots(backupsAtOnce, "their turn"), turns: map[string]*sharedTurn{},
		}
	}
	return all.byKey[key]
}

// admit counts a member as running until release, unless its namespace has too many that are running or have failed.
func (m *Manager) admit(u upload, resumed bool) (release func(), admitted bool) {
	m.tenants.mu.Lock()
	defer m.tenants.mu.Unlock()
	running, id := m.tenants.of(u).running, u.Store.backupSnapshotID(u.id)
	failed := m.temporaries.where(func(t temporary) bool {
		return t.Cut != nil && t.Cut.Namespace == u.set.namespace && t.Target == u.Target &&
			!t.givenUp() && !running[t.ID]
	})
	if admitted = resumed || len(running)+len(failed) < maxUnfinishedInSets; admitted {
		running[id] = true
	}
	return func() {
		m.tenants.mu.Lock()
		defer m.tenants.mu.Unlock()
		delete(running, id)
	}, admitted
}

// inSetTurn runs a member's upload in a turn, which it shares with the members that give the same name.
func (m *Manager) inSetTurn(
	ctx context.Context, u upload, name string, progress *jobs.Progress, work func() error,
) error {
	m.tenants.mu.Lock()
	own := m.tenants.of(u)
	turn := own.turns[name]
	if turn == nil {
		turn = beginTurn(own.queue, progress.Queue())
		own.turns[name] = turn
	}
	turn.holders++
	m.tenants.mu.Unlock()
	defer func() {
		m.tenants.mu.Lock()
		defer m.tenants.mu.Unlock()
		if turn.holders--; turn.holders == 0 {
			turn.end()
			delete(own.turns, name)
		}
	}()
	select {
	case <-turn.begun:
		return work()
	case <-ctx.Done():
		return fault.Unavailable.Errorf("the backup was still waiting for its turn: %w", ctx.Err())
	}
}

func beginTurn(first, second flight.Slots) *sharedTurn {
	life, end := context.WithCancel(context.Background())
	turn := &sharedTurn{begun: make(chan struct{}), end: end}
	hold := func() error {
		close(turn.begun)
		<-life.Done()
		return life.Err()
	}
	go func() { _ = first.Do(life, func() error { return second.Do(life, hold) }) }()
	return turn
}
