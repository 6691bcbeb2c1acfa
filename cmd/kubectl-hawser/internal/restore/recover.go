package restore

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// Recover is one run of kubectl hawser recover. It names claims as NAMESPACE/NAME.
type Recover struct {
	Options
	Node string
	// Empty names claims that get empty volumes.
	Empty []string

	standbys recovery.Standbys
}

// podsAtOnce bounds the load on the API server. The nodes limit their own restores.
const podsAtOnce = 16

// task is the recovery of one pod. One that fails holds up no other.
type task struct {
	*cutover.Unit
	work func(context.Context) error
}

// run names the way round standbys that cannot be sealed, since each plan would choose them again.
func (t task) run(ctx context.Context) error {
	err := t.work(ctx)
	if errors.Is(err, recovery.ErrNotSealed) {
		return fmt.Errorf("%w\nIf the standbys cannot be mended, take the backups, which are older: run "+
			"kubectl hawser recover %s --abort   and then see the plan of: kubectl hawser restore -n %s %s",
			err, t.Node, t.Namespace, t.Claims()[0])
	}
	return err
}

// Run plans the recovery, makes it, or gives it up.
func (r Recover) Run(ctx context.Context) error {
	for _, name := range slices.Concat(r.Empty, r.Keep) {
		if strings.Count(name, "/") != 1 {
			return fmt.Errorf("%.100q is not NAMESPACE/CLAIM", name)
		}
	}
	var printing sync.Mutex
	r.Stdout, r.Stderr, r.Terminal = lockedWriter{r.Stdout, &printing}, lockedWriter{r.Stderr, &printing}, false
	installed, err := release.Find(ctx, r.API)
	if err != nil {
		return err
	}
	r.standbys = recovery.Standbys{API: r.API, Namespace: installed.Namespace, Ask: r.Ask, Lost: r.Node}
	alive := r.checkLost(ctx, r.Node)
	tasks, err := r.underway(ctx, alive == nil)
	if err != nil {
		return err
	}
	var stranded []string
	planning := kube.Planning(ctx)
	switch {
	case r.Abort:
		err = r.removeImports(ctx)
	case alive == nil:
		tasks, stranded, err = r.plan(planning, tasks)
	case len(tasks) == 0 || !errors.Is(alive, errAlive): // a swap that has begun can be finished on a node that is back
		err = alive
	}
	if err != nil {
		return err
	}
	idle, err := r.idleVolumes(planning, tasks)
	if err != nil {
		return err
	}
	for _, t := range tasks {
		if !r.Abort {
			err = cmp.Or(err, t.Describe(planning))
		}
	}
	if err != nil {
		return err
	} else if r.Apply || r.Abort || len(tasks) == 0 {
		return r.runAll(ctx, tasks, stranded, idle)
	}
	fmt.Fprintln(r.Stdout, cutover.NothingChanged)
	return r.strandedError(stranded)
}

// command repeats --mixed, since a run that goes on seals the standbys again.
func (r Recover) command() string {
	if r.Mixed {
		return "kubectl hawser recover " + r.Node + " --mixed"
	}
	return "kubectl hawser recover " + r.Node
}

func (r Recover) newEngine(lost bool) *cutover.Engine {
	engine := r.engine(r.command())
	r.forceOff(engine, r.Node, lost)
	r.standbys.Promote(engine, recovery.Sealing{
		Mixed:  r.Mixed,
		Sealed: func(_ context.Context, u *cutover.Unit, loss string) { u.Say("%s.", loss) },
	})
	return engine
}

// underway includes the operator's promotions, so that a person can give up one that is stuck.
func (r Recover) underway(ctx context.Context, lost bool) (tasks []task, _ error) {
	for kind, home := range map[cutover.Kind]string{cutover.Recover: "", cutover.Promote: wellknown.PromotionsNamespace} {
		engine := r.newEngine(lost)
		engine.Home = home
		units, err := engine.Underway(ctx, "")
		if err != nil {
			return nil, err
		}
		for _, unit := range units {
			if unit.Kind == kind && unit.Node == r.Node && r.Abort {
				tasks = append(tasks, task{unit, unit.Abort})
			} else if unit.Kind == kind && unit.Node == r.Node {
				tasks = append(tasks, task{unit, unit.Run})
			}
		}
	}
	return tasks, nil
}

func has(tasks []task, namespace, claim string) bool { return taskOf(tasks, namespace, claim) >= 0 }

func taskOf(tasks []task, namespace, claim string) int {
	return slices.IndexFunc(tasks, func(t task) bool {
		return t.Namespace == namespace && slices.Contains(t.Claims(), claim)
	})
}

