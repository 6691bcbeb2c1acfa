package restore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// maxSkew is how far apart the backups of a workload's replicas may be. A schedule starts them in the same minute.
const maxSkew = 15 * time.Minute

// choose gives the claims of each pod their newest common instant. If it fails, the Choice has only notes.
func (r Restore) choose(
	ctx context.Context, catalog *recovery.Catalog, groups []workload.Group,
) (recovery.Choice, error) {
	all := recovery.Choice{Namespace: r.Namespace}
	want, err := r.criteria(catalog)
	if err != nil {
		return all, err
	}
	if groups, err = catalog.JoinCompanions(ctx, groups, want); err != nil {
		return all, err
	}
	for _, name := range r.Keep {
		if claims := (workload.Resolved{Groups: groups}).Claims(); !slices.Contains(claims, name) {
			return all, fmt.Errorf("--keep %.64q is none of the claims %s", name, strings.Join(claims, ", "))
		}
	}
	existing, err := r.claimsIn(ctx, r.Namespace)
	if err != nil {
		return all, err
	}
	for _, group := range groups {
		claims := slices.DeleteFunc(group.Claims, func(name string) bool { return slices.Contains(r.Keep, name) })
		if len(claims) == 0 {
			continue
		}
		choice, err := catalog.Choose(ctx, r.Namespace, claims, want)
		unborn := !slices.ContainsFunc(claims, func(name string) bool { return existing[name] != nil })
		if errors.Is(err, recovery.ErrNoCopy) && unborn && len(groups) > 1 { // a replica that has never run
			choice.Notes = append(choice.Notes, fmt.Sprintf("%s does not exist, and has no backup.", claims[0]))
		} else if err != nil {
			return recovery.Choice{Notes: choice.Notes}, withCure(err)
		}
		all.Add(choice)
	}
	return all, r.checkPicks(all.Picks)
}

// criteria also narrows the catalog to --from.
func (r Restore) criteria(catalog *recovery.Catalog) (want recovery.Criteria, err error) {
	if r.From != "" && r.From != onlySnapshots {
		elsewhere := func(p recovery.Point) bool { return p.Members[0].Target != r.From }
		catalog.Points = slices.DeleteFunc(catalog.Points, elsewhere)
		if len(catalog.Points) == 0 {
			return want, fmt.Errorf("--from %.40q is neither %q nor a target that has backups", r.From, onlySnapshots)
		}
	}
	want = recovery.Criteria{Inherit: r.Inherit, Mixed: r.Mixed}
	if r.At != "" {
		if want.At, err = parseTime(r.At, catalog.Now.Local()); err == nil {
			fmt.Fprintf(r.Stdout, "The newest copies at or before %s:\n", inBothZones(want.At))
		}
	}
	return want, err
}

func withCure(err error) error {
	switch {
	case errors.Is(err, recovery.ErrInherited):
		return fmt.Errorf("%w; if that data belongs in this claim, add --inherit", err)
	case errors.Is(err, recovery.ErrNoInstant):
		return fmt.Errorf("%w; --mixed takes each claim's own newest, from which an application may not start, "+
			"and --keep CLAIM leaves a claim as it is", err)
	case errors.Is(err, recovery.ErrNoCopy):
		return fmt.Errorf("%w; kubectl hawser backup list shows what there is, and --keep CLAIM leaves a claim as it is",
			err)
	}
	return err
}

func (r Restore) checkPicks(picks []recovery.Pick) error {
	if len(picks) == 0 {
		return errors.New("no claim is left to restore")
	} else if r.Inherit && !slices.ContainsFunc(picks, func(p recovery.Pick) bool { return p.Inherited }) {
		return errors.New("no earlier claim of these names has a backup; leave out --inherit")
	}
	byTime := func(a, b recovery.Pick) int { return a.Point.Time.Compare(b.Point.Time) }
	oldest, newest := slices.MinFunc(picks, byTime), slices.MaxFunc(picks, byTime)
	if skew := newest.Point.Time.Sub(oldest.Point.Time); skew > maxSkew && !r.Mixed {
		return fmt.Errorf("there is no backup of one time for all the claims: %s would be %v behind %s; "+
			"try --at %s, or add --mixed if they can catch up with each other",
			oldest.Claim, skew.Round(time.Second), newest.Claim,
			recovery.Stamp(oldest.Point.Time.Add(maxSkew-time.Second)))
	}
	return nil
}

