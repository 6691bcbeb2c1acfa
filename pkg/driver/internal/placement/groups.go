package placement

import (
	"slices"
	"strings"
	"time"
)

// group is volumes of one node whose standbys belong together, in the order of their ids.
type group []Want

// groupsOf joins the volumes that share a pod or a one-off request. A volume that has no pod stays with the set that
// its standby is in, so that a pod's restart changes nothing.
func (v *view) groupsOf(wants []Want) (groups []group) {
	leaders := make([]int, len(wants))
	leaderOf := func(i int) int {
		for leaders[i] != i {
			i = leaders[i]
		}
		return i
	}
	sets, idleSets := make([]string, len(wants)), map[string]bool{}
	for i, want := range wants {
		if c, found := v.copyOn(want.Place.Node, want.Volume); found && c.Set != "" {
			sets[i] = "set " + want.Place.Node + " " + c.Set
			idleSets[sets[i]] = idleSets[sets[i]] || len(want.Pods) == 0
		}
	}
	first := map[string]int{}
	for i, want := range wants {
		leaders[i] = i
		ties := slices.Clone(want.Pods)
		if idleSets[sets[i]] {
			ties = append(ties, sets[i])
		}
		if want.Place.OneOff != "" {
			ties = append(ties, "one-off "+want.Place.OneOff)
		}
		for _, tie := range ties {
			if other, tied := first[tie]; tied {
				leaders[leaderOf(i)] = leaderOf(other)
			} else {
				first[tie] = i
			}
		}
	}
	indexes := make([]int, len(wants))
	for i := range indexes {
		indexes[i] = i
	}
	for _, members := range partition(indexes, leaderOf) {
		groups = append(groups, mapped(members, func(i int) Want { return wants[i] }))
	}
	return groups
}

// partition splits items by a key, and keeps their order.
func partition[S ~[]T, T any, K comparable](items S, key func(T) K) (parts []S) {
	places := map[K]int{}
	for _, item := range items {
		k := key(item)
		if _, started := places[k]; !started {
			places[k], parts = len(parts), append(parts, nil)
		}
		parts[places[k]] = append(parts[places[k]], item)
	}
	return parts
}

func mapped[T, U any](items []T, change func(T) U) (changed []U) {
	for _, item := range items {
		changed = append(changed, change(item))
	}
	return changed
}

func (g group) volumes() []string { return mapped(g, func(w Want) string { return w.Volume }) }

func (g group) pods() []string {
	uids := slices.Concat(mapped(g, func(w Want) []string { return w.Pods })...)
	slices.Sort(uids)
	return slices.Compact(uids)
}

func (g group) String() string { return strings.Join(g.volumes(), ", ") }

// place returns where all of the group belongs, which is nowhere yet if its members are apart.
func (g group) place() Place {
	for _, want := range g {
		if want.Place.OneOff != "" {
			return want.Place
		}
	}
	if slices.ContainsFunc(g, func(w Want) bool { return w.Place != g[0].Place }) {
		return Place{}
	}
	return g[0].Place
}

// placed reports whether any member has a place.
func (g group) placed() bool {
	return slices.ContainsFunc(g, func(w Want) bool { return w.Place.Node != "" })
}

// every returns the shortest interval that a member asks for, or zero if none does.
func (g group) every() (every time.Duration) {
	for _, want := range g {
		if want.Every > 0 && (every == 0 || want.Every < every) {
			every = want.Every
		}
	}
	return every
}

func (g group) moves(to Place) []Move {
	return mapped(g, func(w Want) Move { return Move{w.Volume, w.Place, to} })
}

// at returns the group as it is once it has moved.
func (g group) at(place Place) group {
	return mapped(g, func(w Want) Want { w.Place = place; return w })
}
