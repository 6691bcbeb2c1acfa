package transfer

import (
	"cmp"
	"encoding/json"

	"github.com/hawser-csi/hawser/internal/data/changes"
)

// Ask asks the reader of a stream of patches about an extent of its copy. The answer travels by another way.
func (w *Writer) Ask(e changes.Extent) error { return cmp.Or(w.extent(askFrame, e), w.flush()) }

// Patches applies a stream whose extents come in any order, and which ends with a Cut. Each extent is within the
// header's size. A stream that asks is damaged unless there is an answer.
func (r *Reader) Patches(to changes.Patcher, answer func(changes.Extent) error) (cut Cut, err error) {
	fits := func(e changes.Extent) bool { return e.Offset >= 0 && e.Length > 0 && e.Offset <= r.Size-e.Length }
	ended := false
	err = r.each(func(kind frameKind, payload []byte) error {
		isExtent := len(payload) == 16 && fits(extentIn(payload))
		switch offset, data, isData := r.data(kind, payload); {
		case ended:
		case isData && fits(changes.Extent{Offset: offset, Length: int64(len(data))}):
			return changes.Into(to)(offset, data)
		case kind == eraseFrame && isExtent:
			return to.Erase(extentIn(payload))
		case kind == askFrame && isExtent && answer != nil:
			return answer(extentIn(payload))
		case kind == cutFrame && json.Unmarshal(payload, &cut) == nil:
			ended = true
			return nil
		}
		return damaged("the stream is not patches of a device")
	})
	if err == nil && !ended {
		err = damaged("the patches end before their cut")
	}
	return cut, err
}
