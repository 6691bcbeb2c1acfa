// Package cutover gives some claims new volumes, all together and under the same names, and keeps the old volumes.
// It is the engine of move, drain, restore and recover, and of the operator's promotions.
//
// Each step is chosen from a journal in the cluster and from what the cluster shows, so a cutover can be run again
// from anywhere. Each new volume is made and filled through a temporary claim, its draft. Every claim is held before
// the last data is copied, and none is let go until all the new volumes are whole and reserved. So no write can fall
// between the copy and the swap, and no pod can start on some old volumes and some new ones.
package cutover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
)

// NothingChanged ends a plan.
const NothingChanged = "Nothing was changed. Add --apply to do this."

// Hook is a caller's own step. It may be run again after any interruption.
type Hook func(context.Context, *Unit) error

func (h Hook) call(ctx context.Context, u *Unit) error {
	if h == nil {
		return nil
	}
	return h(ctx, u)
}

// Engine has the options of one run. None comes from the journal, since a tenant can write that.
type Engine struct {
	API kube.Client
	// Stdout gets the plan and the outcome, and Stderr the progress.
	Stdout, Stderr io.Writer
	// Terminal means that Stderr can redraw a line.
	Terminal bool
	// Command is what a person types to go on, without --apply or --abort.
	Command string
	// Home, if set, is the namespace of the journals. By default each is beside its claims.
	Home string

	// Evict stops the claims' pods, all together. Otherwise the engine waits for a person to stop them.
	Evict bool
	// OverrideBudget deletes the pods, whatever their PodDisruptionBudgets allow.
	OverrideBudget bool
	// DeleteEmptyDirs allows evicting pods that have emptyDir volumes, whose data goes with them.
	DeleteEmptyDirs bool
	// Lost names a node whose pods are removed without waiting for its kubelet.
	Lost string

	// Copier fills the drafts that have no data source.
	Copier Copier
	// Alone refuses a new unit whose claims have a cutover with its journal in another place. It runs before the
	// journal is first saved, and again after, so that of two which begin at once at most one goes on.
	Alone Hook
	// Prepare runs once the journal is saved, and Cleanup before the journal is deleted.
	Prepare, Cleanup Hook
	// BeforeStop may delay or refuse the stopping of the pods.
	BeforeStop Hook
	// LastPass runs when the claims are held and their pods have gone, before the late drafts are made.
	LastPass Hook
	// Progress describes a draft that is being filled from its data source.
	Progress func(context.Context, *corev1.PersistentVolumeClaim) string
}

// Copier copies the old volumes of Unit.Copies to their drafts.
type Copier interface {
	// Check refuses a plan that it could not carry out.
	Check(context.Context, *Unit) error
	// Warm copies what it can while the pods run.
	Warm(context.Context, *Unit) error
	// Arm does what cannot be done once the claims are held.
	Arm(context.Context, *Unit) error
	// Final completes the copies. No pod has the claims.
	Final(context.Context, *Unit) error
	// Resumable reports whether what an earlier run armed can still give a whole copy.
	Resumable(context.Context, *Unit) (bool, error)
	// Disarm stops the final pass, and Remove stops every pass.
	Disarm(context.Context, *Unit) error
	Remove(context.Context, *Unit) error
}

// ErrPassFailed from a Copier means that the pass has ended, so the claims get their old volumes back.
var ErrPassFailed = errors.New("the copy failed")

// Unit is the claims of one namespace that change their volumes together.
type Unit struct {
	*Engine
	journal
	// secret holds the journal. It is nil until the journal is first saved.
	secret *corev1.Secret
	display
}

func (e *Engine) newUnit(j journal) *Unit {
	return &Unit{Engine: e, journal: j, display: display{out: e.Stderr, terminal: e.Terminal}}
}

// Binding returns the means to bind a member's claim to another volume. Its state is part of the journal.
func (u *Unit) Binding(m *Member) rebind.Claim {
	return rebind.Claim{
		State: &m.State, Client: u.API, Namespace: u.Namespace, Name: m.Name(), Draft: u.DraftName(m),
		OwnPods: []string{m.ObjectName("first-from"), m.ObjectName("final-from")}, Save: u.Save, Report: u.Say,
		Abandon: u.Lost != "",
	}
}

// Claims returns the names of the unit's claims.
func (u *Unit) Claims() []string { return collect(u.Members, (*Member).Name) }

// Copies returns the members that the Copier fills.
func (u *Unit) Copies() []*Member { return only(u.Members, (*Member).isCopy) }

// Begun reports whether the journal is in the cluster.
func (u *Unit) Begun() bool { return u.secret != nil }

// Run takes the unit to its end. Its last line, or that of its error, names the volumes that have the data.
func (u *Unit) Run(ctx context.Context) error { return u.explain(ctx, u.run(ctx)) }

