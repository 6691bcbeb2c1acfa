package placement

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
)

// retryAfter spaces the searches for a node, and recheckAfter those for a better one.
const retryAfter, recheckAfter = 5 * time.Second, time.Hour

// errSource is in a failure that no other choice of node would avoid.
var errSource = errors.New("the volume's own node did not accept its standby")

// task is one round's work on the volumes of one node.
type task struct {
	*Placer
	*view
	source        *seen
	before, after map[string]note
	// unused has, by namespace, the node of a standby whose volume has no pod yet.
	unused map[string]string
}

// run returns the failures of its deletions. Those of a placement are in the notes.
func (t *task) run(ctx context.Context) (err error) {
	var wanted []Want
	t.unused = map[string]string{}
	for _, want := range t.source.wants {
		switch {
		case want.deleted():
			err = errors.Join(err, t.dropDeleted(ctx, want.Volume))
		case t.frozen(want.Volume) != nil:
			for _, c := range t.copies[want.Volume] {
				if c.Sealed {
					err = errors.Join(err, t.endStaleSeal(ctx, want, c))
				} else if c.Diverged { // it follows again if the right disk returns, perhaps at another address
					err = errors.Join(err, t.reconnect(ctx, c))
				}
			}
		case t.unwanted(ctx, want):
			err = errors.Join(err, t.dropUnwanted(ctx, want))
			t.after[want.Volume] = note{unwanted: true}
		default:
			if wanted = append(wanted, want); len(want.Pods) == 0 && want.Place.Node != "" {
				t.unused[want.Claim.Namespace] = want.Place.Node
			}
		}
	}
	for _, g := range t.groupsOf(wanted) {
		err = errors.Join(err, t.tendAndNote(ctx, g))
	}
	return errors.Join(err, t.dropPromoted(ctx))
}

// frozen says why a volume's standbys must be left as they are, if they must.
func (v *view) frozen(volume string) error {
	for _, c := range v.copies[volume] {
		switch {
		case c.Sealed:
			return fmt.Errorf("its standby on %s was sealed for a promotion, and follows it no longer", c.on.Name)
		case c.Diverged:
			return fmt.Errorf("its standby on %s may be the last good copy, and follows it no longer: %s",
				c.on.Name, c.Problem)
		}
	}
	return nil
}

// endStaleSeal lets a volume have a standby again after a promotion that was abandoned. A promotion stops the volume's
// pod soon after the seal, so a pod that runs on shows that none is under way.
func (t *task) endStaleSeal(ctx context.Context, want Want, c held) error {
	if c.SealedFor < t.replaceAfter || !t.kube.hasPod(ctx, t.source.Name, want) {
		return nil
	} else if c.PromotedTo != "" { // the volume that was made of it may have written to it
		return t.dropHeld(ctx, group{want}, []held{c}, true, "its promotion was abandoned")
	}
	err := t.vouch(ctx, []held{c})
	if err == nil {
		err = c.on.client().UnsealAfter(ctx, t.replaceAfter, c.Volume)
	}
	if err == nil {
		klog.InfoS("Unsealed a standby whose promotion was abandoned", "volume", c.Volume, "node", c.on.Name)
	}
	return err
}

// unwanted is also true of the old volume that a move, a restore or a promotion has left.
func (t *task) unwanted(ctx context.Context, want Want) bool {
	return want.Every == 0 && want.Place.OneOff == "" ||
		len(want.Pods) == 0 && t.kube.claimOf(ctx, want.Volume) == replaced
}

func (t *task) tendAndNote(ctx context.Context, g group) (err error) {
	n := t.before[g[0].Volume]
	earlier := n.trouble
	n.apart, n.unwanted = false, false
	if doubt := t.vouch(ctx, t.strangers(g)); doubt != nil {
		n.trouble = doubt
	} else if place, kept := t.tend(ctx, g, &n); kept {
		err = t.dropOthers(ctx, g.at(place))
	}
	if n.trouble != nil && ctx.Err() == nil && (earlier == nil || earlier.Error() != n.trouble.Error()) {
		klog.InfoS("A standby is not as it should be", "volumes", g.String(), "reason", n.trouble.Error())
	}
	for _, want := range g {
		t.after[want.Volume] = n
	}
	return err
}

// tend reports whether the group's standbys are kept at one place, so that older ones elsewhere may go.
func (t *task) tend(ctx context.Context, g group, n *note) (_ Place, kept bool) {
	place, trouble := g.place(), error(nil)
	outgrown := t.outgrown(g, place.Node)
	if place.Node != "" {
		if trouble = t.keep(ctx, g, place); trouble == nil {
			trouble = t.failure(g, place.Node)
		}
		if trouble == nil {
			n.failingOn, n.trouble = "", nil
			return place, place.OneOff != "" || !t.improve(ctx, g, n)
		}
		if n.failingOn != place.Node {
			n.failing, n.failingOn = time.Now(), place.Node
		}
		full := (outgrown || fault.Of(trouble) == fault.NoSpace) && place.OneOff == ""
		if !full && time.Since(n.failing) < t.replaceAfter || g.every() == 0 {
			n.trouble = trouble
			return place, false
		}
	}
	if time.Now().After(n.retry) {
		n.trouble = t.choose(ctx, g, n, func(c candidate) bool { return c.Name != place.Node && !t.outgrown(g, c.Name) })
		if n.trouble == nil {
			return place, false
		}
		n.trouble, n.retry = errors.Join(trouble, n.trouble), time.Now().Add(retryAfter)
	}
	if n.apart = n.trouble != nil && place.Node == "" && g.placed(); n.apart {
		t.keepApart(ctx, g)
	}
	// An older standby may have the room that a new one needs.
	return place, outgrown && slices.ContainsFunc(t.copies[g[0].Volume], func(c held) bool {
		return c.Whole && c.on.Name != place.Node
	})
}

