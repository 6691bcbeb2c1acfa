package placement

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
)

// Handler answers one of adminapi's methods for standbys.
type Handler = func(context.Context, adminapi.StandbyRequest) (adminapi.Standbys, error)

// Handlers returns the methods for standbys.
func (p *Placer) Handlers() map[adminapi.Method]Handler {
	return map[adminapi.Method]Handler{
		adminapi.ListStandbys: p.List, adminapi.SealStandbys: p.checked(seal),
		adminapi.UnsealStandbys: p.checked(unseal), adminapi.UpdateStandbys: p.checked(update),
		adminapi.KeepStandbys: p.changing((*task).keepOneOff), adminapi.ReleaseStandbys: p.changing((*task).release),
	}
}

// checked checks a request, and runs it on a fresh view. The answer has the standbys that work returns.
func (p *Placer) checked(work func(context.Context, *view, adminapi.StandbyRequest) ([]held, error)) Handler {
	return func(ctx context.Context, req adminapi.StandbyRequest) (answer adminapi.Standbys, _ error) {
		if err := check(&req); err != nil {
			return answer, err
		}
		v := p.everything(ctx)
		copies, err := work(ctx, v, req)
		p.noteSealed(v, copies)
		copies = slices.DeleteFunc(copies, func(c held) bool { return !slices.Contains(req.Volumes, c.Volume) })
		return adminapi.Standbys{Copies: mapped(copies, v.describeCopy)}, err
	}
}

func check(req *adminapi.StandbyRequest) error {
	if req.Volumes = slices.Compact(slices.Sorted(slices.Values(req.Volumes))); len(req.Volumes) == 0 {
		return fault.Invalid.Errorf("the request names no volume")
	}
	for _, id := range req.Volumes {
		if _, _, ok := csiid.Volume.Parse(id); !ok {
			return fault.Invalid.Errorf("%.200q is not a volume's id, which has the form v1:STORE:NAME", id)
		}
	}
	return nil
}

func (s *seen) holding(copies []standby.Copy, err error) ([]held, error) {
	if err != nil {
		return nil, fmt.Errorf("node %s: %w", s.Name, err)
	}
	return mapped(copies, func(c standby.Copy) held { return held{c, s} }), nil
}

// seal tries one node only. If that can reach the volumes' node, it does not matter that another cannot.
func seal(ctx context.Context, v *view, req adminapi.StandbyRequest) ([]held, error) {
	var whole, oneInstant *seen
	for _, first := range v.copies[req.Volumes[0]] {
		all := mapped(req.Volumes, func(id string) held { c, _ := v.copyOn(first.on.Name, id); return c })
		if cmp.Or(req.Node, first.on.Name) != first.on.Name ||
			slices.ContainsFunc(all, func(c held) bool { return !c.Whole }) {
			continue
		}
		whole = cmp.Or(whole, first.on)
		if v.oneInstant(first.on, req.Volumes) {
			oneInstant = cmp.Or(oneInstant, first.on)
		}
	}
	on := cmp.Or(oneInstant, whole)
	if on == nil {
		return nil, v.errNoStandby("each of the volumes" + strings.TrimSuffix(" on "+req.Node, " on "))
	}
	return on.holding(on.client().Seal(ctx,
		standby.Seal{Volumes: req.Volumes, IfUnreachable: req.IfCutOff, MaxLag: req.MaxLag}))
}

// unseal fails if the request's node does not answer. Without one it unseals what it can see.
func unseal(ctx context.Context, v *view, req adminapi.StandbyRequest) (_ []held, err error) {
	if req.Node != "" && v.answering(req.Node) == nil {
		return nil, errAway(req.Node)
	}
	for _, volume := range req.Volumes {
		for _, c := range v.copies[volume] {
			if c.Sealed && cmp.Or(req.Node, c.on.Name) == c.on.Name {
				_, failure := c.on.holding(nil, c.on.client().Unseal(ctx, volume))
				err = cmp.Or(err, failure)
			}
		}
	}
	return nil, err
}

func errAway(node string) error {
	return fault.Unavailable.Errorf("the node %s does not answer the controller; kubectl hawser status says more", node)
}

func update(ctx context.Context, v *view, req adminapi.StandbyRequest) ([]held, error) {
	if source := v.sources[req.Volumes[0]]; source != nil && req.Node == "" {
		want, _ := source.want(req.Volumes[0])
		req.Node = want.Place.Node
	}
	on := v.answering(req.Node)
	if req.Node == "" {
		return nil, fault.Precondition.Errorf("%s has no standby, or its node does not answer", req.Volumes[0])
	} else if on == nil {
		return nil, errAway(req.Node)
	}
	return on.holding(on.client().PassNow(ctx, req.Volumes...))
}

