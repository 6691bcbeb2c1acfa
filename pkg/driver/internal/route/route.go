// Package route passes a controller's calls on local stores to the nodes that have the data.
//
// Each service here wraps the controller's own handlers, which keep the calls on network stores and the requests
// that name no store. A node runs those same handlers.
//
// A node that does not answer makes its calls Unavailable. Only Kubernetes can say that it is gone for good.
package route

import (
	"cmp"
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/driver/internal/backups"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/placement"
)

// Router chooses nodes. It stores nothing: what it remembers only saves a search.
type Router struct {
	Catalog *catalog.Catalog
	Targets *backups.Targets
	Nodes   *peers.Nodes
	Placer  *placement.Placer
	// NodeName is the controller's own --node-id.
	NodeName string
	// ServiceAccountDir has a pod's token and ca.crt. If it is empty, no node is ever taken to be gone.
	ServiceAccountDir string

	searches flight.Group[located]
	listings flight.Group[affinities]
	found    memo[located]
	placer   placer
	// uploaders has the node of each recent backup, by the backup's id.
	uploaders memo[*peers.Node]
	// slowStores has the questions about capacity that have outlasted their callers.
	slowStores flight.Group[int64]
}

// handler is the controller's own handler of a call.
type handler[Q, A any] func(context.Context, *Q) (*A, error)

// forward makes the call that ctx belongs to on a node.
func forward[A, Q any](ctx context.Context, node *peers.Node, req *Q) (*A, error) {
	method, _ := grpc.Method(ctx)
	reply := new(A)
	return reply, node.Invoke(ctx, method, req, reply)
}

// serve runs a call on a node, or with no node on the controller.
func serve[Q, A any](ctx context.Context, node *peers.Node, req *Q, own handler[Q, A]) (*A, error) {
	if node == nil {
		return own(ctx, req)
	}
	return forward[A](ctx, node, req)
}

// byID runs a call where its volume, snapshot or group is.
func byID[Q, A any](ctx context.Context, r *Router, kind csiid.Kind, id string, req *Q, own handler[Q, A]) (*A, error) {
	node, err := r.locate(ctx, kind, id)
	if err != nil {
		return nil, err
	}
	return serve(ctx, node, req, own)
}

// orEmpty is for the calls that succeed when their subject does not exist.
func orEmpty[A any](reply *A, err error) (*A, error) {
	if fault.Of(err) == fault.NotFound {
		return new(A), nil
	}
	return reply, err
}

// hasCode tests an error that a node gives with a code, and the controller with a kind.
func hasCode(err error, code codes.Code, kind fault.Kind) bool {
	return status.Code(err) == code || fault.Of(err) == kind
}

// hasLocalStores is false of a controller that needs its nodes only for freezes and status.
func (r *Router) hasLocalStores() bool { return len(r.Catalog.Local().Stores) > 0 }

// each visits the nodes, a few at a time, and returns an error for each.
func each[N any](nodes []N, visit func(int, N) error) []error {
	errs := make([]error, len(nodes))
	var visits errgroup.Group
	visits.SetLimit(peers.AsksAtOnce)
	for i, node := range nodes {
		visits.Go(func() error {
			errs[i] = flight.Guard(func() error { return visit(i, node) })
			return nil
		})
	}
	_ = visits.Wait()
	return errs
}

// Collect joins a list from every node. It fails if any node does: a partial list would look like deleted volumes.
// A nil Router has no nodes.
func Collect[T any](ctx context.Context, r *Router, list func(csi.ControllerClient) ([]T, error)) ([]T, error) {
	if r == nil || !r.hasLocalStores() {
		return nil, nil
	}
	nodes := r.Nodes.Census(ctx)
	if len(nodes.Silent) > 0 {
		return nil, nodes.Silent[0]
	}
	lists := make([][]T, len(nodes.Living))
	errs := each(nodes.Living, func(i int, node *peers.Node) (err error) {
		lists[i], err = list(csi.NewControllerClient(node))
		return err
	})
	return slices.Concat(lists...), cmp.Or(errs...)
}
