package sim

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// A Host is where a simulated node mounts and listens: the namespaces of the process with this id.
// The zero Host is the test's own. All hosts must share /dev.
type Host int

// Do runs f, and any program that f starts, on the host.
func (h Host) Do(f func() error) error {
	if h == 0 {
		return f()
	}
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // and never unlocked, so that the thread ends with f
		if err := h.enter(); err != nil {
			done <- fmt.Errorf("enter the namespaces of process %d: %w", h, err)
			return
		}
		done <- f()
	}()
	return <-done
}

func (h Host) enter() error {
	process, err := unix.PidfdOpen(int(h), 0)
	if err != nil {
		return err
	}
	defer unix.Close(process)
	// A thread that shares its root directory with others cannot change its mount namespace.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(process, unix.CLONE_NEWNS|unix.CLONE_NEWNET|unix.CLONE_NEWPID)
}
