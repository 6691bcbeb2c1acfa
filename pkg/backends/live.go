package backends

import (
	"context"
	"time"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// LiveExporter is a Store that can give the blocks of a volume in use with no snapshot, where a snapshot would be
// a full copy. It sends the blocks first, and chooses their instant last.
type LiveExporter interface {
	// ExportsLive reports whether ExportLive is the way to read this volume.
	ExportsLive(ctx context.Context, volume string) bool
	// ExportLive gives passes that add up to the volume as it was at the instant that it returns. For SetWriters,
	// that instant lies within a Pause. The export leaves nothing in the store, so it cannot be resumed.
	ExportLive(ctx context.Context, req LiveRequest) (instant time.Time, err error)
}

// LiveRequest names a volume to read.
type LiveRequest struct {
	// Volume is a handle. The export fails with an ErrBusy unless the volume has this Size to its end.
	Volume  string
	Size    int64
	Writers Writers
	// Series names the receiver, such as a backup target. Since, if set, is the instant of an earlier export in the
	// series, which the receiver still has. The store then forgets the series' other exports.
	Series string
	Since  time.Time
	// Begin is told whether the store knows all that was written since then. If so, the first pass patches that
	// earlier export. Otherwise it covers the whole volume.
	Begin func(shape Shape, patches bool) (changes.Passes, error)
}
