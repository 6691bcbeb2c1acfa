package scsi

import (
	"encoding/binary"
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

func TestHeaderHasTheKernelsLayout(t *testing.T) {
	var h header
	got := []uintptr{unsafe.Offsetof(h.data), unsafe.Offsetof(h.status), unsafe.Offsetof(h.residue), unsafe.Sizeof(h)}
	if want := []uintptr{16, 64, 72, 88}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAListOfKeysIsReadWholeOrRefused(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		var want []Key
		words := rapid.SliceOf(rapid.Uint64()).Draw(t, "keys")
		reply := binary.BigEndian.AppendUint32([]byte{0, 0, 0, 9}, uint32(8*len(words)))
		for _, word := range words {
			want, reply = append(want, Key(word)), binary.BigEndian.AppendUint64(reply, word)
		}
		padding := rapid.SliceOf(rapid.Byte()).Draw(t, "padding")
		if got, err := parseKeys(slices.Concat(reply, padding)); !slices.Equal(got, want) || err != nil {
			t.Fatalf("got %x, error %v", got, err)
		}
		if got, err := parseKeys(reply[:rapid.IntRange(0, len(reply)-1).Draw(t, "cut")]); err == nil {
			t.Fatalf("a list that was cut short gave %x", got)
		}
	})
}
