package harness

import (
	"slices"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

// Reboot cuts the node's power and starts it again: files are kept; mounts and devices are gone.
func (s *Server) Reboot(t testing.TB) {
	t.Helper()
	s.CutPower(t)
	s.RestorePower(t)
}

// CutPower ends the node without warning, until RestorePower or the end of the test.
// On this machine it can only kill the server.
func (s *Server) CutPower(t testing.TB) {
	t.Helper()
	if s.Machine == machine.Local {
		s.Kill(t)
		_, err := s.Machine.Thaw(s.Dir)
		Must(t, err)
	}
	if s.PowerOff != nil {
		Must(t, s.PowerOff())
	}
	for _, server := range s.sharingPower() {
		server.forget()
		server.hangUp()
	}
	s.off = true
}

// RestorePower brings back a node whose power was cut, and starts its servers.
func (s *Server) RestorePower(t testing.TB) {
	t.Helper()
	if s.Machine == machine.Local {
		s.dropKernelState(t)
	}
	if s.PowerOn != nil {
		Must(t, s.PowerOn())
	}
	s.off = false
	for _, server := range s.sharingPower() {
		server.Start(t)
	}
}

// sharingPower lists the servers that go down with s. On this machine each stands for a node of its own.
func (s *Server) sharingPower() []*Server {
	return slices.DeleteFunc(s.driver.Servers(), func(other *Server) bool {
		return other != s && (s.Machine == machine.Local || other.Machine != s.Machine)
	})
}

// dropKernelState does to this machine's mounts and loop devices what a reboot would.
func (s *Server) dropKernelState(t testing.TB) {
	t.Helper()
	doomed := func() (found []machine.Loop, err error) {
		found, err = s.Machine.Loops(s.driver.dir)
		return slices.DeleteFunc(found, func(loop machine.Loop) bool {
			return s.PowerOn != nil && !strings.HasPrefix(loop.Backing, "/dev/")
		}), err
	}
	Must(t, s.Machine.Unmount(s.Dir))
	loops, err := doomed()
	Must(t, err)
	for _, loop := range slices.Backward(loops) {
		Must(t, s.Machine.Detach(loop))
	}
	wantNone(t, "still attached after the power cut", func() (devices []string, err error) {
		loops, err := doomed()
		for _, loop := range loops {
			devices = append(devices, loop.Device)
		}
		return devices, err
	})
}
