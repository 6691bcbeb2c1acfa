package node

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// ContentsKey is the lock that the copies from a volume share. Work that would corrupt a copy takes it exclusively.
// Pods that start and stop need only the lock of the volume's id.
func ContentsKey(id string) string { return "the contents of " + id }

// Writers keeps these volumes of one local store fit to copy for the rest of the operation,
// and returns what writes to them.
func (n *Node) Writers(ctx context.Context, sources ...Source) (backends.Writers, error) {
	w := writers{node: n, pods: &localPods{node: n}}
	for _, source := range sources {
		if err := operation.Share(ctx, ContentsKey(source.ID)); err != nil {
			return nil, err
		}
		record, _, err := n.Record(source.ID)
		switch volume, ok := n.connected(record); {
		case err != nil:
		case !ok:
			err = w.addUnrecorded(ctx, source.Storage)
		case volume.onDevice() && !volume.Options.ReadOnly:
			err = cmp.Or(n.checkIntact(ctx, record, source.Storage), w.add(ctx, volume))
		}
		if err != nil {
			return nil, err
		}
		w.pods.add(record)
		w.suspends = source.Suspends && len(w.filesystems)+len(w.devices) > 0
	}
	return w, nil
}

// Source is a volume that is to be copied.
type Source struct {
	ID string
	Storage
}

// checkIntact refuses to copy from a store that no longer holds what the volume's pods see.
func (n *Node) checkIntact(ctx context.Context, record Record, storage Storage) error {
	checker, ok := storage.Adapter.(backends.HealthChecker)
	if !ok {
		return nil
	}
	for _, problem := range checker.CheckHealth(ctx, n.link(&record, storage)) {
		if problem.Severity == backends.DataLoss {
			return fault.Precondition.Errorf("%s", problem.Message)
		}
	}
	return nil
}

// addUnrecorded asks the kernel, since a volume stays mounted when the state directory is lost.
func (w *writers) addUnrecorded(ctx context.Context, storage Storage) error {
	locator, ok := storage.Adapter.(backends.Locator)
	if !ok {
		return nil
	}
	device, err := locator.Locate(ctx, storage.Handle)
	if err != nil || device == "" {
		return nil // the copy reports a source that it cannot find
	}
	path, err := mounter.MountOf(device)
	if path == "" {
		w.devices = append(w.devices, device)
		return err
	}
	w.filesystems = append(w.filesystems, path)
	return operation.Share(ctx, path, filepath.Dir(path)) // the mount is a target, or below a staging path
}

type writers struct {
	node        *Node
	filesystems []string
	devices     []string
	suspends    bool
	pods        *localPods
}

// add finds a mount to freeze the volume through. Pods may still have a mount when the staging mount is lost.
func (w *writers) add(ctx context.Context, volume staged) error {
	mounts := append([]mountRecord{{Path: volume.mountPoint()}}, w.node.targetsOf(volume.ID)...)
	live := slices.IndexFunc(mounts, func(mount mountRecord) bool {
		point, err := mounter.StatMount(mount.Path)
		return err == nil && volume.showsAt(mount, point)
	})
	switch {
	case live < 0:
	case volume.Options.Block:
		w.devices = append(w.devices, volume.Device.Path)
	default:
		w.filesystems = append(w.filesystems, mounts[live].Path)
		return operation.Share(ctx, mounts[live].Path) // the mount must stay until the thaw
	}
	return nil
}

func (w writers) Raw() bool { return len(w.devices) > 0 }

func (w writers) Pods() backends.Pods { return w.pods }

// Pause begins with the pods, since a task that waits for a frozen filesystem cannot stop.
func (w writers) Pause(work func() error) error {
	return w.pods.pause(func() error { return w.freeze(work) })
}

func (w writers) freeze(work func() error) (err error) {
	if err := w.flush(); err != nil {
		return err
	}
	if w.suspends {
		w.node.watchdog.ensure(w.node.dir)
		hold, markErr := fsfreeze.MarkDevices(w.node.dir)
		if markErr != nil {
			return markErr
		}
		defer func() { err = errors.Join(err, hold.Forget()) }()
	}
	for _, path := range w.filesystems {
		release, freezeErr := w.node.freeze(path)
		if freezeErr != nil {
			return freezeErr
		}
		defer func() { err = errors.Join(err, release()) }()
	}
	return work()
}

func (w writers) flush() error {
	for _, path := range w.filesystems {
		if err := fsfreeze.Sync(path); err != nil {
			return err
		}
	}
	for _, device := range w.devices {
		if err := mounter.Flush(device); err != nil {
			return err
		}
	}
	return nil
}