func (r Restore) claimsIn(ctx context.Context, namespace string) (map[string]*corev1.PersistentVolumeClaim, error) {
	claims, err := kube.All[corev1.PersistentVolumeClaim](ctx, r.API.Claims(namespace))
	named := map[string]*corev1.PersistentVolumeClaim{}
	for _, claim := range claims {
		named[claim.Name] = &claim
	}
	return named, err
}

// plan swaps the volumes of the claims that have one, and makes the other claims. The job is nil if none has one.
func (r Restore) plan(
	ctx context.Context, engine *cutover.Engine, catalog *recovery.Catalog, picks []recovery.Pick,
) (job *recovery.Job, fresh []*recovery.NewClaim, _ error) {
	if found, err := kube.Find(ctx, r.API.CoreV1().Namespaces(), r.destination()); err != nil {
		return nil, nil, err
	} else if found == nil {
		return nil, nil, fmt.Errorf("there is no namespace %.64q; make it with kubectl create namespace", r.destination())
	}
	existing, err := r.claimsIn(ctx, r.destination())
	if err != nil {
		return nil, nil, err
	}
	request := cutover.Request{Kind: cutover.Restore, Namespace: r.destination()}
	if request.Cluster, err = fit.Read(ctx, r.API); err != nil {
		return nil, nil, err
	}
	var swapped []recovery.Pick
	for _, pick := range picks {
		claim := existing[pick.Claim]
		if claim == nil || claim.Spec.VolumeName == "" {
			planned, err := catalog.PlanClaim(ctx, r.Namespace, r.destination(), pick, r.Class, request.Cluster)
			if err != nil {
				return nil, nil, err
			}
			fresh = append(fresh, planned)
			continue
		}
		swapped = append(swapped, pick)
		if home := catalog.HomeOf(claim); home.Lost() && request.Node != "" && request.Node != home.Name {
			return nil, nil, fmt.Errorf("both %s and %s are lost; run kubectl hawser recover for one of them first",
				request.Node, home.Name)
		} else if home.Lost() {
			request.Node = home.Name
		}
	}
	if err := r.checkWhole(ctx, picks, existing); err != nil || len(swapped) == 0 {
		return nil, fresh, err
	}
	if request.Node != "" {
		if err := r.checkLost(ctx, request.Node); err != nil {
			return nil, nil, err
		}
		r.forceOff(engine, request.Node, true)
	}
	asked := journaled{r.Request, recovery.InstantsOf(swapped), len(fresh) > 0}
	if request.Asked, err = json.Marshal(asked); err == nil {
		job, err = catalog.Plan(ctx, engine, request, swapped, r.Class)
	}
	return job, fresh, err
}

// checkWhole refuses to leave old data running beside restored data, in one pod or in one StatefulSet.
func (r Restore) checkWhole(
	ctx context.Context, picks []recovery.Pick, existing map[string]*corev1.PersistentVolumeClaim,
) error {
	var claims []string
	for _, pick := range picks {
		claims = append(claims, pick.Claim)
	}
	restored := func(name string) bool { return slices.Contains(claims, name) }
	leftOut := func(name string) bool {
		return existing[name] != nil && existing[name].Spec.VolumeName != "" && !restored(name) &&
			!slices.Contains(r.Keep, name)
	}
	groups, err := workload.Groups(ctx, r.API, r.destination(), claims)
	for _, group := range groups {
		if i := slices.IndexFunc(group.Claims, leftOut); i >= 0 {
			return fmt.Errorf("a pod in %s has the claim %s too, which would not be restored; restore into a namespace "+
				"without that pod", r.destination(), group.Claims[i])
		}
	}
	if kind, _, _ := strings.Cut(strings.ToLower(r.What), "/"); err != nil ||
		strings.Contains(r.What, "/") && slices.Contains([]string{"po", "pod", "pods"}, kind) {
		return err
	}
	sets, err := workload.StatefulSets(ctx, r.API, r.destination())
	for _, set := range sets {
		all := workload.ReplicaClaims(&set)
		if i := slices.IndexFunc(all, leftOut); i >= 0 && slices.ContainsFunc(all, restored) {
			return fmt.Errorf("%s would keep its data beside the restored replica of the StatefulSet %s; restore "+
				"statefulset/%[2]s for all replicas, or pod/NAME if one replica is meant to go back alone",
				all[i], set.Name)
		}
	}
	return err
}
