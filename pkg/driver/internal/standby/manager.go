package standby

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// lockWait lets another call on the same standbys end.
const lockWait = 5 * time.Second

// Options are what a Manager works with.
type Options struct {
	// Catalog has the node's local stores.
	Catalog  *catalog.Catalog
	Node     *node.Node
	Runner   *operation.Runner
	Peers    *peers.Peers
	StateDir string
}

// Manager keeps the standbys of other nodes' volumes, and serves those of this node's. It has none until Start.
type Manager struct {
	Options
	// life ends the workers and the passes that they serve.
	life    context.Context
	running sync.WaitGroup
	// comparing and patching bound the memory of the passes that this node sends.
	comparing, patching *semaphore.Weighted

	mu sync.Mutex
	// records and held are by volume, and commits and workers by set.
	records map[string]record
	held    map[string]bool
	commits map[string]commit
	workers map[string]*worker
	// allowed is by volume, and feeds by reader.
	allowed map[string]*readers
	feeds   map[string]*feed
}

// New touches neither the host nor the network.
func New(o Options) *Manager {
	return &Manager{
		Options: o, comparing: semaphore.NewWeighted(comparisonsAtOnce), patching: semaphore.NewWeighted(patchesAtOnce),
		records: map[string]record{}, held: map[string]bool{}, commits: map[string]commit{},
		workers: map[string]*worker{}, allowed: map[string]*readers{}, feeds: map[string]*feed{},
	}
}

// Start reads the state directory, and resumes the passes until ctx ends.
func (m *Manager) Start(ctx context.Context) error {
	m.life = ctx
	err := errors.Join(
		loadAll(m, recordsFolder, func(volume string, r record, err error) {
			r.Volume, r.unreadable, r.sealedAt = volume, err, time.Now()
			m.records[volume] = r
		}),
		loadAll(m, commitsFolder, func(set string, c commit, err error) {
			if err == nil {
				m.commits[set] = c
				return
			}
			for _, r := range m.members(set) { // it may be half way through that pass
				m.records[r.Volume] = record{Volume: r.Volume, unreadable: err}
			}
		}),
		loadAll(m, readersFolder, func(volume string, list readerList, _ error) { // the controller allows them again
			m.allowed[volume] = &readers{list: list.Readers}
		}))
	if err != nil {
		return fmt.Errorf("--state-dir: %w", err)
	}
	m.resume()
	m.running.Go(func() { m.findStrays(ctx) })
	return nil
}

// Wait follows the end of Start's context, and comes before the stores are closed.
func (m *Manager) Wait() {
	m.endFeeds(func(string) bool { return true })
	m.running.Wait()
}

// Control implements peers.Standbys.
func (m *Manager) Control(ctx context.Context, request json.RawMessage) (any, error) {
	var c call
	err := json.Unmarshal(request, &c)
	if err != nil {
		return nil, fault.Invalid.Errorf("the call cannot be read: %w", err)
	}
	witness(c.Sent)
	var volumes []string
	switch {
	case c.Allow != nil:
		return Report{}, m.allow(*c.Allow)
	case c.Keep != nil:
		volumes, err = c.Keep.volumes(), m.keep(ctx, *c.Keep)
	case c.Pass != nil:
		volumes, err = c.Pass, m.passNow(ctx, c.Pass)
	case c.Seal != nil:
		volumes, err = c.Seal.Volumes, m.seal(ctx, *c.Seal)
	case c.Unseal != nil:
		err = m.unseal(ctx, *c.Unseal)
	case c.Drop != nil:
		err = m.drop(ctx, *c.Drop)
	case c.Vouch != nil:
		err = m.vouch(ctx, *c.Vouch)
	default:
		return m.report(), nil
	}
	return Report{Copies: m.describe(func(r record) bool { return slices.Contains(volumes, r.Volume) })}, err
}

func (m *Manager) report() Report {
	report := Report{Copies: m.describe(func(record) bool { return true }), Allowed: map[string][]string{}}
	m.mu.Lock()
	defer m.mu.Unlock()
	for volume, allowed := range m.allowed {
		if len(allowed.list) > 0 {
			report.Allowed[volume] = allowed.list
		}
	}
	return report
}

func (m *Manager) describe(match func(record) bool) (copies []Copy) {
	records, at := m.committedRecords(), now()
	for _, volume := range slices.Sorted(maps.Keys(records)) {
		if r := records[volume]; match(r) {
			copies = append(copies, r.describe(at))
		}
	}
	return copies
}

