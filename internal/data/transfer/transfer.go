// Package transfer is the form in which a snapshot's contents travel: to another store, another node or a backup.
//
// A stream is a series of frames: a kind, a length, a payload, and the CRC-32C of everything so far. It has a header,
// then blocks or a tree, then an end. So a reader acts on no byte that is damaged, and notices a truncated stream.
package transfer

import (
	"cmp"
	"hash/crc32"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// Version is the format version of the stream, and of the header that a backup keeps.
// Packed snapshots are stored streams, so every later release must read this version.
const Version = 1

// Header says what a stream holds.
type Header struct {
	Version int `json:"version"`
	// Files means that the stream holds a tree, and not the blocks of a device.
	Files bool  `json:"files,omitempty"`
	Size  int64 `json:"size"`
	// Bytes is about how much of Size is data.
	Bytes      int64  `json:"bytes"`
	SectorSize uint32 `json:"sectorSize,omitempty"`
	Format     string `json:"format,omitempty"`
	// Head is the start of a device that holds data, if its store could tell.
	Head []byte `json:"head,omitempty"`
	// Changes means that the blocks are those that differ from an earlier snapshot, zeros included.
	Changes bool `json:"changes,omitempty"`
	// Live means that the blocks come in passes over a device that is in use, and end with a Cut.
	// The first pass of such a stream of Changes patches the copy whose instant is Since.
	Live  bool      `json:"live,omitempty"`
	Since time.Time `json:"since,omitzero"`
}

type frameKind byte

const (
	headerFrame  frameKind = 'H'
	dataFrame    frameKind = 'D'
	enterFrame   frameKind = 'E'
	leaveFrame   frameKind = 'L'
	eraseFrame   frameKind = 'X'
	askFrame     frameKind = 'A'
	passFrame    frameKind = 'P'
	cutFrame     frameKind = 'C'
	beatFrame    frameKind = 'B'
	failureFrame frameKind = 'F'
	endFrame     frameKind = 'Z'
)

const (
	maxData = 1 << 20
	// maxFrame leaves room for a file with very many extended attributes.
	maxFrame   = 16 << 20
	bufferSize = 64 << 10
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Failure is an error on its way to another process.
type Failure struct {
	Kind    fault.Kind `json:"kind,omitempty"`
	Message string     `json:"message"`
}

// FailureOf keeps an error's kind and its message.
func FailureOf(err error) Failure { return Failure{fault.Of(err), err.Error()} }

// Err undoes FailureOf. A failure with no kind is taken to be transient.
func (f Failure) Err() error { return cmp.Or(f.Kind, fault.Unavailable).Errorf("%s", f.Message) }
