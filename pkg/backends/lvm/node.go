package lvm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/blockdev"
	"github.com/hawser-csi/hawser/internal/linux/devmapper"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A staged volume is used through a gate: a linear mapping over the whole logical volume. lvm cannot take
// a snapshot of a volume that is itself frozen or suspended, but it can while the gate above the volume is.

func (s *store) gatePrefix() string { return "hawser.v1." + s.env.Store + "." }

func (s *store) gate(handle string) string { return s.gatePrefix() + s.env.Digest(handle) }

// note names the logical volume that Connect activated, if any.
type note struct {
	Activated string `json:"activated"`
}

func (s *store) Connect(ctx context.Context, req backends.ConnectRequest) (backends.Source, error) {
	return change(ctx, s, func(in inventory) (backends.Source, error) {
		v, err := in.volume(req.Handle)
		if err != nil {
			return backends.Source{}, err
		}
		if gate := devmapper.Named(s.gate(req.Handle)); gate.Live() {
			return backends.Source{Device: gate.Path()}, nil
		}
		s.activationsOf(v.Name).Add(1)
		// A volume that the host activated stays active afterwards.
		if v.ours() || v.Active != yes {
			if err = req.Note.Save(note{Activated: v.Name}); err == nil {
				err = s.activate(ctx, v.Name)
			}
		}
		if err != nil {
			return backends.Source{}, err
		}
		gate, err := s.openGate(ctx, v, req.Access.ReadOnly)
		return backends.Source{Device: gate.Path()}, err
	})
}

func (s *store) Locate(_ context.Context, handle string) (string, error) {
	if gate := devmapper.Named(s.gate(handle)); gate != "" {
		return gate.Path(), nil
	}
	return "", nil
}

func gateTable(v volume, readOnly bool) []string {
	device := v.device()
	args := []string{"--table", fmt.Sprintf("0 %s linear %s 0", device.Attribute("size"), device.Attribute("dev"))}
	if readOnly {
		args = append(args, "--readonly")
	}
	return args
}

func (s *store) errInactive(v volume) error {
	return fault.Precondition.Errorf("%s did not become active; see activation/volume_list in lvm.conf", s.path(v.Name))
}

func (s *store) openGate(ctx context.Context, v volume, readOnly bool) (sysfs.Device, error) {
	if v.device() == "" {
		return "", s.errInactive(v)
	}
	name := s.gate(v.handle())
	if err := devmapper.RemoveUnfinished(name); err != nil {
		return "", err
	}
	// With a UUID that starts like LVM's own, LVM does not look for physical volumes in what users write.
	err := dmsetup(ctx, append([]string{"create", name, "--uuid", "LVM-" + name}, gateTable(v, readOnly)...)...)
	if v.Open == yes && err != nil {
		err = fault.InUse.Errorf("the host is using %s: %w", s.path(v.Name), err)
	}
	return devmapper.Named(name), err
}

func (s *store) Disconnect(ctx context.Context, link backends.Link) error {
	var noted note
	if err := link.Note.Load(&noted); err != nil {
		return err
	}
	name := s.gate(link.Handle)
	if gate := devmapper.Named(name); gate != "" {
		if err := blockdev.RemoveHolders(ctx, gate.Path()); err != nil {
			return err
		}
	}
	return s.changeSlot.Await(ctx, func() error {
		removeErr := dmsetup(ctx, "remove", "--retry", name)
		if gate := devmapper.Named(name); gate != "" {
			return errors.Join(blockdev.StillOpen(gate.Path()), removeErr)
		}
		if noted.Activated == "" {
			return nil
		}
		err := s.deactivate(ctx, noted.Activated)
		if devmapper.Named(s.mapperName(noted.Activated)) != "" {
			s.disks.Store(nil) // in case the group has moved to other disks
			return fault.InUse.Errorf("%s is still active: %w", s.path(noted.Activated), err)
		}
		return nil
	})
}

// mapperName returns the device-mapper name of a logical volume.
func (s *store) mapperName(volume string) string {
	return strings.ReplaceAll(s.group, "-", "--") + "-" + strings.ReplaceAll(volume, "-", "--")
}

// Rescan widens the gate to its volume.
func (s *store) Rescan(ctx context.Context, link backends.Link, _ int64) error {
	return s.apply(ctx, func(in inventory) error {
		v, err := in.volume(link.Handle)
		name := s.gate(link.Handle)
		gate := devmapper.Named(name)
		if err != nil || gate == "" || gate.Attribute("size") == v.device().Attribute("size") {
			return err
		}
		table := gateTable(v, gate.Attribute("ro") == yes)
		if err := dmsetup(ctx, append([]string{"reload", name}, table...)...); err != nil {
			return err
		}
		return dmsetup(ctx, "resume", "--nolockfs", name)
	})
}

// whileSuspended runs work while the volumes' gates hold back all I/O, that of raw block users too.
func (s *store) whileSuspended(ctx context.Context, handles []string, work func() error) error {
	var gates []string
	for _, handle := range handles {
		if devmapper.Named(s.gate(handle)) != "" {
			gates = append(gates, s.gate(handle))
		}
	}
	if gates == nil {
		return work()
	}
	err := dmsetup(ctx, append([]string{"suspend", "--nolockfs"}, gates...)...)
	if err == nil {
		err = work()
	}
	if err == nil && slices.ContainsFunc(gates, func(gate string) bool { return !devmapper.Named(gate).Suspended() }) {
		err = fault.Busy.Errorf("a volume was resumed during the copy, which therefore cannot be trusted")
	}
	return errors.Join(err, dmsetup(ctx, append([]string{"resume"}, gates...)...))
}

// Recover resumes the volumes and gates that a killed driver left suspended, and starts the pool's monitor.
func (s *store) Recover(ctx context.Context) error {
	if _, err := os.Stat(s.passMarker()); err == nil {
		s.noteUnswept() // for the monitor
	}
	s.monitor.start(s.tend)
	var err error
	var stuck bool
	for _, device := range devmapper.All() {
		switch name := device.Attribute("dm/name"); {
		case !device.Suspended():
		case strings.HasPrefix(name, s.gatePrefix()):
			err = errors.Join(err, dmsetup(ctx, "resume", name))
		default:
			stuck = stuck || strings.HasPrefix(name, s.mapperName(""))
		}
	}
	if stuck {
		err = errors.Join(err, s.apply(ctx, func(inventory) error { return nil }))
	}
	return err
}

func (s *store) CheckHealth(ctx context.Context, _ backends.Link) []backends.Problem {
	in, err := s.readInventory(ctx)
	if err != nil {
		return []backends.Problem{{Severity: backends.Degraded, Reason: "PoolFailed", Message: err.Error()}}
	}
	return in.problems()
}
