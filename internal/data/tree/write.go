package tree

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// newFile is a regular file that is being written.
type newFile struct {
	*os.File
	entry Entry
	// end is where its data ends so far.
	end int64
}

// create makes a regular file with the entry's permissions, which often saves setting them later.
func (d Dir) create(name string, e Entry) (*newFile, error) {
	file, err := d.open(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, e.Mode&uint32(os.ModePerm)|private)
	if err != nil {
		return nil, e.Blame(err)
	}
	return &newFile{File: file, entry: e}, nil
}

// WriteAt takes the data in order.
func (f *newFile) WriteAt(data []byte, offset int64) (int, error) {
	f.end = offset + int64(len(data))
	n, err := f.File.WriteAt(data, offset)
	if errors.Is(err, unix.EFBIG) {
		err = f.entry.Blame(err)
	}
	return n, err
}

// share reflinks the source, if the filesystem can. The file then has the size that the source has now.
func (f *newFile) share(source *os.File) bool {
	if reflink(source, f.File) != nil {
		return false
	}
	f.end, _ = f.Seek(0, io.SeekEnd)
	f.entry.Size = f.end
	return true
}

// finish gives the file the rest of its entry, unless writing it has failed, and closes it.
func (f *newFile) finish(err error) error {
	if err == nil && f.end < f.entry.Size {
		err = f.entry.Blame(f.Truncate(f.entry.Size))
	}
	if err == nil && f.lacksOnlyTimes() {
		err = setTimes(f.File, f.entry)
	} else if err == nil {
		err = Policy{}.Apply(f.File, f.entry)
	}
	return cmp.Or(err, f.Close())
}

// lacksOnlyTimes trusts no owner but root, since an NFS client shows every owner whom it cannot map as nobody.
func (f *newFile) lacksOnlyTimes() bool {
	if f.entry.UID != 0 || f.entry.GID != 0 || len(f.entry.Xattrs) > 0 {
		return false
	}
	var have unix.Statx_t
	err := unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_UID|unix.STATX_GID|unix.STATX_MODE, &have)
	return err == nil && have.Uid == 0 && have.Gid == 0 && uint32(have.Mode) == f.entry.Mode
}

// held is an entry that is not a directory, with its data in memory.
type held struct {
	Entry
	pieces
}

// pieces are the parts of a file that are not zeros.
type pieces []piece

type piece struct {
	offset int64
	data   []byte
}

func (all *pieces) keep(offset int64, data []byte) error {
	*all = append(*all, piece{offset, bytes.Clone(data)})
	return nil
}

func (all *pieces) replay(to changes.Sink) error {
	for _, p := range *all {
		if err := to(p.offset, p.data); err != nil {
			return err
		}
	}
	return nil
}

// write makes a whole entry.
func (d Dir) write(name string, h *held) error {
	if h.HasData() {
		file, err := d.create(name, h.Entry)
		if err != nil {
			return err
		}
		return file.finish(h.replay(changes.Into(file)))
	}
	if err := d.Make(name, h.Entry); err != nil {
		return err
	}
	pinned, err := d.Open(name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	defer pinned.Close()
	return Policy{}.Apply(pinned, h.Entry)
}
