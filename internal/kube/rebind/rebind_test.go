package rebind

import (
	"context"
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func TestAClaimThatIsMadeAgainNamesItsFormerUIDsOnce(t *testing.T) {
	claim := &corev1.PersistentVolumeClaim{}
	for _, uid := range []types.UID{"first", "second"} {
		claim.UID = uid
		c := Claim{State: &State{Saved: claim}}
		claim = c.withSavedMetadata(c.withSavedMetadata(&corev1.PersistentVolumeClaim{}))
	}
	if got := claim.Annotations[mover.FormerUIDs]; got != "first,second" {
		t.Errorf("after two moves they are %q", got)
	}
}

func TestWaitingForAPersonListsThePodsOnce(t *testing.T) {
	server := fakeapi.New(t, `{kind: Pod, metadata: {namespace: ns, name: db},
		spec: {nodeName: n1, volumes: [{persistentVolumeClaim: {claimName: data}}]}}`)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	requests := map[string]int{}
	server.Before = func(r fakeapi.Request) error {
		if r.Resource == "pods" {
			requests[r.Verb]++
		}
		if requests["list"]+requests["get"] == 3 {
			stop()
		}
		return nil
	}
	c := Claim{Client: server.Client(), Namespace: "ns", Name: "data", Report: t.Logf}
	if err := c.AwaitUnused(ctx); !errors.Is(err, context.Canceled) || requests["list"] != 1 {
		t.Errorf("got %v after the requests %v", err, requests)
	}
}
