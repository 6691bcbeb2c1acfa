package standby

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

// feed is what the volumes' node remembers of one set of standbys.
type feed struct {
	readers []string
	// interrupt ends the pass that began last. The Manager's mutex guards it.
	interrupt context.CancelFunc

	// serving is held through a pass, and guards the rest.
	serving sync.Mutex
	ended   bool
	// trails has one for each store, and none while the standbys' instant is unknown.
	trails []storeTrail
	// delivered is the instant that the standbys are known to hold, and sent is one that they may hold.
	delivered, sent string
	// rested is the progress of a set in several stores at the end of its last pass.
	rested string
}

type storeTrail struct {
	backends.Trail
	// members are indexes into the set.
	members []int
}

// takeFeed returns a set's feed, locked, if the controller has allowed all of its readers.
// It ends a pass that the standbys' node has given up, and the feeds of the members' former sets.
func (m *Manager) takeFeed(members []wantedMember, interrupt context.CancelFunc) (*feed, error) {
	var list []string
	m.mu.Lock()
	for _, member := range members {
		reader := digest(member.Token)
		if allowed := m.allowed[member.Volume]; allowed == nil || !slices.Contains(allowed.list, reader) ||
			m.life.Err() != nil {
			m.mu.Unlock()
			return nil, fault.Unavailable.Errorf("the controller has not allowed this standby of %.128q", member.Volume)
		}
		list = append(list, reader)
	}
	f := m.feeds[list[0]]
	var former []*feed
	if f == nil || !slices.Equal(f.readers, list) {
		former = m.detachFeeds(func(reader string) bool { return slices.Contains(list, reader) })
		f = &feed{readers: list, interrupt: func() {}}
		for _, reader := range list {
			m.feeds[reader] = f
		}
	}
	f.interrupt()
	f.interrupt = interrupt
	m.mu.Unlock()
	for _, old := range former {
		old.end()
	}
	if f.serving.Lock(); f.ended {
		f.serving.Unlock()
		return nil, errInterrupted
	}
	return f, nil
}

// detachFeeds interrupts and forgets the feeds that have such a reader. The caller holds mu, and must end them.
func (m *Manager) detachFeeds(match func(reader string) bool) (detached []*feed) {
	for reader, f := range m.feeds {
		if match(reader) {
			f.interrupt()
			maps.DeleteFunc(m.feeds, func(_ string, other *feed) bool { return other == f })
			detached = append(detached, f)
		}
	}
	return detached
}

func (m *Manager) endFeeds(match func(reader string) bool) {
	m.mu.Lock()
	detached := m.detachFeeds(match)
	m.mu.Unlock()
	for _, f := range detached {
		f.end()
	}
}

func (f *feed) end() {
	f.serving.Lock()
	defer f.serving.Unlock()
	f.ended = true
	f.forget()
}

func (f *feed) forget() {
	for _, trail := range f.trails {
		trail.Close()
	}
	f.trails, f.delivered, f.sent, f.rested = nil, "", "", ""
}

// learn takes the standbys' word for the instant that they hold.
func (f *feed) learn(has string) {
	switch {
	case has == "", has != f.sent && has != f.delivered:
		f.forget()
	case has == f.sent:
		for _, trail := range f.trails {
			trail.Delivered()
		}
		f.delivered = has
	}
	f.sent = ""
}

func (f *feed) idle() bool {
	return f.delivered != "" && !slices.ContainsFunc(f.trails, func(t storeTrail) bool { return !t.Idle() })
}

// progress is backends.Trail.Progress for a set in several stores, and empty for any other.
func (f *feed) progress() (all string) {
	for i := 0; i < len(f.trails) && len(f.trails) > 1; i++ {
		one := f.trails[i].Progress()
		if one == "" {
			return ""
		}
		all += one
	}
	return all
}

// still reports that no write has completed since the end of the last pass.
func (f *feed) still() bool { return f.rested != "" && f.rested == f.progress() }

// follow starts the trails, unless they run.
func (f *feed) follow(ctx context.Context, volumes []followed) error {
	if f.trails != nil {
		return nil
	}
	byStore := map[string][]int{}
	for i, v := range volumes {
		byStore[storeOf(v.id)] = append(byStore[storeOf(v.id)], i)
	}
	for _, members := range byStore {
		var handles []string
		for _, i := range members {
			handles = append(handles, volumes[i].handle)
		}
		trail, err := volumes[members[0]].Follow(ctx, handles)
		if err != nil {
			f.forget()
			return err
		}
		f.trails = append(f.trails, storeTrail{trail, members})
	}
	return nil
}

func (m *Manager) findFollowed(ctx context.Context, id string) (*catalog.Store, followed, error) {
	s, handle, err := m.Catalog.Resolve(ctx, csiid.Volume, id)
	if err != nil {
		return nil, followed{}, err
	}
	follower, err := catalog.Ability[backends.Follower](s, "give its volumes standbys")
	return s, followed{follower, id, handle}, err
}
