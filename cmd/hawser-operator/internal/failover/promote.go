package failover

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/events"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// attemptLimit bounds one run of a promotion, after which it is given up if the node is back, and otherwise resumed.
const attemptLimit = time.Minute

var errBack = errors.New("the node is back")

// notes is what the operator keeps in a promotion's journal.
type notes struct {
	// Heartbeat is the last one before the node was judged lost, by the node's clock.
	Heartbeat time.Time `json:"heartbeat"`
	// Claims is how many the promotion began with.
	Claims int `json:"claims"`
	// Loss says what is given up. It is empty until the standbys are sealed and found fit.
	Loss string `json:"loss,omitempty"`
}

func notesOf(u *cutover.Unit) (n notes) {
	_ = json.Unmarshal(u.Asked, &n) // with no heartbeat noted, the node counts as back
	return n
}

func (n notes) encode() json.RawMessage {
	text, _ := json.Marshal(n) // a time that the API server has accepted cannot fail
	return text
}

func wantsPromotion(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Annotations[wellknown.PromoteStandby] == "true"
}

// promoteSoon promotes in the background, so that no pod on a network store waits for it.
func (c *Controller) promoteSoon(node string, heartbeat time.Time) {
	c.alone("node "+node, func(ctx context.Context) {
		_ = wait.PollUntilContextTimeout(ctx, soon, stepLimit, true, func(ctx context.Context) (bool, error) {
			err := c.promote(ctx, node, heartbeat)
			if err != nil {
				c.events.Warn(nodeRef(node), reasonBlocked, "No standby can be promoted yet: %v", err)
			}
			return err == nil, nil
		})
	})
}

// promote begins the promotions that the claims on the lost node ask for, with the planning of kubectl hawser recover.
// Their journals are their only record.
func (c *Controller) promote(ctx context.Context, node string, heartbeat time.Time) error {
	ctx = kube.Planning(ctx) // each promotion runs in a context of its own
	asking, err := c.askingClaims(ctx, node)
	if err != nil || len(asking) == 0 {
		return err
	}
	catalog, err := recovery.ReadNode(ctx, c.client, node) // only a person may go back to a snapshot
	if err != nil {
		return err
	}
	if _, err := catalog.AddStandbys(ctx, c.standbys(node)); err != nil {
		return err
	}
	losses, err := catalog.Losses(ctx, node)
	if err != nil {
		return err
	}
	room, err := fit.Read(ctx, c.client)
	if err != nil {
		return err
	}
	for _, loss := range losses {
		silent := slices.DeleteFunc(slices.Clone(loss.Claims), func(name string) bool {
			return asking[loss.Namespace+"/"+name]
		})
		if len(silent) == len(loss.Claims) {
			continue
		}
		request := cutover.Request{
			Kind: cutover.Promote, Namespace: loss.Namespace, Node: node, Cluster: room,
			Asked: notes{Heartbeat: heartbeat, Claims: len(loss.Claims)}.encode(),
		}
		if err := c.promoteLoss(ctx, catalog, request, loss, silent); err != nil {
			c.refusePromotion(node, loss.Namespace, loss.Claims, podRefs(loss.Pods), err)
		}
	}
	return nil
}

// askingClaims returns, as NAMESPACE/NAME, the node's local claims that ask for a promotion and are not being deleted.
func (c *Controller) askingClaims(ctx context.Context, node string) (map[string]bool, error) {
	local, err := cutover.LocalClaims(ctx, c.client, node)
	asking := map[string]bool{}
	for namespace, names := range local {
		for _, name := range names {
			claim, err := kube.Find(ctx, c.client.Claims(namespace), name)
			if err != nil {
				return nil, err
			} else if claim != nil && wantsPromotion(claim) && claim.DeletionTimestamp == nil {
				asking[namespace+"/"+name] = true
			}
		}
	}
	return asking, err
}

// promoteLoss begins one pod's promotion, unless one is under way. silent are its claims that do not ask for one.
func (c *Controller) promoteLoss(
	ctx context.Context, catalog *recovery.Catalog, request cutover.Request, loss recovery.Loss, silent []string,
) error {
	engine := c.engine(request.Node)
	if unit, err := engine.Find(ctx, loss.Namespace, loss.Claims...); unit != nil || err != nil {
		return err
	} else if len(silent) > 0 {
		return fmt.Errorf("the claim %s of the same pod lacks the annotation %s", silent[0], wellknown.PromoteStandby)
	} else if err := cmp.Or(checkPods(loss), c.checkNoCommand(ctx, loss.Namespace, loss.Claims)); err != nil {
		return err
	}
	choice, err := catalog.Choose(ctx, loss.Namespace, loss.Claims, recovery.Criteria{})
	if errors.Is(err, recovery.ErrNoCopy) || errors.Is(err, recovery.ErrNoInstant) {
		return errors.New("no node that answers has whole standbys of them all, as one instant")
	} else if err != nil {
		return err
	}
	if err := c.checkLag(catalog.Now.Sub(choice.Picks[0].Point.Time)); err != nil {
		return err
	}
	job, err := catalog.Plan(ctx, engine, request, choice.Picks, "")
	if err == nil {
		c.drive(job.Unit)
	}
	return err
}

