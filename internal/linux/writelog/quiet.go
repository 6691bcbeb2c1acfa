package writelog

import "golang.org/x/sys/unix"

// Quiet reports that no write has completed since the last Take, and that there is no gap. Unlike Recheck, it does not
// search the node's loop devices, so its cost does not grow with the node.
func (l *Log) Quiet() bool {
	shared.mu.Lock()
	update([]*Log{l})
	quiet, at := !l.gap && l.written.Empty(), l.attachment
	shared.mu.Unlock()
	if !quiet || at.disk != "" {
		return quiet
	}
	var stat unix.Stat_t
	return unix.Stat(l.image, &stat) == nil && stat.Ctim == at.changed
}
