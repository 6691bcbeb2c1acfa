package pathstore

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/quota"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const (
	// SmallSector is for raw devices, whose programs often assume it.
	SmallSector = 512
	// LargeSector is for filesystems, since it allows direct I/O on any disk.
	LargeSector = 4096
	// openToAll lets a pod write whichever user it runs as.
	openToAll = 0o777
)

// Class is what a StorageClass asks of its volumes.
type Class struct {
	Layout Layout
	// Path is where to keep the volume. It must pass CheckPath. If it is empty, the handle is the path.
	Path string
	// Mode is that of a directory. If it is zero, a copy keeps its source's and a new directory is open to all.
	Mode     uint32
	OnDelete Disposal
	// Fuzzy accepts copies of the volume that were taken while it changed.
	Fuzzy bool
	// RawSectorSize is that of a new image for raw use.
	RawSectorSize uint32
}

// Make is backends.Provisioner's Create, for a class that the adapter has read.
func (s *Store) Make(ctx context.Context, req backends.CreateRequest, class Class) (backends.Volume, Entry, error) {
	e, err := change(ctx, s, making, req.Handle, func(ctx context.Context, in openStore) (Entry, error) {
		r, err := in.readOrMake(req.Handle, func() (record, error) { return in.makeVolume(ctx, req, class) })
		if err != nil {
			return Entry{}, err
		}
		if r.Layout != class.Layout {
			return Entry{}, fault.Exists.Errorf("a volume of this name has the layout %s", r.Layout)
		}
		return in.checkData(r)
	})
	return e.volume(), e, err
}

func (s openStore) makeVolume(ctx context.Context, req backends.CreateRequest, class Class) (record, error) {
	r := s.newRecord(req.Handle, cmp.Or(class.Path, req.Handle))
	r.Layout, r.Size, r.OnDelete, r.Fuzzy = class.Layout, req.Size, class.OnDelete, class.Fuzzy
	r.FromVolume, r.FromSnapshot, r.Format = req.Origin.Volume, req.Origin.Snapshot, req.Format
	r.FromImport = req.Origin.Import
	if kindOf(r.Handle) != volumeKind || !r.isValid(r.Handle) {
		return r, fault.Invalid.Errorf("a volume %q cannot be kept at %q", r.Handle, r.Path)
	}
	r.Claim = req.Claim
	from, err := s.origin(req.Origin)
	switch {
	case err != nil:
		return r, err
	case from != nil && from.Layout != r.Layout:
		return r, fault.Invalid.Errorf("the source has the layout %s; use a class with that layout", from.Layout)
	case from != nil:
		r.SectorSize, r.Size = from.SectorSize, max(r.Size, from.Size)
	case req.Contents != nil:
		r.SectorSize = req.Contents.SectorSize
	case r.Layout == Image && req.SmallSectors:
		r.SectorSize = SmallSector
	case r.Layout == Image && req.Access.Block:
		r.SectorSize = cmp.Or(class.RawSectorSize, SmallSector)
	case r.Layout == Image:
		r.SectorSize = LargeSector
	default:
		class.Mode = cmp.Or(class.Mode, openToAll)
	}
	// Data that a killed attempt left would count against this attempt's room.
	if err := s.discard(ctx, r.Handle); err != nil {
		return r, err
	}
	if err := s.admit(ctx, record{Handle: r.Handle}, r.Size); err != nil {
		return r, err
	}
	err = s.build(ctx, &r, func(work string) error { return s.fillVolume(ctx, &r, work, from, class.Mode, req) })
	return r, err
}

// origin returns what the volume is to be copied from, if anything.
func (s openStore) origin(origin backends.Origin) (*source, error) {
	var from source
	var err error
	switch {
	case origin.Volume != "":
		from, err = s.volumeSource(origin.Volume)
	case origin.Snapshot != "":
		from, err = s.snapshotSource(origin.Snapshot)
	default:
		return nil, nil
	}
	return &from, err
}

// Sample implements backends.Sampler.
func (s *Store) Sample(ctx context.Context, origin backends.Origin, head []byte) (bool, error) {
	return within(ctx, s, reading, "", func(in openStore) (hasData bool, err error) {
		from, err := in.origin(origin)
		if err != nil || from.Layout != Image {
			return false, err
		}
		image, err := in.top.Open(from.path, os.O_RDONLY)
		if err != nil {
			return false, err
		}
		defer image.Close()
		if _, err := image.ReadAt(head, 0); err != nil && !errors.Is(err, io.EOF) {
			return false, err
		}
		_, hasData, err = changes.FirstData(ctx, image, from.Size)
		return hasData, err
	})
}

func (s openStore) fillVolume(
	ctx context.Context, r *record, work string, from *source, mode uint32, req backends.CreateRequest,
) error {
	prepare := func() (err error) {
		if r.Layout == Directory {
			r.Project, err = s.makeDirectory(work)
		}
		return err
	}
	receive := func(contents *backends.Contents) error {
		if err := prepare(); err != nil || contents == nil {
			return err
		}
		return s.receive(ctx, r.Handle, work, contents)
	}
	var err error
	switch {
	case from == nil:
		err = receive(req.Contents)
	case from.packed:
		err = s.unpack(ctx, *from, receive)
	default:
		err = s.capture(ctx, r.Handle, req.Writers, prepare, []transfer{{source: *from, to: work}})
	}
	if err == nil {
		err = s.resize(*r, work)
	}
	if err != nil || r.Layout == Image {
		return err
	}
	dir, err := s.top.Sub(work)
	if err != nil {
		return err
	}
	defer dir.Close()
	if mode != 0 {
		if err := unix.Fchmod(dir.Fd(), mode); err != nil {
			return err
		}
	}
	return unix.Fsync(dir.Fd())
}

// makeDirectory makes an empty directory, in a project of its own if the filesystem enforces project quotas.
func (s openStore) makeDirectory(path string) (quota.Project, error) {
	if err := s.top.MkdirAll(path, 0o700); err != nil || !quota.Enforced(s.top.Fd()) {
		return 0, err
	}
	dir, err := s.top.Sub(path)
	if err != nil {
		return 0, err
	}
	defer dir.Close()
	return quota.Assign(dir.Fd(), path)
}
