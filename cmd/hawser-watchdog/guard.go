package main

import (
	"errors"
	"log"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/internal/linux/mountroot"
)

const (
	lookEvery  = 250 * time.Millisecond
	retryAfter = 2 * time.Second
)

// guard ends the freeze of one mark as soon as its driver has gone, or has stopped renewing the mark.
func guard(stateDir, file string, stop <-chan struct{}) {
	var failure lastError
	var renewals int64
	for renewed := time.Now(); ; time.Sleep(lookEvery) {
		mark, err := fsfreeze.ReadMark(file)
		if errors.Is(err, os.ErrNotExist) {
			return
		}
		if mark.Renewals != renewals {
			renewals, renewed = mark.Renewals, time.Now()
		}
		abandoned := mark.Renewals == 0 && !mark.Blank
		var over bool
		if err == nil && (abandoned || time.Since(renewed) >= fsfreeze.Patience) {
			over, err = end(stateDir, mark)
		}
		if errors.Is(err, mountroot.ErrNotMounted) { // the mark stays for the next driver, which may see the mount
			log.Printf("%v; if a volume is, give this container kubelet's directory with HostToContainer", err)
			return
		}
		if errors.Is(err, fsfreeze.ErrNoCgroups) {
			log.Printf("a pod may still be paused: %v", err)
			return
		}
		if failure.log("a volume may still be frozen", err); over {
			return
		}
		if err != nil {
			select {
			case <-stop:
				return
			case <-time.After(retryAfter):
			}
		}
	}
}

// end reports whether nothing more can come of the mark.
func end(stateDir string, mark fsfreeze.Mark) (over bool, err error) {
	switch {
	case mark.Path != "":
		if over, err = mark.Thaw(); over {
			log.Printf("thawed %s, since the driver that froze it has died or hangs", mark.Path)
		}
		return over, err
	case !mark.Blank && anySuspended():
		if err := recoverStores(stateDir); err != nil {
			return false, err
		}
		log.Printf("resumed the devices of %s, since its driver has died or hangs", stateDir)
	case mark.Renewals > 0: // a program that the driver has started may yet suspend a device
		return false, nil
	}
	return true, mark.Revoke()
}

func anySuspended() bool {
	flags, _ := filepath.Glob("/sys/block/dm-*/dm/suspended")
	return slices.ContainsFunc(flags, func(file string) bool {
		text, _ := os.ReadFile(file)
		return string(text) == "1\n"
	})
}

// recoverStores leaves suspended devices to their adapter, which knows its own, and waits for an lvm that still runs.
// The thaw of a filesystem on such a device writes to it, and so waits for this.
func recoverStores(stateDir string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	hawser := filepath.Join(filepath.Dir(self), "hawser")
	process, err := os.StartProcess(hawser, []string{hawser, "recover", stateDir},
		&os.ProcAttr{Files: []*os.File{nil, nil, os.Stderr}, Sys: &syscall.SysProcAttr{Setpgid: true}})
	if err != nil {
		return err
	}
	state, err := process.Wait()
	if err == nil && !state.Success() {
		err = errors.New("hawser recover: " + state.String())
	}
	return err
}
