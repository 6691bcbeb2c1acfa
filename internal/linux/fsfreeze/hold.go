package fsfreeze

import (
	"errors"
	"fmt"
	"os"
	"time"
)

const renewEvery = 250 * time.Millisecond

// Hold is a mark that this process made, and renews until End or Forget.
type Hold struct {
	file *os.File
	path string
	// prompt means that the freeze was complete before a watchdog could lose patience. If the mark is revoked later,
	// it is this freeze that was ended, and not one that came before it.
	prompt        bool
	stop, stopped chan struct{}
}

// Begin marks and freezes the filesystem mounted at path. It returns no Hold if the filesystem is frozen already.
func Begin(stateDir, path string) (*Hold, error) {
	began := time.Now()
	h, err := mark(stateDir, markHeader, path)
	if err != nil {
		return nil, err
	}
	if froze, err := Freeze(path); !froze {
		return nil, errors.Join(err, h.Forget())
	}
	h.prompt = time.Since(began) < Patience
	return h, nil
}

// MarkDevices says that an adapter may keep devices suspended until Forget.
func MarkDevices(stateDir string) (*Hold, error) { return mark(stateDir, markHeader, "") }

// mark never reuses a name, so that a watchdog that is late cannot remove the mark of a later freeze.
func mark(stateDir, header, path string) (*Hold, error) {
	file, err := os.CreateTemp(Dir(stateDir), "")
	if err != nil {
		return nil, fmt.Errorf("write to the state directory: %w", err)
	}
	if err = lock(file, 1); err == nil {
		_, err = file.WriteString(header + path)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("write to the state directory: %w", err),
			os.Remove(file.Name()), file.Close())
	}
	h := &Hold{file: file, path: path, stop: make(chan struct{}), stopped: make(chan struct{})}
	go h.renew()
	return h, nil
}

func (h *Hold) renew() {
	defer close(h.stopped)
	for renewals := int64(2); ; renewals++ {
		select {
		case <-h.stop:
			return
		case <-time.After(renewEvery):
			_ = lock(h.file, renewals) // if this keeps failing, the watchdog thaws and End says so
		}
	}
}

// Revoked reports whether another process has ended the freeze.
func (h *Hold) Revoked() bool {
	info, err := h.file.Stat()
	return err == nil && info.Size() == 0
}

// End thaws the filesystem, and reports whether the freeze had lasted until now.
// If the thaw fails, the mark stays for the watchdog.
func (h *Hold) End() (lasted bool, err error) {
	revoked := h.Revoked()
	if revoked && h.prompt { // any freeze that the filesystem has now is someone else's
		return false, h.Forget()
	}
	thawed, err := Thaw(h.path)
	if err != nil {
		return false, errors.Join(err, h.unlock())
	}
	return thawed && !revoked, h.Forget()
}

// Forget removes the mark, and thaws nothing.
func (h *Hold) Forget() error {
	return errors.Join(ignoreMissing(os.Remove(h.file.Name())), h.unlock())
}

func (h *Hold) unlock() error {
	close(h.stop)
	<-h.stopped
	return h.file.Close()
}
