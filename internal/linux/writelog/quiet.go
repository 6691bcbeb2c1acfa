package writelog

import (
	"fmt"

	"golang.org/x/sys/unix"
)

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

// Progress is the same at two calls only if no write completed between them, or a Take between them reported a gap.
// It is empty while the log has a gap.
func (l *Log) Progress() string {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if update([]*Log{l}); l.gap {
		return ""
	}
	return fmt.Sprintln(l.attachment, l.accounted)
}
