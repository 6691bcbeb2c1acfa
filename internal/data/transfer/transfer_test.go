package transfer

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/test/property"
)

type device []byte

func (d device) WriteAt(data []byte, offset int64) (int, error) { return copy(d[offset:], data), nil }

func receive(stream []byte) (device, error) {
	r, err := NewReader(bytes.NewReader(stream))
	if err != nil {
		return nil, err
	}
	got := make(device, r.Size)
	return got, r.Blocks(got)
}

func TestBlocksArriveWholeOrNotAtAll(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		pieces := rapid.SliceOfN(rapid.SliceOfN(rapid.Byte(), 0, 50), 0, 5).Draw(t, "pieces")
		want := make(device, 100*len(pieces))
		var stream bytes.Buffer
		err := Write(&stream, func(w *Writer) error {
			err := w.Begin(Header{Size: int64(len(want))})
			for i, piece := range pieces {
				copy(want[100*i:], piece)
				_, writeErr := w.WriteAt(piece, int64(100*i))
				err = errors.Join(err, writeErr)
			}
			return err
		})
		if got, readErr := receive(stream.Bytes()); err != nil || readErr != nil || !bytes.Equal(got, want) {
			t.Fatalf("got %x, errors %v and %v", got, err, readErr)
		}
		at := rapid.IntRange(0, stream.Len()-1).Draw(t, "at")
		if _, err := receive(stream.Bytes()[:at]); err == nil {
			t.Fatal("a truncated stream passed")
		}
		stream.Bytes()[at] ^= rapid.ByteMin(1).Draw(t, "flip")
		if _, err := receive(stream.Bytes()); err == nil {
			t.Fatal("a damaged stream passed")
		}
	})
}

func TestSendersFailureKeepsItsKind(t *testing.T) {
	var stream bytes.Buffer
	_ = Write(&stream, func(w *Writer) error { return errors.Join(w.Begin(Header{}), fault.Precondition.Errorf("rot")) })
	if _, err := receive(stream.Bytes()); fault.Of(err) != fault.Precondition || err.Error() != "rot" {
		t.Errorf("got %v", err)
	}
}

func TestNoTreeWritesOutsideItsRoot(t *testing.T) {
	base := t.TempDir()
	property.Check(t, func(t *rapid.T) {
		place, _ := os.MkdirTemp(base, "")
		victim := filepath.Join(place, "victim")
		if err := errors.Join(os.Mkdir(place+"/root", 0o700), os.WriteFile(victim, []byte("mine"), 0o600)); err != nil {
			t.Fatal(err)
		}
		var stream bytes.Buffer
		_ = Write(&stream, func(w *Writer) error {
			_ = errors.Join(w.Begin(Header{Files: true}), w.Enter(tree.Entry{Mode: unix.S_IFDIR | 0o700}))
			for range rapid.IntRange(1, 6).Draw(t, "entries") {
				_ = w.Enter(drawEntry(t, place))
				if rapid.Bool().Draw(t, "data") {
					_, _ = w.WriteAt([]byte("evil"), 0)
				}
				for range rapid.IntRange(0, 2).Draw(t, "leaves") {
					_ = w.Leave()
				}
			}
			return nil
		})
		root, _ := tree.OpenDir(place + "/root")
		defer root.Close()
		builder := root.NewBuilder(".", tree.CopyOptions{})
		r, _ := NewReader(&stream)
		_, _ = r.Tree(builder), builder.Close()

		names, _ := os.ReadDir(place)
		data, _ := os.ReadFile(victim)
		var stat unix.Stat_t
		_ = unix.Stat(victim, &stat)
		if len(names) != 2 || string(data) != "mine" || stat.Mode&0o777 != 0o600 || stat.Nlink != 1 {
			t.Fatalf("beside the root are %v; the victim has %q, mode %o and %d names", names, data, stat.Mode, stat.Nlink)
		}
	})
}

func drawEntry(t *rapid.T, place string) tree.Entry {
	paths := []string{"a", "a", "b", "victim", "..", "../victim", "../new", "a/victim", place, place + "/victim", ".", ""}
	return tree.Entry{
		Name: []byte(rapid.SampledFrom(paths).Draw(t, "name")), Target: []byte(rapid.SampledFrom(paths).Draw(t, "target")),
		Mode: rapid.SampledFrom([]uint32{unix.S_IFDIR, unix.S_IFREG, unix.S_IFLNK, unix.S_IFIFO}).Draw(t, "type") | 0o777,
		UID:  uint32(os.Getuid()), GID: uint32(os.Getgid()), Size: 4,
		Link: rapid.IntRange(0, 1).Draw(t, "link"), Again: rapid.IntRange(0, 3).Draw(t, "again") == 0,
	}
}

func TestNoFrameIsWrittenThatCouldNotBeRead(t *testing.T) {
	huge := tree.Entry{Name: []byte("huge"), Xattrs: []tree.Xattr{{Value: make([]byte, maxFrame)}}}
	var stream bytes.Buffer
	err := Write(&stream, func(w *Writer) error { return w.Enter(huge) })
	_, readErr := NewReader(&stream)
	if !errors.Is(err, ErrEntryTooLarge) || fault.Of(readErr) != fault.Precondition {
		t.Errorf("the writer got %v and the reader %v, want a final error for both", err, readErr)
	}
}
