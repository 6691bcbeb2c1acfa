package machine

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/linux/loop"
)

var (
	callLoops   = define[loops]()
	callAttach  = define[attach]()
	callRefresh = define[refresh]()
	callCut     = define[cut]()
	callDetach  = define[detach]()
)

// A Loop is a loop device and the file or device behind it.
type Loop struct{ Device, Backing string }

// Loops lists the loop devices backed by files beneath dir, and then those stacked on them.
// Loop devices are machine-wide, so all others are someone else's.
func (m *Machine) Loops(dir string) ([]Loop, error) { return callLoops(m, loops(dir)) }

type loops string

func (dir loops) run() ([]Loop, error) {
	var found, others []Loop
	paths, err := filepath.Glob("/sys/block/loop*")
	for _, path := range paths {
		loop := Loop{Device: "/dev/" + filepath.Base(path)}
		if loop.Backing = backing(loop.Device); strings.HasPrefix(loop.Backing, string(dir)+"/") {
			found = append(found, loop)
		} else {
			others = append(others, loop)
		}
	}
	for i := 0; i < len(found); i++ {
		for _, loop := range others {
			if loop.Backing == found[i].Device {
				found = append(found, loop)
			}
		}
	}
	return found, err
}

func backing(device string) string {
	text, _ := os.ReadFile(filepath.Join("/sys/block", filepath.Base(device), "loop/backing_file"))
	return strings.TrimSpace(string(text))
}

// Attach puts a file on a new loop device, in sectors of 512 bytes.
func (m *Machine) Attach(file string, readOnly bool) (Loop, error) {
	return callAttach(m, attach{file, readOnly})
}

type attach struct {
	File     string
	ReadOnly bool
}

func (a attach) run() (Loop, error) {
	device, err := loop.Attach(a.File, loop.Options{ReadOnly: a.ReadOnly, SectorSize: 512})
	attached := Loop{device, a.File}
	if err == nil {
		_, err = refresh(attached).run()
	}
	return attached, err
}

// Refresh makes a loop device show its file's present size.
func (m *Machine) Refresh(loop Loop) error {
	_, err := callRefresh(m, refresh(loop))
	return err
}

type refresh Loop

func (r refresh) run() (done, error) {
	_, err := loop.Stat(r.Device) // which makes a shared filesystem fetch the file's size again
	return true, errors.Join(err, loop.Refresh(r.Device))
}

// Cut takes a loop device away, as an array does: whoever still has it open or mounted gets I/O errors.
func (m *Machine) Cut(loop Loop) error {
	_, err := callCut(m, cut(loop))
	return err
}

type cut Loop

func (c cut) run() (done, error) {
	return true, with(c.Device, os.O_RDONLY, func(f *os.File) error {
		return unix.IoctlLoopSetStatus64(int(f.Fd()), &unix.LoopInfo64{Offset: 1 << 60, Flags: unix.LO_FLAGS_AUTOCLEAR})
	})
}

// Detach detaches a loop device as soon as nothing uses it, unless it has another backing by now.
func (m *Machine) Detach(loop Loop) error {
	_, err := callDetach(m, detach(loop))
	return err
}

type detach Loop

func (d detach) run() (done, error) {
	err := with(d.Device, os.O_RDONLY, func(f *os.File) error {
		if backing(d.Device) != d.Backing { // While it is open it cannot change hands.
			return nil
		}
		return unix.IoctlSetInt(int(f.Fd()), unix.LOOP_CLR_FD, 0)
	})
	if errors.Is(err, unix.ENXIO) {
		return true, nil
	}
	return true, err
}
