package changes

import (
	"bytes"
	"context"
	"os"
)

// Update makes a file an exact and sparse copy of another, and writes only the blocks that differ.
type Update struct {
	From, To *os.File
	// Size is the size that To has already.
	Size int64
	// Read is given the source's blocks that are not zeros.
	Read func(offset int64, data []byte)
	// BeforeGrowth, if set, is told of the bytes that are about to fill a hole, and may stop the update.
	BeforeGrowth func(bytes int64) error
}

// Apply reads each file once.
func (u Update) Apply(ctx context.Context) error {
	var end int64
	var buffer []byte
	eraseUpTo := func(offset int64) error {
		if offset == end {
			return nil
		}
		return Of(Between(end, offset)).CopyDiffering(ctx, nil, u.To, func(offset int64, data []byte) error {
			return Erase(u.To, Extent{offset, int64(len(data))})
		})
	}
	err := CopyData(ctx, u.From, u.Size, func(offset int64, data []byte) error {
		u.Read(offset, data)
		if len(buffer) < len(data) {
			buffer = make([]byte, len(data))
		}
		old := buffer[:len(data)]
		if err := eraseUpTo(offset); err != nil {
			return err
		} else if err := ReadPadded(u.To, old, offset); err != nil {
			return err
		}
		end = offset + int64(len(data))
		return compare(old, data, offset, func(at int64, run []byte) error {
			if u.BeforeGrowth != nil && bytes.Equal(old[at-offset:][:len(run)], zeros[:len(run)]) {
				if err := u.BeforeGrowth(int64(len(run))); err != nil {
					return err
				}
			}
			return Into(u.To)(at, run)
		})
	})
	if err != nil {
		return err
	}
	return eraseUpTo(u.Size)
}
