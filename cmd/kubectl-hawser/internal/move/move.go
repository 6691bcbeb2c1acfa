// Package move is kubectl hawser move, and the pods with which it and drain copy volumes for package cutover.
package move

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
)

// Command is one run of kubectl hawser move.
type Command struct {
	API       kube.Client
	Namespace string
	Claims    []string
	Target
	Pods
	Apply, Abort                           bool
	Evict, OverrideBudget, DeleteEmptyDirs bool
	// AllowOwnerLoss holds for the rest of the move, once it is given.
	AllowOwnerLoss bool
	FollowUp       recovery.FollowUp

	Stdout, Stderr io.Writer
	// Terminal means that Stderr can redraw a line.
	Terminal bool
}

// Target says where the claims are to go. The journal has it, so the JSON names are fixed.
type Target struct {
	Class string `json:"class,omitempty"`
	Node  string `json:"node,omitempty"`
	Size  string `json:"size,omitempty"`
	// Attributes is a VolumeAttributesClass, or "none".
	Attributes string `json:"attributes,omitempty"`
	// BackTo has a volume for each claim, separated by commas. Nothing is copied to those.
	BackTo         string `json:"backTo,omitempty"`
	FromNode       string `json:"fromNode,omitempty"`
	AllowPlaintext bool   `json:"allowPlaintext,omitempty"`
}

// Run plans the move, makes it, or gives it up.
func (c Command) Run(ctx context.Context) error {
	engine := &cutover.Engine{
		API: c.API, Stdout: c.Stdout, Stderr: c.Stderr, Terminal: c.Terminal, Copier: &c.Pods,
		Evict: c.Evict, OverrideBudget: c.OverrideBudget, DeleteEmptyDirs: c.DeleteEmptyDirs,
		Cleanup: c.FollowUp.After(recovery.Cleanup(c.API)),
		Command: fmt.Sprintf("kubectl hawser move -n %s %s", c.Namespace, strings.Join(c.Claims, " ")),
	}
	if (c.OverrideBudget || c.DeleteEmptyDirs) && !c.Evict {
		return errors.New("--override-budget and --delete-emptydir-data need --evict")
	} else if c.Evict {
		engine.Command += " --evict" + cutover.EmptyDirFlag(c.DeleteEmptyDirs)
	}
	engine.Command += c.Flags()
	u, err := engine.Find(ctx, c.Namespace, c.Claims...)
	switch {
	case err != nil:
	case c.Abort && u == nil:
		return engine.AbortUnrecorded(ctx, c.Namespace, c.Claims...)
	case c.Abort && u.Node != "" && slices.ContainsFunc(u.Members, recovery.IsPromoted):
		verb := map[bool]string{true: "drain", false: "recover"}[u.Kind == cutover.Drain]
		return fmt.Errorf("its standbys would stay sealed; use: kubectl hawser %s %s --abort", verb, u.Node)
	case c.Abort:
		return u.Abort(ctx)
	case u == nil:
		u, err = c.plan(ctx, engine)
	default:
		err = c.checkSame(u)
	}
	if err != nil || u == nil {
		return err
	} else if err := u.Describe(ctx); err != nil {
		return err
	} else if !c.Apply {
		fmt.Fprintln(c.Stdout, cutover.NothingChanged)
		return nil
	}
	u.AnyOwner = u.AnyOwner || c.AllowOwnerLoss
	return u.Run(ctx)
}

// checkSame refuses to go on with a unit that is not what was asked for.
func (c Command) checkSame(u *cutover.Unit) error {
	var asked Target
	_ = json.Unmarshal(u.Asked, &asked) // what cannot be read differs
	missing := slices.ContainsFunc(c.Claims, func(name string) bool { return !slices.Contains(u.Claims(), name) })
	switch claims := strings.Join(u.Claims(), ", "); {
	case u.Kind != cutover.Move:
		return fmt.Errorf("a %s of %s is under way; run that command again, or give it up with --abort", u.Kind, claims)
	case missing || c.Target != (Target{}) && c.Target != asked:
		return fmt.Errorf("a move of %s to somewhere else is under way; go on with only --apply, or use --abort", claims)
	}
	return nil
}

