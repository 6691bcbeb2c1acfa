package node

import (
	"context"
	"errors"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// Trimmable returns the ids of a store's volumes that are staged as writable filesystems on a device.
func (n *Node) Trimmable(store string) (ids []string) {
	records, _ := n.Records()
	for _, record := range records {
		if volume, ok := n.connected(record); ok && record.Store == store && volume.trimmable() {
			ids = append(ids, record.ID)
		}
	}
	return ids
}

func (v staged) trimmable() bool { return v.onDevice() && !v.Options.Block && !v.Options.ReadOnly }

// Trim gives back the unused blocks of a volume, one step from offset on. The last step has a Next of
// zero. A volume that is no longer staged is a fault.NotFound.
func (n *Node) Trim(ctx context.Context, id string, offset int64) (step mounter.TrimStep, err error) {
	if err := operation.Lock(ctx, id, ContentsKey(id)); err != nil {
		return step, err
	}
	volume, err := n.staged(id, fault.NotFound)
	if err != nil || !volume.trimmable() || !n.serves(id) {
		return step, fault.NotFound.Errorf("it has no working filesystem on this node")
	}
	step, err = mounter.Trim(volume.mountPoint(), offset)
	if err != nil || step.Next >= volume.Device.Size() {
		if errors.Is(err, fault.Unsupported) && volume.Options.Encrypted {
			err = fault.Unsupported.Errorf("%w; an encrypted volume needs the parameter allowDiscards", err)
		}
		step.Next = 0
		return step, fault.OutOfRange.Ignore(err)
	}
	return step, nil
}
