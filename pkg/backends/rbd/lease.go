package rbd

import (
	"context"
	"errors"
	"strconv"
	"syscall"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends/internal/lease"
)

// leasePrefix and an image's name make the object that is locked while a controller makes or deletes that image.
const leasePrefix = "hawser.v1.lease."

// imageLease is a shared lock with the holder as its tag. Ceph admits only lockers with one tag, so each run
// of rados, which is a new client, can add to the holder's time and to nobody else's.
type imageLease struct {
	session
	object string
}

func (c session) lease(image string) imageLease {
	c.slots = c.leaseSlots
	return imageLease{c, leasePrefix + image}
}

// Take is refused by a full pool, and not held back, because of --force-full.
func (l imageLease) Take(ctx context.Context) error {
	_, err := l.rados(ctx, "lock", "get", l.object, lockName, "--lock-type", "shared", "--force-full",
		"--lock-tag", l.controller.Name(), "--lock-duration", strconv.Itoa(int(lease.Term.Seconds())))
	if errors.Is(err, syscall.EBUSY) {
		return fault.Busy.Errorf("another controller is working on it, or was until less than %v ago", lease.Term)
	}
	return err
}

func (l imageLease) Release(ctx context.Context) error { return l.removeObject(ctx, l.object) }

// removeObject works in a full pool too.
func (c session) removeObject(ctx context.Context, object string) error {
	_, err := c.rados(ctx, "rm", object, "--force-full")
	return ignore(err, syscall.ENOENT)
}
