package backends

import (
	"context"
	"iter"
	"time"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Snapshot is a finished snapshot, ready to restore.
type Snapshot struct {
	Handle string
	// Volume is the handle of its source.
	Volume string
	// Group is the handle of the group that it was taken with, if any.
	Group   string
	Size    int64
	Format  Format
	Created time.Time
}

// Snapshotter is a Provisioner that takes snapshots, and whose Create restores and clones.
type Snapshotter interface {
	Provisioner
	// SnapshotHandle returns the handle that a snapshot of this name has, the same every time.
	SnapshotHandle(name string) string
	Snapshot(ctx context.Context, ref Ref) (Snapshot, error)
	// CreateSnapshot takes the snapshot, or returns the one that has this handle, whatever its source.
	CreateSnapshot(ctx context.Context, req SnapshotRequest) (Snapshot, error)
	// DeleteSnapshot leaves the volumes restored from the snapshot whole.
	DeleteSnapshot(ctx context.Context, ref Ref) error
}

// SnapshotRequest asks for a snapshot of the volume with the handle Volume.
type SnapshotRequest struct {
	Ref
	Volume  string
	Writers Writers
}

// Writers are the users of the volumes being copied.
type Writers interface {
	// Pause flushes the volumes, freezes their filesystems, runs work, and thaws them.
	// Directories are not frozen; see Pods. If the driver dies or hangs meanwhile, a watchdog thaws them.
	//
	// In a node-local store, Pause fails unless the filesystems stayed frozen for all of work. In any other store,
	// work must be only the request that takes the snapshot, and must capture one instant by itself:
	// Pause runs it also if the node does not answer, thaws after a few seconds, and returns only work's error.
	Pause(work func() error) error
	// Raw reports whether one of the volumes is staged as a writable raw block device, which Pause cannot freeze.
	// Only a node-local store is told.
	Raw() bool
}

// Sampler is a Snapshotter that can read the start of a block volume or snapshot.
// The driver uses the sample to refuse a clone or a restore whose class could not use the data.
type Sampler interface {
	Snapshotter
	// Sample fills head from the start of the origin, and reports whether any of the origin is not zeros.
	Sample(ctx context.Context, origin Origin, head []byte) (hasData bool, err error)
}

// Locator is a node-local Snapshotter that can find a volume's writers when the node has lost the volume's record.
type Locator interface {
	Snapshotter
	// Locate returns the device through which the volume is connected, or none.
	Locate(ctx context.Context, handle string) (device string, err error)
}

// SnapshotLister is a Snapshotter that can list the snapshots that this cluster took in the store, in any order.
type SnapshotLister interface {
	Snapshotter
	Snapshots(ctx context.Context, secrets Secrets) ([]Snapshot, error)
}

// Group is a set of snapshots taken at one instant.
type Group struct {
	Handle    string
	Snapshots []Snapshot
	Created   time.Time
}

// GroupSnapshotter is a Snapshotter that takes one crash-consistent snapshot of several volumes.
type GroupSnapshotter interface {
	Snapshotter
	// GroupHandle returns the handle that a group of this name has, the same every time.
	GroupHandle(name string) string
	Group(ctx context.Context, ref Ref) (Group, error)
	// CreateGroup takes all of the snapshots or none, or returns the group that has this handle, whatever its sources.
	CreateGroup(ctx context.Context, req GroupRequest) (Group, error)
	// DeleteGroup deletes the group's snapshots, also those of a group that is half made or half deleted.
	DeleteGroup(ctx context.Context, ref Ref) error
}

// GroupRequest asks for a snapshot of each of Volumes, which are sorted and distinct handles.
type GroupRequest struct {
	Ref
	Volumes []string
	Writers Writers
}

// Extent is a range of bytes in a volume: an Offset and a Length.
type Extent = changes.Extent

// ChangeTracker is a Snapshotter that can tell which blocks differ between snapshots.
type ChangeTracker interface {
	Snapshotter
	// Changes yields the extents in which the snapshot differs from Base, discarded extents included.
	// With no Base it yields the extents that hold data. They ascend and do not overlap. An error ends the sequence.
	Changes(ctx context.Context, req ChangesRequest) iter.Seq2[Extent, error]
}

// ChangesRequest names two snapshots of one volume, which the driver has looked up. Ref is the later snapshot.
type ChangesRequest struct {
	Ref
	Base string
	// From lets the adapter skip extents that end at or before this offset. The driver drops those in any case.
	From int64
}
