package repository

import (
	"cmp"
	"encoding/json"
	"maps"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

func cutAt(to *transfer.Writer, id backup.ID, instant time.Time) error {
	description, err := json.Marshal(backup.Backup{ID: id.String(), Created: instant})
	return cmp.Or(err, to.Cut(transfer.Cut{Description: description}))
}

func TestPassesOfWritesAndErasuresAddUp(t *testing.T) {
	r, random := start(t), rand.New(rand.NewPCG(2, 0))
	const size = 1<<34 + 3*blockSize
	nearAnEdge := func() int64 {
		edge := []int64{0, chunkSize, chunkSize * fanOut, 1 << 33, size}[random.IntN(5)]
		return min(max(0, edge+int64(random.IntN(6)-3)*blockSize), size-blockSize)
	}
	model, header, base := image{}, transfer.Header{Size: size, Live: true}, ""
	for _, letter := range "abc" {
		instant := r.now().UTC()
		must(t, r.store(idOf(letter), base, header, func(to *transfer.Writer) (err error) {
			for pass := range 3 {
				written, from, end := image{}, nearAnEdge(), nearAnEdge()
				for i := range 8 {
					written[nearAnEdge()] = string(noise(byte(int(letter)+8*pass+i), blockSize))
				}
				erased := changes.Between(min(from, end), max(from, end)+blockSize)
				maps.Copy(model, written)
				maps.DeleteFunc(model, func(at int64, _ string) bool { return at >= erased.Offset && at < erased.End() })
				err = cmp.Or(err, written.send(to), to.NextPass(), to.Erase(erased), to.NextPass())
			}
			return cmp.Or(err, cutAt(to, idOf(letter), instant))
		}))
		r.want(idOf(letter), model)
		if found, err := r.Find(t.Context(), idOf(letter)); err != nil || !found.Created.Equal(instant) {
			t.Errorf("got %+v, error %v; want a backup of %v", found, err, instant)
		}
		base, header.Since = idOf(letter).Name, instant
	}

	header.Since = header.Since.Add(1)
	err := r.store(idOf('d'), base, header, func(to *transfer.Writer) error { return cutAt(to, idOf('d'), r.now()) })
	if fault.Of(err) != fault.Busy {
		t.Errorf("changes since another instant than the base's gave %v", err)
	}
	err = r.store(idOf('d'), "", header, image{0: string(noise(1, blockSize))}.send)
	if _, findErr := r.Find(t.Context(), idOf('d')); err == nil || fault.Of(findErr) != fault.NotFound {
		t.Errorf("passes with no cut gave %v, and then %v", err, findErr)
	}
}
