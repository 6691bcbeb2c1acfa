package catalog

import (
	"math"

	"github.com/hawser-csi/hawser/internal/linux/cgroup"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const (
	iopsKey      = "iopsLimit"
	bandwidthKey = "bandwidthLimitInKbps"
)

// readLimit returns the limit that the node is to put on each pod.
func (c Class) readLimit(p *params.Set) cgroup.Limit {
	if c.Traits.LimitsIO {
		return cgroup.Limit{}
	}
	limit := cgroup.Limit{
		IOPS: p.Int(iopsKey, 0, 0, math.MaxInt32), BytesPerSecond: p.Int(bandwidthKey, 0, 0, math.MaxInt32) << 10,
	}
	const noDevice = "only volumes on a block device can be limited, and these are directories"
	isDevice := c.Traits.Device || c.Traits.RawBlock
	if limit.IOPS == 1 { // which older kernels refuse
		p.Fail(iopsKey, "must be at least 2, or 0 for no limit")
	} else if limit.IOPS > 0 && !isDevice {
		p.Fail(iopsKey, noDevice)
	}
	if limit.BytesPerSecond > 0 && !isDevice {
		p.Fail(bandwidthKey, noDevice)
	}
	return limit
}

// LimitsOnlyRaw reports whether the class has a limit that its filesystems cannot have, since others mount them.
func (c Class) LimitsOnlyRaw() bool { return c.Limit != cgroup.Limit{} && !c.mayBeDevice() }
