package pathstore

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/internal/linux/quota"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const (
	formatVersion = 1
	maxRecord     = 1 << 20
)

// kind starts a handle, and says what it names.
type kind string

const (
	volumeKind   kind = "vol-"
	snapshotKind kind = "snap-"
	groupKind    kind = "group-"
	standbyKind  kind = "standby-"
)

var handlePattern = regexp.MustCompile(`^(vol-|snap-|group-|standby-)[a-z2-7]{24}(-[a-z0-9.-]{1,60})?$`)

// kindOf returns the kind of a handle that a store could have made, or else nothing.
func kindOf(handle string) kind {
	if match := handlePattern.FindStringSubmatch(handle); match != nil {
		return kind(match[1])
	}
	return ""
}

func (s *Store) handle(k kind, name string) string { return string(k) + s.Env.Digest(name) + s.Suffix }

// Layout is the form that a volume's data takes.
type Layout string

// The layouts.
const (
	Image     Layout = "image"
	Directory Layout = "directory"
)

// Disposal is what deleting a volume does with its data.
type Disposal string

// The disposals. The empty one deletes too.
const (
	Delete  Disposal = "delete"
	Retain  Disposal = "retain"
	Archive Disposal = "archive"
)

// Shape is what a copy must know of the data that it came from.
type Shape struct {
	Layout Layout `json:"layout,omitempty"`
	Size   int64  `json:"size,omitempty"`
	// SectorSize is that of an image's device. A filesystem may not mount under another.
	SectorSize uint32          `json:"sectorSize,omitempty"`
	Format     backends.Format `json:"format,omitempty"`
}

// record describes a volume, or with Members a snapshot or a group.
type record struct {
	versioned
	Handle  string    `json:"handle"`
	Cluster string    `json:"cluster,omitempty"`
	Store   string    `json:"store"`
	Created time.Time `json:"created"`
	Path    string    `json:"path"`
	// Claim is that of a volume, or of a snapshot's first source.
	Claim        backends.Claim `json:"claim,omitzero"`
	Installation string         `json:"installation,omitempty"`

	Shape
	FromVolume   string        `json:"fromVolume,omitempty"`
	FromSnapshot string        `json:"fromSnapshot,omitempty"`
	FromImport   string        `json:"fromImport,omitempty"`
	OnDelete     Disposal      `json:"onDelete,omitempty"`
	Fuzzy        bool          `json:"allowFuzzyCopy,omitempty"`
	Project      quota.Project `json:"project,omitempty"`

	// Standby is a standby's name.
	Standby string `json:"standby,omitempty"`

	Members []member `json:"members,omitempty"`
}

// member is the copy of one volume in a snapshot or group.
type member struct {
	Volume string `json:"volume"`
	Shape
	Digest *tree.Digest `json:"seal,omitempty"`
	// Packed means that the copy of a directory is one file.
	Packed bool `json:"packed,omitempty"`
}

func (s *Store) newRecord(handle, path string) record {
	return record{
		versioned: versioned{formatVersion},
		Handle:    handle, Cluster: s.Env.Cluster, Store: s.Env.Store, Created: time.Now().UTC(), Path: path,
		Installation: s.Env.Installation,
	}
}

func recordFile(handle string) string { return recordsDir + "/" + handle }
func workPath(handle string) string   { return workDir + "/" + handle }

// isValid keeps a record that was edited or damaged from pointing at other data.
func (r record) isValid(handle string) bool {
	if kindOf(handle) == standbyKind {
		return r.Handle == handle && r.Path == handle
	}
	if kindOf(handle) != volumeKind {
		return r.Handle == handle && r.Path == snapshotPath(handle) && len(r.Members) > 0
	}
	return r.Handle == handle && (r.Path == handle || CheckPath(r.Path) == nil)
}

// read returns the record of a finished volume, snapshot or group. Otherwise the error is os.ErrNotExist.
func (s openStore) read(handle string) (record, error) {
	r, err := s.readEvenUnfinished(handle)
	if err != nil {
		return record{}, err
	}
	unfinished, err := s.top.Exists(workPath(handle))
	if unfinished {
		return record{}, os.ErrNotExist
	}
	return r, err
}

func (s openStore) readEvenUnfinished(handle string) (r record, err error) {
	if kindOf(handle) == "" {
		return record{}, os.ErrNotExist
	}
	if err := load(s.top, recordFile(handle), &r); err != nil {
		return record{}, err
	}
	if !r.isValid(handle) {
		return record{}, damaged(recordFile(handle), errors.New("the record describes other data"))
	}
	return r, nil
}

// lookUp is read for a handle from a request, which may be that of a group's snapshot.
// The host explains a missing record.
func (s openStore) lookUp(handle string) (record, error) {
	handle, _, _ = strings.Cut(handle, memberSeparator)
	r, err := s.read(handle)
	if errors.Is(err, os.ErrNotExist) {
		return r, s.Host.Absent(handle)
	}
	return r, err
}

// handles lists the handles of these kinds that have a record.
func (s openStore) handles(kinds ...kind) ([]string, error) {
	names, err := s.top.Names(recordsDir)
	var handles []string
	for _, name := range names {
		if slices.Contains(kinds, kindOf(name)) {
			handles = append(handles, name)
		}
	}
	return handles, tree.IgnoreMissing(err)
}

func (s *Store) madeHere(r record) bool { return r.Cluster == s.Env.Cluster && r.Store == s.Env.Store }

type versioned struct {
	Version int `json:"version"`
}

// document is what a store keeps in a file.
type document interface {
	record | marker | place | volumeStamp
}

func load[T document](dir tree.Dir, name string, into *T) error {
	data, err := dir.ReadFile(name, maxRecord)
	if err != nil {
		return err
	}
	return decode(name, data, into)
}

func decode[T document](name string, data []byte, into *T) error {
	switch err := statefile.Decode(data, formatVersion, into); {
	case errors.Is(err, statefile.ErrVersion):
		return fault.Precondition.Errorf("%s: %w", name, err)
	case err != nil:
		return damaged(name, err)
	}
	return nil
}

func damaged(name string, cause error) error {
	return fault.Precondition.Errorf("%s is damaged (%w); restore it, or remove it and tidy up by hand", name, cause)
}

func save[T document](dir tree.Dir, name string, value *T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return dir.WriteFile(name, append(data, '\n'))
}

// ReadOwnership returns what the record of a volume or snapshot says, with a Path from the store's top, and its layout.
func (s *Store) ReadOwnership(ctx context.Context, handle string) (backends.Ownership, Layout, error) {
	r, err := within(ctx, s, reading, "", func(in openStore) (record, error) { return in.lookUp(handle) })
	ownership := backends.Ownership{Claim: r.Claim, Installation: r.Installation, Created: r.Created, Path: r.Path}
	return ownership, r.Layout, err
}
