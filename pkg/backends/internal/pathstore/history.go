package pathstore

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
)

const (
	// keepChanges outlasts a monthly schedule, and ends the trace of a volume that is backed up no longer.
	keepChanges = 35 * 24 * time.Hour
	// keepRefusal is how long a volume that gave no instant is rehearsed before it is copied.
	// A rehearsal pauses nothing, so it must not stand for ever in the way of a writer that can now be paused.
	keepRefusal = time.Hour
)

// history is what this process remembers of the copies of images that were in use. The zero value is ready.
type history struct {
	// logging guards logs, which each hold the writes since an export. It is held while they wait for the kernel.
	logging sync.Mutex
	logs    map[exported]keptLog

	mu sync.Mutex
	// exporting has a volume's handle for each export that runs.
	exporting []string
	refusals  map[string]time.Time
}

// exported names the contents that a receiver got.
type exported struct {
	volume, series string
	instant        int64
}

type keptLog struct {
	*writelog.Log
	expiry *time.Timer
}

// keep takes over a log that holds every write since the export.
func (h *history) keep(e exported, log *writelog.Log) {
	h.logging.Lock()
	defer h.logging.Unlock()
	if h.logs == nil {
		h.logs = map[exported]keptLog{}
	}
	expire := func() { h.forget(func(other exported) bool { return other == e }) }
	h.logs[e] = keptLog{log, time.AfterFunc(keepChanges, expire)}
}

// writtenSince is not ok if the answer is in any doubt. It forgets the other exports of the series.
func (h *history) writtenSince(e exported) (written []changes.Extent, ok bool) {
	h.logging.Lock()
	if log, kept := h.logs[e]; kept {
		written, ok = log.Written()
	}
	h.logging.Unlock()
	h.forget(func(other exported) bool {
		return other.volume == e.volume && other.series == e.series && (other != e || !ok)
	})
	return written, ok
}

func (h *history) forget(matches func(exported) bool) {
	h.logging.Lock()
	defer h.logging.Unlock()
	for e, log := range h.logs {
		if matches(e) {
			delete(h.logs, e)
			log.expiry.Stop()
			log.Close()
		}
	}
}

// ForgetAllChanges ends the logs of all volumes.
func (s *Store) ForgetAllChanges() { s.history.forget(func(exported) bool { return true }) }

func (h *history) beginExport(volume string) (end func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.exporting = append(h.exporting, volume)
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		i := slices.Index(h.exporting, volume)
		h.exporting = slices.Delete(h.exporting, i, i+1)
	}
}

// checkNotExporting keeps a volume for the sake of a backup that has no snapshot of it.
func (h *history) checkNotExporting(volume string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if slices.Contains(h.exporting, volume) {
		return fault.Busy.Errorf("the volume is being backed up; try again when the backup is ready")
	}
	return nil
}

func (h *history) noteRefusal(path string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.refusals == nil {
		h.refusals = map[string]time.Time{}
	}
	h.refusals[path] = time.Now()
}

func (h *history) wasRefused(path string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.refusals, func(_ string, at time.Time) bool { return time.Since(at) > keepRefusal })
	return !h.refusals[path].IsZero()
}
