package driver

import (
	"context"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

// CheckTargets tries each backup target, and changes none.
func (d *Driver) CheckTargets(ctx context.Context) (seen []adminapi.Target) {
	d.runner.RunAndLog(ctx, "CheckTargets", func(ctx context.Context) error {
		seen = d.targets.Reach(ctx, d.options.NodeName)
		return nil
	})
	return seen
}