func (c *Controller) checkLag(lag time.Duration) error {
	if lag > c.MaxLag {
		return fmt.Errorf("the standbys lag by more than failover.maxStandbyLag, which is %v", c.MaxLag)
	}
	return nil
}

// checkPods refuses a pod whose old self could go on writing to anything that its replacement gets.
func checkPods(loss recovery.Loss) error {
	for i := range loss.Pods {
		pod := &loss.Pods[i]
		if why := obstacle(pod); why != "" {
			return fmt.Errorf("the pod %s stays, since %s", pod.Name, why)
		}
		for _, v := range pod.Spec.Volumes {
			if claim := v.PersistentVolumeClaim; claim != nil && !slices.Contains(loss.Claims, claim.ClaimName) {
				return fmt.Errorf("the claim %s of the pod %s is not one of the node's local volumes",
					claim.ClaimName, pod.Name)
			}
		}
	}
	if len(loss.Others) > 0 {
		return fmt.Errorf("the claim %s of the same workload is not one of the node's local volumes", loss.Others[0])
	}
	return nil
}

// checkNoCommand refuses claims on which a person's command has begun. The operator cannot read its journal.
func (c *Controller) checkNoCommand(ctx context.Context, namespace string, names []string) error {
	if name, err := recovery.ImportFor(ctx, c.client, namespace, names); err != nil {
		return err
	} else if name != "" {
		return fmt.Errorf("a command is giving them new volumes, from the VolumeSnapshot %s", name)
	}
	drafts := metav1.ListOptions{LabelSelector: wellknown.NameLabel + "=" + mover.Name}
	claims, err := kube.List[corev1.PersistentVolumeClaim](ctx, c.client.Claims(namespace), drafts)
	for _, claim := range claims {
		if of := mover.ClaimOf(claim.Name, nil); of != claim.Name && slices.Contains(names, of) {
			return fmt.Errorf("a command is giving them new volumes, through the claim %s", claim.Name)
		}
	}
	return err
}

func (c *Controller) standbys(lost string) recovery.Standbys {
	return recovery.Standbys{API: c.client, Namespace: c.Namespace, Ask: c.Ask, Lost: lost}
}

// engine promotes the standbys of a lost node's volumes.
func (c *Controller) engine(node string) *cutover.Engine {
	engine := &cutover.Engine{
		API: c.client, Stdout: logWriter{}, Stderr: logWriter{}, Command: "kubectl hawser recover " + node,
		Home: wellknown.PromotionsNamespace, Evict: true, Lost: node,
		BeforeStop: c.checkStillLost,
		Alone: func(ctx context.Context, u *cutover.Unit) error {
			return c.checkNoCommand(ctx, u.Namespace, u.Claims())
		},
	}
	c.standbys(node).Promote(engine, recovery.Sealing{
		IfCutOff: true, MaxLag: c.MaxLag, Judge: c.judge,
		Sealed: func(ctx context.Context, u *cutover.Unit, loss string) {
			if n := notesOf(u); n.Loss == "" {
				n.Loss = loss
				u.Asked = n.encode()
				_ = u.Save(ctx) // or else the next attempt judges the standbys again
				c.reportUnit(ctx, u, reasonPromoting, "%s", loss)
			}
		},
	})
	engine.LastPass = c.checkStillLost
	return engine
}

// judge refuses a sealed standby that only a person may promote. It does so once, since the lag grows while the
// promotion runs, and the loss does not. The standby's node checks no standby that was sealed already.
func (c *Controller) judge(u *cutover.Unit, standby adminapi.Standby) error {
	switch {
	case notesOf(u).Loss != "":
		return nil
	case standby.Diverged:
		return fmt.Errorf("the volume %s went on without its standby, so either may have the right data", standby.Volume)
	case standby.LagInDoubt:
		return errors.New("their lag is in doubt, since their node has booted")
	}
	return c.checkLag(standby.Lag)
}

// checkStillLost returns errBack if the node has renewed its lease since it was judged lost, even if it is lost again:
// its pods may have run in between. That needs no clock, and nothing that only an earlier leader has seen.
func (c *Controller) checkStillLost(ctx context.Context, u *cutover.Unit) error {
	beats, err := c.readHeartbeats(ctx)
	if renewed := beats[u.Node].renewed; !renewed.IsZero() && !renewed.Equal(notesOf(u).Heartbeat) {
		return errBack
	} else if err != nil || !c.answers(u.Node) {
		return err
	}
	node, err := kube.Find(ctx, c.client.CoreV1().Nodes(), u.Node)
	if node == nil {
		return err
	} else if _, lost := unreachableSince(node); !lost {
		return errBack
	}
	return nil
}