// plan returns nil if no claim needs a cutover.
func (c Command) plan(ctx context.Context, engine *cutover.Engine) (*cutover.Unit, error) {
	targets, err := c.targets()
	if err != nil {
		return nil, err
	}
	r := cutover.Request{Kind: cutover.Move, Namespace: c.Namespace}
	if r.Cluster, err = fit.Read(ctx, c.API); err != nil {
		return nil, err
	} else if r.Asked, err = json.Marshal(c.Target); err != nil {
		return nil, err
	}
	var pending []*corev1.PersistentVolumeClaim
	for _, t := range targets {
		claim, err := kube.Get(ctx, c.API.Claims(c.Namespace), t.Claim)
		if err != nil {
			return nil, fmt.Errorf("in the namespace %s: %w", c.Namespace, err)
		}
		if t.BackTo != "" && claim.Spec.VolumeName == "" {
			claim.Spec.VolumeName = t.BackTo
			pending = append(pending, claim)
		} else if there, err := c.isThere(ctx, claim, t, r.Cluster); err != nil {
			return nil, err
		} else if !there {
			r.Targets = append(r.Targets, t)
		}
	}
	switch {
	case len(r.Targets) > 0 && len(pending) > 0:
		return nil, fmt.Errorf("the claim %s has no volume yet, so bind it by itself first", pending[0].Name)
	case len(r.Targets) > 0:
		return engine.Plan(ctx, r)
	}
	if err := c.bindPending(ctx, engine, pending); err != nil || len(pending) > 0 && !c.Apply {
		return nil, err
	}
	bound, err := engine.Bound(ctx, c.Namespace, c.Claims...)
	if err == nil {
		fmt.Fprintln(c.Stdout, bound)
	}
	return nil, err
}

func (c Command) targets() (targets []cutover.Target, err error) {
	t := cutover.Target{
		Class: c.Class, Node: c.Node, Attributes: c.Attributes, FromNode: c.FromNode, AllowPlaintext: c.AllowPlaintext,
	}
	earlier := strings.Split(c.BackTo, ",")
	switch {
	case c.Class == "" && c.Node == "" && c.BackTo == "":
		return nil, errors.New("say where the claim is to go, with --to-class or --to-node")
	case c.BackTo != "" && (len(earlier) != len(c.Claims) || slices.Contains(earlier, "")):
		return nil, errors.New("give --back-to one volume for each claim, in the same order and separated by commas")
	case c.Size != "":
		if t.Size, err = resource.ParseQuantity(c.Size); err != nil || t.Size.Sign() <= 0 {
			return nil, fmt.Errorf("--size %.40q is not a size such as 10Gi", c.Size)
		}
	}
	for i, claim := range c.Claims {
		if t.Claim = claim; c.BackTo != "" {
			t.BackTo = earlier[i]
		}
		targets = append(targets, t)
	}
	return targets, nil
}

// isThere reports whether a claim has what is asked for already, and says so.
func (c Command) isThere(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, t cutover.Target, cluster *fit.Cluster,
) (bool, error) {
	if rebind.CheckMovable(claim) != nil { // the plan says why
		return false, nil
	} else if t.BackTo == claim.Spec.VolumeName {
		fmt.Fprintf(c.Stdout, "The claim %s/%s is bound to %s already.\n", c.Namespace, claim.Name, t.BackTo)
		return true, nil
	}
	old, err := kube.Get(ctx, c.API.Volumes(), claim.Spec.VolumeName)
	if err != nil || t.BackTo != "" {
		return false, err
	}
	node := cluster.Node(t.Node)
	there := t.Node == "" || node != nil && fit.Reaches(node, old) && !cutover.IsUnplacedPath(old)
	sized := t.Size.IsZero() || t.Size.Equal(*old.Spec.Capacity.Storage()) ||
		t.Size.Equal(*claim.Spec.Resources.Requests.Storage())
	if !there || !sized || cmp.Or(t.Class, old.Spec.StorageClassName) != old.Spec.StorageClassName {
		return false, nil
	}
	fmt.Fprintf(c.Stdout, "The volume %s of the claim %s/%s is of that class, and can be used there, already.\n",
		old.Name, c.Namespace, claim.Name)
	return true, nil
}

// bindPending gives volumes that a cutover left to claims that were made again, and have no volumes yet. Each of
// these claims names the volume that it is to get. Nothing is deleted, so it needs no journal.
func (c Command) bindPending(ctx context.Context, engine *cutover.Engine, claims []*corev1.PersistentVolumeClaim) error {
	for _, claim := range claims {
		if _, err := engine.EarlierVolume(ctx, c.Namespace, claim.Name, claim.Spec.VolumeName); err != nil {
			return err
		}
	}
	for _, claim := range claims {
		if !c.Apply {
			fmt.Fprintf(c.Stdout, "The claim %s has no volume yet. Add --apply to bind it to %s.\n",
				claim.Name, claim.Spec.VolumeName)
			continue
		}
		if err := engine.BindPending(ctx, claim); err != nil {
			return err
		}
		fmt.Fprintf(c.Stdout, "The claim %s/%s is bound to %s.\n", c.Namespace, claim.Name, claim.Spec.VolumeName)
	}
	return nil
}
