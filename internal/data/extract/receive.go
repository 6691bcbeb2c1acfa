package extract

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"
	"unicode"
)

const bufferSize = 64 << 10

// Printable replaces whatever could control a terminal, but for line breaks.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r == '\n' || unicode.IsGraphic(r) {
			return r
		}
		return '?'
	}, strings.ToValidUTF8(text, "?"))
}

// CopyListing passes on what List wrote. It does not trust the sender to have quoted anything.
func CopyListing(out io.Writer, in io.Reader) error {
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, 1<<20)
	for lines.Scan() {
		if _, err := fmt.Fprintln(out, Printable(lines.Text())); err != nil {
			return err
		}
	}
	return lines.Err()
}

// Receiver makes a new file or directory from a stream that it does not trust.
type Receiver struct {
	// Skipped is told of each entry that is left out. OnData is told the length of each piece of data.
	Skipped func(why string)
	OnData  func(bytes int64)
	// Files counts the regular files that were made.
	Files int

	root *os.Root
	// dirs has the directories that were made. Only those get entries, so no symlink is ever followed, even where
	// the filesystem ignores case.
	dirs   map[string]time.Time
	buffer [bufferSize]byte
}

// CheckFree fails if something has the name to, or if its directory is missing.
func CheckFree(to string) error {
	if _, err := os.Lstat(to); err == nil {
		return fmt.Errorf("%s exists; give a new name, or move that away", to)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	_, err := os.Stat(filepath.Dir(to))
	return err
}

// Receive works in a hidden directory beside to, and gives the result that name only once all of it has come.
func (r *Receiver) Receive(in io.Reader, to string) (err error) {
	staging, err := os.MkdirTemp(filepath.Dir(to), ".hawser-get-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(staging)) }()
	if r.root, err = os.OpenRoot(staging); err != nil {
		return err
	}
	defer r.root.Close()
	if err := r.unpack(in); err != nil {
		return err
	}
	// Unlike a rename, a link never replaces a file. Directories, and some filesystems, have no links.
	made := filepath.Join(staging, rootName)
	if os.Link(made, to) == nil {
		return nil
	} else if err := CheckFree(to); err != nil {
		return err
	}
	return os.Rename(made, to)
}

func (r *Receiver) unpack(in io.Reader) error {
	compressed, err := gzip.NewReader(bufio.NewReaderSize(in, bufferSize))
	if err != nil {
		return err
	}
	r.dirs = map[string]time.Time{}
	for archive := tar.NewReader(compressed); ; {
		header, err := archive.Next()
		if err == nil {
			err = r.add(header, archive)
		} else if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
	}
	// Only the end of the stream has the checksum.
	if _, err := compressed.Read(r.buffer[:1]); !errors.Is(err, io.EOF) {
		return cmp.Or(err, errors.New("the stream goes on after its last file"))
	}
	for name, modified := range r.dirs {
		err = cmp.Or(err, r.root.Chtimes(name, time.Time{}, modified))
	}
	return err
}

func (r *Receiver) add(header *tar.Header, data io.Reader) error {
	name, mode := header.Name, fs.FileMode(header.Mode).Perm()
	if _, inside := r.dirs[path.Dir(name)]; name != rootName && (!inside || name != path.Clean(name)) {
		return fmt.Errorf("the stream has the name %.200q, which is in none of its directories", name)
	}
	why := "a device, a pipe or a socket"
	switch header.Typeflag {
	case tar.TypeDir:
		r.dirs[name] = header.ModTime
		return r.root.Mkdir(name, mode|0o700)
	case tar.TypeReg:
		file, err := r.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode|0o400)
		if err != nil {
			return err
		}
		r.Files++
		return cmp.Or(r.fill(file, data, header.Size), file.Close(), r.root.Chtimes(name, time.Time{}, header.ModTime))
	case tar.TypeSymlink:
		if staysInside(name, header.Linkname) {
			return r.root.Symlink(header.Linkname, name)
		}
		why = fmt.Sprintf("a symlink to %.200q", header.Linkname)
	}
	if name == rootName {
		return fmt.Errorf("the path is %s; name a file or a directory", why)
	}
	r.Skipped(fmt.Sprintf("%.200q, %s", strings.TrimPrefix(name, rootName+"/"), why))
	return nil
}

// staysInside reports whether a symlink leads to something that was fetched with it. A clean target has ".." only at
// its start, where that climbs real directories. Later it could climb out through another symlink.
func staysInside(name, target string) bool {
	dir, inRoot := strings.CutPrefix(path.Dir(name), rootName)
	clean := path.Clean(target) == strings.TrimSuffix(strings.TrimPrefix(target, "./"), "/")
	return inRoot && clean && !path.IsAbs(target) && filepath.IsLocal(path.Join("."+dir, target))
}

var zeros [bufferSize]byte

// fill leaves holes where the data is zeros.
func (r *Receiver) fill(file *os.File, data io.Reader, size int64) error {
	for offset := int64(0); offset < size; offset += bufferSize {
		part := r.buffer[:min(bufferSize, size-offset)]
		if _, err := io.ReadFull(data, part); err != nil {
			return fmt.Errorf("the stream ends within a file: %w", err)
		}
		if r.OnData(int64(len(part))); bytes.Equal(part, zeros[:len(part)]) {
			continue
		}
		if _, err := file.WriteAt(part, offset); err != nil {
			return err
		}
	}
	return file.Truncate(size)
}
