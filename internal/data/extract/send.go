// Package extract takes files from a pod to a person's machine, for `kubectl hawser backup get`.
//
// The stream is a compressed tar archive with one root. Unlike packages tree and transfer, this one builds wherever the
// plugin does, and keeps only what is safe to give a user: no owners, attributes, hard links or special files.
package extract

import (
	"archive/tar"
	"bufio"
	"cmp"
	"compress/gzip"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"
)

// rootName is the name in the stream of the file or directory that was asked for.
const rootName = "root"

// Clean returns a path within a volume, given one that may begin with a slash.
func Clean(name string) string { return cmp.Or(path.Clean("/" + name)[1:], ".") }

// entry is a file in a volume. Its target is set for a symlink.
type entry struct {
	fs.FileInfo
	name, target string
}

// walk visits name and, down to this depth, all that is in it. Unlike fs.WalkDir, it takes names that are not UTF-8.
func walk(root *os.Root, name string, depth int, visit func(entry) error) (err error) {
	e := entry{name: name}
	if e.FileInfo, err = root.Lstat(name); err == nil && e.Mode().Type() == fs.ModeSymlink {
		e.target, err = root.Readlink(name)
	}
	if err != nil {
		return err
	} else if err := visit(e); err != nil || !e.IsDir() || depth == 0 {
		return err
	}
	dir, err := root.Open(name)
	if err != nil {
		return err
	}
	names, err := dir.Readdirnames(0)
	dir.Close()
	slices.Sort(names)
	for i := 0; err == nil && i < len(names); i++ {
		err = walk(root, path.Join(name, names[i]), depth-1, visit)
	}
	return err
}

// List writes a line for the file name, or for each entry of the directory name, in the volume that is mounted at dir.
func List(out io.Writer, dir, name string, recursive bool) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	depth := 1
	if recursive {
		depth = -1
	}
	lines, name := bufio.NewWriter(out), Clean(name)
	err = walk(root, name, depth, func(e entry) error {
		shown := quoted(e.name)
		if e.IsDir() && e.name == name {
			return nil
		} else if e.target != "" {
			shown += " -> " + quoted(e.target)
		}
		_, err := fmt.Fprintf(lines, "%-11s %13d  %s  %s\n",
			e.Mode(), e.Size(), e.ModTime().UTC().Format(time.RFC3339), shown)
		return err
	})
	return cmp.Or(err, lines.Flush())
}

// quoted leaves an ordinary name as it is.
func quoted(name string) string {
	if text := strconv.Quote(name); text != `"`+name+`"` {
		return text
	}
	return name
}

// Send writes the file or directory name of the volume that is mounted at dir.
func Send(out io.Writer, dir, name string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	name = Clean(name)
	return pack(out, func(archive *tar.Writer) error {
		return walk(root, name, -1, func(e entry) error {
			header := &tar.Header{Name: rootName, Mode: int64(e.Mode().Perm()), ModTime: e.ModTime(), Linkname: e.target}
			if e.name != name {
				header.Name += "/" + strings.TrimPrefix(e.name, name+"/")
			}
			switch e.Mode().Type() {
			case 0:
				file, err := root.Open(e.name)
				if err != nil {
					return err
				}
				return sendFile(archive, header, file)
			case fs.ModeDir:
				header.Typeflag = tar.TypeDir
			case fs.ModeSymlink:
				header.Typeflag = tar.TypeSymlink
			default: // the receiver leaves out every special file alike
				header.Typeflag = tar.TypeFifo
			}
			return archive.WriteHeader(header)
		})
	})
}

// SendDevice writes a whole device, as one file.
func SendDevice(out io.Writer, device string) error {
	file, err := os.Open(device)
	if err != nil {
		return err
	}
	return pack(out, func(archive *tar.Writer) error {
		return sendFile(archive, &tar.Header{Name: rootName, Mode: 0o600, ModTime: time.Now()}, file)
	})
}

// sendFile closes the file.
func sendFile(archive *tar.Writer, header *tar.Header, file *os.File) (err error) {
	defer file.Close()
	if header.Size, err = file.Seek(0, io.SeekEnd); err != nil { // stat gives no size for a device
		return err
	} else if err := archive.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.Copy(archive, io.NewSectionReader(file, 0, header.Size))
	return err
}

// pack ends the stream only if fill succeeds, so that no receiver can take a part for the whole.
// The compression keeps holes off the network, and its checksum covers all the data.
func pack(out io.Writer, fill func(*tar.Writer) error) error {
	buffered := bufio.NewWriterSize(out, bufferSize)
	compressed, err := gzip.NewWriterLevel(buffered, gzip.BestSpeed)
	if err != nil {
		return err
	}
	archive := tar.NewWriter(compressed)
	if err := fill(archive); err != nil {
		return err
	}
	return cmp.Or(archive.Close(), compressed.Close(), buffered.Flush())
}