// changing runs work on the volumes' node, between that node's rounds. It waits while the volumes' places are held.
func (p *Placer) changing(work func(*task, context.Context, adminapi.StandbyRequest) error) Handler {
	return func(ctx context.Context, req adminapi.StandbyRequest) (adminapi.Standbys, error) {
		if err := check(&req); err != nil {
			return adminapi.Standbys{}, err
		}
		source, err := p.everything(ctx).sourceOf(req.Volumes)
		if err != nil {
			return adminapi.Standbys{}, err
		}
		failure, err := p.tasks.Queue(ctx, source.Name, func() error {
			return poll.While(ctx, 2*holdFor, errHeld, func() error {
				v := p.everything(ctx)
				if v.answering(source.Name) == nil {
					return errAway(source.Name)
				}
				return work(&task{Placer: p, view: v, source: v.nodes[source.Name]}, ctx, req)
			})
		})
		if p.Touch(source.Name); cmp.Or(err, failure) != nil {
			return adminapi.Standbys{}, cmp.Or(err, failure)
		}
		return p.List(ctx, req)
	}
}

func (v *view) sourceOf(volumes []string) (source *seen, _ error) {
	for _, volume := range volumes {
		_, handle, _ := csiid.Volume.Parse(volume)
		home, named := backends.HomeOf(handle)
		found := v.sources[volume]
		for name := range v.nodes {
			if found == nil && named && backends.NodeSuffix(name) == home.Suffix {
				found = v.answering(name)
			}
		}
		switch source = cmp.Or(source, found); {
		case found == nil && !named:
			return nil, fault.Precondition.Errorf("only a volume that a local store has made can have a standby, "+
				"and %s is not one", volume)
		case found == nil:
			return nil, errAway(home.Name)
		case found != source:
			return nil, fault.Precondition.Errorf("the volumes are on the nodes %s and %s; name those of one",
				source.Name, found.Name)
		}
	}
	return source, nil
}

// groupWith returns the volumes, and the others that must stay with them.
func (t *task) groupWith(volumes []string) (all group) {
	wants := slices.DeleteFunc(slices.Clone(t.source.wants), func(w Want) bool {
		return !slices.Contains(volumes, w.Volume) &&
			(w.deleted() || w.Every == 0 && w.Place.OneOff == "" || t.frozen(w.Volume) != nil)
	})
	for _, volume := range volumes {
		if want, known := t.source.want(volume); !known {
			wants = append(wants, want)
		}
	}
	for _, g := range t.groupsOf(wants) {
		if slices.ContainsFunc(g, func(w Want) bool { return slices.Contains(volumes, w.Volume) }) {
			all = append(all, g...)
		}
	}
	slices.SortFunc(all, func(a, b Want) int { return cmp.Compare(a.Volume, b.Volume) })
	return all
}

// keepOneOff moves the volumes' own standbys, if they have any. Those go only when the new ones are whole.
func (t *task) keepOneOff(ctx context.Context, req adminapi.StandbyRequest) error {
	switch {
	case req.Node == "" || req.Node == t.source.Name:
		return fault.Invalid.Errorf("the request must name another node than the volumes' own, %s", t.source.Name)
	case t.answering(req.Node) == nil:
		return errAway(req.Node)
	}
	g := t.groupWith(req.Volumes)
	place := Place{Node: req.Node, OneOff: g[0].Volume}
	for _, want := range g {
		if c, _ := t.copyOn(req.Node, want.Volume); c.Sealed && want.Place.Node == req.Node && want.Place.OneOff != "" {
			return nil // the caller is repeating its steps
		} else if err := t.frozen(want.Volume); err != nil {
			return fault.Precondition.Errorf("%s: %w", want.Volume, err)
		}
	}
	// The places come first, since a volume with no record has no size until then.
	moves := slices.DeleteFunc(g.moves(place), func(m Move) bool { return m.From == m.To })
	answer, err := t.source.ask(ctx, Question{Moves: moves})
	if err != nil {
		return err
	}
	moved := slices.DeleteFunc(answer.Wants, func(w Want) bool { return !slices.Contains(g.volumes(), w.Volume) })
	if err := t.keep(ctx, moved, place); err != nil {
		back := mapped(moves, func(m Move) Move { return Move{m.Volume, m.To, m.From} })
		_, undone := t.source.ask(ctx, Question{Moves: back})
		return errors.Join(err, undone)
	}
	return nil
}

// release leaves a standby where it is if the volume's class wants one, unless it is sealed.
// It also leaves those that have writes which their volumes have lost.
func (t *task) release(ctx context.Context, req adminapi.StandbyRequest) error {
	g := slices.DeleteFunc(t.groupWith(req.Volumes), func(w Want) bool { return w.Version == 0 || w.deleted() })
	var doomed []held
	var moves []Move
	for _, want := range g {
		for _, c := range t.copies[want.Volume] {
			if (c.Sealed || want.Every == 0) && !c.Diverged && slices.Contains(req.Volumes, c.Volume) {
				doomed = append(doomed, c)
			}
		}
		if want.Place.OneOff != "" {
			moves = append(moves, Move{want.Volume, want.Place, Place{Node: want.Place.Node}})
		}
	}
	if err := t.dropHeld(ctx, g, doomed, true, "it has been released"); err != nil && !errors.Is(err, errAhead) {
		return err
	}
	_, err := t.source.ask(ctx, Question{Moves: moves})
	return err
}
