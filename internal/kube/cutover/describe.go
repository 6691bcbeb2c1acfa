package cutover

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
)

func (e End) describe() string {
	text := fmt.Sprintf("%s, %s, class %s", cmp.Or(e.Volume, "a new volume"), &e.Size, cmp.Or(e.Class, "none"))
	return strings.TrimSuffix(text+", on "+e.Node, ", on ")
}

// Describe prints the plan, and ticks the steps that are done.
func (u *Unit) Describe(ctx context.Context) error {
	stop, err := u.describeStop(ctx)
	if err != nil {
		return err
	}
	for _, m := range u.Members {
		fmt.Fprintf(u.Stdout, "The claim %s/%s moves\n  from %s\n  to   %s\n",
			u.Namespace, m.Name(), m.From.describe(), m.To.describe())
	}
	// A step is printed if it concerns any member, and is done when it is done for all of those.
	step := func(concerns, done func(*Member) bool, text string) {
		if members := only(u.Members, concerns); len(members) > 0 {
			tick := map[bool]string{false: " ", true: "x"}[u.Copied || len(only(members, done)) == len(members)]
			fmt.Fprintf(u.Stdout, "  [%s] %s\n", tick, text)
		}
	}
	every, never := func(*Member) bool { return true }, func(*Member) bool { return false }
	warm, made := func(m *Member) bool { return m.Warm }, func(m *Member) bool { return m.To.Volume != "" }
	step(func(m *Member) bool { return m.isCopy() && m.ReadableInUse() }, warm, "copy the data, while its pods run")
	step(func(m *Member) bool { return !m.isCopy() && !m.Back && !m.Late }, made,
		"fill the new volumes beside the old ones")
	step(func(m *Member) bool { return m.Late && u.Kind == Drain }, func(m *Member) bool { return m.Fenced },
		"fill standbys on the new node, or bring them up to date, while the pods run")
	step(every, func(m *Member) bool { return m.Fenced }, stop)
	step(func(m *Member) bool { return m.isCopy() && !m.ReadableInUse() }, warm,
		"copy the data, which no second pod may read before then")
	step(func(m *Member) bool { return m.Late }, made, "make the new volumes from the standbys")
	step((*Member).isCopy, never, "copy what has changed, and verify it")
	if slices.ContainsFunc(u.Members, func(m *Member) bool { return m.Back }) {
		fmt.Fprintf(u.Stdout, "  [ ] bind each claim to its earlier volume as that was left: later writes stay on %s\n",
			strings.Join(u.oldVolumes(), ", "))
	} else {
		fmt.Fprintln(u.Stdout, "  [ ] make each claim again on its new volume, and retain the old one")
	}
	return nil
}

func (u *Unit) describeStop(ctx context.Context) (string, error) {
	if !u.Evict {
		advice, err := u.howToStop(ctx)
		return strings.TrimSuffix("wait until no pod has the claim, and keep pods off it: "+advice.Text, ": "), err
	}
	users, err := u.Users(ctx)
	text := "keep new pods off the claims"
	for _, pod := range users {
		switch {
		case pod.Spec.NodeName == u.Lost:
			text += "; force the pod " + pod.Name + " off " + u.Lost
		case u.OverrideBudget:
			text += "; delete the pod " + pod.Name + ", whatever its PodDisruptionBudget"
		default:
			text += "; evict the pod " + pod.Name
		}
		text += u.describeLoss(pod)
	}
	return text, err
}
