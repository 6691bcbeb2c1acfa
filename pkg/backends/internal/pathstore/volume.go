package pathstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// Entry is a volume as it was found.
type Entry struct {
	record
	// Lost says what is wrong with the volume's data, if it is not as it was recorded.
	Lost *backends.Problem
	// Inode is that of the data.
	Inode uint64

	recorded bool
}

// Usable returns an error if the volume's data is lost.
func (e Entry) Usable() error {
	if e.Lost != nil {
		return fault.Precondition.Errorf("%s; restore it, or delete the volume", e.Lost.Message)
	}
	return nil
}

func (e Entry) volume() backends.Volume {
	v := backends.Volume{Handle: e.Handle, Size: e.Size, Format: e.Format}
	if e.recorded {
		v.Origin = &backends.Origin{Volume: e.FromVolume, Snapshot: e.FromSnapshot, Import: e.FromImport}
	}
	if e.Lost != nil {
		v.Problems = []backends.Problem{*e.Lost}
	}
	return v
}

// VolumeHandle implements backends.Provisioner.
func (s *Store) VolumeHandle(name string) string { return s.handle(volumeKind, name) }

// IsVolume reports whether a volume could have this handle: one that a store made, or a name in its top directory.
func IsVolume(handle string) bool {
	return kindOf(handle) == volumeKind || !strings.Contains(handle, "/") && CheckPath(handle) == nil
}

// Find looks a volume up.
func (s *Store) Find(ctx context.Context, handle string) (Entry, error) {
	return within(ctx, s, reading, "", func(in openStore) (Entry, error) { return in.find(handle) })
}

// Volume implements backends.Provisioner.
func (s *Store) Volume(ctx context.Context, ref backends.Ref) (backends.Volume, error) {
	e, err := s.Find(ctx, ref.Handle)
	return e.volume(), err
}

func (s openStore) find(handle string) (Entry, error) {
	if !IsVolume(handle) {
		return Entry{}, s.Host.Absent(handle)
	}
	if kindOf(handle) == "" {
		return s.findUnrecorded(handle)
	}
	r, err := s.lookUp(handle)
	if err != nil {
		return Entry{}, err
	}
	return s.checkData(r)
}

func (s openStore) findUnrecorded(name string) (Entry, error) {
	stat, err := s.top.Lstat(name)
	if tree.IgnoreMissing(err) != nil {
		return Entry{}, err
	} else if layoutOf(&stat) == "" {
		return Entry{}, s.Host.Absent(name)
	}
	e := Entry{record: record{Handle: name, Path: name, Shape: Shape{Layout: layoutOf(&stat)}}, Inode: stat.Ino}
	if e.Layout == Image {
		e.Size, e.SectorSize = stat.Size, SmallSector
	}
	return e, nil
}

func layoutOf(stat *unix.Stat_t) Layout {
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return Image
	case unix.S_IFDIR:
		return Directory
	default:
		return ""
	}
}

// checkData compares a record with the data that it describes.
func (s openStore) checkData(r record) (Entry, error) {
	stat, err := s.top.Lstat(r.Path)
	if tree.IgnoreMissing(err) != nil {
		return Entry{}, err
	}
	e := Entry{record: r, Inode: stat.Ino, recorded: true}
	switch {
	case layoutOf(&stat) != r.Layout:
		e.Lost = s.loss(r, "BackingFileMissing", "is missing")
	case r.Layout == Image && stat.Size < r.Size:
		e.Lost = s.loss(r, "BackingFileTruncated", fmt.Sprintf("has %d of its %d bytes", stat.Size, r.Size))
	case r.Layout == Image:
		e.Size = stat.Size // an image grows before its record does
	}
	return e, nil
}

func (s openStore) loss(r record, reason, what string) *backends.Problem {
	return &backends.Problem{
		Severity: backends.DataLoss,
		Reason:   reason,
		Message:  fmt.Sprintf("the volume's %s %s/%s %s", r.Layout, s.Where, r.Path, what),
	}
}

// Volumes implements backends.Lister. A record that cannot be read is listed as a volume with a problem.
func (s *Store) Volumes(ctx context.Context, _ backends.Secrets) ([]backends.Volume, error) {
	return within(ctx, s, reading, "", func(in openStore) ([]backends.Volume, error) {
		handles, err := in.handles(volumeKind)
		if err != nil {
			return nil, err
		}
		var volumes []backends.Volume
		for _, handle := range handles {
			switch e, err := in.find(handle); {
			case err == nil && s.madeHere(e.record):
				volumes = append(volumes, e.volume())
			case errors.Is(Classify(err), fault.Precondition):
				problem := backends.Problem{
					Severity: backends.Inaccessible, Reason: "RecordUnreadable", Message: err.Error(),
				}
				volumes = append(volumes, backends.Volume{Handle: handle, Problems: []backends.Problem{problem}})
			case err != nil && !isAbsent(err):
				return nil, err
			}
		}
		return volumes, nil
	})
}

func isAbsent(err error) bool {
	return errors.Is(err, fault.NotFound) || errors.Is(err, fault.Elsewhere)
}

// Delete implements backends.Provisioner. Data that has no record is not the store's to delete.
func (s *Store) Delete(ctx context.Context, ref backends.Ref) error {
	return s.drop(ctx, volumeKind, ref.Handle)
}

// drop removes a volume, snapshot or group.
func (s *Store) drop(ctx context.Context, k kind, handle string) error {
	if kindOf(handle) != k {
		return fault.NotFound.Errorf("the store did not make %q", handle)
	}
	_, err := change(ctx, s, removing, handle, func(ctx context.Context, in openStore) (record, error) {
		r, err := in.read(handle)
		if errors.Is(err, os.ErrNotExist) {
			return r, cmp.Or(in.discard(ctx, handle), s.Host.Absent(handle))
		}
		if err == nil {
			err = s.history.checkNotExporting(handle)
		}
		if err == nil {
			err = s.Host.BeforeDelete(in.top, Entry{record: r})
		}
		if err != nil {
			return r, err
		}
		s.history.forget(func(e exported) bool { return e.volume == handle })
		return r, in.remove(ctx, r)
	})
	return err
}

// Expand implements backends.Expander.
func (s *Store) Expand(ctx context.Context, ref backends.Ref, size int64) (int64, error) {
	return change(ctx, s, reading, ref.Handle, func(ctx context.Context, in openStore) (int64, error) {
		e, err := in.find(ref.Handle)
		if err == nil {
			err = e.Usable()
		}
		if err != nil {
			return e.Size, err
		}
		return in.grow(ctx, e, size)
	})
}

// grow returns the size that results.
func (s openStore) grow(ctx context.Context, e Entry, size int64) (int64, error) {
	if e.Size >= size {
		return e.Size, nil
	}
	if err := s.admit(ctx, e.record, size); err != nil {
		return 0, err
	}
	e.Size = size
	if err := s.resize(e.record, e.Path); err != nil || !e.recorded {
		return size, err
	}
	return size, save(s.top, recordFile(e.Handle), &e.record)
}

// resize gives the data at path the size that r states, as far as that can be enforced.
func (s openStore) resize(r record, path string) error {
	if r.Project != 0 {
		return r.Project.Limit(s.top.Fd(), r.Size)
	}
	if r.Layout != Image {
		return nil
	}
	image, err := s.top.Open(path, os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	return errors.Join(image.Truncate(r.Size), image.Sync(), image.Close())
}
