package node

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// formatVersion covers both kinds of record, and the adapters' notes inside them.
// A new field whose zero value means what earlier releases did needs no new version.
const formatVersion = 1

// The folders of the state directory.
const (
	volumesDir = "volumes"
	mountsDir  = "mounts"
)

// Record is a volume that this node has begun to connect.
// It is synced, since sessions and attachments outlast a power cut.
type Record struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	// Store is empty for a volume that its attributes describe.
	Store   string         `json:"store,omitempty"`
	Backend string         `json:"backend"`
	Handle  string         `json:"handle"`
	Staging string         `json:"staging"`
	Options mountOptions   `json:"use"`
	Claim   backends.Claim `json:"claim,omitzero"`
	// Boot is the id of the last boot in which the volume was staged. Release 0.1.0 did not record it.
	Boot string `json:"boot,omitempty"`
	// Note belongs to the adapter.
	Note json.RawMessage `json:"note,omitempty"`
}

// mountOptions are what two requests for one path must agree on.
type mountOptions struct {
	Block      bool            `json:"block,omitempty"`
	ReadOnly   bool            `json:"readOnly,omitempty"`
	MultiNode  bool            `json:"multiNode,omitempty"`
	Exclusive  bool            `json:"exclusive,omitempty"`
	Encrypted  bool            `json:"encrypted,omitempty"`
	Filesystem string          `json:"filesystem,omitempty"`
	SubPath    mounter.SubPath `json:"subPath,omitempty"`
	// Flags is a digest, since mount flags may hold secrets.
	Flags string `json:"flags,omitempty"`
}

// agree reports whether a repeated request may keep what an earlier one made. It names its fields, since a record
// of an earlier release lacks any that is added later, and the repeat must not fail for that.
func (o mountOptions) agree(repeat mountOptions) bool {
	return o.Block == repeat.Block && o.ReadOnly == repeat.ReadOnly && o.MultiNode == repeat.MultiNode &&
		o.Exclusive == repeat.Exclusive && o.Encrypted == repeat.Encrypted &&
		o.Filesystem == repeat.Filesystem && o.SubPath == repeat.SubPath && o.Flags == repeat.Flags
}

// mountRecord is a staging path or a target.
// It is not synced: no mount outlasts a power cut, and a sync would slow the start of every pod.
type mountRecord struct {
	Version int    `json:"version"`
	Boot    string `json:"boot"`
	Volume  string `json:"volume"`
	Path    string `json:"path"`
	// Connection is set for a staging path, once it is mounted.
	Connection *connection `json:"connection,omitempty"`
	// Options and View are a target's, and are recorded before it is mounted.
	Options mountOptions `json:"use,omitzero"`
	// View is the read-only loop device through which a block target sees the volume.
	View  string   `json:"view,omitempty"`
	Limit podLimit `json:"limit,omitzero"`
	// PodUID is empty if the request named no pod, and in the records of earlier releases.
	PodUID string `json:"pod,omitempty"`
}

// connection is what a finished stage mounted.
type connection struct {
	Root mounter.Identity `json:"root"`
	// Source is the device, directory or address, as users know it.
	Source string `json:"source"`
	Share  bool   `json:"share,omitempty"`
	// Disk is the adapter's device. Device is what gets mounted: the Disk, or the LUKS mapping on top of it.
	Disk   blockDevice `json:"disk,omitzero"`
	Device blockDevice `json:"device,omitzero"`
	// MountedElsewhere means that the filesystem was already mounted for someone else, and so will outlive this mount.
	MountedElsewhere bool            `json:"borrowed,omitempty"`
	Passphrase       passphraseState `json:"passphrase,omitzero"`
}

type blockDevice struct {
	mounter.DeviceID
	Path string `json:"path"`
}

func (c connection) onDevice() bool { return c.Device.Path != "" }

// digest makes a file name of any text, so that no id or path is ever part of one.
func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:16])
}

func (n *Node) file(dir, key string) string { return filepath.Join(n.dir, dir, digest(key)+".json") }

func (n *Node) load() error {
	files, err := statefile.List(filepath.Join(n.dir, volumesDir))
	if err != nil {
		return err
	}
	for _, file := range files {
		var record Record
		if err := statefile.Load(file, formatVersion, &record); err == nil {
			n.volumes[record.ID] = record
		} else if !errors.Is(err, os.ErrNotExist) {
			n.damaged[file] = err
		}
	}
	if files, err = statefile.List(filepath.Join(n.dir, mountsDir)); err != nil {
		return err
	}
	for _, file := range files {
		var mount mountRecord
		if err := statefile.Load(file, formatVersion, &mount); err == nil && mount.Boot == n.boot {
			n.index(mount)
		} else if !errors.Is(err, statefile.ErrVersion) {
			n.staleFiles = append(n.staleFiles, file)
		}
	}
	return nil
}

// Record returns the volume's record, and whether it has one. A record that cannot be read stops only its own volume.
func (n *Node) Record(id string) (Record, bool, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if record, ok := n.volumes[id]; ok {
		return record, true, nil
	}
	file := n.file(volumesDir, id)
	if _, err := os.Stat(file); n.damaged[file] != nil && err == nil {
		return Record{}, false, damagedError(file, n.damaged[file])
	}
	delete(n.damaged, file)
	return Record{}, false, nil
}

func damagedError(file string, cause error) error {
	return fault.Precondition.Errorf("the node record %s cannot be read (%w); restore it, "+
		"or remove it and check by hand that the volume's session or mapping ends", file, cause)
}

func (n *Node) saveRecord(record Record) error {
	if err := statefile.Save(n.file(volumesDir, record.ID), record); err != nil {
		return fmt.Errorf("write to the state directory: %w", err)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.volumes[record.ID] = record
	return nil
}

func (n *Node) dropRecord(id string) error {
	if err := statefile.Remove(n.file(volumesDir, id)); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.volumes, id)
	delete(n.growthFailed, id)
	n.trials.outcomes.Delete(id)
	return nil
}

func (n *Node) saveMount(mount mountRecord) error {
	mount.Version, mount.Boot = formatVersion, n.boot
	data, err := json.Marshal(mount)
	if err != nil {
		return err
	}
	if err := os.WriteFile(n.file(mountsDir, mount.Path), data, 0o600); err != nil {
		return errors.Join(fmt.Errorf("write to the state directory: %w", err),
			statefile.Remove(n.file(mountsDir, mount.Path)))
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.index(mount)
	return nil
}

func (n *Node) dropMount(path string) error {
	if err := statefile.Remove(n.file(mountsDir, path)); err != nil {
		return err
	}
	n.probes.Forget(path)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.unindex(path)
	delete(n.freezes, path)
	delete(n.freezes, filepath.Join(path, filesystemEntry))
	return nil
}

// note gives an adapter its part of a record.
type note struct {
	node   *Node
	record *Record
}

func (n note) Save(value any) error {
	data, err := json.Marshal(value)
	if err != nil || string(data) == string(n.record.Note) {
		return err
	}
	updated := *n.record
	updated.Note = data
	if err := n.node.saveRecord(updated); err != nil {
		return err
	}
	*n.record = updated
	return nil
}

func (n note) Load(value any) error {
	if n.record.Note == nil {
		return nil
	}
	return json.Unmarshal(n.record.Note, value)
}