// mayGoOn is asked before each attempt.
func (c *Controller) mayGoOn(ctx context.Context, u *cutover.Unit) error {
	if len(u.Members) < notesOf(u).Claims { // the pod would start on some promoted volumes and some others
		return errors.New("another claim of the pod was made again on another volume; see to that one, and then run: " +
			u.Command + " --apply")
	} else if u.Copied {
		return nil
	}
	return c.checkStillLost(ctx, u)
}

// drive runs a promotion in the background, unless this program is doing so already.
func (c *Controller) drive(u *cutover.Unit) {
	c.alone(u.Namespace+"/"+u.Claims()[0], func(ctx context.Context) {
		attempt, cancel := context.WithTimeout(ctx, attemptLimit)
		defer cancel()
		if u.Begun() { // the last attempt may have gone on since the journal was read
			if u, _ = c.engine(u.Node).Find(attempt, u.Namespace, u.Claims()...); u == nil {
				return
			}
		}
		users, _ := u.Users(attempt) // only for the events and the metric
		err := c.mayGoOn(attempt, u)
		if err == nil {
			err = u.Run(attempt)
		}
		if err == nil {
			c.metrics.moved.Add(float64(len(users)))
			c.reportUnit(attempt, u, reasonPromoted, "The claims have their standbys as their volumes. %s", notesOf(u).Loss)
		} else if ctx.Err() == nil {
			c.settleFailure(ctx, u, podRefs(users), err)
		}
	})
}

// settleFailure gives up a promotion that was refused, or whose node is back while no pod has the new volumes yet.
// The old volumes have every write. Any other promotion is left for resumePromotions.
func (c *Controller) settleFailure(
	ctx context.Context, u *cutover.Unit, pods []*corev1.ObjectReference, failure error,
) {
	ctx, cancel := context.WithTimeout(ctx, attemptLimit)
	defer cancel()
	cause, _, _ := strings.Cut(failure.Error(), "\n")
	back := errors.Is(c.checkStillLost(ctx, u), errBack)
	if back {
		u.Lost, cause = "", errBack.Error()
	}
	refused := notesOf(u).Loss == "" && errors.Is(failure, recovery.ErrNotSealed)
	if !u.Begun() || !u.Copied && (back || refused) {
		if u.Begun() {
			failure = u.Abort(ctx)
		}
		if !u.Begun() {
			c.refusePromotion(u.Node, u.Namespace, u.Claims(), pods, errors.New(cause))
			return
		}
	}
	c.reportUnit(ctx, u, reasonBlocked, "The promotion is unfinished, and will be resumed: %v", failure)
}

// resumePromotions goes on with those that an earlier attempt or an earlier leader left, until ctx ends.
func (c *Controller) resumePromotions(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, stepLimit)
		defer cancel()
		units, err := c.engine("").Underway(ctx, "")
		if err != nil {
			klog.ErrorS(err, "Could not list the promotions")
		}
		for _, u := range units {
			c.drive(u)
		}
	}, probeEvery)
}

func (c *Controller) refusePromotion(
	node, namespace string, claims []string, pods []*corev1.ObjectReference, why error,
) {
	for _, about := range append(pods, nodeRef(node)) {
		c.events.Warn(about, reasonSkipped, "The standbys of %s/%s are not promoted: %v. If the node is lost, see: "+
			"kubectl hawser recover %s", namespace, strings.Join(claims, ","), why, node)
	}
}

// reportUnit records an event on the lost node and on each claim.
func (c *Controller) reportUnit(ctx context.Context, u *cutover.Unit, reason, format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	c.events.Warn(nodeRef(u.Node), reason, "%s/%s: %s", u.Namespace, strings.Join(u.Claims(), ","), text)
	for _, name := range u.Claims() {
		if claim, _ := kube.Find(ctx, c.client.Claims(u.Namespace), name); claim != nil {
			c.events.Warn(&corev1.ObjectReference{
				APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: u.Namespace, Name: name, UID: claim.UID,
			}, reason, "%s", text)
		}
	}
}

// nodeRef gives the name as the UID, as kubelet does, so that kubectl describe finds the event.
func nodeRef(name string) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: types.UID(name)}
}

func podRefs(pods []corev1.Pod) (refs []*corev1.ObjectReference) {
	for i := range pods {
		refs = append(refs, events.Pod(&pods[i]))
	}
	return refs
}

// logWriter logs what the engine would print.
type logWriter struct{}

func (logWriter) Write(text []byte) (int, error) {
	klog.Info(strings.TrimSpace(string(text)))
	return len(text), nil
}
