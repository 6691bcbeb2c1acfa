package pathstore

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// A standby is an image with a record, under a handle that no volume can have. Its promotion is a hard link.

// StandbyImages adds the methods of backends.StandbyKeeper and backends.Follower to a store that has images.
type StandbyImages struct{ In *Store }

// findStandby returns a standby that may be written or promoted.
func (s openStore) findStandby(name string) (Entry, error) {
	r, err := s.read(s.handle(standbyKind, name))
	if errors.Is(err, os.ErrNotExist) {
		return Entry{}, fault.NotFound.Errorf("%s holds no standby of %s", s.Where, name)
	} else if err != nil {
		return Entry{}, err
	}
	e, err := s.checkData(r)
	if err != nil {
		return e, err
	} else if e.Lost != nil {
		return e, fault.NotFound.Errorf("%s", e.Lost.Message)
	}
	stat, err := s.top.Lstat(e.Path)
	if err == nil && stat.Nlink > 1 {
		err = fault.InUse.Errorf("the standby of %s has been promoted, and is a volume now; clone that volume", name)
	}
	return e, err
}

// KeepStandby implements backends.StandbyKeeper.
func (s StandbyImages) KeepStandby(ctx context.Context, name string, size int64) error {
	handle := s.In.handle(standbyKind, name)
	_, err := change(ctx, s.In, making, handle, func(ctx context.Context, in openStore) (int64, error) {
		_, err := in.readOrMake(handle, func() (record, error) {
			r := in.newRecord(handle, handle)
			r.Layout, r.Size, r.Standby = Image, size, name
			if err := in.admit(ctx, record{Handle: handle}, size); err != nil {
				return r, err
			}
			return r, in.build(ctx, &r, func(work string) error { return in.resize(r, work) })
		})
		if err != nil {
			return 0, err
		}
		e, err := in.findStandby(name)
		if err != nil {
			return 0, err
		}
		return in.grow(ctx, e, size)
	})
	return err
}

// OpenStandby implements backends.StandbyKeeper.
func (s StandbyImages) OpenStandby(ctx context.Context, name string) (backends.StandbyFile, error) {
	file, err := within(ctx, s.In, reading, "", func(in openStore) (*os.File, error) {
		e, err := in.findStandby(name)
		if err != nil {
			return nil, err
		}
		return in.top.Open(e.Path, os.O_RDWR)
	})
	return backends.StandbyFile{File: file, Release: file.Close}, err
}

// Standbys implements backends.StandbyKeeper.
func (s StandbyImages) Standbys(ctx context.Context) ([]string, error) {
	return within(ctx, s.In, reading, "", func(in openStore) (names []string, _ error) {
		handles, err := in.handles(standbyKind)
		for _, handle := range handles {
			if r, err := in.readEvenUnfinished(handle); err == nil && in.madeHere(r) {
				names = append(names, r.Standby)
			}
		}
		return names, err
	})
}

// DropStandby implements backends.StandbyKeeper.
func (s StandbyImages) DropStandby(ctx context.Context, name string) error {
	if marked, err := s.In.marked(ctx); !marked {
		return err
	}
	return fault.NotFound.Ignore(s.In.drop(ctx, standbyKind, s.In.handle(standbyKind, name)))
}

// PromoteTo is backends.StandbyKeeper's Promote, for a class that the adapter has read.
func (s StandbyImages) PromoteTo(
	ctx context.Context, class Class, name string, sectorSize uint32, req backends.CreateRequest,
) (backends.Volume, error) {
	e, err := change(ctx, s.In, making, req.Handle, func(ctx context.Context, in openStore) (Entry, error) {
		r, err := in.readOrMake(req.Handle, func() (record, error) {
			return in.promote(ctx, class, name, sectorSize, req)
		})
		if err != nil {
			return Entry{}, err
		}
		return in.checkData(r)
	})
	return e.volume(), err
}

