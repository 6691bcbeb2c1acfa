package jobs

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/statefile"
)

const journalVersion = 1

// Journal is a directory of pending cleanups: what jobs would leave behind if the driver were killed.
type Journal string

// CleanupKind says what a Cleanup is for.
type CleanupKind string

// The kinds of pending cleanup.
const (
	// PartialVolume is a volume that an import is filling. A restart removes it.
	PartialVolume CleanupKind = "partial-volume"
	// TemporarySnapshot is the source of a copy, or any snapshot that is still being taken. A restart removes it.
	TemporarySnapshot CleanupKind = "temporary-snapshot"
	// BackupSnapshot is the snapshot of an unfinished backup. It outlasts a restart, so that the backup can resume.
	BackupSnapshot CleanupKind = "backup-snapshot"
	// BackupBase is the snapshot of a finished backup, which stays so that the next backup reads only changes.
	BackupBase CleanupKind = "backup-base"
	// UnannouncedGroup is a group of backups that is not yet proven to be one instant. Its retry starts afresh.
	UnannouncedGroup CleanupKind = "unannounced-group"
)

// Cleanup is a pending cleanup: a volume or snapshot that the driver must finish or remove.
type Cleanup struct {
	Kind CleanupKind `json:"kind"`
	ID   string      `json:"id"`
	// Volume and Target are those of the backup, for a BackupSnapshot or a BackupBase.
	// Release 0.2.0 left Target out, and wrote Volume before the snapshot was taken.
	Volume string `json:"volume,omitempty"`
	Target string `json:"target,omitempty"`
	// GivenUp is when a BackupSnapshot was removed. The entry stays so that the backup takes no later snapshot.
	GivenUp time.Time `json:"givenUp,omitzero"`
	// Cut is set for a BackupSnapshot that was taken together with the others of a set.
	Cut *Cut `json:"cut,omitempty"`
}

// Cut is what was proven of a snapshot while it was taken. Instant and Mixed are those of backup.Set.
type Cut struct {
	Namespace string `json:"namespace"`
	// Created is the store's time for the snapshot, and tells it from one that another controller took in its place.
	Created time.Time `json:"created"`
	Instant time.Time `json:"instant,omitzero"`
	Mixed   string    `json:"mixed,omitempty"`
}

// entry is a Cleanup as the journal stores it.
type entry struct {
	Version int `json:"version"`
	Cleanup
	// Kept is how release 0.2.0 marks a BackupBase. After a rollback, it deletes such a snapshot with its volume.
	Kept bool `json:"kept,omitempty"`
}

// cleanup infers the kind of an entry of release 0.2.0, which stored none.
func (e entry) cleanup() Cleanup {
	switch {
	case e.Kind != "":
	case csiid.KindOf(e.ID) != csiid.Snapshot:
		e.Kind = PartialVolume
	case e.Volume == "":
		e.Kind = TemporarySnapshot
	case e.Kept:
		e.Kind = BackupBase
	default:
		e.Kind = BackupSnapshot
	}
	return e.Cleanup
}

func (j Journal) file(id string) string {
	sum := sha256.Sum256([]byte(id))
	return filepath.Join(string(j), hex.EncodeToString(sum[:16]))
}

// Add must be called before the volume or snapshot is created.
func (j Journal) Add(c Cleanup) error {
	if err := statefile.Save(j.file(c.ID), entry{journalVersion, c, c.Kind == BackupBase}); err != nil {
		return fmt.Errorf("write to the state directory: %w", err)
	}
	return nil
}

// Remove must be called after the volume or snapshot is finished or removed.
func (j Journal) Remove(id string) error { return statefile.Remove(j.file(id)) }

// Has reports whether the id has been added.
func (j Journal) Has(id string) bool {
	_, err := os.Stat(j.file(id))
	return err == nil
}

// All returns the entries that can be read, and an error for the others.
func (j Journal) All() (all []Cleanup, err error) {
	files, err := statefile.List(string(j))
	for _, file := range files {
		var e entry
		if failure := statefile.Load(file, journalVersion, &e); failure == nil {
			all = append(all, e.cleanup())
		} else if !errors.Is(failure, os.ErrNotExist) {
			err = errors.Join(err, fmt.Errorf("%s: %w", file, failure))
		}
	}
	return all, err
}
