package backends

import (
	"context"
	"os"
	"time"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Follower is a node-local Store whose block volumes can have standbys on other nodes.
type Follower interface {
	// Followed describes a volume. A volume whose data is lost is an ErrNotFound.
	Followed(ctx context.Context, volume string) (Followed, error)
	// SetStamp durably notes at most 64 letters, digits and dots on the disk that holds the volume. The driver tells by
	// the stamp that a volume was replaced or has gone back in time, so no clone or later volume may inherit it.
	SetStamp(ctx context.Context, volume, stamp string) error
	// Follow starts a trail of these volumes, which outlasts ctx. A volume may be in several trails.
	// A trail lives in memory. Whatever it keeps in the store must yield to pods, and go at the next start.
	Follow(ctx context.Context, volumes []string) (Trail, error)
}

// Followed is what a standby must know of its volume.
type Followed struct {
	Size       int64  `json:"size"`
	SectorSize uint32 `json:"sectorSize"`
	Format     Format `json:"format,omitempty"`
	// Stamp is empty until SetStamp.
	Stamp string `json:"stamp,omitempty"`
}

// Trail knows what was written to some volumes since the last pass that reached their standbys.
// The driver makes one call at a time, and holds no lock on the volumes except within Writers.Pause.
type Trail interface {
	// Idle reports that nothing was written since the instant of the last delivered pass. It does no I/O on the
	// store and starts no process. In doubt it returns false.
	Idle() bool
	// Progress is the same at two calls only if no write completed between them. It costs no more than Idle.
	// In doubt it is empty.
	Progress() string
	// Pass gives what brings copies of the last delivered pass to one instant, which lies within the call.
	// The copies are then what a power cut at that instant could have left. A store that can find such an instant
	// by itself need not call Pause, unless it is given SetWriters. The time returned is no later than the instant.
	Pass(ctx context.Context, req PassRequest) (time.Time, error)
	// Delivered says that the standbys have applied the last Pass, which succeeded.
	Delivered()
	Close()
}

// PassRequest asks for a pass.
type PassRequest struct {
	Writers Writers
	// To has a target for each of the trail's volumes, in their order.
	To []PassTarget
}

// PassTarget is one volume's standby. It takes extents in any order, and a later one replaces an earlier one.
// Its methods wait for the network, so none may be called within a Pause.
type PassTarget interface {
	changes.Patcher
	// Size is the volume's. Pass fails with an ErrBusy if the volume has another at the instant.
	Size() int64
	// Compare sends the blocks of from that the standby lacks. Every Pass calls it before it gives the changes.
	// If the store does not know what changed, it sets all, and need give only what is written to from after the call
	// began. Otherwise the driver compares a part now and then. The file may be open for direct I/O.
	Compare(ctx context.Context, from *os.File, all bool) error
}

// StandbyKeeper is a node-local Provisioner that keeps the standbys of other nodes' volumes, and their journals.
// Each is a run of blocks with a name of at most 128 bytes, which are those of an id or a handle.
// It is admitted and counted like a volume, but no call on volumes lists, connects or deletes it.
type StandbyKeeper interface {
	Provisioner
	// KeepStandby makes a standby of at least this size, or grows it. What is new reads as zeros.
	KeepStandby(ctx context.Context, name string, size int64) error
	// OpenStandby opens a standby for reading and writing, also beside a KeepStandby that grows it.
	// A missing one is an ErrNotFound. One that shares its blocks with a promoted volume is an ErrInUse.
	OpenStandby(ctx context.Context, name string) (StandbyFile, error)
	// Standbys returns the names of those that this cluster keeps in the store.
	Standbys(ctx context.Context) ([]string, error)
	// DropStandby leaves a volume that was promoted from the standby whole. A missing standby is no error.
	DropStandby(ctx context.Context, name string) error
	// Promote is Create for a volume that holds the standby's data, with req.Origin.Import as its origin. It copies no
	// data, and needs room only for what req.Size adds. The standby outlasts the volume. The two may be the same
	// blocks, in which case a second Promote is an ErrInUse until the first volume is deleted.
	Promote(ctx context.Context, name string, sectorSize uint32, req CreateRequest) (Volume, error)
}

// StandbyFile is an open standby. The driver writes to File, erases by punching holes or else by writing zeros,
// and syncs. It then calls Release, which closes File.
type StandbyFile struct {
	File    *os.File
	Release func() error
}
