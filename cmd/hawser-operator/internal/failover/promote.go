package failover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/events"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// attemptLimit bounds one run of a promotion, after which it is given up if the node is back, and otherwise resumed.
const attemptLimit = time.Minute

var errBack = errors.New("the node is back")

func wantsPromotion(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Annotations[wellknown.PromoteStandby] == "true"
}

// promoteSoon promotes in the background, so that no pod on a network store waits for it.
func (c *Controller) promoteSoon(node string) {
	c.alone("node "+node, func(ctx context.Context) {
		_ = wait.PollUntilContextTimeout(ctx, soon, stepLimit, true, func(ctx context.Context) (bool, error) {
			err := c.promote(ctx, node)
			if err != nil {
				c.events.Warn(nodeRef(node), reasonBlocked, "No standby can be promoted yet: %v", err)
			}
			return err == nil, nil
		})
	})
}

// promote begins the promotions that the claims on the lost node ask for, with the planning of kubectl hawser recover.
// Their journals are their only record.
func (c *Controller) promote(ctx context.Context, node string) error {
	asking, err := c.askingClaims(ctx, node)
	if err != nil || len(asking) == 0 {
		return err
	}
	catalog, err := recovery.Read(ctx, c.client, nil)
	if err != nil {
		return err
	}
	catalog.Points = nil // only a person may go back to a snapshot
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
		if err := c.promoteLoss(ctx, node, catalog, room, loss, silent); err != nil {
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
	ctx context.Context, node string, catalog *recovery.Catalog, room *fit.Cluster, loss recovery.Loss, silent []string,
) error {
	engine := c.engine(node)
	if unit, err := engine.Find(ctx, loss.Namespace, loss.Claims...); unit != nil || err != nil {
		return err
	} else if len(silent) > 0 {
		return fmt.Errorf("the claim %s of the same pod lacks the annotation %s", silent[0], wellknown.PromoteStandby)
	} else if err := c.checkPods(ctx, loss); err != nil {
		return err
	}
	choice, err := catalog.Choose(ctx, loss.Namespace, loss.Claims, recovery.Criteria{})
	if errors.Is(err, recovery.ErrNoCopy) || errors.Is(err, recovery.ErrNoInstant) {
		return errors.New("no node that answers has whole standbys of them all, as one instant")
	} else if err != nil {
		return err
	}
	if lag := catalog.Now.Sub(choice.Picks[0].Point.Time); lag > c.MaxLag {
		return fmt.Errorf("the standbys lag by more than failover.maxStandbyLag, which is %v", c.MaxLag)
	}
	request := cutover.Request{Kind: cutover.Promote, Namespace: loss.Namespace, Node: node, Cluster: room}
	job, err := catalog.Plan(ctx, engine, request, choice.Picks, "")
	if err == nil {
		c.drive(job.Unit)
	}
	return err
}

// checkPods refuses a pod whose old self could go on writing to anything that its replacement gets.
func (c *Controller) checkPods(ctx context.Context, loss recovery.Loss) error {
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
	// A person's move or recovery may have begun, and may be waiting for the node.
	claims, err := kube.All[corev1.PersistentVolumeClaim](ctx, c.client.Claims(loss.Namespace))
	for _, claim := range claims {
		if of := mover.ClaimOf(claim.Name, nil); of != claim.Name && slices.Contains(loss.Claims, of) &&
			claim.Labels[wellknown.NameLabel] == mover.Name {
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
		BeforeStop: func(ctx context.Context, _ *cutover.Unit) error { return c.checkStillLost(ctx, node) },
	}
	c.standbys(node).Promote(engine, recovery.Sealing{
		IfCutOff: true, MaxLag: c.MaxLag,
		Sealed: func(ctx context.Context, u *cutover.Unit, loss string) {
			u.Asked, _ = json.Marshal(loss) // a string cannot fail
			c.reportUnit(ctx, u, reasonPromoting, "%s", loss)
		},
	})
	return engine
}

func (c *Controller) checkStillLost(ctx context.Context, name string) error {
	beats, err := c.readHeartbeats(ctx)
	if err != nil || c.vanished(name) {
		return err
	}
	node, err := kube.Find(ctx, c.client.CoreV1().Nodes(), name)
	if node == nil {
		return err
	} else if _, lost := unreachableSince(node); !lost || !beats[name].silent() {
		return errBack
	}
	return nil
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
		err := u.Run(attempt)
		if err == nil {
			c.metrics.moved.Add(float64(len(users)))
			var loss string
			_ = json.Unmarshal(u.Asked, &loss) // without it, the event of the sealing still says what is given up
			c.reportUnit(attempt, u, reasonPromoted, "The claims have their standbys as their volumes. %s", loss)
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
	back := errors.Is(c.checkStillLost(ctx, u.Node), errBack)
	if back {
		u.Lost, cause = "", errBack.Error()
	}
	held := slices.ContainsFunc(u.Members, func(m *cutover.Member) bool { return m.Locked })
	if !u.Begun() || !u.Copied && (back || !held && errors.Is(failure, recovery.ErrNotSealed)) {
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
