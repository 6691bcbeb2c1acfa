package tree

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"os"

	"golang.org/x/sys/unix"
)

// CopyOptions say how a copy may take its space.
type CopyOptions struct {
	// Reflink lets files share their blocks with their sources, where the filesystem can.
	Reflink bool
	// BeforeWrite, if set, is told of the bytes that are about to be written, and may stop the copy.
	// It is not called twice at once.
	BeforeWrite func(bytes int64) error
}

// Copy copies a file or tree with its holes, its hard links and all that Policy keeps.
// It is the first pass of a Replica that will have no second.
func (d Dir) Copy(ctx context.Context, from, to string, options CopyOptions) (Digest, error) {
	once := Replica{From: from, To: to, Options: options, seed: maphash.MakeSeed(), passes: []PassTimes{{}}}
	p := once.newPass(ctx, d, unwatched)
	err := p.run(ctx)
	return p.tally.digest, cmp.Or(err, p.lost)
}

// Reflink creates the file "to" as an instant copy that shares the blocks of the file "from", if the filesystem can.
func (d Dir) Reflink(from, to string) (Digest, error) {
	source, err := d.Open(from, os.O_RDONLY)
	if err != nil {
		return Digest{}, err
	}
	defer source.Close()
	target, err := d.Open(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return Digest{}, err
	}
	if err := errors.Join(reflink(source, target), target.Close()); err != nil {
		return Digest{}, errors.Join(err, d.unlink(to, 0))
	}
	return d.DigestOfFile(to)
}

// CanReflink reports whether files in the directory name can share blocks.
func (d Dir) CanReflink(name string) bool {
	var files [2]*os.File
	for i := range files {
		file, err := d.Open(name, os.O_RDWR|unix.O_TMPFILE)
		if err != nil {
			return false
		}
		defer file.Close()
		files[i] = file
	}
	return reflink(files[0], files[1]) == nil
}

// reflink passes the length. Without one, xfs before Linux 6.13 reports success for a clone that ran out of space.
func reflink(source, target *os.File) error {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	whole := unix.FileCloneRange{Src_fd: int64(source.Fd()), Src_length: uint64(info.Size())}
	return unix.IoctlFileCloneRange(int(target.Fd()), &whole)
}
