// Package all lists the adapters.
package all

import (
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/flocker"
	"github.com/hawser-csi/hawser/pkg/backends/iscsi"
	"github.com/hawser-csi/hawser/pkg/backends/local"
	"github.com/hawser-csi/hawser/pkg/backends/nfs"
	"github.com/hawser-csi/hawser/pkg/backends/portworx"
	"github.com/hawser-csi/hawser/pkg/backends/rbd"
	"github.com/hawser-csi/hawser/pkg/backends/scaleio"
)

// Backends returns every kind of storage that Hawser serves.
func Backends() []backends.Backend {
	return []backends.Backend{
		iscsi.Backend(),
		rbd.Backend(),
		scaleio.Backend(),
		portworx.Backend(),
		flocker.Backend(),
		local.Backend(),
		nfs.Backend(),
	}
}
