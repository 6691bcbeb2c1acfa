package route

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// Surveyor reads backup targets, through a node if the controller does not have them.
type Surveyor struct {
	*Router
	// turn picks the node. It stays the same, so that claims share that node's listings, until the node fails or sees
	// nothing: its way to the target may be broken, or the target's path may not be mounted there.
	turn atomic.Uint32
}

// Survey says what a target holds of a namespace.
func (s *Surveyor) Survey(ctx context.Context, req backup.SurveyRequest) (backup.Survey, error) {
	if s.Targets.Check(req.Target) == nil || !s.hasLocalStores() {
		return s.Targets.Survey(ctx, req)
	}
	all := s.Nodes.Census(ctx)
	if len(all.Living) == 0 {
		return backup.Survey{}, cmp.Or(cmp.Or(all.Silent...), fault.Unavailable.Errorf("the controller has no nodes"))
	}
	nodes := slices.SortedFunc(slices.Values(all.Living), func(a, b *peers.Node) int {
		return cmp.Compare(a.Name, b.Name)
	})
	turn := s.turn.Load()
	survey, err := peers.Ask[backup.Survey](ctx, nodes[turn%uint32(len(nodes))], adminapi.SurveyBackups, req)
	if err != nil || len(survey.Oldest) == 0 && !survey.Confirmed {
		s.turn.CompareAndSwap(turn, turn+1)
	}
	if hasCode(err, codes.InvalidArgument, fault.Invalid) {
		err = fault.Invalid.Errorf("%w", err)
	}
	return survey, err
}