func (u *Unit) run(ctx context.Context) error {
	if u.LastPass == nil && !u.Copied && slices.ContainsFunc(u.Members, func(m *Member) bool { return m.Late }) {
		return errors.New("this command cannot bring a standby up to date; use the one that began the " + string(u.Kind))
	}
	if err := u.Begin(ctx); err != nil {
		return err
	}
	for {
		if err := u.reviewCopy(ctx); err != nil {
			return err
		} else if u.Copied {
			return u.finish(ctx)
		}
		if err := u.fill(ctx); err != nil {
			return err
		}
	}
}

func isTaken(err error) bool { return errors.As(err, new(*rebind.TakenError)) }

// explain adds to an error where the data is, and how to go on.
func (u *Unit) explain(ctx context.Context, err error) error {
	u.endLine()
	if err == nil || u.secret == nil {
		return err
	} else if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	data := u.WhereTheDataIs()
	goOn := fmt.Sprintf("Go on with: %s --apply   or give up with --abort", u.Command)
	switch {
	case u.Copied && isTaken(err):
		return fmt.Errorf("%w\n%s First bind that claim, or a pod would start without its data. Then finish with: %s --apply",
			err, data, u.Command)
	case u.Copied:
		return fmt.Errorf("%w\n%s Pods may not start until the swap is finished with: %s --apply",
			err, data, u.Command)
	case errors.Is(err, rebind.ErrDeleted) || isTaken(err):
		return fmt.Errorf("%w\nThe %s of %s cannot go on. This keeps the data, and says where it is: %s --abort",
			err, u.Kind, strings.Join(u.oldVolumes(), ", "), u.Command)
	case slices.ContainsFunc(u.Members, isLocked):
		return fmt.Errorf("%w\n%s No pod can start on it. %s", err, data, goOn)
	}
	return fmt.Errorf("%w\nThe %s is unfinished. %s %s", err, u.Kind, data, goOn)
}

// DataIsOn is the sentence with which a last line names the volumes that have the data.
func DataIsOn(volumes []string) string { return "The data is on " + strings.Join(volumes, ", ") + "." }

// WhereTheDataIs names the new volumes once they are whole, and the old ones until then.
func (u *Unit) WhereTheDataIs() string {
	if u.Copied {
		return DataIsOn(u.newVolumes())
	}
	return DataIsOn(u.oldVolumes())
}

// Bound says which volumes some claims have, for the last line of a command that finds nothing to do.
func (e *Engine) Bound(ctx context.Context, namespace string, claims ...string) (string, error) {
	var volumes []string
	for _, name := range claims {
		claim, err := kube.Find(ctx, e.API.Claims(namespace), name)
		if err != nil {
			return "", err
		} else if claim != nil && claim.Spec.VolumeName != "" {
			volumes = append(volumes, claim.Spec.VolumeName)
		}
	}
	if len(volumes) == 0 {
		return "No such claim has a volume.", nil
	}
	return DataIsOn(volumes), nil
}

func (u *Unit) oldVolumes() []string {
	return collect(u.Members, func(m *Member) string { return m.From.Volume })
}

func (u *Unit) newVolumes() []string {
	return collect(u.Members, func(m *Member) string { return m.To.Volume })
}

func (u *Unit) claims() coreclient.PersistentVolumeClaimInterface { return u.API.Claims(u.Namespace) }

func isLocked(m *Member) bool { return m.Locked }

func isOpen(m *Member) bool { return !m.Fenced }

func collect(members []*Member, field func(*Member) string) (all []string) {
	for _, m := range members {
		all = append(all, field(m))
	}
	return all
}

func only(members []*Member, wanted func(*Member) bool) []*Member {
	return slices.DeleteFunc(slices.Clone(members), func(m *Member) bool { return !wanted(m) })
}

// Each does something for some members in turn, and stops at the first error.
func Each(ctx context.Context, members []*Member, do func(context.Context, *Member) error) error {
	for _, m := range members {
		if err := do(ctx, m); err != nil {
			return err
		}
	}
	return nil
}

// steps runs some steps in turn, and stops at the first error.
func steps(ctx context.Context, all ...func(context.Context) error) error {
	for _, step := range all {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// forAll makes a step that does something for every member.
func (u *Unit) forAll(do func(context.Context, *Member) error) func(context.Context) error {
	return func(ctx context.Context) error { return Each(ctx, u.Members, do) }
}

// copier makes a step of one of the Copier's, which does nothing in a unit that has no copies.
func (u *Unit) copier(step func(Copier, context.Context, *Unit) error) func(context.Context) error {
	return func(ctx context.Context) error {
		switch {
		case len(u.Copies()) == 0:
			return nil
		case u.Copier == nil:
			return fmt.Errorf("this command cannot copy volumes; use kubectl hawser move -n %s %s",
				u.Namespace, strings.Join(u.Claims(), " "))
		}
		return step(u.Copier, ctx, u)
	}
}

func (u *Unit) hook(h Hook) func(context.Context) error {
	return func(ctx context.Context) error { return h.call(ctx, u) }
}
