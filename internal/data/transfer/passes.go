package transfer

import (
	"cmp"
	"encoding/binary"
	"encoding/json"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Cut ends a live stream, with what is known only once its instant has been chosen.
type Cut struct {
	// Head takes the place of the header's.
	Head []byte `json:"head,omitempty"`
	// Description is for the receiver to keep.
	Description json.RawMessage `json:"description"`
}

// Erase implements changes.Passes.
func (w *Writer) Erase(e changes.Extent) error { return w.extent(eraseFrame, e) }

func (w *Writer) extent(kind frameKind, e changes.Extent) error {
	offset := binary.BigEndian.AppendUint64(nil, uint64(e.Offset))
	return w.frame(kind, binary.BigEndian.AppendUint64(offset, uint64(e.Length)))
}

// NextPass implements changes.Passes.
func (w *Writer) NextPass() error { return cmp.Or(w.frame(passFrame), w.flush()) }

// Cut says that the passes add up to one instant. Nothing may follow it.
func (w *Writer) Cut(cut Cut) error { return w.document(cutFrame, cut) }

// Passes applies a live stream. Each pass is in order and within the device's size.
// Unless it succeeds, the copy holds no state that the device was ever in.
func (r *Reader) Passes(to changes.Passes) (cut Cut, err error) {
	var end int64
	follows := func(e changes.Extent) bool {
		ok := e.Offset >= end && e.Length > 0 && e.Offset <= r.Size-e.Length
		end = e.End()
		return ok
	}
	ended := false
	err = r.each(func(kind frameKind, payload []byte) error {
		switch offset, data, isData := r.data(kind, payload); {
		case ended:
		case isData && follows(changes.Extent{Offset: offset, Length: int64(len(data))}):
			return changes.Into(to)(offset, data)
		case kind == eraseFrame && len(payload) == 16 && follows(extentIn(payload)):
			return to.Erase(extentIn(payload))
		case kind == passFrame:
			end = 0
			return to.NextPass()
		case kind == cutFrame && json.Unmarshal(payload, &cut) == nil:
			ended = true
			return nil
		}
		return damaged("the stream is not passes over a device")
	})
	if err == nil && !ended {
		err = damaged("the passes end before their cut")
	}
	return cut, err
}

func extentIn(payload []byte) changes.Extent {
	offset, length := binary.BigEndian.Uint64(payload), binary.BigEndian.Uint64(payload[8:])
	return changes.Extent{Offset: int64(offset), Length: int64(length)}
}
