package nfs

import (
	"context"
	"errors"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends/internal/lease"
	"github.com/hawser-csi/hawser/pkg/backends/internal/pathstore"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// These limits bound the threads that a dead server can block.
const (
	maxWorkers      = 16
	maxLeaseWorkers = 4
)

// controllerOptions suit a client that takes no locks.
var controllerOptions = []string{"retry=0", "nolock", "timeo=50", "nosuid", "nodev", "noexec"}

// caching is the mount option that says what a view of the export keeps.
type caching string

const (
	// noCache sees at once what other clients did.
	noCache caching = "actimeo=0"
	// ownCache keeps what this one mount has seen for an hour, which saves asking again at each open.
	ownCache caching = "nosharecache,nocto,actimeo=3600"
)

// controller is the pathstore.Host for an export.
//
// Its mount is a hard one, so a call to a dead server cannot be broken off. Work therefore runs in a few workers.
// A caller can stop waiting for a worker, which finishes when the server is back.
type controller struct {
	where   string
	mount   func(context.Context, caching) (tree.Dir, error)
	workers flight.Slots
	// changing holds the handles that workers are changing.
	changing sync.Map
	identity *lease.Identity
	// leaseWorkers keep the leases, which must be renewed while every worker is copying.
	leaseWorkers flight.Slots

	mu      sync.Mutex
	mounted *tree.Dir
}

func newController(e export, stateDir string) *controller {
	var point sync.Mutex
	return &controller{
		where: e.address(""),
		mount: func(ctx context.Context, cache caching) (tree.Dir, error) {
			point.Lock()
			defer point.Unlock()
			return mountDetached(ctx, e, cache, filepath.Join(stateDir, "export"))
		},
		workers:      flight.NewSlots(maxWorkers, e.address("")),
		leaseWorkers: flight.NewSlots(maxLeaseWorkers, e.address("")),
		identity:     lease.NewIdentity(stateDir),
	}
}

// mountDetached mounts the export, opens it and takes it out of the mount table.
// The mount then ends with this process, and nobody who clears out the state directory can reach the export.
func mountDetached(ctx context.Context, e export, cache caching, point string) (tree.Dir, error) {
	// A driver that was killed here left a mount, which may be dead.
	if err := mounter.Unmount(ctx, point, true); err != nil {
		return tree.Dir{}, err
	}
	if err := os.MkdirAll(point, 0o700); err != nil {
		return tree.Dir{}, err
	}
	var top tree.Dir
	options := slices.Concat(controllerOptions, e.options, strings.Split(string(cache), ","))
	err := mounter.MountShare(ctx, "nfs", e.address(""), options, point)
	if err = explainMount(err); err == nil {
		top, err = tree.OpenDir(point)
	}
	return top, errors.Join(err, mounter.Unmount(context.WithoutCancel(ctx), point, true))
}

func (c *controller) Enter(ctx context.Context, changing string, work func(tree.Dir) error) error {
	return c.workers.Await(ctx, func() error {
		if changing != "" {
			if _, busy := c.changing.LoadOrStore(changing, true); busy {
				return fault.Busy.Errorf("an earlier call is still waiting for %s", c.where)
			}
			defer c.changing.Delete(changing)
		}
		return c.run(ctx, work)
	})
}

func (c *controller) WithFreshCache(ctx context.Context, work func(tree.Dir) error) error {
	top, err := c.mount(ctx, ownCache)
	if err != nil {
		return err
	}
	defer top.Close()
	return work(top)
}

func (c *controller) runLeaseWork(ctx context.Context, work func(tree.Dir) error) error {
	return c.leaseWorkers.Await(ctx, func() error { return c.run(ctx, work) })
}

func (c *controller) run(ctx context.Context, work func(tree.Dir) error) error {
	top, err := c.open(ctx)
	if err == nil {
		defer top.Close()
		err = work(top)
	}
	if errors.Is(err, unix.ESTALE) {
		c.dropMount()
		return fault.Unavailable.Errorf("%s changed under the controller, which will mount it again: %w", c.where, err)
	}
	return err
}

// open gives a worker a descriptor of its own, which dropMount does not close.
func (c *controller) open(ctx context.Context) (tree.Dir, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := ctx.Err(); err != nil { // its caller has gone, and should not find the work done much later
		return tree.Dir{}, err
	}
	if c.mounted == nil {
		top, err := c.mount(ctx, noCache)
		if err != nil {
			return tree.Dir{}, err
		}
		c.mounted = &top
	}
	return c.mounted.Sub(".")
}

func (c *controller) dropMount() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.mounted != nil {
		_ = c.mounted.Close()
		c.mounted = nil
	}
}

func (c *controller) Absent(handle string) error {
	return fault.NotFound.Errorf("%s holds no %q", c.where, handle)
}

// BeforeDelete never refuses, since a server does not tell one client of the others.
// It removes the files of the volume's adopters.
func (*controller) BeforeDelete(top tree.Dir, e pathstore.Entry) error {
	return top.RemoveAll(context.Background(), path.Join(adoptersDir, e.Handle))
}
