package standby

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// readers are the standbys that may read one of this node's volumes.
type readers struct {
	// writing is held while the list or the volume's stamp is written.
	writing sync.Mutex
	// list is guarded by the Manager's mutex.
	list []string
}

type readerList struct {
	Version int      `json:"version"`
	Readers []string `json:"readers"`
}

func (m *Manager) readersOf(volume string) *readers {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.allowed[volume] == nil {
		m.allowed[volume] = &readers{}
	}
	return m.allowed[volume]
}

func (m *Manager) allow(req allowance) (err error) {
	if m.Catalog.Named(storeOf(req.Volume)) == nil {
		return fault.Invalid.Errorf("%q is not the id of a volume in a local store", req.Volume)
	}
	allowed := m.readersOf(req.Volume)
	allowed.writing.Lock()
	before, path := allowed.list, m.file(readersFolder, req.Volume)
	if len(req.Readers) == 0 {
		err = statefile.Remove(path)
	} else if !slices.Equal(before, req.Readers) {
		err = statefile.Save(path, readerList{version, req.Readers})
	}
	if err == nil {
		m.mu.Lock()
		allowed.list = req.Readers
		m.mu.Unlock()
	}
	allowed.writing.Unlock()
	m.endFeeds(func(reader string) bool {
		return slices.Contains(before, reader) && !slices.Contains(req.Readers, reader)
	})
	return err
}

// A stamp is a random lineage, a dot, and a count of the passes that have left the volume. It is written after a pass's
// instant and before the pass can count, so a volume whose stamp is behind its standby's has lost writes.
//
// A new standby's first pass skips many counts, and the stamp then ends with the last one before that gap. Otherwise
// its passes would bring a volume that has gone back up to the count of an earlier standby, whose node is away.
type stamp struct {
	lineage          string
	count, beforeGap uint64
}

// gap is more passes than a standby can be ahead by.
const gap = 1 << 32

func parseStamp(text string) stamp {
	lineage, digits, _ := strings.Cut(text, ".")
	digits, before, _ := strings.Cut(digits, ".")
	count, _ := strconv.ParseUint(digits, 10, 64)
	beforeGap, _ := strconv.ParseUint(before, 10, 64)
	return stamp{lineage, count, beforeGap}
}

// lacks reports that a standby of the same lineage has a count which the volume has not had.
func (s stamp) lacks(standby stamp) bool {
	return standby.count > s.count || s.beforeGap > 0 && standby.count > s.beforeGap && standby.count <= s.beforeGap+gap
}

func (s stamp) next() string {
	if s.lineage == "" {
		s.lineage = strings.ToLower(rand.Text())
	}
	return fmt.Sprintf("%s.%d.%d", s.lineage, s.count+1, s.beforeGap)
}

// followed is one of this node's volumes.
type followed struct {
	backends.Follower
	id, handle string
}

// advance writes a volume's next stamp, unless the volume has been replaced since its check.
func (m *Manager) advance(ctx context.Context, v followed, standby wantedMember) (string, error) {
	allowed := m.readersOf(v.id)
	allowed.writing.Lock()
	defer allowed.writing.Unlock()
	found, err := v.Followed(ctx, v.handle)
	if err != nil {
		return "", err
	}
	ours := parseStamp(found.Stamp)
	if standby.Stamp != "" && ours.lineage != parseStamp(standby.Stamp).lineage {
		return "", divergence{v.id, "was replaced during the pass"}
	}
	if standby.Stamp == "" && ours.count > 0 {
		ours.beforeGap, ours.count = ours.count, ours.count+gap
	}
	next := ours.next()
	return next, v.SetStamp(ctx, v.handle, next)
}

// divergence is the error of a volume that must not overwrite its standby.
type divergence struct{ volume, how string }

const missing = "is missing from its node"

func (d divergence) Error() string {
	return fmt.Sprintf("the volume %s %s, so its standby is kept as it is; mount the right disk, "+
		"promote the standby, or delete the standby to have a new one made", d.volume, d.how)
}

func (divergence) Unwrap() error { return fault.Precondition }

// check describes a volume, if it has all that its standby has.
func (m *Manager) check(ctx context.Context, v followed, standby wantedMember) (backends.Followed, error) {
	found, err := v.Followed(ctx, v.handle)
	ours, theirs := parseStamp(found.Stamp), parseStamp(standby.Stamp)
	switch kind := fault.Of(err); {
	case standby.Stamp == "":
	case kind == fault.NotFound, kind == fault.Elsewhere:
		err = divergence{v.id, missing}
	case err != nil:
	case ours.lineage != theirs.lineage, found.Size < standby.Size:
		err = divergence{v.id, "is not the one that was copied"}
	case ours.lacks(theirs):
		// The passes for another standby must not bring the count up to this one's.
		allowed := m.readersOf(v.id)
		allowed.writing.Lock()
		defer allowed.writing.Unlock()
		_ = v.SetStamp(ctx, v.handle, stamp{}.next()) // or the standby's next request tries again
		err = divergence{v.id, "is older than its standby"}
	}
	return found, err
}
