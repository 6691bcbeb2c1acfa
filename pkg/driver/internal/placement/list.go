package placement

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// List is adminapi.ListStandbys.
func (p *Placer) List(ctx context.Context, req adminapi.StandbyRequest) (adminapi.Standbys, error) {
	return p.describe(p.everything(ctx), req.Volumes), nil
}

// Recent returns all standbys as the last round saw them, and asks no node.
func (p *Placer) Recent() adminapi.Standbys {
	p.mu.Lock()
	v := p.latest
	p.mu.Unlock()
	return p.describe(v, nil)
}

func (p *Placer) describe(v *view, volumes []string) adminapi.Standbys {
	if len(volumes) == 0 {
		volumes = slices.AppendSeq(slices.Collect(maps.Keys(v.copies)), maps.Keys(v.sources))
	}
	all := adminapi.Standbys{Copies: []adminapi.Standby{}, Unasked: mapped(v.unasked(), error.Error)}
	mixed := v.mixed()
	for _, volume := range slices.Compact(slices.Sorted(slices.Values(volumes))) {
		all.Copies = append(all.Copies, mapped(v.copies[volume], v.describeCopy)...)
		if source := v.sources[volume]; source != nil {
			want, _ := source.want(volume)
			if why := p.whyMissing(v, source, want, mixed[volume]); why != nil {
				all.Missing = append(all.Missing, adminapi.MissingStandby{
					Volume: volume, Claim: claimName(want), Source: source.Name, Why: why.Error(),
				})
			}
		}
	}
	return all
}

func claimName(want Want) string { return path.Join(want.Claim.Namespace, want.Claim.Name) }

func (v *view) describeCopy(c held) adminapi.Standby {
	_, handle, _ := csiid.Volume.Parse(c.Volume)
	home, _ := backends.HomeOf(handle)
	described := adminapi.Standby{
		Volume: c.Volume, Node: c.on.Name, Source: home.Name, Set: c.Set, Size: c.Size, Every: c.Every,
		Whole: c.Whole, Lag: c.Lag, LagInDoubt: c.LagInDoubt, Sealed: c.Sealed, PromotedTo: c.PromotedTo,
		InstantID: c.Instant, Diverged: c.Diverged, Problem: c.Problem,
	}
	if c.Whole {
		described.Instant = v.began.Add(-c.Lag)
	}
	if source := v.sources[c.Volume]; source != nil {
		want, _ := source.want(c.Volume)
		described.Source, described.Claim = source.Name, claimName(want)
		described.OneOff = want.Place.OneOff != "" && want.Place.Node == c.on.Name
	}
	return described
}

// mixed returns the volumes of each pod whose standbys are all whole, though no node has them as one instant.
// That lasts from when the pod first has its volumes together until their first pass together.
func (v *view) mixed() map[string]bool {
	mixed := map[string]bool{}
	for _, source := range v.nodes {
		following := slices.DeleteFunc(slices.Clone(source.wants), func(w Want) bool {
			return w.Every == 0 || len(v.copies[w.Volume]) == 0 || !v.copies[w.Volume][0].Whole || v.frozen(w.Volume) != nil
		})
		for _, g := range v.groupsOf(following) {
			together := slices.ContainsFunc(v.copies[g[0].Volume], func(c held) bool { return v.oneInstant(c.on, g.volumes()) })
			for _, want := range g {
				mixed[want.Volume] = !together
			}
		}
	}
	return mixed
}

// oneInstant reports that a node has whole standbys of all the volumes, and that they hold the same instant.
func (v *view) oneInstant(on *seen, volumes []string) bool {
	first, _ := v.copyOn(on.Name, volumes[0])
	return !slices.ContainsFunc(volumes, func(volume string) bool {
		c, _ := v.copyOn(on.Name, volume)
		return !c.Whole || c.Instant != first.Instant
	})
}

// whyMissing says why a volume that should have a standby would not outlive its node together with its pod's others.
func (p *Placer) whyMissing(v *view, source *seen, want Want, mixed bool) error {
	p.mu.Lock()
	n := p.notes[source.Name][want.Volume]
	p.mu.Unlock()
	copies := v.copies[want.Volume]
	promoted := slices.ContainsFunc(copies, func(c held) bool { return c.PromotedTo != "" })
	switch {
	case want.Every == 0 || n.unwanted || promoted && len(want.Pods) == 0:
		return nil
	case v.frozen(want.Volume) != nil:
		return v.frozen(want.Volume)
	case n.apart:
		return fmt.Errorf("its pod's standbys are not one instant: %w", n.trouble)
	case mixed:
		return errors.New("its pod's standbys are not one instant until their first pass together has ended")
	case len(copies) > 0 && copies[0].NoRoom && n.trouble != nil:
		return n.trouble
	case len(copies) > 0 && copies[0].Whole:
		return nil
	case len(copies) > 0:
		return cmp.Or(n.trouble, fmt.Errorf("the first pass to %s has not ended", copies[0].on.Name))
	}
	return cmp.Or(n.trouble, errors.New("the controller has yet to place it"))
}

// Locate returns the node with the standby that an id of the kind csiid.Standby stands for.
func (p *Placer) Locate(ctx context.Context, id string) (*peers.Node, error) {
	v := p.everything(ctx)
	copies := slices.DeleteFunc(slices.Clone(v.copies[volumeOf(id)]), func(c held) bool { return !c.Whole })
	if id != csiid.AnyKeeper(id) {
		for _, c := range copies {
			if csiid.OnKeeper(id, c.on.Name) == id {
				return c.on.Node, nil
			}
		}
		return nil, v.errNoStandby("the volume that is the one which the id names")
	}
	if len(copies) == 0 {
		return nil, v.errNoStandby("the volume")
	}
	newest := slices.MinFunc(copies, func(a, b held) int { return cmp.Compare(a.Lag, b.Lag) })
	p.mu.Lock()
	defer p.mu.Unlock()
	if sealed := p.sealed[volumeOf(id)]; v.answering(sealed.Node) == nil && sealed.Instant.After(v.began.Add(-newest.Lag)) {
		return nil, fmt.Errorf("it waits for a newer standby that was sealed: %w", errAway(sealed.Node))
	}
	return newest.on.Node, nil
}

func (v *view) errNoStandby(of string) error {
	if doubt := cmp.Or(v.unasked()...); doubt != nil {
		return fault.Unavailable.Errorf("no node that answered has a whole standby of %s, and %v", of, doubt)
	}
	return fault.NotFound.Errorf("no node has a whole standby of %s", of)
}

func volumeOf(standbyID string) string {
	store, handle, _ := csiid.Standby.Parse(standbyID)
	return csiid.Volume.Encode(store, handle)
}
