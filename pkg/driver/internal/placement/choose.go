package placement

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/flight"
)

// weighedAtOnce is how many nodes of equal merit are asked for their room, of which the roomiest is tried first.
const weighedAtOnce = 8

// candidate is a node that might keep a group's standbys.
type candidate struct {
	*seen
	merit
	// kept is the bytes of the group's standbys that the node has already, and need what it must add, by store.
	kept int64
	need map[string]int64
	// neighbour means that it has the standby of a claim that may turn out to be of the same pod.
	neighbour bool
	spare     int64
	// lot spreads the standbys of many nodes, and is the same for every controller.
	lot [sha256.Size]byte
}

func byPreference(a, b candidate) int {
	return cmp.Or(trueFirst(a.fits, b.fits), trueFirst(a.open, b.open), trueFirst(a.otherZone, b.otherZone),
		cmp.Compare(b.kept, a.kept), trueFirst(a.neighbour, b.neighbour),
		cmp.Compare(b.spare, a.spare), bytes.Compare(a.lot[:], b.lot[:]))
}

// choose puts the group's standbys on the best of the eligible nodes that takes them.
func (t *task) choose(ctx context.Context, g group, n *note, eligible func(candidate) bool) error {
	judge, err := t.kube.judge(ctx, t.source.Name, g)
	if err != nil {
		klog.InfoS("Placing a standby without all that Kubernetes knows", "volumes", g.String(), "reason", err.Error())
	} else {
		n.checked, n.pods = time.Now(), strings.Join(g.pods(), " ")
	}
	var candidates []candidate
	for name, s := range t.view.nodes {
		if c := t.weigh(g, s, judge(name)); s != t.source && s.failure == nil && eligible(c) {
			candidates = append(candidates, c)
		}
	}
	if len(candidates) == 0 {
		return fmt.Errorf("no other node can keep its standby, of the %d that answer", len(t.view.nodes))
	}
	slices.SortFunc(candidates, byPreference)
	var refusal error
	for some := range slices.Chunk(candidates, weighedAtOnce) {
		_ = flight.Each(some, func(i int, c candidate) error {
			if some[i].spare = math.MaxInt64; len(c.need) > 0 {
				some[i].spare = c.seen.spare(ctx, c.need, false)
			}
			return nil
		})
		slices.SortFunc(some, byPreference)
		for _, c := range some {
			if c.spare < 0 {
				continue
			} else if refusal = t.settle(ctx, g, c); refusal == nil || ctx.Err() != nil ||
				errors.Is(refusal, errSource) {
				return refusal
			}
		}
	}
	var size int64
	for _, want := range g {
		size += want.Size
	}
	return cmp.Or(refusal, fmt.Errorf("no other node has room for %s of standbys in the store %s",
		bounded.Size(size), storeOf(g[0].Volume)))
}

func (t *task) weigh(g group, s *seen, m merit) candidate {
	c := candidate{
		seen: s, merit: m, need: map[string]int64{}, lot: sha256.Sum256([]byte(g[0].Volume + " " + s.Name)),
		neighbour: len(g.pods()) == 0 && g[0].Claim.Namespace != "" && t.unused[g[0].Claim.Namespace] == s.Name,
	}
	for _, want := range g {
		present, _ := t.copyOn(s.Name, want.Volume)
		if present.Whole && present.Problem == "" {
			c.kept += present.Size
		}
		if want.Size > present.Size {
			c.need[storeOf(want.Volume)] += want.Size - present.Size
		}
	}
	return c
}

func (t *task) settle(ctx context.Context, g group, c candidate) error {
	if err := t.keep(ctx, g, Place{Node: c.Name}); err != nil {
		return err
	}
	if len(c.need) > 0 {
		c.seen.spare(ctx, c.need, true)
	}
	if len(g.pods()) == 0 {
		t.unused[g[0].Claim.Namespace] = c.Name
	}
	return nil
}