// removeImports removes those of a run that was killed before it wrote a journal.
func (r Recover) removeImports(ctx context.Context) error {
	lost, err := cutover.LocalClaims(ctx, r.API, r.Node)
	for namespace, claims := range lost {
		groups, err := workload.Groups(ctx, r.API, namespace, claims)
		if err != nil {
			return err
		}
		for _, group := range groups {
			unit, err := r.newEngine(false).Find(ctx, namespace, group.Claims...)
			if unit == nil && err == nil {
				err = recovery.RemoveImports(ctx, r.API, namespace, group.Claims)
			}
			if err != nil {
				return err
			}
		}
	}
	return err
}

// plan adds a task for each pod that has none yet. It returns the claims that cannot be recovered, and prints why.
func (r Recover) plan(ctx context.Context, tasks []task) (_ []task, stranded []string, _ error) {
	catalog, err := r.readCatalog(ctx)
	if err != nil {
		return nil, nil, err
	}
	if err := r.addStandbys(ctx, catalog); err != nil {
		return nil, nil, err
	}
	losses, err := catalog.Losses(ctx, r.Node)
	if err != nil {
		return nil, nil, err
	}
	room, err := fit.Read(ctx, r.API)
	if err != nil {
		return nil, nil, err
	}
	if err := r.checkKept(ctx, tasks); err != nil {
		return nil, nil, err
	}
	var choices []recovery.Choice
	for _, loss := range losses {
		var job *recovery.Job
		var choice recovery.Choice
		if i := taskOf(tasks, loss.Namespace, loss.Claims[0]); i < 0 {
			job, choice, err = r.planLoss(ctx, catalog, room, loss)
		} else if err = r.checkCurrent(ctx, catalog, loss, tasks[i].Unit); err == nil {
			continue
		} else {
			tasks = slices.Delete(tasks, i, i+1)
		}
		if err != nil {
			names := loss.Namespace + "/" + strings.Join(loss.Claims, ", "+loss.Namespace+"/")
			stranded, choice.Picks = append(stranded, names), nil
			choice.Notes = append(choice.Notes, fmt.Sprintf("NOT RECOVERED: %s: %v", names, recoverCure(loss, err)))
		} else {
			tasks = append(tasks, task{job.Unit, job.Run})
		}
		choices = append(choices, choice)
	}
	return tasks, stranded, catalog.Print(r.Stdout, choices...)
}

// checkCurrent refuses to go on from old copies, if the node came back meanwhile and newer ones were made.
func (r Recover) checkCurrent(
	ctx context.Context, catalog *recovery.Catalog, loss recovery.Loss, unit *cutover.Unit,
) error {
	if unit.Copied {
		return nil
	}
	// Where there is no choice now, the copies that were chosen are the best there is.
	choice, _ := catalog.ChooseFor(ctx, loss, recovery.Exceptions{Mixed: r.Mixed, Empty: r.Empty, Keep: r.Keep})
	if newer := choice.Outdates(unit); newer != nil {
		return fmt.Errorf("%s has a %s of %s, which is newer than what its unfinished recovery began with; run "+
			"kubectl hawser recover %s --abort and then --apply",
			newer.Claim, newer.Point.Kind, recovery.Stamp(newer.Point.Time), r.Node)
	}
	return nil
}

// addStandbys fails rather than let an older backup be chosen because the standbys could not be listed.
func (r Recover) addStandbys(ctx context.Context, catalog *recovery.Catalog) error {
	unasked, failure := catalog.AddStandbys(ctx, r.standbys)
	for _, why := range unasked {
		fmt.Fprintln(r.Stderr, "Warning: a standby that is newer than any backup may be missed:", why)
	}
	if failure == nil {
		return nil
	}
	classes, err := kube.All[storagev1.StorageClass](ctx, r.API.Classes())
	for _, class := range classes {
		if recovery.Parameter(&class, "standbyEvery") != "" {
			return fmt.Errorf("the standbys, which may be newer than any backup, cannot be listed: %w", failure)
		}
	}
	return err
}

// checkKept refuses a mistyped --keep, which would roll back the claim that it was to spare.
func (r Recover) checkKept(ctx context.Context, tasks []task) error {
	for _, name := range r.Keep {
		namespace, claim, _ := strings.Cut(name, "/")
		if has(tasks, namespace, claim) {
			return fmt.Errorf("%s is being restored already; give the recovery up with --abort, and begin again", name)
		}
		if found, err := kube.Find(ctx, r.API.Claims(namespace), claim); found == nil {
			return cmp.Or(err, fmt.Errorf("--keep %.100q: there is no such claim", name))
		}
	}
	return nil
}

