package scaleiosim

import (
	"errors"
	"os"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

// AddGuest is AddNode for a node with a kernel of its own, which must see Options.Dir at the same path.
func (a *Array) AddGuest(node string, guest *machine.Machine) map[string]string {
	a.t.Helper()
	keys := a.AddNode(node)
	a.Locked(func() { a.sdcOf(node).guest = guest })
	return keys
}

// Halt tells the array that a guest is about to lose power. Its mappings stay, and its devices are forgotten.
func (a *Array) Halt(node string) {
	a.Lock()
	defer a.Unlock()
	s := a.sdcOf(node)
	s.off = true
	for _, v := range a.volumes {
		if m := v.mappings[s]; m != nil {
			m.device = noDevice{}
		}
	}
}

// Boot gives a guest that was halted a new device for each of its mappings, in any order, as an SDC does.
func (a *Array) Boot(node string) (err error) {
	a.Lock()
	defer a.Unlock()
	s := a.sdcOf(node)
	s.off = false
	for _, v := range a.volumes {
		if m := v.mappings[s]; m != nil {
			err = errors.Join(err, os.RemoveAll(m.link), a.attach(v, s, m))
		}
	}
	return err
}

type guestDevice struct {
	guest *machine.Machine
	loop  machine.Loop
}

func (d *guestDevice) Refresh() error { return d.guest.Refresh(d.loop) }
func (d *guestDevice) Cut() error     { return d.guest.Cut(d.loop) }

// noDevice is what a node without power has.
type noDevice struct{}

func (noDevice) Refresh() error { return nil }
func (noDevice) Cut() error     { return nil }