func (s openStore) promote(
	ctx context.Context, class Class, name string, sectorSize uint32, req backends.CreateRequest,
) (record, error) {
	r := s.newRecord(req.Handle, req.Handle)
	if err := s.discard(ctx, r.Handle); err != nil { // a killed attempt's link would pass for a promotion
		return r, err
	}
	from, err := s.findStandby(name)
	if err != nil {
		return r, err
	}
	r.Shape = Shape{Layout: Image, Size: max(req.Size, from.Size), SectorSize: sectorSize, Format: req.Format}
	r.FromImport, r.Claim, r.Fuzzy = req.Origin.Import, req.Claim, class.Fuzzy
	if r.Size > from.Size {
		if err := s.admit(ctx, record{Handle: r.Handle, Path: from.Path, Shape: from.Shape}, r.Size); err != nil {
			return r, err
		}
	}
	return r, s.build(ctx, &r, func(work string) error {
		if err := unix.Linkat(s.top.Fd(), from.Path, s.top.Fd(), work, 0); err != nil {
			return os.NewSyscallError("link the standby", err)
		}
		return s.resize(r, work)
	})
}

// volumeStamp counts only for the file and the record that it was written for.
type volumeStamp struct {
	versioned
	Inode uint64 `json:"inode"`
	// Born tells the file from a later one with the same inode number. It is zero if the filesystem does not know.
	Born    int64  `json:"born"`
	Created int64  `json:"created"`
	Stamp   string `json:"stamp"`
}

func stampFile(handle string) string { return stampsDir + "/" + handle }

// findImage also returns a stamp for the image, whose Stamp is empty.
func (s openStore) findImage(handle string) (e Entry, blank volumeStamp, err error) {
	switch e, err = s.find(handle); {
	case err != nil:
		return e, blank, err
	case e.Layout != Image:
		return e, blank, fault.Invalid.Errorf("a directory cannot have a standby; use the layout %s", Image)
	case e.Lost != nil:
		return e, blank, fault.NotFound.Errorf("%w", e.Usable())
	}
	var stat unix.Statx_t
	err = unix.Statx(s.top.Fd(), e.Path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &stat)
	born := time.Unix(stat.Btime.Sec, int64(stat.Btime.Nsec))
	blank = volumeStamp{versioned{formatVersion}, e.Inode, born.UnixMicro(), e.Created.UnixMicro(), ""}
	return e, blank, os.NewSyscallError("statx", err)
}

// Followed implements backends.Follower.
func (s StandbyImages) Followed(ctx context.Context, volume string) (backends.Followed, error) {
	return within(ctx, s.In, reading, "", func(in openStore) (found backends.Followed, _ error) {
		e, valid, err := in.findImage(volume)
		if err != nil {
			return found, err
		}
		found = backends.Followed{Size: e.Size, SectorSize: e.SectorSize, Format: e.Format}
		var kept volumeStamp
		if err = load(in.top, stampFile(volume), &kept); errors.Is(err, os.ErrNotExist) {
			_, _, err = in.findImage(volume) // one that is being deleted must not pass for another
		}
		if valid.Stamp = kept.Stamp; kept == valid {
			found.Stamp = kept.Stamp
		}
		return found, err
	})
}

// SetStamp implements backends.Follower. It takes no lock, so that it makes no call on the volume fail.
func (s StandbyImages) SetStamp(ctx context.Context, volume, stamp string) error {
	_, err := within(ctx, s.In, making, "", func(in openStore) (Entry, error) {
		e, next, err := in.findImage(volume)
		if err != nil {
			return e, err
		}
		if err := in.top.MkdirAll(stampsDir, 0o700); err != nil {
			return e, err
		}
		next.Stamp = stamp
		if err := save(in.top, stampFile(volume), &next); err != nil {
			return e, err
		}
		if _, err = in.find(volume); isAbsent(err) { // its deletion has missed the stamp
			err = errors.Join(err, in.top.RemoveFile(stampFile(volume)))
		}
		return e, err
	})
	return err
}
