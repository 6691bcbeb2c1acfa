package node

import (
	"context"
	"errors"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/cgroup"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// PublishRequest asks for a staged volume at a target path.
type PublishRequest struct {
	ID              string
	Staging, Target string
	Block, ReadOnly bool
	// Exclusive means that this must be the volume's only target.
	Exclusive bool
	SubPath   mounter.SubPath
	Flags     mounter.Flags
	// Limit, unless zero, is put on the cgroup of the pod.
	Limit  cgroup.Limit
	PodUID string
}

// Publish binds a staged volume to a target.
func (n *Node) Publish(ctx context.Context, req PublishRequest) error {
	volume, err := n.staged(req.ID, fault.Precondition)
	if err != nil {
		return err
	}
	n.recordPublish(req.ID)
	target := mountRecord{Volume: req.ID, Path: req.Target, PodUID: req.PodUID, Options: mountOptions{
		Block: req.Block, ReadOnly: req.ReadOnly, Exclusive: req.Exclusive, SubPath: req.SubPath,
		Flags: flagsDigest(req.Flags),
	}}
	if target.Limit, err = volume.planLimit(ctx, req); err != nil {
		return err
	}
	if done, err := n.published(ctx, volume, target); err != nil {
		return err
	} else if done {
		return n.renewLimit(volume, target)
	}
	if volume.halted() {
		if err := n.restart(ctx, volume, req); err != nil {
			return err
		}
	}
	if err := volume.allows(req); err != nil {
		return err
	}
	if err := n.checkSharing(ctx, target); err != nil {
		return err
	}
	if err = n.bind(volume, &target, req.Flags); err != nil {
		if undoErr := n.clearTarget(context.WithoutCancel(ctx), target); undoErr != nil {
			klog.FromContext(ctx).Error(undoErr, "A failed publish could not be undone; an unpublish will finish that")
			return uncertain(err)
		}
	}
	return err
}

// published reports whether the target is already as wanted. If not, it leaves the path free.
func (n *Node) published(ctx context.Context, volume staged, want mountRecord) (bool, error) {
	point, err := mounter.StatMount(want.Path)
	if err != nil {
		return false, err
	}
	have, recorded := n.mountAt(want.Path)
	switch {
	case recorded && have.Connection != nil:
		return false, fault.Invalid.Errorf("the target %s is a staging path", want.Path)
	case point.Mounted && (!recorded || have.Volume != want.Volume):
		return false, fault.Exists.Errorf("something else is mounted at %s; unpublish that first", want.Path)
	case point.Mounted && !have.Options.agree(want.Options):
		return false, fault.Exists.Errorf("it is already published at %s with another access mode, "+
			"read-only setting, subPath or mount options", want.Path)
	case !recorded:
		return false, nil
	case point.Mounted:
		status, err := n.statMount(ctx, want.Path)
		if err != nil || volume.showsAt(have, status.Point) && (status.ReadOnly || !want.Options.ReadOnly) {
			return err == nil, err
		}
	}
	return false, n.clearTarget(ctx, have)
}

// showsAt reports whether point, which is at target, is a working mount of this volume.
func (v staged) showsAt(target mountRecord, point mounter.Point) bool {
	switch {
	case !point.Mounted || point.Broken != nil:
		return false
	case target.View != "":
		status, err := loop.Stat(target.View)
		return err == nil && status.Label == viewLabel(target.Path) && status.Inode == v.Root.Inode
	case target.Options.SubPath != "":
		return point.Dev == v.Root.Dev
	}
	return v.shows(point)
}

func (v staged) allows(req PublishRequest) error {
	point, err := mounter.StatMount(v.mountPoint())
	switch {
	case err != nil:
		return err
	case v.Staging != req.Staging:
		return fault.Precondition.Errorf("it is staged at %s, not at %s", v.Staging, req.Staging)
	case v.Options.Block != req.Block:
		return fault.Precondition.Errorf("it cannot be staged as a filesystem and published as a raw block device, " +
			"or the reverse")
	case v.Options.ReadOnly && !req.ReadOnly:
		return fault.Precondition.Errorf("it is staged read-only, so it cannot be published for writing")
	case !v.shows(point) || v.Options.Block && !v.Device.Present():
		return fault.Precondition.Errorf("its mount at %s has gone or no longer works; stage it again", v.Staging)
	}
	return nil
}

// checkSharing enforces a single writer. An exclusive target is always the only target, so several need no check.
func (n *Node) checkSharing(ctx context.Context, target mountRecord) error {
	if !target.Options.Exclusive {
		if n.targetCount(target.Volume) != 1 || !n.targetsOf(target.Volume)[0].Options.Exclusive {
			return nil
		}
	}
	return n.clearDeadTargets(ctx, target.Volume, ", and its access mode allows one pod")
}

// clearDeadTargets forgets the volume's targets, and fails if one of them is still mounted.
func (n *Node) clearDeadTargets(ctx context.Context, id, why string) error {
	for _, target := range n.targetsOf(id) {
		if mounted(target.Path) {
			return fault.InUse.Errorf("it is still published at %s%s; unpublish that first", target.Path, why)
		}
		if err := n.clearTarget(ctx, target); err != nil {
			return err
		}
	}
	return nil
}

func (n *Node) bind(volume staged, target *mountRecord, flags mounter.Flags) (err error) {
	binding := mounter.Binding{
		Source: volume.mountPoint(), Expect: volume.Root, SubPath: target.Options.SubPath,
		ReadOnly: target.Options.ReadOnly, Flags: flags,
	}
	if !target.Options.Block || !target.Options.ReadOnly || volume.Device.ReadOnly() {
		err = n.saveMount(*target)
	} else if binding.Source, err = n.attachView(volume, target); err == nil {
		binding.Expect, err = mounter.Identify(binding.Source)
	}
	if err == nil {
		err = volume.limit(*target)
	}
	if err != nil {
		return err
	}
	return mounter.Bind(binding, target.Path)
}

// attachView makes a read-only device over the volume,
// since a read-only mount of a device node does not stop writes to it.
func (n *Node) attachView(volume staged, target *mountRecord) (string, error) {
	return loop.Attach(volume.Device.Path,
		loop.Options{ReadOnly: true, Label: viewLabel(target.Path), Reserve: func(device string) error {
			target.View = device
			return n.saveMount(*target)
		}})
}

func viewLabel(target string) string { return "hawser-view-" + digest(target) }

// loopAt returns the loop device whose node is mounted at path, if there is one.
func loopAt(path string) string {
	point, _ := mounter.StatMount(path)
	return loop.Numbered(point.Device)
}

// Unpublish removes a target. A mount there that has no record is removed only if adopt is true,
// which means that the id is one of this driver's.
func (n *Node) Unpublish(ctx context.Context, id, path string, adopt bool) error {
	target, recorded := n.mountAt(path)
	if recorded && (target.Volume != id || target.Connection != nil) {
		return nil
	}
	if !recorded {
		target = mountRecord{Volume: id, Path: path}
		if !adopt && mounted(path) {
			return unrecorded(path)
		}
		target.View = loopAt(path) // which is detached only if it has this target's label
	}
	err := n.clearTarget(ctx, target)
	if volume, stagedErr := n.staged(id, fault.NotFound); recorded && stagedErr == nil {
		n.thawIfUnused(ctx, volume)
	}
	return err
}

func (n *Node) clearTarget(ctx context.Context, target mountRecord) error {
	volume, _ := n.staged(target.Volume, fault.NotFound) // only a hint for the unmount
	if err := n.unmount(ctx, target.Path, volume.connection); err != nil {
		return err
	}
	n.liftLimit(volume, target)
	if target.View != "" {
		if err := loop.Detach(ctx, target.View, func(s loop.Status) bool {
			return s.Label == viewLabel(target.Path)
		}); err != nil {
			return err
		}
	}
	return errors.Join(mounter.RemovePoint(target.Path), n.dropMount(target.Path))
}
