package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

var errThawed = fault.Busy.Errorf("it was thawed during the copy, which therefore cannot be trusted")

// sharedFreeze is the freeze of one filesystem. Copies that overlap in time share it, and the last of them thaws.
type sharedFreeze struct {
	stateDir, path string

	mu     sync.Mutex
	copies int
	// hold is nil if someone else, such as a backup hook, holds the freeze and will end it.
	hold *fsfreeze.Hold
	// generation counts the times that the filesystem was found thawed. A copy must begin and end in the same one.
	generation int
}

// freeze keeps a filesystem frozen until release, which returns errThawed if another process has thawed it meanwhile.
func (n *Node) freeze(path string) (release func() error, err error) {
	n.watchdog.ensure(n.dir)
	f := n.freezeOf(path)
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.ensure(); err != nil {
		return nil, err
	}
	f.copies++
	generation := f.generation
	return func() error { return f.release(generation) }, nil
}

func (n *Node) freezeOf(path string) *sharedFreeze {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.freezes[path] == nil {
		n.freezes[path] = &sharedFreeze{stateDir: n.dir, path: path}
	}
	return n.freezes[path]
}

// ensure freezes the filesystem unless it is frozen. The kernel has no other way to say whether it is.
func (f *sharedFreeze) ensure() error {
	hold, err := fsfreeze.Begin(f.stateDir, f.path)
	if hold == nil {
		return err
	}
	if f.hold != nil {
		_ = f.hold.Forget() // the watchdog deals with a mark that stays
	}
	f.hold = hold
	f.generation++
	return nil
}

func (f *sharedFreeze) release(generation int) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.copies--; f.copies > 0 || f.hold == nil {
		err = f.ensure()
	}
	lasted := f.generation == generation && (f.hold == nil || !f.hold.Revoked())
	if f.copies == 0 && f.hold != nil {
		held, thawErr := f.hold.End()
		f.hold, lasted, err = nil, lasted && held, errors.Join(err, thawErr)
	}
	if err == nil && !lasted {
		return fmt.Errorf("%s: %w", f.path, errThawed)
	}
	return err
}

// frozenByAnother reports whether another process, which may have been killed, has marked the mount as frozen.
func (n *Node) frozenByAnother(path string) bool {
	files, _ := fsfreeze.Marks(n.dir)
	marked := slices.ContainsFunc(files, func(file string) bool {
		mark, err := fsfreeze.ReadMark(file)
		return err == nil && mark.Path == path
	})
	n.mu.Lock()
	defer n.mu.Unlock()
	return marked && n.freezes[path] == nil
}

// thawWait is longer than a thaw takes on a working device.
const thawWait = 2 * time.Second

// thawIfUnused ends a freeze that a pod left behind,
// which would hang the next pod and keep the device from being released.
func (n *Node) thawIfUnused(ctx context.Context, volume staged) {
	if !volume.onDevice() || volume.Options.Block || volume.Options.ReadOnly || volume.MountedElsewhere ||
		n.targetCount(volume.ID) > 0 {
		return
	}
	if operation.Lock(ctx, ContentsKey(volume.ID)) != nil { // a copy has frozen it
		return
	}
	ctx, cancel := context.WithTimeout(ctx, thawWait)
	defer cancel()
	path := volume.mountPoint()
	err := flight.Await(ctx, "its device", func() error {
		if point, err := mounter.StatMount(path); err != nil || !volume.shows(point) || n.sharesDevice(volume) {
			return err
		}
		thawed, err := fsfreeze.Thaw(path)
		if thawed {
			klog.FromContext(ctx).Info("Thawed a filesystem that its last pod left frozen")
		}
		return err
	})
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Could not see whether the filesystem is frozen", "err", err)
	}
}

// ThawAll ends every freeze that a server with this state directory began. The caller has resumed the stores' devices.
// It does not wait for a dead device, whose thaw goes on in the background.
func ThawAll(stateDir string) {
	ctx, cancel := context.WithTimeout(context.Background(), thawWait)
	defer cancel()
	files, err := fsfreeze.Marks(stateDir)
	err = errors.Join(err, flight.Each(files, func(_ int, file string) error {
		return flight.Await(ctx, "the device marked in "+file, func() error { return thawMarked(file) })
	}))
	if err != nil {
		klog.ErrorS(err, "A filesystem may still be frozen; `fsfreeze --unfreeze PATH` thaws it")
	}
}

func thawMarked(file string) error {
	mark, err := fsfreeze.ReadMark(file)
	switch {
	case errors.Is(err, os.ErrNotExist): // the watchdog came first
		return nil
	case err != nil:
		return err
	case mark.Path == "" || !mark.Pod && !mounted(mark.Path):
		return mark.Revoke()
	}
	over, err := mark.Thaw()
	if errors.Is(err, fsfreeze.ErrNoCgroups) { // the node has booted since
		return mark.Revoke()
	}
	if over {
		klog.InfoS("Thawed a filesystem or a pod whose snapshot was cut short", "path", mark.Path)
	}
	return err
}
