package placement

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
)

// askLimit is for an answer from a node's memory, and roomLimit for one from its disks.
const askLimit, roomLimit = 3 * time.Second, 15 * time.Second

// view is what the nodes said at about one time. It does not change, except for what it learns of their room.
type view struct {
	// began is no later than any answer, so an instant that is reckoned from it is never too late.
	began time.Time
	// nodes has those that are connected, by name.
	nodes map[string]*seen
	// silent says why each of the others is not.
	silent []error
	// names has the node at each address that answers.
	names map[string]string
	// copies are by volume, with the whole ones first. Of those, one that is sealed or has diverged precedes a newer one.
	copies map[string][]held
	// sources has the node that has a record of each volume.
	sources map[string]*seen
}

// seen is one node's answers.
type seen struct {
	*peers.Node
	// failure is why there are none. skipped counts the rounds since the node, which was idle, was last asked.
	failure error
	skipped int
	wants   []Want
	standby.Report

	mu   sync.Mutex
	room map[string]int64
}

// held is a standby, and its node.
type held struct {
	standby.Copy
	on *seen
}

var errHeld = fault.Busy.Errorf("another controller is placing its standby, or it has just been deleted")

func (s *seen) idle() bool             { return len(s.wants)+len(s.Copies) == 0 }
func (s *seen) client() standby.Client { return standby.Client{Node: s.Node} }

func (s *seen) ask(ctx context.Context, q Question) (Answer, error) {
	answer, err := peers.Ask[Answer](ctx, s.Node, AskWants, q)
	if err == nil && answer.Refused {
		err = errHeld
	}
	return answer, err
}

func (s *seen) want(volume string) (_ Want, known bool) {
	i, known := slices.BinarySearchFunc(s.wants, volume, func(w Want, id string) int { return cmp.Compare(w.Volume, id) })
	if !known {
		return Want{Volume: volume}, false
	}
	return s.wants[i], true
}

// survey asks each node, unless known has its answers.
func (p *Placer) survey(ctx context.Context, known func(*peers.Node) *seen) *view {
	census := p.nodes.Census(ctx)
	v := &view{began: time.Now(), nodes: map[string]*seen{}, silent: census.Silent, names: map[string]string{}}
	var asks errgroup.Group
	asks.SetLimit(peers.AsksAtOnce)
	for _, one := range census.Living {
		// This refuses two servers of one name, and gives the same connection each time to a node that has several.
		node, err := p.nodes.Living(ctx, peers.Key(catalog.TopologyValue(one.Name)), one.Name)
		if err != nil {
			v.silent = append(v.silent, err)
			continue
		}
		if v.nodes[node.Name] = known(node); v.nodes[node.Name] == nil {
			s := &seen{Node: node}
			v.nodes[node.Name] = s
			asks.Go(func() error { s.failure = s.read(ctx); return nil })
		}
	}
	_ = asks.Wait()
	for _, link := range p.nodes.Report().Nodes {
		if link.Problem == "" {
			v.names[link.Address] = link.Name
		}
	}
	v.index()
	p.mu.Lock()
	maps.DeleteFunc(p.sealed, func(volume string, was adminapi.Standby) bool {
		c, _ := v.copyOn(was.Node, volume)
		return !c.Sealed && v.answering(was.Node) != nil
	})
	p.mu.Unlock()
	for _, copies := range v.copies {
		p.noteSealed(v, copies)
	}
	return v
}

func (p *Placer) noteSealed(v *view, copies []held) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range copies {
		if c.Sealed && v.began.Add(-c.Lag).After(p.sealed[c.Volume].Instant) {
			p.sealed[c.Volume] = v.describeCopy(c)
		}
	}
}

// everything asks every node.
func (p *Placer) everything(ctx context.Context) *view {
	return p.survey(ctx, func(*peers.Node) *seen { return nil })
}

func (s *seen) read(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	answer, err := s.ask(ctx, Question{})
	if err != nil {
		return err
	}
	report, err := s.client().Report(ctx)
	if err != nil {
		return fmt.Errorf("node %s: %w", s.Name, err)
	}
	s.wants, s.Report = answer.Wants, report
	return nil
}

func (v *view) index() {
	v.copies, v.sources = map[string][]held{}, map[string]*seen{}
	for _, s := range v.nodes {
		for _, c := range s.Copies {
			v.copies[c.Volume] = append(v.copies[c.Volume], held{c, s})
		}
		for _, want := range s.wants {
			v.sources[want.Volume] = s
		}
	}
	for _, copies := range v.copies {
		slices.SortFunc(copies, func(a, b held) int {
			return cmp.Or(trueFirst(a.Whole, b.Whole), trueFirst(a.Sealed, b.Sealed), trueFirst(a.Diverged, b.Diverged),
				cmp.Compare(a.Lag, b.Lag), cmp.Compare(a.on.Name, b.on.Name))
		})
	}
}

// trueFirst is a comparison for sorting.
func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// named returns the nodes that are to ask again: those where a standby belongs, and those that have just failed.
func (v *view) named() map[string]bool {
	named := map[string]bool{}
	for name, s := range v.nodes {
		named[name] = named[name] || s.failure != nil && s.skipped == 0
		for _, want := range s.wants {
			named[want.Place.Node] = true
		}
	}
	return named
}

// answering returns the node of this name, or nil unless it has answered.
func (v *view) answering(name string) *seen {
	if s := v.nodes[name]; s != nil && s.failure == nil {
		return s
	}
	return nil
}

func (v *view) copyOn(node, volume string) (_ held, found bool) {
	for _, c := range v.copies[volume] {
		if c.on.Name == node {
			return c, true
		}
	}
	return held{}, false
}

// unasked says why each node that is missing from the view is.
func (v *view) unasked() []error {
	failures := slices.Clone(v.silent)
	for _, s := range v.nodes {
		if s.failure != nil {
			failures = append(failures, s.failure)
		}
	}
	return failures
}

// spare returns the least room that the node's stores would have left after taking these bytes, which may be negative.
// With take it also counts them as gone, so that one round does not put everything on the roomiest node.
func (s *seen) spare(ctx context.Context, need map[string]int64, take bool) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.room == nil {
		ctx, cancel := context.WithTimeout(ctx, roomLimit)
		defer cancel()
		answer, _ := s.ask(ctx, Question{Room: true}) // a node that cannot tell has none
		if s.room = answer.Room; s.room == nil {
			s.room = map[string]int64{}
		}
	}
	var left []int64
	for store, bytes := range need {
		if left = append(left, s.room[store]-bytes); take {
			s.room[store] -= bytes
		}
	}
	return slices.Min(left)
}

func storeOf(volume string) string {
	store, _, _ := csiid.Volume.Parse(volume)
	return store
}
