package transfer

import (
	"bytes"
	"cmp"
	"encoding/json"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/test/property"
)

func (d device) Erase(e changes.Extent) error { clear(d[e.Offset:e.End()]); return nil }
func (device) NextPass() error                { return nil }

func TestPassesCountOnlyInOrderAndWithTheirCut(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		const size = 100
		want, valid := make(device, size), rapid.Bool().Draw(t, "cut")
		var stream bytes.Buffer
		err := Write(&stream, func(w *Writer) error {
			err, cut, end := w.Begin(Header{Size: size, Live: true}), valid, int64(0)
			for range rapid.IntRange(0, 4).Draw(t, "steps") {
				if rapid.Bool().Draw(t, "pass") {
					err, end = cmp.Or(err, w.NextPass()), 0
				}
				e := changes.Extent{Offset: rapid.Int64Range(-1, size).Draw(t, "at"), Length: rapid.Int64Range(1, 9).Draw(t, "length")}
				data := make([]byte, e.Length)
				if rapid.Bool().Draw(t, "erase") {
					err = cmp.Or(err, w.Erase(e))
				} else {
					data = bytes.Repeat([]byte{byte(e.Length)}, len(data))
					err = cmp.Or(err, changes.Into(w)(e.Offset, data))
				}
				if valid, end = valid && e.Offset >= end && e.End() <= size, e.End(); valid {
					copy(want[e.Offset:], data)
				}
			}
			if cut {
				return cmp.Or(err, w.Cut(Cut{Description: json.RawMessage("7")}))
			}
			return err
		})
		r, readErr := NewReader(&stream)
		if err = cmp.Or(err, readErr); err != nil {
			t.Fatal(err)
		}
		got := make(device, size)
		cut, err := r.Passes(got)
		if (err == nil) != valid || valid && (!bytes.Equal(got, want) || string(cut.Description) != "7") {
			t.Fatalf("got %x and %v, error %v; want %x (valid: %v)", got, cut, err, want, valid)
		}
	})
}
