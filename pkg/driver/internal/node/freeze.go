package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// freezeMark starts a file in frozenDir. The rest of the file is the path of the mount.
const freezeMark = "v1 "

// Writers returns the hold on whatever writes to these volumes on this node. The caller has them locked.
func (n *Node) Writers(ids ...string) (backends.Writers, error) {
	w := writers{node: n}
	for _, id := range ids {
		record, _, err := n.Record(id)
		if err != nil {
			return nil, err
		}
		if volume, ok := n.connected(record); ok && volume.onDevice() && !volume.Use.ReadOnly {
			w.add(volume)
		}
	}
	return w, nil
}

type writers struct {
	node        *Node
	filesystems []string
	devices     []string
}

// add finds a mount to freeze the volume through. Pods may still have one when the staging mount is lost.
func (w *writers) add(volume staged) {
	mounts := append([]mountRecord{{Path: volume.mountPoint()}}, w.node.targetsOf(volume.ID)...)
	live := slices.IndexFunc(mounts, func(mount mountRecord) bool {
		point, err := mounter.Inspect(mount.Path)
		return err == nil && volume.showsAt(mount, point)
	})
	switch {
	case live < 0:
	case volume.Use.Block:
		w.devices = append(w.devices, volume.Device.Path)
	default:
		w.filesystems = append(w.filesystems, mounts[live].Path)
	}
}

func (w writers) Raw() bool { return len(w.devices) > 0 }

func (w writers) Pause(work func() error) error {
	for _, path := range w.filesystems {
		if err := mounter.Sync(path); err != nil {
			return err
		}
	}
	for _, device := range w.devices {
		if err := mounter.Flush(device); err != nil {
			return err
		}
	}
	return w.node.whileFrozen(w.filesystems, work)
}

func (n *Node) whileFrozen(paths []string, work func() error) (err error) {
	if len(paths) == 0 {
		return work()
	}
	path, mark := paths[0], n.file(frozenDir, paths[0])
	if err := os.WriteFile(mark, []byte(freezeMark+path), 0o600); err != nil {
		return errors.Join(fmt.Errorf("write to the state directory: %w", err), statefile.Remove(mark))
	}
	if froze, err := mounter.Freeze(path); !froze { // it failed, or someone else holds the freeze and will end it
		if err := errors.Join(err, statefile.Remove(mark)); err != nil {
			return err
		}
		return n.whileFrozen(paths[1:], work)
	}
	defer func() {
		held, thawErr := mounter.Thaw(path)
		if thawErr == nil {
			thawErr = statefile.Remove(mark)
			if !held {
				thawErr = fault.Busy.Errorf("%s was thawed during the copy, which therefore cannot be trusted", path)
			}
		}
		err = errors.Join(err, thawErr)
	}()
	return n.whileFrozen(paths[1:], work)
}

// thawWait outlasts the thaw of a working device.
const thawWait = 2 * time.Second

// thawIfUnused ends a freeze that a pod left behind, which would hang the next pod and keep the device from being released.
func (n *Node) thawIfUnused(ctx context.Context, volume staged) {
	if !volume.onDevice() || volume.Use.Block || volume.Use.ReadOnly || volume.Borrowed || n.targetCount(volume.ID) > 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, thawWait)
	defer cancel()
	path := volume.mountPoint()
	err := flight.Await(ctx, "its device", func() error {
		if point, err := mounter.Inspect(path); err != nil || !volume.shows(point) || n.lent(volume) {
			return err
		}
		thawed, err := mounter.Thaw(path)
		if thawed {
			klog.InfoS("Thawed a filesystem that its last pod left frozen", "volume", volume.ID)
		}
		return err
	})
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Could not see whether the filesystem is frozen", "err", err)
	}
}

// ThawAll ends every freeze that a server with this state directory began.
func ThawAll(stateDir string) {
	marks, err := recordFiles(stateDir, frozenDir)
	for _, mark := range marks {
		err = errors.Join(err, thawMarked(mark))
	}
	if err != nil {
		klog.ErrorS(err, "A filesystem may still be frozen; `fsfreeze --unfreeze PATH` thaws it")
	}
}

func thawMarked(mark string) error {
	text, err := os.ReadFile(mark)
	if err != nil {
		return err
	}
	if path := string(text[min(len(freezeMark), len(text)):]); path != "" && mounted(path) {
		if _, err := mounter.Thaw(path); err != nil {
			return err
		}
		klog.InfoS("Thawed a filesystem whose snapshot was cut short", "path", path)
	}
	return statefile.Remove(mark)
}
