// Package drain moves the local volumes off a living node, with one cutover for each pod.
//
// It keeps no journal of its own. What remains to do is whatever is still on the node.
package drain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/move"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// cordonKey is on a node that a drain has cordoned, so that giving up undoes no one else's cordon.
const cordonKey = "csi.hawser.io/cordoned-by-drain"

// Command is one run of kubectl hawser drain.
type Command struct {
	API           kube.Client
	Ask           release.Asker
	Node          string
	ToNode, Class string
	move.Pods
	Apply, Abort, OverrideBudget, DeleteEmptyDirs, AllowPlaintext bool

	Stdout, Stderr io.Writer
	// Terminal means that Stderr can redraw a line.
	Terminal bool
}

// drain is the state of a running Command.
type drain struct {
	Command
	engine   *cutover.Engine
	handover handover
	// chosen has the node that the plan gave each claim, by namespace/name.
	chosen map[string]string
}

// Run plans the drain, makes it, or gives it up.
func (c Command) Run(ctx context.Context) error {
	d := &drain{Command: c, chosen: map[string]string{}}
	d.engine = &cutover.Engine{
		API: c.API, Stdout: c.Stdout, Stderr: c.Stderr, Terminal: c.Terminal, Command: d.command(),
		Evict: true, OverrideBudget: c.OverrideBudget, DeleteEmptyDirs: c.DeleteEmptyDirs,
		Copier: &d.Pods, BeforeStop: d.beforeStop,
		Prepare: d.handover.prepare, LastPass: d.handover.lastPass, Cleanup: d.handover.cleanup,
	}
	node, err := kube.Get(ctx, c.API.CoreV1().Nodes(), c.Node)
	if err != nil {
		return fmt.Errorf("%w; see kubectl get nodes, or for one that is lost: kubectl hawser recover", err)
	} else if c.ToNode == c.Node {
		return errors.New("give --to-node another node than the one that is drained")
	}
	d.handover.API, d.handover.Ask = c.API, c.Ask
	if err := d.handover.open(ctx); err != nil && !c.Abort {
		fmt.Fprintf(c.Stderr, "No volume moves through a standby, so a pod may be down longer: %v\n", err)
	}
	underway, err := d.underway(ctx)
	if err != nil {
		return err
	} else if c.Abort {
		return d.abort(ctx, underway)
	}
	for _, u := range underway { // first, since its pod may be down
		if err := u.Describe(ctx); err != nil {
			return err
		} else if !c.Apply {
			continue
		}
		if err := d.move(ctx, u); err != nil {
			return err
		}
	}
	if err := d.survey(ctx, node, underway); err != nil {
		return err
	} else if !c.Apply {
		fmt.Fprintln(c.Stdout, cutover.NothingChanged)
		return nil
	}
	return d.moveAll(ctx)
}

// command has the flags with which another run would do the same.
func (d *drain) command() string {
	command := "kubectl hawser drain " + d.Node
	for _, flag := range [][2]string{{"to-node", d.ToNode}, {"to-class", d.Class}} {
		if flag[1] != "" {
			command += " --" + flag[0] + " " + flag[1]
		}
	}
	if d.AllowPlaintext {
		command += " --allow-plaintext"
	}
	return command + cutover.EmptyDirFlag(d.DeleteEmptyDirs) + d.Flags()
}

// underway returns this node's units. A tenant can write a journal, so only its volumes show that it is about this node.
func (d *drain) underway(ctx context.Context) (units []*cutover.Unit, _ error) {
	volumes, err := cutover.LocalVolumes(ctx, d.API, d.Node)
	byNamespace := map[string][]string{}
	for _, pv := range volumes {
		if ref := pv.Spec.ClaimRef; ref != nil {
			byNamespace[ref.Namespace] = append(byNamespace[ref.Namespace], pv.Name)
		}
	}
	for _, namespace := range slices.Sorted(maps.Keys(byNamespace)) {
		all, err := d.engine.Underway(ctx, namespace)
		if err != nil {
			return nil, err
		}
		foreign := func(m *cutover.Member) bool { // a drain gives a claim nothing but its own data
			return !slices.Contains(byNamespace[namespace], m.From.Volume) ||
				m.Empty || m.Back || m.Source != nil && !m.Late
		}
		units = append(units, slices.DeleteFunc(all, func(u *cutover.Unit) bool {
			return u.Kind != cutover.Drain || u.Node != d.Node || slices.ContainsFunc(u.Members, foreign)
		})...)
	}
	return units, err
}

func (d *drain) moveAll(ctx context.Context) error {
	if err := d.cordon(ctx); err != nil {
		return err
	}
	for {
		u, err := d.next(ctx)
		if err != nil {
			return fmt.Errorf("%w\nThe drain is unfinished, and no pod waits for it. Go on with: %s --apply",
				err, d.command())
		} else if u == nil {
			break
		} else if err := d.move(ctx, u); err != nil {
			return err
		}
	}
	// The cordon is now the person's to end.
	done := kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{cordonKey: nil}}}
	if _, err := kube.MergePatch(ctx, d.API.CoreV1().Nodes(), d.Node, done); err != nil {
		return err
	}
	data, err := d.whereTheDataIs(ctx)
	if err == nil {
		fmt.Fprintf(d.Stdout, "%s is cordoned, and no lasting claim needs its local volumes.%s To go back, run kubectl uncordon "+
			"%[1]s and then each pod's command above, which kubectl hawser orphans also gives. To evict the other pods: "+
			"kubectl drain %[1]s --ignore-daemonsets\n", d.Node, data)
	}
	return err
}

