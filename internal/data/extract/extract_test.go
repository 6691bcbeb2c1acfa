package extract

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

func must(t rapid.TB, errs ...error) {
	if t.Helper(); errors.Join(errs...) != nil {
		t.Fatal(errors.Join(errs...))
	}
}

func receive(in io.Reader, to string) (skipped string, _ error) {
	r := Receiver{Skipped: func(why string) { skipped += why + "\n" }, OnData: func(int64) {}}
	err := r.Receive(in, to)
	return skipped, err
}

const oddName = "odd\x1b[2J\xff\n"

var dated = time.Unix(1e9, 0)

func newVolume(t *testing.T) string {
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	must(t, os.MkdirAll(at("d/sub"), 0o755), os.WriteFile(at("d/sub/file"), []byte("data"), 0o600),
		os.Chmod(at("d/sub/file"), 0o700|fs.ModeSetuid|fs.ModeSetgid), os.Chtimes(at("d/sub/file"), dated, dated),
		os.WriteFile(at("d/"+oddName), []byte("odd"), 0o600), os.Truncate(at("d/"+oddName), 4<<20),
		os.Symlink("sub/file", at("d/near")), os.Symlink("../../other", at("d/sub/far")),
		syscall.Mkfifo(at("d/pipe"), 0o600), os.Chtimes(at("d/sub"), dated, dated))
	return dir
}

func sent(t *testing.T, name string) []byte {
	var stream bytes.Buffer
	must(t, Send(&stream, newVolume(t), name))
	return stream.Bytes()
}

func TestADirectoryArrivesWithOnlyWhatIsSafe(t *testing.T) {
	to := filepath.Join(t.TempDir(), "got")
	skipped, err := receive(bytes.NewReader(sent(t, "/d/")), to)
	data, readErr := os.ReadFile(to + "/near")
	file, fileErr := os.Stat(to + "/sub/file")
	dir, dirErr := os.Stat(to + "/sub")
	sparse, sparseErr := os.Stat(to + "/" + oddName)
	must(t, err, readErr, fileErr, dirErr, sparseErr)
	if string(data) != "data" || file.Mode() != 0o700 || !file.ModTime().Equal(dated) || !dir.ModTime().Equal(dated) {
		t.Errorf("the file has %q, the mode %v and the time %v; its directory has %v", data, file.Mode(), file.ModTime(), dir.ModTime())
	}
	if blocks := sparse.Sys().(*syscall.Stat_t).Blocks; sparse.Size() != 4<<20 || blocks > 1024 {
		t.Errorf("a sparse file of %d bytes takes %d blocks", sparse.Size(), blocks)
	}
	if want := "\"pipe\", a device, a pipe or a socket\n\"sub/far\", a symlink to \"../../other\"\n"; skipped != want {
		t.Errorf("skipped:\n%s", skipped)
	}
	if _, err := receive(bytes.NewReader(sent(t, "d/near")), to+"2"); err == nil || !strings.Contains(err.Error(), "sub/file") {
		t.Errorf("a symlink by itself gave %v", err)
	}
}

func TestAListingHasOneHarmlessLineForEachEntry(t *testing.T) {
	for name, lines := range map[string]int{"": 1, "d": 4, "d/sub/file": 1, "../d/sub": 2} {
		var out strings.Builder
		must(t, List(&out, newVolume(t), name, false))
		if strings.Count(out.String(), "\n") != lines || Printable(out.String()) != out.String() {
			t.Errorf("%q:\n%q", name, out.String())
		}
	}
	var out strings.Builder
	must(t, List(&out, newVolume(t), "", true), CopyListing(&out, strings.NewReader("a\x1b[2J\r\u009b\u202e\x9bz")))
	if text := out.String(); !strings.Contains(text, "d/sub/far -> ../../other\n") || !strings.HasSuffix(text, "a?[2J????z\n") {
		t.Errorf("%q", text)
	}
}

func TestAStreamThatFailsLeavesNothing(t *testing.T) {
	stream, dir := sent(t, "d/sub"), t.TempDir()
	flipped := bytes.Clone(stream)
	flipped[len(flipped)-6] ^= 1 // in the checksum
	broken := []io.Reader{bytes.NewReader(flipped), io.MultiReader(bytes.NewReader(stream), iotest.ErrReader(fs.ErrClosed))}
	for length := range stream {
		broken = append(broken, bytes.NewReader(stream[:length]))
	}
	for i, in := range broken {
		_, err := receive(in, dir+"/got")
		if left, _ := os.ReadDir(dir); err == nil || len(left) > 0 {
			t.Fatalf("stream %d gave %v, and left %v", i, err, left)
		}
	}
}

func TestNothingIsOverwritten(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/file", []byte("mine"), 0o600), os.Mkdir(dir+"/dir", 0o700), os.Symlink("none", dir+"/link"))
	for _, name := range []string{"d/sub", "d/sub/file"} {
		for _, to := range []string{"file", "dir", "link"} {
			if _, err := receive(bytes.NewReader(sent(t, name)), dir+"/"+to); err == nil {
				t.Errorf("%s took the place of a %s", name, to)
			}
		}
	}
	data, _ := os.ReadFile(dir + "/file")
	if left, _ := os.ReadDir(dir); string(data) != "mine" || len(left) != 3 {
		t.Errorf("the file has %q, among %v", data, left)
	}
}

func TestNoStreamReachesOutsideItsDestination(t *testing.T) {
	base := t.TempDir()
	paths := rapid.StringMatching(`/?(a|b|\.\.|\.)(/(a|b|\.\.|\.)){0,2}`)
	kinds := rapid.SampledFrom([]byte{tar.TypeDir, tar.TypeSymlink, tar.TypeSymlink, tar.TypeReg, tar.TypeLink, tar.TypeChar})
	property.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(base, "")
		var stream bytes.Buffer
		must(t, err, os.Mkdir(dir+"/a", 0o700), pack(&stream, func(archive *tar.Writer) error {
			err := errors.Join(archive.WriteHeader(&tar.Header{Name: rootName, Typeflag: tar.TypeDir}),
				archive.WriteHeader(&tar.Header{Name: "root/a", Typeflag: tar.TypeDir}),
				archive.WriteHeader(&tar.Header{Name: "root/a/a", Typeflag: tar.TypeSymlink, Linkname: ".."}))
			for range rapid.IntRange(1, 2).Draw(t, "entries") {
				name := rapid.OneOf(rapid.Just("b"), rapid.Just("a/b"), paths).Draw(t, "name")
				err = errors.Join(err, archive.WriteHeader(&tar.Header{
					Name: "root/" + name, Typeflag: kinds.Draw(t, "kind"), Linkname: paths.Draw(t, "target"), Mode: 0o7777,
				}))
			}
			return err
		}))
		_, _ = receive(&stream, dir+"/got") // most such streams are refused
		must(t, filepath.Walk(dir, func(name string, info fs.FileInfo, err error) error {
			if name == dir || name == dir+"/a" || err != nil {
				return err
			}
			reached, unresolved := filepath.EvalSymlinks(name)
			if unresolved == nil && !strings.HasPrefix(reached+"/", dir+"/got/") || info.Mode()&^(fs.ModePerm|fs.ModeDir|fs.ModeSymlink) != 0 {
				return fmt.Errorf("%s leads to %s, and has the mode %v", name, reached, info.Mode())
			}
			return nil
		}))
	})
	for _, target := range []string{"a/..", "../..", "/etc", "./../.."} {
		if staysInside("root/a/b", target) {
			t.Errorf("a symlink to %s is made", target)
		}
	}
}
