package restore

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

var errAlive = errors.New("is alive")

// askLimit is for each controller, so that one that hangs leaves the next its time.
const askLimit = 30 * time.Second

// checkLost fails unless both Kubernetes and Hawser's controller have lost touch with a node.
func (o Options) checkLost(ctx context.Context, name string) error {
	node, err := kube.Find(ctx, o.API.CoreV1().Nodes(), name)
	if err != nil {
		return err
	} else if node != nil {
		switch kube.Readiness(node).Status {
		case corev1.ConditionTrue:
			return fmt.Errorf("the node %s %w: Kubernetes shows it as Ready. To move its volumes with no loss: "+
				"kubectl hawser drain %[1]s   If it has only just failed, try again in a minute", name, errAlive)
		case corev1.ConditionFalse:
			return fmt.Errorf("the node %s %w: its kubelet reports that it is not ready, so its pods may still be "+
				"writing. Repair it, or power it off and try again in a minute", name, errAlive)
		}
	}
	return o.checkSilent(ctx, name)
}

// checkSilent asks every controller, since a node that Kubernetes has lost may only lack its kubelet.
func (o Options) checkSilent(ctx context.Context, name string) error {
	installed, err := release.Find(ctx, o.API)
	if err != nil {
		return err
	}
	answered, failure := false, errors.New("none runs; hawser-operator replaces one on a lost node within a minute")
	for _, controller := range driverpod.Running(installed.Pods, driverpod.Controller, wellknown.LocalDriver) {
		var status adminapi.Status
		limited, cancel := context.WithTimeout(ctx, askLimit)
		err := o.Ask(limited, controller, adminapi.GetStatus, []adminapi.Class{}, &status)
		cancel()
		if err != nil {
			failure = err
			continue
		}
		answered = true
		if controller.Node() == name || answers(channelOf(status), name) {
			return fmt.Errorf("the node %s %w: Kubernetes has lost touch with it, but Hawser reaches it, so its pods "+
				"may still be writing. Start its kubelet, or power it off and try again", name, errAlive)
		}
	}
	if !answered {
		return fmt.Errorf("whether the node %s is lost is not known until a controller of Hawser's answers: %w",
			name, failure)
	}
	return nil
}

// answers counts a node that fails after the connection is made, as one with a bad certificate does.
func answers(nodes []adminapi.Node, name string) bool {
	for _, node := range nodes {
		if node.Name == name && (node.Problem == "" || node.Failed != adminapi.Connect) {
			return true
		}
	}
	return false
}

// forceOff lets an engine force pods off a node if lost is true. The engine asks again before it stops any pod, since
// filling volumes can take hours.
func (o Options) forceOff(engine *cutover.Engine, node string, lost bool) {
	if lost {
		engine.Lost = node
	}
	engine.BeforeStop = func(ctx context.Context, _ *cutover.Unit) error { return o.checkLost(ctx, node) }
}
