package relay

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

// drawContents returns zeros with a few runs of one byte in them.
func drawContents(t *rapid.T, size int, value byte) []byte {
	data := make([]byte, size)
	for range rapid.IntRange(0, 3).Draw(t, "runs") {
		// A run begins within a few blocks of a window's edge.
		edge := windowBytes * rapid.IntRange(0, size/windowBytes).Draw(t, "window")
		start := min(size, max(0, edge+rapid.IntRange(-9000, 9000).Draw(t, "offset")))
		copy(data[start:], bytes.Repeat([]byte{value}, rapid.IntRange(1, 20000).Draw(t, "length")))
	}
	return data
}

func TestAFilledDeviceHoldsItsSourceAndNoOldData(t *testing.T) {
	dir := t.TempDir()
	open := func(t *rapid.T, name string, data []byte) *device {
		path := filepath.Join(dir, name)
		writeErr := os.WriteFile(path, data, 0o600)
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err := errors.Join(writeErr, err); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = file.Close() })
		return &device{ctx: t.Context(), file: file, size: int64(len(data)), window: make([]byte, windowBytes)}
	}
	property.Check(t, func(t *rapid.T) {
		size := windowBytes*rapid.IntRange(0, 2).Draw(t, "windows") + 4096*rapid.IntRange(1, 2).Draw(t, "blocks")
		source := drawContents(t, size, 'n')
		want := append(source, make([]byte, windowBytes*rapid.IntRange(0, 1).Draw(t, "growth"))...)
		var stream bytes.Buffer
		if err := open(t, "source", source).send(&stream); err != nil {
			t.Fatal(err)
		}
		target := open(t, "target", drawContents(t, len(want), 'o'))
		if stream.Len() > windowBytes/4 {
			t.Fatalf("%d bytes were sent for a source that is mostly zeros", stream.Len())
		}
		cut := rapid.IntRange(0, stream.Len()-1).Draw(t, "cut")
		if target.fill(bytes.NewReader(stream.Bytes()[:cut]), order{}) == nil {
			t.Fatal("a stream that ends early passed for whole")
		}
		if err := target.fill(&stream, order{}); err != nil {
			t.Fatal(err)
		}
		if got, err := os.ReadFile(target.file.Name()); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("the device differs from its source, error %v", err)
		}
	})
}
