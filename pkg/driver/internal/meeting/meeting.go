// Package meeting is where the members of a set of backups wait for each other.
//
// A member reaches Held only while its writers are paused, and stays paused until it hears that all have reached it.
// So every member that hears this was paused when the last one arrived. The proof compares no clocks: the instant is
// read from one server's clock, and serves only to tell one meeting from another.
//
// One member need not be paused. It makes its cut once it hears OthersHeld, and only then reaches Held. The others
// were paused for all of its cut, so the instant of that cut is theirs too.
package meeting

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

const (
	// ArrivalLimit is how long a meeting waits for a missing member, after the latest new one has come.
	ArrivalLimit = time.Minute
	// StepWait is the longest that a Step waits for the other members.
	StepWait = 500 * time.Millisecond
	// keepMixed is how long a late member is told at once why its set is mixed.
	keepMixed = 10 * time.Minute
)

// Stage is how far a member has come. Each includes those before it.
type Stage int

// The stages.
const (
	// Present means that the member's target works.
	Present Stage = iota + 1
	// Ready means that only the cut is left of the member's capture.
	Ready
	// Flushed means that the member's cache has been written out.
	Flushed
	// PodsPaused means that the member has no more pods to pause. Filesystems are frozen only after this stage,
	// since a process that waits for a frozen filesystem cannot be paused.
	PodsPaused
	// OthersHeld is where the Unpaused member waits for the others. They go straight on to Held.
	OthersHeld
	// Held means that nothing can write to the member, or that the Unpaused member has made its cut.
	Held
)

// Key names a meeting. Set begins with the namespace, unless it is the id of a group.
type Key struct {
	Target  string `json:"target"`
	Set     string `json:"set"`
	Members int    `json:"members"`
	// Attempt keeps the attempts at a group apart.
	Attempt string `json:"attempt,omitempty"`
}

// Step is what a member says. It has Reach, Unpaused or Leave, or else only spoils the set.
type Step struct {
	Reach Stage `json:"reach,omitempty"`
	// Unpaused asks to be the member that is not paused. The first to ask is.
	Unpaused bool `json:"unpaused,omitempty"`
	// Trouble makes the set mixed. A member that leaves before all are Present may come back, and spoils nothing yet.
	Trouble string `json:"trouble,omitempty"`
	Leave   bool   `json:"leave,omitempty"`
}

// State is what a member hears. Passed is the stage that all have reached, and Instant is when that became Held.
type State struct {
	Passed  Stage     `json:"passed,omitempty"`
	Instant time.Time `json:"instant,omitzero"`
	Mixed   string    `json:"mixed,omitempty"`
	// Unpaused is the one volume that may make its cut without a pause.
	Unpaused string `json:"unpaused,omitempty"`
}

// Seat is a member's place at a meeting. It takes one step at a time, and the last must Leave.
type Seat func(Step) State

// Outcome is how a meeting ended.
type Outcome string

// The outcomes, which are a metric's labels.
const (
	OneInstant Outcome = "one-instant"
	Mixed      Outcome = "mixed"
)

// Hall holds one server's meetings, in memory alone.
type Hall struct {
	// Ended is told the outcome of each meeting.
	Ended func(Outcome)

	mu       sync.Mutex
	meetings map[Key]*meeting
}

type meeting struct {
	State
	hall *Hall
	key  Key
	// seats has the stage of each volume that is here, and seen has each that ever was.
	seats map[string]Stage
	seen  map[string]bool
	// After the deadline an empty seat makes the set mixed. absence is why a member last left early.
	deadline time.Time
	absence  string
	// changed is closed and replaced when the State changes.
	changed chan struct{}
}

// Join seats a volume, and begins the meeting if need be.
func (h *Hall) Join(key Key, volume string) Seat {
	h.mu.Lock()
	defer h.mu.Unlock()
	m := h.meetings[key]
	if m == nil {
		m = &meeting{hall: h, key: key, seats: map[string]Stage{}, seen: map[string]bool{}, changed: make(chan struct{})}
		if h.meetings == nil {
			h.meetings = map[Key]*meeting{}
		}
		h.meetings[key] = m
	}
	if key.Members > backup.MaxMembers {
		m.spoil(fmt.Sprintf("a set has at most %d members, and this one has %d", backup.MaxMembers, key.Members))
	}
	if refusal := m.refusal(volume); refusal != "" {
		return func(Step) State { return State{Mixed: refusal} }
	}
	if m.seats[volume] = 0; !m.seen[volume] {
		m.seen[volume], m.deadline = true, time.Now().Add(ArrivalLimit)
	}
	return func(step Step) State { return m.take(volume, step) }
}

func (m *meeting) refusal(volume string) string {
	switch _, seated := m.seats[volume]; {
	case m.Mixed != "":
		return m.Mixed
	case seated:
		return "another backup of the same volume is in the set"
	case m.Passed >= Present, !m.seen[volume] && len(m.seen) >= m.key.Members:
		return fmt.Sprintf("the set already had its %d members", m.key.Members)
	}
	return ""
}

func (m *meeting) take(volume string, step Step) State {
	state, changed := m.apply(volume, step)
	for timeout := time.After(StepWait); state.Passed < step.Reach && state.Mixed == ""; {
		select {
		case <-changed:
			state, changed = m.apply(volume, Step{})
		case <-timeout:
			return state
		}
	}
	return state
}

func (m *meeting) apply(volume string, step Step) (State, <-chan struct{}) {
	m.hall.mu.Lock()
	defer m.hall.mu.Unlock()
	switch {
	case step.Leave:
		m.leave(volume, step.Trouble)
	case step.Trouble != "":
		m.spoil(step.Trouble)
	case step.Unpaused:
		m.Unpaused = cmp.Or(m.Unpaused, volume)
	case m.Passed < Present && len(m.seats) < m.key.Members && time.Now().After(m.deadline):
		m.spoil(cmp.Or(m.absence, fmt.Sprintf("only %d of the set's %d backups came within %v of each other; "+
			"the others were not asked for, or were taken before a restart", len(m.seats), m.key.Members, ArrivalLimit)))
	case m.Mixed == "":
		m.advance(volume, step.Reach)
	}
	return m.State, m.changed
}

func (m *meeting) advance(volume string, stage Stage) {
	m.seats[volume] = max(m.seats[volume], stage)
	least := Held
	for _, reached := range m.seats {
		least = min(least, reached)
	}
	if len(m.seats) < m.key.Members || least <= m.Passed {
		return
	}
	if m.Passed = least; least == Held {
		m.Instant = time.Now().UTC()
	}
	m.announce()
}

func (m *meeting) leave(volume, trouble string) {
	delete(m.seats, volume)
	switch {
	case m.Passed < Present:
		m.absence = trouble
	case m.Passed < Held || trouble != "":
		m.spoil(cmp.Or(trouble, "a member left before the cut"))
	}
	if len(m.seats) > 0 || m.Mixed != "" {
		return
	}
	delete(m.hall.meetings, m.key)
	if m.Passed == Held {
		m.hall.Ended(OneInstant)
	}
}

// spoil keeps the first reason.
func (m *meeting) spoil(reason string) {
	if m.Mixed != "" {
		return
	}
	m.Mixed = reason
	m.announce()
	m.hall.Ended(Mixed)
	time.AfterFunc(keepMixed, func() {
		m.hall.mu.Lock()
		defer m.hall.mu.Unlock()
		delete(m.hall.meetings, m.key)
	})
}

func (m *meeting) announce() {
	close(m.changed)
	m.changed = make(chan struct{})
}