func (r Recover) planLoss(
	ctx context.Context, catalog *recovery.Catalog, room *fit.Cluster, loss recovery.Loss,
) (*recovery.Job, recovery.Choice, error) {
	engine := r.newEngine(true)
	if unit, err := engine.Find(ctx, loss.Namespace, loss.Claims...); err != nil {
		return nil, recovery.Choice{}, err
	} else if unit != nil {
		return nil, recovery.Choice{}, otherWork(unit)
	}
	choice, err := catalog.ChooseFor(ctx, loss, recovery.Exceptions{Mixed: r.Mixed, Empty: r.Empty, Keep: r.Keep})
	if err != nil {
		return nil, choice, err
	}
	request := cutover.Request{Kind: cutover.Recover, Namespace: loss.Namespace, Node: r.Node, Cluster: room}
	if request.Asked, err = json.Marshal(recovery.InstantsOf(choice.Picks)); err != nil {
		return nil, choice, err
	}
	job, err := catalog.Plan(ctx, engine, request, choice.Picks, "")
	return job, choice, err
}

func recoverCure(loss recovery.Loss, err error) error {
	switch {
	case errors.Is(err, recovery.ErrInherited):
		return fmt.Errorf("%w; if that data belongs in this claim: kubectl hawser restore -n %s %s --inherit",
			err, loss.Namespace, loss.Claims[0])
	case errors.Is(err, recovery.ErrNoInstant):
		return fmt.Errorf("%w; --mixed takes each claim's own newest, from which an application may not start", err)
	case errors.Is(err, recovery.ErrNoCopy):
		return fmt.Errorf("%w; bring the node back, or give --empty %s/CLAIM for a claim that may start empty",
			err, loss.Namespace)
	}
	return err
}

func (r Recover) strandedError(stranded []string) error {
	if len(stranded) == 0 {
		return nil
	}
	return fmt.Errorf("these stay on %s, as the plan explains: %s", r.Node, strings.Join(stranded, ", "))
}

// idleVolumes returns the present volumes of the claims that have or had a volume on the node, and have no task.
func (r Recover) idleVolumes(ctx context.Context, tasks []task) (names []string, _ error) {
	volumes, err := cutover.LocalVolumes(ctx, r.API, r.Node)
	if err != nil {
		return nil, err
	} else if len(volumes) == 0 && len(tasks) == 0 {
		return nil, fmt.Errorf("no local volume is on a node %.100q; see kubectl get nodes and kubectl hawser status",
			r.Node)
	}
	for _, pv := range volumes {
		if ref := pv.Spec.ClaimRef; ref != nil && !has(tasks, ref.Namespace, ref.Name) {
			claim, err := kube.Find(ctx, r.API.Claims(ref.Namespace), ref.Name)
			if err != nil {
				return nil, err
			} else if claim != nil && claim.Spec.VolumeName != "" && !slices.Contains(names, claim.Spec.VolumeName) {
				names = append(names, claim.Spec.VolumeName)
			}
		}
	}
	return names, nil
}

// runAll runs the tasks side by side. Its last line, or its error, names the volumes of every claim.
func (r Recover) runAll(ctx context.Context, tasks []task, stranded, volumes []string) error {
	if len(tasks) == 1 && len(stranded)+len(volumes) == 0 {
		return tasks[0].run(ctx)
	}
	var group errgroup.Group
	group.SetLimit(podsAtOnce)
	for _, t := range tasks {
		group.Go(func() error {
			err := t.run(ctx)
			if err != nil {
				fmt.Fprintf(r.Stderr, "%s/%s: %v\n", t.Namespace, t.Claims()[0], err)
			}
			return err
		})
	}
	failure := group.Wait()
	for _, t := range tasks {
		for _, member := range t.Members {
			if t.Copied {
				volumes = append(volumes, member.To.Volume)
			} else {
				volumes = append(volumes, member.From.Volume)
			}
		}
	}
	data := "No claim is left."
	if len(volumes) > 0 {
		data = cutover.DataIsOn(volumes)
	}
	switch {
	case failure != nil:
		return fmt.Errorf("%w\nThe recovery of some pods is unfinished. %s Go on with: "+
			"%s --apply   or give up with --abort", failure, data, r.command())
	case len(stranded) > 0:
		return fmt.Errorf("%w. %s", r.strandedError(stranded), data)
	case r.Abort:
		fmt.Fprintln(r.Stdout, "No recovery is under way.", data)
	default:
		fmt.Fprintf(r.Stdout, "Nothing is left to recover from %s. %s Its old volumes are kept. If it returns, "+
			"kubectl hawser orphans lists them with the way back.\n", r.Node, data)
	}
	return nil
}

// lockedWriter keeps the lines of several tasks apart.
type lockedWriter struct {
	out  io.Writer
	lock *sync.Mutex
}

func (w lockedWriter) Write(text []byte) (int, error) {
	w.lock.Lock()
	defer w.lock.Unlock()
	return w.out.Write(text)
}
