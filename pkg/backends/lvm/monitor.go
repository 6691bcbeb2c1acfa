package lvm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/linux/devmapper"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
)

// The host's dmeventd watches only a pool that was registered with it, which lvm in a pod cannot do.
// So the store looks at the pool as often as dmeventd would, and has lvm apply the host's policy.

const (
	monitorEvery = 10 * time.Second
	// lowestThreshold is the least thin_pool_autoextend_threshold that lvm takes.
	lowestThreshold = 50
)

type monitor struct {
	stop context.CancelFunc
	// handled is the pool's use at which the policy was last applied, and failure the last error that was logged.
	handled, failure string
}

// start does nothing the second time.
func (m *monitor) start(look func(context.Context) error) {
	if m.stop != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	m.stop = cancel
	go func() {
		for poll.Sleep(ctx, monitorEvery) {
			if err := flight.Guard(func() error { return look(ctx) }); err == nil {
				m.failure = ""
			} else if err.Error() != m.failure && ctx.Err() == nil {
				m.failure = err.Error()
				klog.FromContext(ctx).Error(err, "Could not tend the thin pool")
			}
		}
	}()
}

func (s *store) Close() error {
	if s.monitor.stop != nil {
		s.monitor.stop()
	}
	return nil
}

// tend is the monitor's work.
func (s *store) tend(ctx context.Context) error {
	s.sweepAndLog()
	if err := s.releaseLeftover(ctx); err != nil {
		return errors.Join(fmt.Errorf("releasing its metadata snapshot: %w", err), s.extendByPolicy(ctx))
	}
	return s.extendByPolicy(ctx)
}

// extendByPolicy starts no program while none of the store's volumes is staged.
func (s *store) extendByPolicy(ctx context.Context) error {
	isGate := func(d sysfs.Device) bool { return strings.HasPrefix(d.MapName(), s.gatePrefix()) }
	if !slices.ContainsFunc(devmapper.All(), isGate) {
		return nil
	}
	if s.disks.Load() == nil {
		if _, err := s.readInventory(ctx); err != nil {
			return err
		}
	}
	out, err := s.command("lvs", "--noheadings", "--options", "data_percent,metadata_percent", s.path(s.pool)).Run(ctx)
	use := string(out)
	pastLowest := func(text string) bool { return percent(text) > lowestThreshold }
	if err != nil || use == s.monitor.handled || !slices.ContainsFunc(strings.Fields(use), pastLowest) {
		return err
	}
	// apply finds any disk that the group has gained, which is the usual way for a group to get room.
	err = s.apply(ctx, func(inventory) error { return s.lvm(ctx, "lvextend", "--use-policies", s.path(s.pool)) })
	if err == nil {
		s.monitor.handled = use
	}
	return err
}
