package drain

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// groups returns the claims that are on the node, with those of one pod together.
func (d *drain) groups(ctx context.Context) (all []workload.Group, _ error) {
	claims, err := cutover.LocalClaims(ctx, d.API, d.Node)
	for _, namespace := range slices.Sorted(maps.Keys(claims)) {
		groups, err := workload.Groups(ctx, d.API, namespace, claims[namespace])
		if err != nil {
			return nil, err
		}
		for _, group := range groups {
			elsewhere := func(claim string) bool { return !slices.Contains(claims[namespace], claim) }
			group.Claims = slices.DeleteFunc(group.Claims, elsewhere)
			all = append(all, group)
		}
	}
	return all, err
}

// survey prints the plan of all that has not begun, or gives every reason why some of it will not fit.
func (d *drain) survey(ctx context.Context, node *corev1.Node, begun []*cutover.Unit) error {
	ctx = kube.Planning(ctx)
	groups, err := d.groups(ctx)
	if err != nil {
		return err
	} else if len(groups) > 0 && kube.Readiness(node).Status != corev1.ConditionTrue {
		return fmt.Errorf("%s is not ready, so its volumes cannot be read; if it is lost: kubectl hawser recover %[1]s",
			d.Node)
	}
	cluster, err := fit.Read(ctx, d.API)
	if err != nil {
		return err
	}
	// A drain that is run again may itself have used up a budget.
	again := len(begun) > 0 || node.Spec.Unschedulable && node.Annotations[cordonKey] != ""
	var units []*cutover.Unit
	var refusals []error
	// Claims that no pod uses stay together if they can, since a Job or an operator's next pod may need several.
	unusedGoTo := map[string]string{}
	for _, u := range begun {
		unusedGoTo[u.Namespace] = u.Members[0].To.Node
	}
	for _, group := range groups {
		if slices.ContainsFunc(begun, func(u *cutover.Unit) bool {
			return u.Namespace == group.Namespace && slices.Contains(u.Claims(), group.Claims[0])
		}) {
			continue
		}
		var preferred string
		if len(group.Pods) == 0 {
			preferred = unusedGoTo[group.Namespace]
		}
		u, err := d.planNear(ctx, group, cutover.Request{Cluster: cluster, AwaitBudget: again}, preferred)
		if err == nil && len(group.Pods) == 0 {
			unusedGoTo[group.Namespace] = u.Members[0].To.Node
		}
		units, refusals = append(units, u), append(refusals, err)
	}
	if err := errors.Join(refusals...); err != nil {
		return fmt.Errorf("%w\nNo more of %s is drained until all of that is mended", err, d.Node)
	}
	fmt.Fprintf(d.Stdout, "%s is cordoned first. Then its volumes move, a pod at a time. Moves to make: %d.\n",
		d.Node, len(units))
	for _, u := range units {
		d.chosen[qualified(u.Namespace, u.Claims()...)] = u.Members[0].To.Node
		if err := u.Describe(ctx); err != nil {
			return err
		}
	}
	return d.tellWhatStays(ctx, groups)
}

// tellWhatStays names the volumes that no lasting claim has.
func (d *drain) tellWhatStays(ctx context.Context, moving []workload.Group) error {
	volumes, err := cutover.LocalVolumes(ctx, d.API, d.Node)
	var staying []string
	for _, pv := range volumes {
		ref := pv.Spec.ClaimRef
		moves := ref != nil && pv.Status.Phase == corev1.VolumeBound && slices.ContainsFunc(moving,
			func(g workload.Group) bool {
				return g.Namespace == ref.Namespace && slices.Contains(g.Claims, ref.Name)
			})
		if !moves {
			staying = append(staying, pv.Name)
		}
	}
	if len(staying) > 0 {
		fmt.Fprintf(d.Stdout, "These volumes stay on %s, since they have no claim, or a temporary one: %s\n",
			d.Node, strings.Join(staying, ", "))
	}
	return err
}

// next plans the next unit afresh, since hours may have passed. It keeps the node that the plan chose if that will
// still do, since the others were chosen around it. It returns nil when nothing is left.
func (d *drain) next(ctx context.Context) (*cutover.Unit, error) {
	ctx = kube.Planning(ctx)
	groups, err := d.groups(ctx)
	if len(groups) == 0 {
		return nil, err
	}
	group := groups[0]
	return d.planNear(ctx, group, cutover.Request{AwaitBudget: true}, d.chosen[qualified(group.Namespace, group.Claims...)])
}

// planNear tries a node, if it is given one, before it lets the engine choose.
func (d *drain) planNear(
	ctx context.Context, group workload.Group, r cutover.Request, node string,
) (*cutover.Unit, error) {
	if node != "" && d.ToNode == "" {
		if u, err := d.plan(ctx, group, r, node); err == nil {
			return u, nil
		}
	}
	return d.plan(ctx, group, r, d.ToNode)
}

func (d *drain) plan(ctx context.Context, group workload.Group, r cutover.Request, node string) (*cutover.Unit, error) {
	if other, err := d.engine.Find(ctx, group.Namespace, group.Claims...); err != nil {
		return nil, err
	} else if other != nil {
		return nil, fmt.Errorf("a %s of %s is under way; finish it, or give it up with: kubectl hawser move -n %s %s --abort",
			other.Kind, qualified(group.Namespace, other.Claims()...), group.Namespace, other.Claims()[0])
	}
	r.Kind, r.Namespace, r.Node, r.Targets = cutover.Drain, group.Namespace, d.Node, d.targets(group, node)
	return d.handover.plan(ctx, d.engine, r)
}

// targets says how each claim of a pod gets to a node, or to whichever suits it if node is empty.
func (d *drain) targets(group workload.Group, node string) (targets []cutover.Target) {
	for _, claim := range group.Claims {
		targets = append(targets, cutover.Target{Claim: claim, Class: d.Class, Node: node, AllowPlaintext: d.AllowPlaintext})
	}
	return targets
}
