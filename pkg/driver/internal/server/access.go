package server

import (
	"cmp"
	"context"
	"math"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// defaultSize is for a request that names none.
const defaultSize = 1 << 30

// access is a volume capability that a class can serve.
type access struct {
	backends.Access
	// exclusive is ReadWriteOncePod.
	exclusive  bool
	filesystem mounter.Filesystem
}

var accessModes = map[csi.VolumeCapability_AccessMode_Mode]access{
	csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER:        {},
	csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:  {},
	csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER: {exclusive: true},
	csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY:   {Access: backends.Access{ReadOnly: true}},
	csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY:    {Access: backends.Access{ReadOnly: true, MultiNode: true}},
	csi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER:  {Access: backends.Access{MultiNode: true}},
	csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:   {Access: backends.Access{MultiNode: true}},
}

// readCapability checks a capability's form, whatever the volume.
func readCapability(ctx context.Context, capability *csi.VolumeCapability) (access, error) {
	a, known := accessModes[capability.GetAccessMode().GetMode()]
	a.Block = capability.GetBlock() != nil
	if err := require(field{"access mode", known}, field{"access type (mount or block)", a.Block || capability.GetMount() != nil}); err != nil {
		return a, err
	}
	flags, err := mounter.ParseFlags(capability.GetMount().GetMountFlags())
	callOf(ctx).secrets.learnFlags(flags)
	a.ReadOnly = a.ReadOnly || flags.ReadOnly()
	a.filesystem.Flags = flags
	return a, err
}

// access checks that the class can serve a capability.
func (c class) access(ctx context.Context, capability *csi.VolumeCapability) (access, error) {
	a, err := readCapability(ctx, capability)
	if err != nil {
		return a, err
	}
	a.ReadOnly = a.ReadOnly || c.readOnly
	switch {
	case a.Block && !c.traits.Device && !c.traits.RawBlock:
		return a, fault.Unsupported.Errorf("these %s volumes are directories, so they cannot be raw block volumes", c.store.backend)
	case a.Block && c.subPath != "":
		return a, fault.Invalid.Errorf("a raw block volume has no subPath")
	case a.MultiNode && !c.traits.MultiNode:
		return a, fault.Unsupported.Errorf("these %s volumes serve one node at a time, not many nodes; use ReadWriteOnce or ReadWriteOncePod", c.store.backend)
	case a.MultiNode && !a.ReadOnly && !a.Block && c.traits.Device:
		return a, fault.Unsupported.Errorf("ext4 and xfs are corrupted when several nodes write; use ReadWriteOnce, ReadOnlyMany, or a raw block volume")
	}
	flags := a.filesystem.Flags
	if !a.Block {
		a.filesystem, err = c.mkfs(capability.GetMount().GetFsType())
	}
	a.filesystem.Flags, a.filesystem.ReadOnly, a.filesystem.Shared = flags, a.ReadOnly, c.traits.MultiNode
	a.Filesystem = a.filesystem.Type
	return a, err
}

// widestAccess checks each capability, and returns one access that covers them all.
func (c class) widestAccess(ctx context.Context, capabilities []*csi.VolumeCapability) (access, error) {
	widest := access{Access: backends.Access{ReadOnly: true}}
	for _, capability := range capabilities {
		a, err := c.access(ctx, capability)
		if err != nil {
			return widest, err
		}
		widest.Block = widest.Block || a.Block
		widest.MultiNode = widest.MultiNode || a.MultiNode
		widest.ReadOnly = widest.ReadOnly && a.ReadOnly
		widest.Filesystem = cmp.Or(widest.Filesystem, a.Filesystem)
		widest.filesystem.Default = cmp.Or(widest.filesystem.Default, a.filesystem.Default)
	}
	return widest, nil
}

// minSize is the smallest volume of the class that can hold what the driver will put on it.
func (c class) minSize(a access) int64 {
	var size int64
	if c.traits.Device && (a.filesystem.Default != "" || c.encrypted) {
		size = mounter.MinSize(a.filesystem.Default)
	}
	if c.encrypted {
		size += mounter.LUKSHeaderBytes
	}
	return max(size, c.traits.MinSize)
}

// sizeFor returns the smallest size in the range that is at least floor and a multiple of step.
// A range with no lower end gets usual, or as near to that as its limit allows.
func sizeFor(r *csi.CapacityRange, step, floor, usual int64) (int64, error) {
	size, limit, step := r.GetRequiredBytes(), cmp.Or(r.GetLimitBytes(), math.MaxInt64), max(step, 1)
	switch {
	case size < 0 || limit < 0:
		return 0, fault.Invalid.Errorf("a size cannot be negative")
	case size > limit:
		return 0, fault.Invalid.Errorf("the required size of %d bytes is above the limit of %d", size, limit)
	case size == 0:
		size = min(usual, limit/step*step)
	}
	size = max(size, floor, 1)
	if size > limit/step*step {
		return 0, fault.OutOfRange.Errorf("sizes here start at %d bytes and go in steps of %d, and none lies from %d to the limit of %d", max(floor, step), step, r.GetRequiredBytes(), limit)
	}
	return (size-1)/step*step + step, nil
}

func withinRange(size int64, r *csi.CapacityRange) bool {
	return size >= r.GetRequiredBytes() && (r.GetLimitBytes() == 0 || size <= r.GetLimitBytes())
}
