package placement

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"
)

// lateness is how far past two intervals a lag may be while its standby still counts as following its volume.
const lateness = 30 * time.Second

// follows reports that the standby has lately been seen to match its volume.
func (c held) follows() bool {
	return c.Whole && !c.Sealed && !c.Diverged && c.Problem == "" && c.Lag < 2*c.Every+lateness
}

func (c held) drop(ctx context.Context, evenSealed bool, why string) error {
	if err := c.on.client().Drop(ctx, c.Volume, evenSealed); err != nil {
		return err
	}
	klog.InfoS("Deleted a standby", "volume", c.Volume, "node", c.on.Name, "reason", why)
	return nil
}

// allowOnly ends the reading of a volume by all other standbys.
func (t *task) allowOnly(ctx context.Context, volume string, readers ...string) error {
	if slices.Equal(t.source.Allowed[volume], readers) {
		return nil
	}
	return t.source.client().Allow(ctx, volume, readers)
}

// dropDeleted leaves a standby that is sealed or has what its volume had lost, unless a volume that was made of it has
// been deleted too. Any other standby diverges as soon as it misses its volume.
func (t *task) dropDeleted(ctx context.Context, volume string) (err error) {
	for _, c := range t.copies[volume] {
		if promoted, _ := c.on.want(c.PromotedTo); !c.Sealed && !c.Ahead || promoted.deleted() {
			err = errors.Join(err, c.drop(ctx, c.Sealed || c.Diverged, "its volume has been deleted"))
		}
	}
	return errors.Join(err, t.allowOnly(ctx, volume))
}

// dropHeld deletes standbys while the volumes' node vouches for their data, and keeps their places as they are.
// So no other controller can meanwhile come to rely on one of those standbys, and delete the rest.
func (t *task) dropHeld(ctx context.Context, g group, doomed []held, evenSealed bool, why string) (err error) {
	if len(doomed) == 0 {
		return nil
	}
	if err := t.vouch(ctx, doomed); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, holdFor)
	defer cancel()
	holds := mapped(g, func(w Want) Move { return Move{w.Volume, w.Place, w.Place} })
	if _, err := t.source.ask(ctx, Question{Moves: holds}); err != nil {
		return err
	}
	for _, c := range doomed {
		err = errors.Join(err, c.drop(ctx, evenSealed, why))
	}
	return err
}

func (t *task) dropUnwanted(ctx context.Context, want Want) error {
	if err := t.dropHeld(ctx, group{want}, t.copies[want.Volume], false, "its volume needs none"); err != nil {
		return err
	}
	return t.allowOnly(ctx, want.Volume)
}

// dropOthers deletes the group's standbys on other nodes than its own. Those that are whole stay until the group's
// own are whole too, of one instant, and no older.
func (t *task) dropOthers(ctx context.Context, g group) (err error) {
	own := mapped(g, func(w Want) held { c, _ := t.copyOn(w.Place.Node, w.Volume); return c })
	ready := !slices.ContainsFunc(own, func(c held) bool { return !c.Whole || c.Instant != own[0].Instant })
	var doomed []held
	for _, kept := range own {
		for _, c := range t.copies[kept.Volume] {
			if c.on != kept.on && (!c.Whole || ready && (kept.follows() || kept.Lag < c.Lag)) {
				doomed = append(doomed, c)
			}
		}
	}
	if err := t.dropHeld(ctx, g, doomed, false, "another has taken its place"); err != nil || !ready {
		return err
	}
	for _, kept := range own {
		err = errors.Join(err, t.allowOnly(ctx, kept.Volume, kept.Reader))
	}
	return err
}

// dropPromoted deletes the standbys on the task's node that have become volumes, once those can do without them.
func (t *task) dropPromoted(ctx context.Context) (err error) {
	for _, c := range t.source.Copies {
		if c := (held{c, t.source}); c.PromotedTo != "" && t.promotionIsOver(ctx, c) {
			err = errors.Join(err, c.drop(ctx, true, "it has been promoted to "+c.PromotedTo))
		}
	}
	return err
}

// promotionIsOver reports that the volume made of a standby is in use, and has its own standby if it is to have one.
// Until then a command that is undone may delete that volume, and the standby may be the last copy.
func (t *task) promotionIsOver(ctx context.Context, c held) bool {
	promoted, _ := c.on.want(c.PromotedTo)
	covered := slices.ContainsFunc(t.copies[c.PromotedTo], held.follows)
	if len(promoted.Pods) == 0 || promoted.Every > 0 && !covered {
		return false
	}
	return t.kube == nil || slices.Contains([]claimState{replaced, unclaimed}, t.kube.claimOf(ctx, c.Volume)) &&
		t.kube.claimOf(ctx, c.PromotedTo) == bound
}
