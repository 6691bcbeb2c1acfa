package backends

import (
	"context"
	"io"
	"time"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// Receiver takes the contents of a snapshot. A device's blocks go to WriteAt alone, in order.
// Each entry of a tree is an Enter, then its children or its data, then a Leave. Zeros may be left out of any data.
type Receiver = tree.Receiver

// Entry is a file of any kind, without its data.
type Entry = tree.Entry

// Xattr is an extended attribute of an Entry.
type Xattr = tree.Xattr

// Shape is what must be known of contents before they are copied.
type Shape struct {
	// Files means a tree. Otherwise the contents are the blocks of a device, with sectors of SectorSize.
	Files      bool
	SectorSize uint32
	// Bytes is about how much data there is, or zero if the store cannot tell.
	Bytes int64
	// Head is the start of a device that holds data, from an Exporter that is no Sampler and keeps no Format.
	Head []byte
}

// Exporter is a Snapshotter whose snapshots can be read, for a copy to another store or for a backup.
type Exporter interface {
	Snapshotter
	// Export calls req.Begin, and gives the contents to the Receiver that Begin returns.
	// A damaged snapshot is an error, even if the damage shows only after all the data was given.
	Export(ctx context.Context, req ExportRequest) error
	// ExportsChanges reports whether Export accepts a Base for this volume, and keeping that snapshot is cheap.
	ExportsChanges(ctx context.Context, volume string) bool
}

// TemporarySnapshotter is an Exporter whose snapshots take room that its volumes may come to need.
// The driver's temporary snapshots, which it takes for copies and backups, only borrow that room.
type TemporarySnapshotter interface {
	Exporter
	// MarkTemporary says, with no I/O, that an existing or future snapshot is temporary, until it is deleted.
	// The store needs only free room to take such a snapshot, and counts its room as free for everything else.
	MarkTemporary(handle string)
	RoomChecker
}

// RoomChecker is a store whose temporary snapshots must yield their room to pods.
type RoomChecker interface {
	// CheckRoom returns an ErrNoSpace if temporary snapshots must be deleted.
	// Otherwise it returns how long the driver may wait before it asks again.
	CheckRoom(ctx context.Context, secrets Secrets) (time.Duration, error)
}

// BackupChecker is a store that takes snapshots, but may be unfit for the many that backups take.
type BackupChecker interface {
	// CheckBackups returns a fault.Precondition, with the cause and the cure, if the store is unfit.
	CheckBackups(ctx context.Context, secrets Secrets) error
}

// ExportRequest names a snapshot to read.
type ExportRequest struct {
	Ref
	// Base, if set, is an earlier snapshot of the same volume. Export then gives only the extents that differ from
	// the base, including those that have become zeros.
	Base  string
	Begin func(Shape) (Receiver, error)
}

// BeginBlocks calls Begin for a device's blocks, and returns where to put them. It leaves out zeros unless
// there is a Base.
func (r ExportRequest) BeginBlocks(shape Shape) (changes.Sink, error) {
	to, err := r.Begin(shape)
	if r.Base == "" {
		return changes.SkipZeros(changes.Into(to)), err
	}
	return changes.Into(to), err
}

// Importer is a Provisioner whose Create takes Contents.
// Until the contents are complete and durable, Volume reports no Origin.
type Importer interface {
	Provisioner
	// Abandon removes what a Create that was cut short has left. It leaves a finished volume alone.
	Abandon(ctx context.Context, ref Ref) error
}

// Contents are what to fill a new volume with. They are blocks or files, as the volume's Traits require.
type Contents struct {
	Shape
	// Size is the source's.
	Size int64
	// CopyBlocks or CopyFiles can be called once. Their target must read as zeros, or be empty.
	CopyBlocks func(to io.WriterAt) error
	CopyFiles  func(to Receiver) error
}
