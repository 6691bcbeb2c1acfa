package changes

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

func TestAPatchReplacesItsExtentsAndNothingElse(t *testing.T) {
	const size = 2*PatchStep + 512
	dir := t.TempDir()
	property.Check(t, func(rt *rapid.T) {
		extents := func(label string) (all []Extent) {
			for range rapid.IntRange(0, 5).Draw(rt, label) {
				all = append(all, Extent{rapid.Int64Range(0, size/BlockSize).Draw(rt, "block") * BlockSize,
					1 << rapid.IntRange(12, 21).Draw(rt, "length")})
			}
			return Union(BlockSize, size, all)
		}
		var files [2]*os.File
		var contents [2][]byte
		for i, name := range []string{"old", "new"} {
			file, err := os.Create(filepath.Join(dir, name))
			if err != nil {
				rt.Fatal(err)
			}
			defer file.Close()
			files[i], contents[i], err = file, make([]byte, size), file.Truncate(size)
			for _, e := range extents(name) {
				data := bytes.Repeat([]byte{byte(i + 1)}, int(e.Length))
				copy(contents[i][e.Offset:], data)
				err = errors.Join(err, Into(file)(e.Offset, data))
			}
			if err != nil {
				rt.Fatal(err)
			}
		}
		patched := extents("patched")
		for _, e := range patched {
			copy(contents[0][e.Offset:], contents[1][e.Offset:e.End()])
		}
		err := Patch(t.Context(), files[1], Sparse{files[0], Into(files[0])}, patched...)
		if got, readErr := os.ReadFile(files[0].Name()); errors.Join(err, readErr) != nil || !bytes.Equal(got, contents[0]) {
			rt.Fatalf("the copy differs; errors %v and %v", err, readErr)
		}
	})
}