// move takes one unit off the node, and waits for the replacements of its pods.
func (d *drain) move(ctx context.Context, u *cutover.Unit) error {
	pods, err := d.podsToAwait(ctx, u)
	if err = cmp.Or(err, d.cordon(ctx)); err != nil {
		return err
	}
	if err = u.Run(ctx); errors.Is(err, cutover.ErrPassFailed) { // the pod has its old volumes back, and needs the node
		note, cordonErr := d.uncordon(ctx)
		fmt.Fprintln(d.Stderr, note)
		return errors.Join(cordonErr, err)
	} else if err != nil {
		return err
	}
	if d.OverrideBudget { // other replicas may be down for good
		err = workload.AwaitReplaced(ctx, d.API, pods, u.Say)
	} else {
		err = workload.AwaitWhole(ctx, d.API, pods, u.Say)
	}
	if err != nil {
		return fmt.Errorf("%w\nThe drain is unfinished. %s Go on with: %s --apply", err, u.WhereTheDataIs(), d.command())
	}
	return nil
}

// podsToAwait returns the pods whose replacements must become ready. A pod that is broken already is not among them.
func (d *drain) podsToAwait(ctx context.Context, u *cutover.Unit) ([]corev1.Pod, error) {
	groups, err := workload.Groups(ctx, d.API, u.Namespace, u.Claims())
	var pods []corev1.Pod
	for _, group := range groups {
		pods = append(pods, group.Pods...)
	}
	if err == nil && len(pods) == 0 && u.Begun() { // an earlier run may have evicted it
		return workload.PodsOf(ctx, d.API, u.Namespace, u.Claims()[0])
	}
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool {
		evicted := u.Begun() && (pod.DeletionTimestamp != nil || pod.Spec.NodeName == "")
		return !workload.IsReady(&pod) && !evicted
	}), err
}

// beforeStop looks at the replicas last, since filling a standby can take hours.
func (d *drain) beforeStop(ctx context.Context, u *cutover.Unit) error {
	if err := d.handover.catchUp(ctx, u); err != nil {
		return err
	}
	return d.awaitReplicas(ctx, u)
}

// awaitReplicas keeps a pod that serves from being stopped while another replica is down, with or without a budget.
func (d *drain) awaitReplicas(ctx context.Context, u *cutover.Unit) error {
	users, err := u.Users(ctx)
	if err != nil || d.OverrideBudget {
		return err
	}
	serving := slices.DeleteFunc(users, func(pod corev1.Pod) bool { return !workload.IsReady(&pod) })
	return workload.AwaitWhole(ctx, d.API, serving, u.Say)
}

func (d *drain) abort(ctx context.Context, underway []*cutover.Unit) error {
	for _, u := range underway {
		if err := u.Abort(ctx); err != nil {
			return err
		}
	}
	note, err := d.uncordon(ctx)
	if err != nil {
		return err
	}
	data, err := d.whereTheDataIs(ctx)
	if err == nil {
		fmt.Fprintf(d.Stdout, "No drain is under way. %s What has moved stays where it is.%s\n", note, data)
	}
	return err
}

// whereTheDataIs names the volumes of the claims that are on the node, or that a drain has taken off it.
func (d *drain) whereTheDataIs(ctx context.Context) (string, error) {
	volumes, err := cutover.LocalVolumes(ctx, d.API, d.Node)
	var names []string
	for _, pv := range volumes {
		ref := pv.Spec.ClaimRef
		if left, _ := cutover.LeftOf(&pv); ref == nil || left.By != cutover.Drain && pv.Status.Phase != corev1.VolumeBound {
			continue
		}
		claim, err := kube.Find(ctx, d.API.Claims(ref.Namespace), ref.Name)
		if err != nil {
			return "", err
		} else if claim != nil && claim.Spec.VolumeName != "" && !slices.Contains(names, claim.Spec.VolumeName) {
			names = append(names, claim.Spec.VolumeName)
		}
	}
	if len(names) == 0 {
		return "", err
	}
	return " " + cutover.DataIsOn(names), err
}

func (d *drain) cordon(ctx context.Context) error {
	return kube.Edit(ctx, d.API.CoreV1().Nodes(), d.Node, func(node *corev1.Node) error {
		if !node.Spec.Unschedulable {
			node.Spec.Unschedulable = true
			metav1.SetMetaDataAnnotation(&node.ObjectMeta, cordonKey, "true")
		}
		return nil
	})
}

// uncordon undoes a drain's own cordon, and says how that leaves the node.
func (d *drain) uncordon(ctx context.Context) (note string, err error) {
	err = kube.Edit(ctx, d.API.CoreV1().Nodes(), d.Node, func(node *corev1.Node) error {
		node.Spec.Unschedulable = node.Spec.Unschedulable && node.Annotations[cordonKey] == ""
		delete(node.Annotations, cordonKey)
		note = d.Node + " is not cordoned."
		if node.Spec.Unschedulable {
			note = "No pod can start on its volumes there until: kubectl uncordon " + d.Node + "  "
		}
		return nil
	})
	return note, err
}

func qualified(namespace string, claims ...string) string {
	return namespace + "/" + strings.Join(claims, ",")
}
