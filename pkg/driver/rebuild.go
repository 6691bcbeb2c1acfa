package driver

import (
	"github.com/hawser-csi/hawser/pkg/driver/internal/admin"
	"github.com/hawser-csi/hawser/pkg/driver/internal/rebuild"
	"github.com/hawser-csi/hawser/pkg/driver/internal/route"
)

// filler serves restoreFrom. The router is nil unless this is a controller with peers.
func (d *Driver) filler(router *route.Router, metrics *admin.Metrics) *rebuild.Filler {
	f := &rebuild.Filler{Survey: d.targets.Survey, Count: func(outcome rebuild.Outcome) {
		metrics.Restores.WithLabelValues(string(outcome)).Inc()
	}}
	if router != nil {
		f.Survey = (&route.Surveyor{Router: router}).Survey
	}
	if dir := d.options.ServiceAccountDir; dir != "" {
		f.Kubernetes = &rebuild.Kubernetes{Driver: d.options.Name, ServiceAccountDir: dir}
	}
	return f
}
