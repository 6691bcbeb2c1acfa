package volumes

import (
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
)

// sharePods are the pods, on any node, that write to volumes of a store of shares.
type sharePods struct{ networkWriters }

func (w networkWriters) Pods() backends.Pods {
	if w.store.Traits.ShareType == "" {
		return backends.PodsOf(nil)
	}
	return sharePods{w}
}

func (p sharePods) Include(pods bool) { *p.withPods = pods }

// Flush takes only the first step of a pause.
func (p sharePods) Flush() error {
	check, err := p.Roster(p.ctx, p.ids)
	if err != nil {
		return err
	}
	outcome := each(p.Writers.Flush(p.ctx, p.ids), node.Pause.Thaw)
	if missed := check(); missed != node.Clean {
		return missed.Err()
	} else if outcome == node.NotStaged {
		return backends.ErrNoPods
	}
	return outcome.Err()
}
