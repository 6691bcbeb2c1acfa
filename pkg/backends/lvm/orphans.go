package lvm

import (
	"cmp"
	"context"
	"crypto/rand"
	"strings"

	"k8s.io/klog/v2"
)

// After a crash or a vgcfgrestore, a pool can hold a thin device that the group's metadata does not know. lvcreate
// gives that device's number to the next volume: an empty volume silently gets the old data, and a snapshot fails
// every time. The data may be wanted, so it is kept in an orphan: a logical volume that is not the store's.

const orphanPrefix = "hawser-orphan-"

// checkEmpty reports whether the volume can be handed out. If not, the volume has become an orphan.
func (in inventory) checkEmpty(ctx context.Context, v volume) (bool, error) {
	if v.tag(uncheckedTag) == "" {
		return true, nil
	}
	// lvs shows what a volume holds only while it is active.
	if err := in.activate(ctx, v.Name); err != nil {
		return false, err
	}
	active, err := in.reread(ctx, v.handle())
	switch err = cmp.Or(in.deactivate(ctx, v.Name), err); {
	case err != nil:
		return false, err
	case active.Full == "":
		return false, in.errInactive(v)
	case percent(active.Full) > 0:
		return false, in.markOrphan(ctx, v)
	}
	return true, in.lvm(ctx, "lvchange", uncheckedTag.remove(yes), in.path(v.Name))
}

func (in inventory) markOrphan(ctx context.Context, v volume) error {
	name := v.Name
	if !strings.HasPrefix(name, orphanPrefix) {
		name = newOrphanName()
		if err := in.lvm(ctx, "lvrename", in.group, v.Name, name); err != nil {
			return err
		}
	}
	args := []string{"lvchange", orphanTag.add(yes), in.path(name)}
	for _, key := range []tag{
		handleTag, clusterTag, sizeTag, formatTag, uncheckedTag, fromImportTag, fillingTag, standbyTag,
	} {
		args = append(args, key.remove(v.tag(key)))
	}
	in.logOrphan(ctx, name)
	return in.lvm(ctx, args...)
}

// adoptOrphan makes a volume for the next device number.
// The device's size is unknown, but a volume that is too small loses none of the device's blocks.
func (in inventory) adoptOrphan(ctx context.Context) error {
	name := newOrphanName()
	in.logOrphan(ctx, name)
	return in.lvcreate(ctx, name, orphanTag.add(yes),
		"--virtualsize", bytes(extentBytes), "--thinpool", in.path(in.pool.Name))
}

func newOrphanName() string { return orphanPrefix + strings.ToLower(rand.Text()[:8]) }

func (s *store) logOrphan(ctx context.Context, name string) {
	klog.FromContext(ctx).Error(nil, "The thin pool held data that LVM did not know; save it, or free it with lvremove",
		"logicalVolume", s.path(name))
}