// committedRecords gives a pass to all of a set's members as soon as one has it. The records are saved one by one, and
// a controller that saw only some of them whole would split the set into different instants.
func (m *Manager) committedRecords() map[string]record {
	m.mu.Lock()
	defer m.mu.Unlock()
	records := maps.Clone(m.records)
	for _, c := range m.commits {
		begun := slices.ContainsFunc(c.Members, func(member committed) bool {
			return records[member.Volume].Holds.Instant == member.To.Instant
		})
		for _, member := range c.Members {
			if r := records[member.Volume]; begun && digest(r.Token) == member.Reader && r.Holds.Instant == member.From {
				r.take(member.To)
				records[member.Volume] = r
			}
		}
	}
	return records
}

func digest(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\n")))
	return hex.EncodeToString(sum[:16])
}

func storeOf(volume string) string {
	store, _, _ := csiid.Volume.Parse(volume)
	return store
}

func (m *Manager) keeper(store string) (backends.StandbyKeeper, error) {
	s := m.Catalog.Named(store)
	if s == nil {
		return nil, fault.Precondition.Errorf("the node has no local store %q; a standby needs its volume's", store)
	}
	return catalog.Ability[backends.StandbyKeeper](s, "keep standbys")
}

func lockOf(name string) string { return "the standby of " + name }

// run is an operation that has these volumes' sets to itself. Their workers have stopped before work begins, so no pass
// that was asked for earlier can change a standby afterwards. work gets the records of all the members.
func (m *Manager) run(
	ctx context.Context, name string, volumes []string, work func(context.Context, []record) error,
) error {
	spec := operation.Spec{
		Name: name, Subject: strings.Join(volumes, ", "), Limit: operation.LongLimit, Background: true,
	}
	return m.Runner.Run(ctx, spec, func(ctx context.Context) error {
		var locked []string
		err := poll.While(ctx, lockWait, fault.Busy, func() (err error) {
			locked, err = m.lockSets(ctx, volumes)
			return err
		})
		if err != nil {
			return err
		}
		defer m.resume(locked...)
		for _, w := range m.suspend(locked) {
			<-w.done
		}
		return work(ctx, m.around(volumes))
	})
}

// lockSets locks all the members at once, so that calls on two of them cannot each hold one.
func (m *Manager) lockSets(ctx context.Context, volumes []string) (locked []string, _ error) {
	locked = slices.Clone(volumes)
	for _, r := range m.around(volumes) {
		locked = append(locked, r.Volume)
	}
	var keys []string
	for _, volume := range locked {
		keys = append(keys, lockOf(volume))
	}
	if err := operation.Lock(ctx, keys...); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(m.around(volumes), func(r record) bool { return !slices.Contains(locked, r.Volume) }) {
		return nil, errInterrupted
	}
	return locked, nil
}

// hold is run for work that needs the standbys to be as their records say.
func (m *Manager) hold(
	ctx context.Context, name string, volumes []string, work func(context.Context, []record) error,
) error {
	return m.run(ctx, name, volumes, func(ctx context.Context, members []record) error {
		for _, r := range members {
			if err := cmp.Or(r.unreadable, m.settle(ctx, r.Set)); err != nil {
				return err
			}
		}
		return work(ctx, m.around(volumes))
	})
}

// findStrays lists the standbys that have no record, as after the loss of the state directory or a kill within Keep.
// Such a standby is not known to be whole, but only the controller may delete it. A stray journal is of no use.
func (m *Manager) findStrays(ctx context.Context) {
	for _, s := range m.Catalog.Stores {
		keeper, ok := s.Adapter.(backends.StandbyKeeper)
		if !ok || s.Excluded {
			continue
		}
		spec := operation.Spec{Name: "FindStandbys", Store: s.Name, Limit: operation.ShortLimit, Background: true}
		err := m.Runner.Run(ctx, spec, func(ctx context.Context) error {
			names, err := keeper.Standbys(ctx)
			for _, name := range names {
				if set, isJournal := strings.CutPrefix(name, journalPrefix); isJournal {
					err = errors.Join(err, m.dropUnusedJournal(ctx, s.Name, set))
					continue
				}
				m.mu.Lock()
				if _, known := m.records[name]; !known && !m.held[name] {
					m.records[name] = record{Volume: name}
				}
				m.mu.Unlock()
			}
			return err
		})
		if err != nil {
			klog.V(2).InfoS("Could not look for standbys that have no record", "err", err)
		}
	}
}
