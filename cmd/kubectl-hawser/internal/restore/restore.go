package restore

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// Restore is one run of kubectl hawser restore.
type Restore struct {
	Options
	Request
	// ToNamespace is empty to restore in place.
	ToNamespace    string
	OverrideBudget bool
}

// Request is what the journal keeps of the command line, to recognise it when it is run again.
type Request struct {
	Namespace string `json:"namespace"`
	// What is CLAIM or KIND/NAME.
	What string `json:"what"`
	Wanted
}

// Wanted says which copies to restore, and in which class. Its zero value goes on with any restore that is under way.
type Wanted struct {
	At string `json:"at,omitempty"`
	// From is a backup target, or onlySnapshots.
	From    string `json:"from,omitempty"`
	Class   string `json:"class,omitempty"`
	Inherit bool   `json:"inherit,omitempty"`
}

const onlySnapshots = "snapshots"

func (r Restore) destination() string { return cmp.Or(r.ToNamespace, r.Namespace) }

func (r Restore) command() string {
	command := fmt.Sprintf("kubectl hawser restore -n %s %s", r.Namespace, r.What)
	if r.destination() != r.Namespace {
		command += " --to-namespace " + r.ToNamespace
	}
	return command
}

// Run plans the restore, makes it, or gives it up.
func (r Restore) Run(ctx context.Context) error {
	engine := r.engine(r.command())
	engine.OverrideBudget = r.OverrideBudget
	// The pod that was named may be gone by now, so a journal is first looked for by the command line.
	underway, err := engine.Underway(ctx, r.destination())
	if err != nil {
		return err
	}
	for _, unit := range underway {
		asked := askedOf(unit)
		if unit.Kind == cutover.Restore && asked.Namespace == r.Namespace && asked.What == r.What {
			return r.resume(ctx, engine, unit)
		}
	}
	found, err := workload.Resolve(ctx, r.API, r.Namespace, r.What)
	if err != nil {
		return err
	}
	switch unit, err := engine.Find(ctx, r.destination(), found.Claims()...); {
	case err != nil:
		return err
	case unit != nil && (unit.Kind != cutover.Restore || !r.Abort && !covers(unit, found.Claims(), r.Keep)):
		return otherWork(unit)
	case unit != nil:
		return r.resume(ctx, engine, unit)
	case r.Abort:
		if err := recovery.RemoveImports(ctx, r.API, r.destination(), found.Claims()); err != nil {
			return err
		}
		where, err := engine.Bound(ctx, r.destination(), found.Claims()...)
		if err == nil {
			fmt.Fprintln(r.Stdout, "No restore is under way.", where)
		}
		return err
	}
	return r.begin(ctx, engine, found.Groups)
}

func covers(unit *cutover.Unit, claims, kept []string) bool {
	return !slices.ContainsFunc(claims, func(name string) bool {
		return !slices.Contains(unit.Claims(), name) && !slices.Contains(kept, name)
	})
}

// journaled is a unit's Asked.
type journaled struct {
	Request
	recovery.Instants
	// More means that some claims have no volume to swap, and are made after the unit has ended.
	More bool `json:"more,omitempty"`
}

func askedOf(unit *cutover.Unit) (asked journaled) {
	if json.Unmarshal(unit.Asked, &asked) != nil {
		return journaled{}
	}
	return asked
}

func (r Restore) resume(ctx context.Context, engine *cutover.Engine, unit *cutover.Unit) error {
	asked := askedOf(unit)
	switch kept := slices.IndexFunc(r.Keep, func(name string) bool { return slices.Contains(unit.Claims(), name) }); {
	case r.Abort:
	case asked.Namespace != r.Namespace:
		return fmt.Errorf("a restore from the namespace %.64q is under way; run that command again, or give it up "+
			"with --abort", asked.Namespace)
	case kept >= 0:
		return fmt.Errorf("%s is being restored already; give the restore up with --abort, and begin again", r.Keep[kept])
	case r.Wanted != (Wanted{}) && r.Wanted != asked.Wanted:
		return fmt.Errorf("a restore with other flags is under way; go on with: %s --apply   or give up with --abort",
			r.command())
	}
	if unit.Node != "" {
		err := r.checkLost(ctx, unit.Node)
		if err != nil && !errors.Is(err, errAlive) && !r.Abort {
			return err
		}
		r.forceOff(engine, unit.Node, err == nil)
	}
	if r.Abort {
		return unit.Abort(ctx)
	} else if err := unit.Describe(ctx); err != nil {
		return err
	} else if !r.Apply {
		fmt.Fprintln(r.Stdout, cutover.NothingChanged)
		return nil
	} else if err := unit.Run(ctx); err != nil || !asked.More {
		return err
	}
	return fmt.Errorf("the claims that did not exist are still to be made; run the command again with its first "+
		"flags. The others are on %s", strings.Join(newVolumes(unit), ", "))
}

func newVolumes(unit *cutover.Unit) (names []string) {
	for _, member := range unit.Members {
		names = append(names, member.To.Volume)
	}
	return names
}

func (r Restore) begin(ctx context.Context, engine *cutover.Engine, groups []workload.Group) error {
	if r.From == onlySnapshots {
		r.Backups = nil
	}
	catalog, err := r.readCatalog(ctx)
	if err != nil {
		return err
	}
	planning := kube.Planning(ctx)
	choice, err := r.choose(planning, catalog, groups)
	if err := cmp.Or(catalog.Print(r.Stdout, choice), err); err != nil {
		return err
	}
	job, fresh, err := r.plan(planning, engine, catalog, choice.Picks)
	if err == nil && job != nil {
		err = job.Describe(planning)
	}
	if err != nil {
		return err
	}
	for _, claim := range fresh {
		fmt.Fprintf(r.Stdout, "The claim %s/%s is made new, with %s in the class %s.\n", claim.Namespace, claim.Name,
			claim.Spec.Resources.Requests.Storage(), *claim.Spec.StorageClassName)
	}
	if !r.Apply {
		fmt.Fprintln(r.Stdout, cutover.NothingChanged)
		return nil
	}
	// The swap comes first. Until the missing claims exist, no pod can start on an old volume beside a restored one.
	if job != nil {
		if err := job.Run(ctx); err != nil {
			return err
		}
	}
	return r.makeClaims(ctx, fresh)
}

func (r Restore) makeClaims(ctx context.Context, fresh []*recovery.NewClaim) error {
	var names, imports []string
	for _, claim := range fresh {
		if err := claim.Make(ctx); err != nil {
			return fmt.Errorf("making the claim %s: %w; to go on, run the command again", claim.Name, err)
		}
		if names = append(names, claim.Name); claim.Import != nil {
			imports = append(imports, claim.Import.Name)
		}
	}
	if len(imports) > 0 {
		fmt.Fprintf(r.Stdout, "Once the new claims are Bound, let schedules prune their backups again with: "+
			"kubectl -n %s delete volumesnapshot %s\n", r.destination(), strings.Join(imports, " "))
	}
	if len(names) > 0 {
		fmt.Fprintf(r.Stdout, "The new claims are filled, at the latest when a pod uses them. To go back: "+
			"kubectl -n %s delete pvc %s\n", r.destination(), strings.Join(names, " "))
	}
	return nil
}
