package transfer_test

import (
	"bytes"
	"encoding/json"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

type patched []byte

func (p patched) WriteAt(data []byte, offset int64) (int, error) { return copy(p[offset:], data), nil }

func (p patched) Erase(e changes.Extent) error {
	clear(p[e.Offset:e.End()])
	return nil
}

func TestPatchesArriveInAnyOrderOrFail(t *testing.T) {
	const size = 64
	rapid.Check(t, func(t *rapid.T) {
		want, fits := make(patched, 2*size), true
		var stream bytes.Buffer
		err := transfer.Write(&stream, func(w *transfer.Writer) error {
			_ = w.Begin(transfer.Header{Size: size})
			for i := range rapid.IntRange(0, 6).Draw(t, "patches") {
				e := changes.Extent{Offset: rapid.Int64Range(0, size).Draw(t, "offset"), Length: rapid.Int64Range(1, 8).Draw(t, "length")}
				fits = fits && e.End() <= size
				for _, to := range []changes.Patcher{w, want} {
					if i%3 == 2 {
						_ = to.Erase(e)
					} else {
						_, _ = to.WriteAt(bytes.Repeat([]byte{byte(i + 1)}, int(e.Length)), e.Offset)
					}
				}
			}
			return w.Cut(transfer.Cut{Description: json.RawMessage("1")})
		})
		damaged := rapid.Bool().Draw(t, "damaged")
		if damaged {
			stream.Bytes()[rapid.IntRange(0, stream.Len()-1).Draw(t, "at")] ^= 1
		}
		got := make(patched, size)
		var from *transfer.Reader
		if err == nil {
			from, err = transfer.NewReader(&stream)
		}
		if err == nil {
			_, err = from.Patches(got, nil)
		}
		if (err == nil) != (fits && !damaged) || err == nil && !bytes.Equal(got, want[:size]) {
			t.Fatalf("got %v and %v, want %v", got, err, want)
		}
	})
}
