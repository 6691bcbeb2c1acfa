package recovery

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// Loss is the claims of one pod that were on a lost node.
type Loss struct {
	Namespace string
	// Claims were on the node. Others are the pod's claims that were not.
	Claims, Others []string
	// Pods is empty if Kubernetes has deleted them, and nothing has made them again.
	Pods []corev1.Pod
}

// Losses groups the claims of a node's local volumes by pod. Whether the node is lost is for the caller to decide.
func (c *Catalog) Losses(ctx context.Context, node string) (losses []Loss, _ error) {
	lost, err := cutover.LocalClaims(ctx, c.api, node)
	if err != nil {
		return nil, err
	}
	for _, namespace := range slices.Sorted(maps.Keys(lost)) {
		groups, err := workload.Groups(ctx, c.api, namespace, lost[namespace])
		if err == nil {
			groups, err = c.JoinCompanions(ctx, groups, Criteria{})
		}
		if err == nil {
			groups, err = c.joinStandbySets(ctx, groups)
		}
		if err != nil {
			return nil, err
		}
		for _, group := range groups {
			loss := Loss{Namespace: namespace, Pods: group.Pods}
			for _, claim := range group.Claims {
				if slices.Contains(lost[namespace], claim) {
					loss.Claims = append(loss.Claims, claim)
				} else {
					loss.Others = append(loss.Others, claim)
				}
			}
			losses = append(losses, loss)
		}
	}
	return losses, nil
}

// joinStandbySets merges the groups that have no pod, and whose standbys are one set, as their last pod made them.
func (c *Catalog) joinStandbySets(ctx context.Context, groups []workload.Group) (joined []workload.Group, _ error) {
	first := map[int]int{} // by the index of a Point, the index in joined
	for _, group := range groups {
		set := -1
		if len(group.Pods) == 0 {
			lineages, err := c.lineages(ctx, group.Namespace, group.Claims)
			if err != nil {
				return nil, err
			}
			set = slices.IndexFunc(c.Points, func(p Point) bool { return p.Kind == Standby && picksIn(&p, lineages) != nil })
		}
		if i, seen := first[set]; seen && set >= 0 {
			joined[i].Claims = slices.Concat(joined[i].Claims, group.Claims)
		} else {
			first[set], joined = len(joined), append(joined, group)
		}
	}
	return joined, nil
}

// Exceptions are what a person has said of a recovery. Claims are named NAMESPACE/NAME.
type Exceptions struct {
	Mixed bool
	// Empty has lost claims that get empty volumes. Keep has claims that were not lost, and keep their volumes.
	Empty, Keep []string
}

// ChooseFor chooses the newest copies of a loss's claims. The pod's other claims go back to the same instant if they
// are backed up with those, since a database does not start from an old half and a new one. The rest are left alone.
func (c *Catalog) ChooseFor(ctx context.Context, loss Loss, but Exceptions) (Choice, error) {
	var rest Choice
	var needed []string
	for _, claim := range loss.Claims {
		if slices.Contains(but.Empty, loss.Namespace+"/"+claim) {
			rest.Picks = append(rest.Picks, Pick{Claim: claim})
		} else {
			needed = append(needed, claim)
		}
	}
	companions, err := c.Companions(ctx, loss.Namespace, needed, Criteria{})
	if err != nil {
		return Choice{}, err
	}
	others, err := c.lineages(ctx, loss.Namespace, loss.Others)
	if err != nil {
		return Choice{}, err
	}
	for _, other := range others {
		switch name := loss.Namespace + "/" + other.name; {
		case other.volume == nil:
		case slices.Contains(companions, other.name) && !slices.Contains(but.Keep, name):
			needed = append(needed, other.name)
			rest.Notes = append(rest.Notes, fmt.Sprintf("%s was not lost, but is backed up at one instant with %s, so it "+
				"goes back too. Its present volume is kept. To leave it as it is: --keep %[1]s", name, loss.Claims[0]))
		default:
			rest.Notes = append(rest.Notes, fmt.Sprintf("%s stays as it is, and so is newer than %s. If it is attached "+
				"to the lost node, see \"When a node dies\" in docs/tasks/troubleshooting.md.", name, loss.Claims[0]))
		}
	}
	choice := Choice{Namespace: loss.Namespace}
	if len(needed) > 0 {
		choice, err = c.Choose(ctx, loss.Namespace, needed, Criteria{Mixed: but.Mixed})
	}
	if err != nil {
		return choice, err
	}
	choice.Add(rest)
	lineages, err := c.lineages(ctx, loss.Namespace, needed)
	for _, point := range c.Points {
		if picks := picksIn(&point, lineages); point.doubt != "" && len(picks) > 0 {
			choice.Notes = append(choice.Notes,
				fmt.Sprintf("The %s of %s on %s %s", point.Kind, picks[0].Claim, point.Node, point.doubt))
		}
	}
	return choice, err
}
