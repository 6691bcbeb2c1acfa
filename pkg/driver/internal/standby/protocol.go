package standby

import (
	"encoding/json"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A pass is one stream of package transfer, in which each member of the set has memberSpan offsets.
const (
	memberSpan = 1 << 52
	maxMembers = 1 << 10
	// frameBytes is small because a node may receive many passes at once, and holds a frame of each.
	frameBytes = 128 << 10
)

// passRequest is the first message of a pass, from the standbys' node.
type passRequest struct {
	Version int `json:"version"`
	// Has is the instant that all the standbys hold, if they hold one.
	Has string `json:"has,omitempty"`
	// Flush asks that the writers' caches be written out first.
	Flush   bool           `json:"flush,omitempty"`
	Members []wantedMember `json:"members"`
}

// valid keeps a peer from having one volume captured many times within one pause.
func (r passRequest) valid() bool {
	for i := 1; i < len(r.Members); i++ {
		if r.Members[i-1].Volume >= r.Members[i].Volume {
			return false
		}
	}
	return len(r.Members) > 0 && len(r.Members) <= maxMembers
}

type wantedMember struct {
	Volume string `json:"volume"`
	Token  string `json:"token"`
	// Stamp and Size are those of a whole standby.
	Stamp string `json:"stamp,omitempty"`
	Size  int64  `json:"size,omitempty"`
	// Compare is a part to compare even if its changes are known.
	Compare changes.Extent `json:"compare,omitzero"`
}

// plan answers a passRequest. A stream follows if it has Members.
type plan struct {
	Failure *transfer.Failure `json:"failure,omitempty"`
	// Diverged means that the cause of the Failure is a volume which is not the one that its standby copied.
	// Ahead is as in Copy.
	Diverged bool `json:"diverged,omitempty"`
	Ahead    bool `json:"ahead,omitempty"`
	// Idle means that the volumes are as they were at the instant that the standbys hold.
	Idle    bool                `json:"idle,omitempty"`
	Members []backends.Followed `json:"members,omitempty"`
}

// outcome describes the cut of a stream.
type outcome struct {
	Instant string `json:"instant"`
	// After is at most the time from the arrival of the request to the instant.
	After   time.Duration   `json:"after,omitempty"`
	Members []memberOutcome `json:"members,omitempty"`
}

type memberOutcome struct {
	Stamp       string `json:"stamp"`
	ComparedAll bool   `json:"comparedAll,omitempty"`
}

func (o outcome) write(to *transfer.Writer) error {
	description, err := json.Marshal(o)
	if err != nil {
		return err
	}
	return to.Cut(transfer.Cut{Description: description})
}

func headerFor(members int) transfer.Header {
	return transfer.Header{Size: int64(members) * memberSpan, Changes: true, Live: true}
}

// shifted is one member's part of a stream.
type shifted struct {
	stream *transfer.Writer
	index  int
}

func (s shifted) place(e changes.Extent) changes.Extent {
	return changes.Extent{Offset: int64(s.index)*memberSpan + e.Offset, Length: e.Length}
}

func (s shifted) Erase(e changes.Extent) error { return s.stream.Erase(s.place(e)) }

func (s shifted) WriteAt(data []byte, offset int64) (n int, _ error) {
	for frame := range slices.Chunk(data, frameBytes) {
		if _, err := s.stream.WriteAt(frame, int64(s.index)*memberSpan+offset+int64(n)); err != nil {
			return n, err
		}
		n += len(frame)
	}
	return n, nil
}

// spread undoes shifted.
type spread []part

type part struct {
	changes.Patcher
	size int64
}

func (s spread) find(e changes.Extent) (index int, within changes.Extent, err error) {
	index, within = int(e.Offset/memberSpan), changes.Extent{Offset: e.Offset % memberSpan, Length: e.Length}
	if index >= len(s) || within.End() > s[index].size {
		return 0, within, fault.Unavailable.Errorf("the pass has data past the end of its volume")
	}
	return index, within, nil
}

func (s spread) Erase(e changes.Extent) error {
	i, within, err := s.find(e)
	if err != nil || s[i].Patcher == nil {
		return err
	}
	return s[i].Erase(within)
}

func (s spread) WriteAt(data []byte, offset int64) (int, error) {
	i, within, err := s.find(changes.Extent{Offset: offset, Length: int64(len(data))})
	if err != nil || s[i].Patcher == nil {
		return len(data), err
	}
	return s[i].WriteAt(data, within.Offset)
}

// read applies a stream, and returns its outcome.
func (s spread) read(from *transfer.Reader, answer func(changes.Extent) error) (o outcome, err error) {
	cut, err := from.Patches(s, answer)
	if err == nil {
		err = json.Unmarshal(cut.Description, &o)
	}
	return o, err
}
