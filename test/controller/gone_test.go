package controller

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/harness"
)

// kubernetes is an API server that the controller reaches as a pod does.
type kubernetes struct {
	*fakeapi.Server
	// failure, unless nil, is the answer to every request.
	failure atomic.Pointer[apierrors.StatusError]
}

// withKubernetes gives the Setup's controller an API server that has a Node for each node.
func withKubernetes(t *testing.T, s *harness.Setup) *kubernetes {
	t.Helper()
	api := &kubernetes{Server: fakeapi.New(t)}
	for i := range s.Nodes {
		api.Set(fmt.Sprint("nodes/node", i+1), "{}")
	}
	api.Before = func(r fakeapi.Request) error {
		if r.HTTP.Header.Get("Authorization") != "Bearer token" {
			return apierrors.NewUnauthorized("no token")
		} else if failure := api.failure.Load(); failure != nil {
			return failure
		}
		return nil
	}
	s.Controller = new(harness.InPod(t, api.Server))
	return api
}

func TestDeletedNodesVolumesDeleteAndItsDiskStays(t *testing.T) {
	for name, restart := range map[string]bool{"known to the controller": false, "unknown to it": true} {
		t.Run(name, func(t *testing.T) {
			s := setup(t, 2)
			api := withKubernetes(t, &s)
			c := start(t, s)
			lost := c.belongings(c.b)
			c.kill(c.b)
			before := c.fingerprint(c.b)
			api.Remove("nodes/" + c.b.Name)
			if restart {
				c.Controller.Restart(t)
				c.AwaitNodes(t, c.a)
			}

			_, err := c.Create(c.once, harness.Claim{Node: c.b})
			harness.WantCode(t, err, codes.ResourceExhausted)
			wantAll(t, codes.NotFound, c.uses(c.bounded(), lost))
			wantAll(t, codes.OK, c.deletes(c.bounded(), lost))

			api.Set("nodes/"+c.b.Name, "{}")
			c.revive(c.b)
			want := sorted(lost.volume.ID, lost.snapshot, lost.group.GetSnapshots()[0].GetSnapshotId())
			if got := idsOn(c.b, c.inventory().Items); !slices.Equal(got, want) {
				t.Errorf("the inventory has %q, want %q", got, want)
			}
			if after := c.fingerprint(c.b); after != before {
				t.Errorf("the disk held\n%s\nand now holds\n%s", before, after)
			}
			c.want(lost.volume, c.b, "kept")
			wantAll(t, codes.OK, c.deletes(t.Context(), lost))
			c.WantNoLeftovers(t)
		})
	}
}

func TestNodeIsNotGoneUnlessKubernetesSaysSo(t *testing.T) {
	s := setup(t, 2)
	api := withKubernetes(t, &s)
	c := start(t, s)
	kept := c.belongings(c.b)
	c.kill(c.b)
	c.wantUnavailable(kept)

	api.failure.Store(apierrors.NewServiceUnavailable("etcd is down"))
	api.Remove("nodes/" + c.b.Name)
	c.wantUnavailable(kept)

	api.failure.Store(apierrors.NewForbidden(schema.GroupResource{Resource: "nodes"}, "", errors.New("no such rule")))
	c.Controller.Restart(t)
	c.AwaitNodes(t, c.a)
	c.wantUnavailable(kept)

	api.Set("nodes/"+c.b.Name, "{}")
	api.failure.Store(nil)
	c.wantUnavailable(kept)
	c.revive(c.b)
}

// A Node can be deleted while its server runs, and kubelet then registers it again.
func TestLivingNodeIsServedThoughItsNodeIsDeleted(t *testing.T) {
	s := setup(t, 2)
	api := withKubernetes(t, &s)
	c := start(t, s)
	doomed := c.belongings(c.b)
	api.Remove("nodes/" + c.b.Name)
	wantAll(t, codes.OK, c.deletes(c.once, doomed))
	c.WantNoLeftovers(t)
}

// An OK for a node that has come and gone again would leave its volume on the disk.
func TestNodeThatReturnedIsNoLongerGone(t *testing.T) {
	s := setup(t, 2)
	api := withKubernetes(t, &s)
	c := start(t, s)
	kept := c.belongings(c.b)
	c.kill(c.b)
	api.Remove("nodes/" + c.b.Name)
	harness.WantCode(t, second(kept.volume.Snapshot(c.once, "")), codes.NotFound)
	api.Set("nodes/"+c.b.Name, "{}")
	wantAll(t, codes.Unavailable, c.deletes(c.bounded(), kept))
	c.revive(c.b)
}

// The Node of the old name is gone, but the disk is on a node that is merely down.
func TestRenamedNodeThatIsDownKeepsItsVolumes(t *testing.T) {
	s := setup(t, 2)
	api := withKubernetes(t, &s)
	c := start(t, s)
	v := c.written(c.b, "kept")
	api.Remove("nodes/" + c.b.Name)
	c.b.Name, c.b.NodeID = "renamed", ""
	api.Set("nodes/renamed", "{}")
	api.pin("pv", v, topologyKey, "renamed")
	c.b.Restart(t)
	c.AwaitNodes(t)
	c.kill(c.b)
	harness.WantCode(t, v.Delete(c.once), codes.Unavailable)
	c.revive(c.b)
	harness.Must(t, v.Delete(c.once))
	c.WantNoLeftovers(t)
}