// outgrown reports that a node lacks the room for the group's next pass. Waiting only makes that pass larger, while
// the first copy to another node needs no journal.
func (t *task) outgrown(g group, node string) bool {
	return slices.ContainsFunc(g, func(w Want) bool { c, _ := t.copyOn(node, w.Volume); return c.NoRoom })
}

// keepApart is for a group that fits on no one node. Standbys of different instants are better than none.
func (t *task) keepApart(ctx context.Context, g group) {
	for _, part := range partition(g, func(w Want) Place { return w.Place }) {
		if place := part.place(); place.Node != "" {
			_ = t.keep(ctx, part, place) // the group's note has the greater trouble
		} else {
			_ = t.choose(ctx, part, new(note), func(candidate) bool { return true })
		}
	}
}

// failure says why the group's last pass to a node failed, if it did.
func (t *task) failure(g group, node string) error {
	for _, want := range g {
		if c, _ := t.copyOn(node, want.Volume); c.Problem != "" {
			return fmt.Errorf("the passes to %s fail: %s", node, c.Problem)
		}
	}
	return nil
}

// improve moves standbys that were placed before their pods or their zones were known, and reports whether it did.
func (t *task) improve(ctx context.Context, g group, n *note) (moved bool) {
	pods := cmp.Or(strings.Join(g.pods(), " "), n.pods)
	if t.kube == nil || pods == n.pods && time.Since(n.checked) < recheckAfter || time.Now().Before(n.retry) {
		return false
	}
	judge, err := t.kube.judge(ctx, t.source.Name, g)
	if err != nil {
		n.retry = time.Now().Add(keepFacts)
		return false
	}
	n.checked, n.pods = time.Now(), pods
	present := judge(g.place().Node)
	// A group with no pod would be judged by its zone alone, and might leave the only node where its pod can run.
	if present.ideal() || len(g.pods()) == 0 {
		return false
	}
	return t.choose(ctx, g, n, func(c candidate) bool { return c.open && c.betterThan(present) }) == nil
}

// keep makes a node keep the group's standbys, and calls no node if it does so already.
func (t *task) keep(ctx context.Context, g group, place Place) error {
	target := t.answering(place.Node)
	if target == nil {
		return fmt.Errorf("its standby's node %s does not answer", place.Node)
	}
	// The node's record of a volume outlasts its disk, and nothing would delete the empty standby of such a volume.
	for _, want := range g {
		if _, kept := t.copyOn(place.Node, want.Volume); kept {
			continue
		} else if err := t.source.client().Vouch(ctx, standby.Copy{Volume: want.Volume}); err != nil {
			return fmt.Errorf("%w: %w", errSource, err)
		}
	}
	// A member that has yet to be copied joins the others when it is whole, or their passes would wait for its first.
	sets := partition(g, func(w Want) bool {
		c, _ := t.copyOn(place.Node, w.Volume)
		return c.Whole || place.OneOff != ""
	})
	var copies []standby.Copy
	for _, set := range sets {
		kept, err := t.keepSet(ctx, set, target, g.every())
		if err != nil {
			return fmt.Errorf("node %s: %w", target.Name, err)
		}
		copies = append(copies, kept...)
	}
	if moves := slices.DeleteFunc(g.moves(place), func(m Move) bool { return m.From == m.To }); len(moves) > 0 {
		if _, err := t.source.ask(ctx, Question{Moves: moves}); err != nil {
			t.Touch(target.Name) // which may now have an empty standby to delete
			return fmt.Errorf("%w: %w", errSource, err)
		}
		klog.InfoS("Placed a standby", "volumes", g.String(), "from", t.source.Name, "on", target.Name)
		t.Touch(target.Name)
	}
	return t.allow(ctx, copies)
}

// allow adds standbys to the readers of their volumes.
func (t *task) allow(ctx context.Context, copies []standby.Copy) error {
	for _, c := range copies {
		if allowed := t.source.Allowed[c.Volume]; !slices.Contains(allowed, c.Reader) {
			if err := t.source.client().Allow(ctx, c.Volume, append(slices.Clip(allowed), c.Reader)); err != nil {
				return fmt.Errorf("%w: %w", errSource, err)
			}
		}
	}
	return nil
}

func (t *task) keepSet(ctx context.Context, g group, target *seen, every time.Duration) ([]standby.Copy, error) {
	first, _ := t.copyOn(target.Name, g[0].Volume)
	var copies []standby.Copy
	for _, c := range target.Copies {
		if c.Set == first.Set && c.Set != "" {
			copies = append(copies, c)
		}
	}
	lacking := slices.ContainsFunc(g, func(w Want) bool {
		c, _ := t.copyOn(target.Name, w.Volume)
		return c.Set != first.Set || c.Size < w.Size
	})
	if !lacking && len(copies) == len(g) && first.Every == every && t.names[first.Source] == t.source.Name {
		return copies, nil
	}
	members := mapped(g, func(w Want) standby.Member { return standby.Member{Volume: w.Volume, Size: w.Size} })
	copies, err := target.client().Keep(ctx, standby.Set{Source: t.source.Address, Every: every, Members: members})
	return slices.DeleteFunc(copies, func(c standby.Copy) bool { return !slices.Contains(g.volumes(), c.Volume) }), err
}
