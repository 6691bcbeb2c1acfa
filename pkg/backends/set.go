package backends

import (
	"context"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// ErrLateSnapshot is for a store that is given SetWriters, calls Pause, and then finds a snapshot of the same handle
// that an earlier call has taken meanwhile. That snapshot does not have the set's instant.
var ErrLateSnapshot = fault.Busy.Errorf("an earlier attempt's snapshot arrived during this one; a retry replaces it")

// SetWriters are the Writers of a volume that is captured at one instant with others, perhaps in other stores.
// Their Pause waits until every member of the set is paused, so a capture calls it once, for its cut, and holds no
// lock meanwhile that another member's capture needs. A second Pause works, but makes the set mixed.
type SetWriters interface {
	Writers
	// CutNow says that this capture is ready for its cut, and reports whether the others are. It may wait a moment.
	CutNow() bool
	// Flush writes out what the volumes' users have cached.
	Flush() error
}

// PassCopier is a store that may copy most of a snapshot before it calls Pause. In a set it starts on such a snapshot
// at once. Any other snapshot is asked for only when the set's other members are ready for their cuts.
type PassCopier interface {
	CopiesInPasses(ctx context.Context, volume string) bool
}

// CutNow is what a capture that runs passes asks after each quick pass. If the answer is no, it runs another.
// The answer is always yes for a volume that is captured alone.
func CutNow(w Writers) bool {
	set, ok := w.(SetWriters)
	return !ok || set.CutNow()
}

// Flush writes out what the volumes' users have cached, so that less is left for the cut.
func Flush(w Writers) error {
	if set, ok := w.(SetWriters); ok {
		return set.Flush()
	}
	return w.Pause(func() error { return nil })
}
