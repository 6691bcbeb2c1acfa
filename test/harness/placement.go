package harness

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

// StandbyRequest names the standbys of these volumes.
func StandbyRequest(volumes ...*Volume) (request adminapi.StandbyRequest) {
	for _, v := range volumes {
		request.Volumes = append(request.Volumes, v.ID)
	}
	return request
}

// AskStandbys calls one of the controller's methods for standbys.
func (d *Driver) AskStandbys(
	ctx context.Context, method adminapi.Method, request adminapi.StandbyRequest,
) (answer adminapi.Standbys, _ error) {
	err := d.Controller.TryAsk(ctx, method, request, &answer)
	return answer, err
}

// AwaitStandbys waits until check accepts the controller's list of the volumes' standbys, and returns that list.
func (d *Driver) AwaitStandbys(t testing.TB, check func(adminapi.Standbys) bool, volumes ...*Volume) (all adminapi.Standbys) {
	t.Helper()
	Eventually(t, func() (err error) {
		if all, err = d.AskStandbys(t.Context(), adminapi.ListStandbys, StandbyRequest(volumes...)); err == nil && !check(all) {
			err = fmt.Errorf("the controller lists %+v", all)
		}
		return err
	})
	return all
}

// AwaitSet waits until the volumes have one standby each, in one set that holds all that was synced before the call.
// The controller must report none of them as missing. It returns their node.
func (d *Driver) AwaitSet(t testing.TB, volumes ...*Volume) *Server {
	t.Helper()
	called := time.Now()
	all := d.AwaitStandbys(t, func(all adminapi.Standbys) bool {
		behind := func(c adminapi.Standby) bool {
			return !c.Whole || c.Node != all.Copies[0].Node || c.Set != all.Copies[0].Set || c.Instant.Before(called)
		}
		return len(all.Copies) == len(volumes) && len(all.Missing) == 0 && !slices.ContainsFunc(all.Copies, behind)
	}, volumes...)
	return d.NodeNamed(all.Copies[0].Node)
}

// NodeNamed returns one of the Nodes.
func (d *Driver) NodeNamed(name string) *Server {
	return d.Nodes[slices.IndexFunc(d.Nodes, func(node *Server) bool { return node.Name == name })]
}

// FromStandby returns a claim like the volume's own, for a restore of its standby on a node.
func (v *Volume) FromStandby(node *Server) Claim {
	claim := v.Claim
	claim.Name, claim.Size, claim.Node = "", v.Capacity, node
	claim.FromVolume, claim.FromSnapshot = "", "r1"+strings.TrimPrefix(v.ID, "v1")
	return claim
}

// PodWithUID is a pod that kubelet names in a publish, and that has no cgroup.
func PodWithUID(uid string) Pod {
	return Pod{Name: uid, Context: map[string]string{"csi.storage.k8s.io/pod.uid": uid}}
}

// MountIn is Mount for a given pod, on the node of the volume's claim.
func (v *Volume) MountIn(t testing.TB, pod Pod) *Target {
	t.Helper()
	Must(t, v.Stage(t.Context(), v.Node))
	return v.Publish(t, v.Node, pod)
}

// RefuseNew refuses new connections until Mend, and leaves those that stand.
func (l *Link) RefuseNew() {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.listener.Close()
	l.listener = nil
}
